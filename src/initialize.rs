//! The one call: walk the VarMap, convert the layers, map the optimizer.

mod config;
mod constants;
mod fp8_model;
mod layer_sizes;
mod models;
mod optimizers;
mod plan;
mod report;

pub use config::Config;
pub use fp8_model::Fp8Model;
pub use models::Model;
pub use optimizers::IntoLowBit;
pub use report::{LeftReason, Report};

use crate::error::{Error, Result};
use crate::fp8::OptLevel;
use crate::fp8::Recipe;
use plan::Plan;

/// Converts a model's `Linear` layers to FP8, and its optimizer to the low-bit form.
///
/// | `model` | comes back as |
/// |---|---|
/// | `&VarMap` | an [`Fp8Model`](crate::Fp8Model); the layers switch in place |
/// | `candle_nn::Linear`, [`nn::Linear`](crate::nn::Linear) | an [`Fp8Linear`](crate::nn::Fp8Linear) |
///
/// | `optimizer` | comes back as |
/// |---|---|
/// | `candle_nn::AdamW`, [`AdamW`](crate::optim::AdamW), `None` | [`LbAdamW`](crate::optim::LbAdamW) |
/// | [`Adam`](crate::optim::Adam) | [`LbAdam`](crate::optim::LbAdam) |
/// | [`FusedAdam`](crate::optim::FusedAdam) | [`DsAdam`](crate::optim::DsAdam) |
///
/// `None` stands for the default AdamW over all variables. Only layers that the optimizer owns are
/// converted, and a further call may convert others. Each one's VarMap entry becomes an F16 master
/// weight, so `VarMap::save` still writes the trained values. The variable that it replaces loses its
/// values: reading or writing that one is an error, but `grads.get` still takes it as a key.
///
/// The first call for a GPU runs its [`self_check`](crate::self_check()).
///
/// # Errors
/// O0, SGD, a model without a convertible layer, a layer that is already converted, and a GPU that
/// fails its self-check are [`Error`]s. A failed call leaves the model as it was.
pub fn initialize<M: Model, O: IntoLowBit>(
    model: M,
    optimizer: O,
    level: OptLevel,
) -> Result<(M::Output, O::Output)> {
    initialize_with(model, optimizer, Config::new(level))
}

/// [`initialize`] with options.
pub fn initialize_with<M: Model, O: IntoLowBit>(
    model: M,
    optimizer: O,
    config: Config,
) -> Result<(M::Output, O::Output)> {
    if config.level == OptLevel::O0 {
        return Err(Error::UnsupportedOptLevel { level: config.level });
    }
    let config = if config.f32_baseline { config.into_baseline() } else { config };
    if config.exact_gemm && config.recipe == Some(Recipe::Int8) {
        return Err(Error::conflict(
            "`exact_gemm`",
            "the int8 recipe",
            "its sums are exact already",
        ));
    }
    if config.fast_accumulation && (config.exact_gemm || config.recipe == Some(Recipe::Int8)) {
        return Err(Error::conflict(
            "`fast_accumulation`",
            "`exact_gemm` or the int8 recipe",
            "those use no FP8 tensor cores",
        ));
    }
    let (varmap, layer) = model.open()?;
    let config = Config { is_one_layer: layer.is_some(), ..config };
    let mut optimizer = optimizer.into_engine(&varmap)?;
    optimizer.name_variables(&varmap)?;
    let change = |options: &mut _| config.option_changes.iter().for_each(|change| change(options));
    optimizer.preset_at(config.level, change)?;
    let plan = Plan::new(&varmap, &optimizer, &config)?;
    let report = plan.carry_out(&varmap, &mut optimizer, &config)?;
    Ok((M::close(varmap, layer, report)?, O::from_engine(optimizer)))
}
