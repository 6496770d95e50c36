//! Compares a model's loss and gradients with PyTorch's, in f32.

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor};

use crate::fixture::{Case, noise};
use crate::models::Model;

const LOSS_TOLERANCE: f64 = 2e-6;
const GRADIENT_TOLERANCE: f64 = 1e-4;
const STATISTIC_TOLERANCE: f64 = 1e-5;
/// A gradient that is zero but for rounding, as a key's bias has, is judged against this share of
/// the whole model's.
const FLOOR: f64 = 1e-3;

/// Relative errors.
pub struct Errors {
    pub loss: f64,
    /// Of the worst variable.
    pub gradient: f64,
}

fn dot(a: &Tensor, b: &Tensor) -> Result<f64> {
    Ok((a * b)?.to_dtype(DType::F64)?.sum_all()?.to_scalar()?)
}

/// The largest difference from the `expected` norm and products with noise.
fn distance(name: &str, tensor: &Tensor, expected: &[f64]) -> Result<f64> {
    let mut worst = (dot(tensor, tensor)?.sqrt() - expected[0]).abs();
    ensure!(worst.is_finite(), "`{name}` is not finite");
    for (index, wanted) in expected[1..].iter().enumerate() {
        let direction = noise(&format!("{name}/{index}"), tensor.dims())?;
        worst = worst.max((dot(tensor, &direction)? - wanted).abs());
    }
    Ok(worst)
}

pub fn with_pytorch(case: &Case, model: &mut Model) -> Result<Errors> {
    let loss = case.loss_of(&(model.forward)()?)?;
    let value = f64::from(loss.to_scalar::<f32>()?);
    let mut errors = Errors { loss: (value / case.loss - 1.0).abs(), gradient: 0.0 };
    // A batch's statistics over a few values magnify the rounding.
    let tolerance = if case.statistics.is_empty() { LOSS_TOLERANCE } else { STATISTIC_TOLERANCE };
    ensure!(errors.loss < tolerance, "the loss is {value}, not {}", case.loss);

    let grads = msamp::backward(&loss)?;
    let summaries = case.variables.values().filter_map(|variable| variable.gradient.as_ref());
    let whole = summaries.map(|summary| summary[0].powi(2)).sum::<f64>().sqrt();
    let variables = model.varmap.data().lock().unwrap();
    for (name, variable) in &case.variables {
        let gradient = grads.get(&variables[name]);
        let Some(expected) = &variable.gradient else {
            ensure!(gradient.is_none(), "`{name}` has a gradient, and PyTorch's has none");
            continue;
        };
        let gradient = gradient.with_context(|| format!("`{name}` has no gradient"))?;
        let error = distance(name, gradient, expected)? / expected[0].max(FLOOR * whole);
        ensure!(error < GRADIENT_TOLERANCE, "the gradient of `{name}` is off by {error:.1e}");
        errors.gradient = errors.gradient.max(error);
    }
    for (name, expected) in &case.statistics {
        let error = distance(name, &variables[name], expected)? / expected[0];
        ensure!(error < STATISTIC_TOLERANCE, "`{name}` is off by {error:.1e}");
    }
    Ok(errors)
}
