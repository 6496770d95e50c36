//! Trains a model for a few steps at O2.

use anyhow::{Result, ensure};
use msamp::OptLevel;
use msamp::nn::{AdamW, Optimizer};

use crate::fixture::Case;
use crate::models::Model;

pub struct Training {
    /// Of the model's values.
    pub share_in_fp8: f64,
    pub last_loss: f64,
}

pub fn at_o2(case: &Case, model: &mut Model, steps: usize, rate: f64) -> Result<Training> {
    // A variable that the model never reads, such as BERT's pooler, would fail `strict`.
    let mut variables = model.varmap.data().lock().unwrap();
    variables.retain(|name, _| case.variables[name].gradient.is_some() || is_buffer(name));
    drop(variables);

    let adam = AdamW::new_lr(model.varmap.all_vars(), rate)?;
    let (handle, mut optimizer) = msamp::initialize(&model.varmap, adam, OptLevel::O2)?;
    optimizer.configure(|options| options.strict = true)?;
    let report = handle.report();
    ensure!(report.warnings.is_empty(), "{report}");

    let mut loss = || case.loss_of(&(model.forward)()?);
    let first_loss = f64::from(loss()?.to_scalar::<f32>()?);
    ensure!((first_loss / case.loss - 1.0).abs() < 0.1, "in FP8, the loss is {first_loss}");
    for _ in 0..steps {
        optimizer.backward_step(&loss()?)?;
    }
    let last_loss = f64::from(loss()?.to_scalar::<f32>()?);
    ensure!(last_loss < 0.8 * first_loss, "the loss went from {first_loss} to {last_loss}");
    Ok(Training { share_in_fp8: report.fp8_values as f64 / report.model_values as f64, last_loss })
}

fn is_buffer(name: &str) -> bool {
    name.contains("running_") || name.contains("encoder.embed_positions")
}
