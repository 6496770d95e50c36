//! Trains a model for a few steps at O2.

use anyhow::{Result, ensure};
use msamp::nn::{AdamW, Optimizer};
use msamp::{Config, OptLevel};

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
    let config = Config::new(OptLevel::O2);
    let config = match case.variables.keys().find(|name| is_bare_matrix(case, name)).cloned() {
        Some(matrix) => config.exclude(move |name| name == matrix),
        None => config,
    };
    let (handle, mut optimizer) = msamp::initialize_with(&model.varmap, adam, config)?;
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

/// DeepSeek-V2's router and the projection of SigLIP's pooling are no Linear layers.
fn is_bare_matrix(case: &Case, name: &str) -> bool {
    let is_deepseek = case.config.get("topk_method").is_some();
    name.ends_with("in_proj_weight") || (is_deepseek && name.ends_with("mlp.gate.weight"))
}

fn is_buffer(name: &str) -> bool {
    name.contains("running_") || name.contains("encoder.embed_positions")
}
