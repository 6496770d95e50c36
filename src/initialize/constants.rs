//! What `initialize` does to a model's constant weights, which are not in its VarMap.

use std::sync::Arc;

use candle_nn::VarMap;

use super::Config;
use crate::backend;
use crate::error::{Error, Result};
use crate::fp8::Recipe;
use crate::param::{Fp8Mode, Slot};
use crate::weights::Base;

/// The slots of the model's constants, and those under its adapters.
pub(super) fn of(varmap: &VarMap) -> Vec<Arc<Slot>> {
    let constants =
        Base::from(varmap).constants.into_values().flatten().filter_map(|part| part.slot);
    let adapted =
        varmap.all_vars().into_iter().filter_map(|var| Slot::find(&var)?.adapts()?.base.upgrade());
    constants.chain(adapted).collect()
}

/// The mode of each constant that is held in a format. With no recipe chosen, it is the fastest, because a cast to
/// FP8 would cost a processor both time and accuracy.
pub(super) fn modes(
    constants: Vec<Arc<Slot>>,
    config: &Config,
) -> Result<Vec<(Arc<Slot>, Fp8Mode)>> {
    let is_open = |slot: &Arc<Slot>| {
        let is_settled = config.recipe.is_none() && slot.mode().is_some_and(|mode| mode.is_chosen);
        slot.follows_initialize() && !config.f32_baseline && !is_settled
    };
    let with_mode = |slot: Arc<Slot>| {
        let mut mode = config.mode();
        if config.recipe.is_none() && !config.exact_gemm && !config.fast_accumulation {
            mode.recipe = Recipe::fastest_on(&slot.device)?;
        }
        backend::of(&slot.device)?.gemm_name(&slot.device, mode.forward_arithmetic())?;
        Ok((slot, mode))
    };
    constants.into_iter().filter(is_open).map(with_mode).collect()
}

/// A constant in FP8 was cast when its layer was built, so it cannot take `recipe` now.
pub(super) fn require_recipe(constants: &[Arc<Slot>], recipe: Recipe) -> Result<()> {
    if constants.iter().any(|slot| slot.is_constant_without(recipe)) {
        let reason = "they are cast already, so build them in `frozen_as_fp8_with`";
        return Err(Error::conflict(
            format_args!("the {recipe} recipe"),
            "layers from `frozen_as_fp8`",
            reason,
        ));
    }
    Ok(())
}
