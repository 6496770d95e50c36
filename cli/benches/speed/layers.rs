//! One layer, and one optimizer step.

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{CpuStorage, CustomOp1, Device, Layout, Shape, Tensor, Var};
use msamp::nn::{self, Module, Optimizer};
use msamp::optim::LbAdamW;
use msamp::{Config, OptLevel, Recipe};
use serde_json::{Value, json};

use crate::median_seconds;

pub fn random(dims: &[usize], deviation: f32) -> Result<Var> {
    Ok(Var::randn(0.0, deviation, dims, &Device::Cpu)?)
}

/// For `y.backward(dy)` as PyTorch has it: a scalar whose gradient is `dy`, at no further cost.
pub fn seeded(y: &Tensor, dy: &Tensor) -> Result<Tensor> {
    struct Seed(Tensor);
    impl CustomOp1 for Seed {
        fn name(&self) -> &'static str {
            "seed"
        }
        fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
            Ok((CpuStorage::F32(vec![0.0]), ().into()))
        }
        fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor) -> candle_core::Result<Option<Tensor>> {
            Ok(Some(self.0.clone()))
        }
    }
    Ok(y.apply_op1(Seed(dy.detach()))?)
}

fn backward_with(y: &Tensor, dy: &Tensor) -> Result<GradStore> {
    Ok(msamp::backward(&seeded(y, dy)?)?)
}

fn converted(inputs: usize, outputs: usize, config: Config) -> Result<(nn::Fp8Linear, LbAdamW)> {
    let layer = nn::Linear::new(random(&[outputs, inputs], 0.02)?.into_inner(), None);
    Ok(msamp::initialize_with(layer, None, config)?)
}

pub fn linear(exact: bool, recipe: Recipe) -> Result<Value> {
    let mut figures = json!({});
    for (rows, inputs, outputs) in [(512, 576, 1536), (1024, 2048, 2048), (16, 4096, 4096)] {
        let config = Config::new(OptLevel::O2).exact_gemm(exact).recipe(recipe);
        let (layer, _optimizer) = converted(inputs, outputs, config)?;
        let (x, dy) = (random(&[rows, inputs], 1.0)?, random(&[rows, outputs], 1.0)?);
        let seconds = median_seconds(9, || backward_with(&layer.forward(&x)?, &dy).map(drop))?;
        figures[format!("{rows}x{inputs}x{outputs}")] = json!(seconds * 1e3);
    }
    Ok(figures)
}

pub fn optimizer() -> Result<Value> {
    let (layer, mut optimizer) = converted(4096, 8192, Config::new(OptLevel::O2))?;
    let grads =
        backward_with(&layer.forward(&*random(&[64, 4096], 1.0)?)?, &*random(&[64, 8192], 1e-4)?)?;
    let seconds = median_seconds(7, || Ok(optimizer.step(&grads)?))?;
    Ok(json!({ "ns_per_param": seconds * 1e9 / f64::from(1 << 25) }))
}

pub fn tables() -> Result<Value> {
    let mut figures = json!({});
    for (name, height, lazy) in [
        ("lazy_small", 10_000, true),
        ("lazy_large", 100_000, true),
        ("eager_large", 100_000, false),
    ] {
        let table = random(&[height, 256], 1.0)?;
        let embedding = nn::Embedding::new(table.as_tensor().clone(), 256);
        let mut optimizer = LbAdamW::new_lr(vec![table], 1e-3)?;
        optimizer.configure(|options| options.lazy_mode = lazy)?;
        let rows = embedding.forward(&Tensor::arange_step(0u32, 8192, 16, &Device::Cpu)?)?;
        let grads = msamp::backward(&rows.sqr()?.sum_all()?)?;
        figures[name] = json!(1e3 * median_seconds(21, || Ok(optimizer.step(&grads)?))?);
    }
    Ok(figures)
}
