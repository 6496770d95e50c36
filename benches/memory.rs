//! Counts live heap bytes, and prints them as JSON. `benches/compare.py` runs it.

use anyhow::Result;
use candle_core::{DType, Device, Tensor, Var};
use msamp::OptLevel;
use msamp::nn::attention::ScaledDotProduct;
use msamp::nn::{self, Module, Optimizer};
use peak_alloc::PeakAlloc;
use serde_json::json;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

/// After a step and a second backward, with the graph dropped and the gradients held.
fn bytes_per_weight(level: OptLevel, second_moment_8bit: bool) -> Result<f64> {
    const LAYERS: usize = 16;
    let before = HEAP.current_usage();
    let varmap = nn::VarMap::new();
    let vb = nn::seeded_var_builder(&varmap, 0, DType::F32, &Device::Cpu);
    let model = (0..LAYERS).try_fold(nn::seq(), |model, index| {
        nn::linear_no_bias(1024, 1024, vb.pp(index)).map(|layer| model.add(layer))
    })?;
    let (_, mut optimizer) =
        msamp::initialize(&varmap, nn::AdamW::new_lr(varmap.all_vars(), 1e-4)?, level)?;
    optimizer.configure(|options| options.second_moment_8bit = second_moment_8bit)?;
    let loss =
        || model.forward(&Tensor::randn(0f32, 1.0, (8, 1024), &Device::Cpu)?)?.sqr()?.mean_all();
    optimizer.backward_step(&loss()?)?;
    let _grads = loss()?.backward()?;
    Ok((HEAP.current_usage() - before) as f64 / (LAYERS << 20) as f64)
}

/// The peak of a forward and backward, beyond the inputs.
fn attention_mib(tokens: usize) -> Result<f64> {
    let heads = |count: usize| Var::randn(0f32, 1.0, (1, count, tokens, 64), &Device::Cpu);
    let (q, k, v) = (heads(9)?, heads(3)?, heads(3)?);
    HEAP.reset_peak_usage();
    let before = HEAP.current_usage();
    ScaledDotProduct::new().causal(true).forward(&q, &k, &v)?.backward()?;
    Ok((HEAP.peak_usage() - before) as f64 / f64::from(1 << 20))
}

fn main() -> Result<()> {
    let figures = json!({
        "o1": bytes_per_weight(OptLevel::O1, false)?,
        "o2": bytes_per_weight(OptLevel::O2, false)?,
        "o2_8bit": bytes_per_weight(OptLevel::O2, true)?,
        "attention_128": attention_mib(128)?,
        "attention_1280": attention_mib(1280)?,
    });
    println!("{figures}");
    Ok(())
}
