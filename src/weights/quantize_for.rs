//! Training a model for the format that it will be stored in.

use super::{Base, Site};
use crate::error::{Error, Result};
use crate::fp8::WeightFormat::{self, Q4_0, Q5_0, Q6K, Q8_0};
use crate::nn::adapter::Change;
use crate::param::Role;

const SETTING: &str = "`quantize_for`";

/// Has a model train through the rounding of its weights, so that it loses less when it is stored so.
///
/// `format` is given the name of each Linear weight and embedding table, and returns Q4_0, Q5_0, Q6_K or Q8_0, or
/// `None` to leave it. A tied head is `lm_head.weight`. For a language model, call
/// [`Decoder::quantize_for`](crate::models::Decoder::quantize_for) instead.
///
/// From then on, each forward rounds those weights, with any [adapters](crate::Adapters) merged in first, and backward
/// passes the gradient straight through. Every export has the rounded values, and a checkpoint has the unrounded
/// ones. Call it after attaching the adapters, and before or after [`initialize`](crate::initialize).
///
/// ```
/// # use candle_core::{DType, Device};
/// # let varmap = msamp::nn::VarMap::new();
/// # let model = msamp::nn::linear(32, 8, msamp::nn::seeded_var_builder(&varmap, 0, DType::F32, &Device::Cpu))?;
/// msamp::quantize_for(&varmap, |_| Some(msamp::WeightFormat::Q4_0))?;
/// let (_, optimizer) = msamp::initialize(&varmap, None, msamp::OptLevel::O2)?;
/// # Ok::<(), msamp::Error>(())
/// ```
///
/// # Errors
/// Rows that a format cannot divide, DoRA or dropout in an adapter, a weight that is sharded, and a constant that is
/// held with less precision than its file has. A failed call changes nothing.
pub fn quantize_for(
    base: impl Into<Base>,
    format: impl Fn(&str) -> Option<WeightFormat>,
) -> Result<()> {
    let sites = base.into().sites();
    let matrices = sites.iter().filter(|site| {
        (site.is(Role::Linear) || site.is(Role::Table))
            && !site.slots().any(|slot| slot.is_adapter())
    });
    // The copy of a module that trains whole goes by the name of that module.
    let matrices: Vec<_> =
        matrices.filter(|site| !super::adapters::peft::is_adapter_variable(&site.name)).collect();
    let chosen: Vec<_> =
        matrices.iter().filter_map(|&site| Some((site, format(&site.name)?))).collect();
    if chosen.is_empty() {
        return Err(Error::no_match(SETTING, matrices.iter().map(|site| &site.name)));
    }
    chosen.iter().try_for_each(|&(site, format)| check(site, format))?;
    for (site, format) in chosen {
        let copy = site.part().trained_copy(site.role).and_then(|copy| copy.slot);
        site.slots()
            .chain(&copy)
            .zip(site.role.into_iter().cycle())
            .for_each(|(slot, role)| slot.quantize_for(role, format));
    }
    Ok(())
}

fn check(site: &Site, format: WeightFormat) -> Result<()> {
    let (part, name) = (site.part(), &site.name);
    if ![Q4_0, Q5_0, Q6K, Q8_0].contains(&format) {
        return Err(Error::invalid(
            format_args!("the format to train `{name}` for"),
            format,
            "Q4_0, Q5_0, Q6_K or Q8_0",
        ));
    }
    if part.dims.contains(&0) || !part.dims[1].is_multiple_of(format.block_len()) {
        let reason = format_args!(
            "has rows of {}, but {format} needs a multiple of {}",
            part.dims[1],
            format.block_len()
        );
        return Err(Error::mismatch(name, reason));
    }
    if site.slots().any(|slot| slot.is_sharded()) {
        return Err(Error::conflict(SETTING, "sharding", "no rank has a whole weight to round"));
    }
    if !part.is_held_exactly()? {
        let reason = "an export would round other values than training does. Hold it in the format of its file";
        return Err(Error::conflict(
            SETTING,
            format_args!("`{name}`, which is held rounded"),
            reason,
        ));
    }
    match part.adapter(site.role).as_deref().map(|adapter| &adapter.change) {
        Some(Change::LowRank(low_rank))
            if low_rank.magnitude.is_some() || low_rank.drop_p > 0.0 =>
        {
            Err(Error::conflict(
                SETTING,
                "DoRA or an adapter's dropout",
                "each adapter is merged before its weight is rounded",
            ))
        }
        _ => Ok(()),
    }
}
