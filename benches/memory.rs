//! Counts live heap bytes, and prints them as JSON. `benches/compare.py` runs it.

use anyhow::Result;
use candle_core::{DType, Device, Tensor, Var};
use msamp::nn::attention::ScaledDotProduct;
use msamp::nn::{self, Module, Optimizer};
use msamp::{Config, OptLevel};
use peak_alloc::PeakAlloc;
use serde_json::json;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

/// After a step and a second backward, with the graph dropped and the gradients held. With
/// `step_in_backward`, the peak of that second pass, with its graph and the layer that is in hand.
fn bytes_per_weight(config: Config, beta1: f64) -> Result<f64> {
    bytes_under(config, beta1, false)
}

/// `is_plain` takes `loss.backward()` in place of `msamp::backward`.
fn bytes_under(config: Config, beta1: f64, is_plain: bool) -> Result<f64> {
    const LAYERS: usize = 64;
    let before = HEAP.current_usage();
    let varmap = nn::VarMap::new();
    let vb = nn::seeded_var_builder(&varmap, 0, DType::F32, &Device::Cpu);
    let model = (0..LAYERS).try_fold(nn::seq(), |model, index| {
        nn::linear_no_bias(1024, 1024, vb.pp(index))
            .map(|layer| model.add(layer).add_fn(|x| x.tanh()))
    })?;
    let params = nn::ParamsAdamW { lr: 1e-4, beta1, ..Default::default() };
    let adamw = nn::AdamW::new(varmap.all_vars(), params)?;
    let (_, mut optimizer) = msamp::initialize_with(&varmap, adamw, config)?;
    let loss =
        || model.forward(&Tensor::randn(0f32, 1.0, (1, 1024), &Device::Cpu)?)?.sqr()?.mean_all();
    optimizer.backward_step(&loss()?)?;
    let bytes = if optimizer.options().step_in_backward {
        HEAP.reset_peak_usage();
        optimizer.backward_step(&loss()?)?;
        HEAP.peak_usage()
    } else {
        let _grads = if is_plain { loss()?.backward()? } else { msamp::backward(&loss()?)? };
        HEAP.current_usage()
    };
    anyhow::ensure!(optimizer.skipped_steps() == 0, "a skipped step allocates no state");
    Ok((bytes - before) as f64 / (LAYERS << 20) as f64)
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
    let o2 = || Config::new(OptLevel::O2);
    let figures = json!({
        "o1": bytes_per_weight(Config::new(OptLevel::O1), 0.9)?,
        "o2": bytes_per_weight(o2(), 0.9)?,
        "o2_plain": bytes_under(o2(), 0.9, true)?,
        "o2_8bit": bytes_per_weight(o2().second_moment_8bit(true), 0.9)?,
        "no_momentum": bytes_per_weight(o2(), 0.0)?,
        "in_backward": bytes_per_weight(o2().step_in_backward(true), 0.9)?,
        "factored": bytes_per_weight(o2().factored(true), 0.9)?,
        "factored_no_momentum": bytes_per_weight(o2().factored(true), 0.0)?,
        "all_three": bytes_per_weight(o2().factored(true).step_in_backward(true), 0.0)?,
        "attention_128": attention_mib(128)?,
        "attention_1280": attention_mib(1280)?,
    });
    println!("{figures}");
    Ok(())
}
