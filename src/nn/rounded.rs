//! Training through a weight's rounding. Forward multiplies by the rounded weight, with any adapter merged in
//! first, and backward passes its gradient straight through to the variables behind it.

use std::sync::Arc;

use candle_core::Tensor;

use super::Linear;
use super::adapter::Adapter;
use crate::autograd::graph;
use crate::backend::{Fit, HOST, Quantized, Weight};
use crate::error::Result;
use crate::fp8::WeightFormat;
use crate::param::{Role, Slot};

/// The one rounding that both training and an export make. It is computed on the host, whatever the device.
pub(crate) fn round(
    base: &Tensor,
    adapter: Option<Arc<Adapter>>,
    format: WeightFormat,
) -> Result<Quantized> {
    let on_host = |layer: &Linear| Ok(layer.master()?.to_device(&HOST)?);
    let merged = adapter.map(|adapter| adapter.merged(base, on_host)).transpose()?;
    Quantized::encode(merged.as_ref().unwrap_or(base), format, Fit::Repeatable)
}

/// What a forward that starts now multiplies by, or looks up.
pub(super) fn weight_in_use(slot: &Slot, role: Role) -> Result<Weight> {
    let Some(format) = slot.target_in_use(role) else { return Ok(slot.weight()) };
    let make =
        || round(&slot.values()?, Adapter::in_use(slot, role), format)?.to_device(&slot.device);
    slot.rounded(role, make).map(Weight::from)
}

/// The values of `rounded`, with the gradients of both it and `smooth`.
pub(super) fn straight_through(rounded: Tensor, smooth: &Tensor) -> Result<Tensor> {
    if !graph::tracks(smooth) {
        return Ok(rounded);
    }
    Ok((rounded + (smooth - smooth.detach())?)?)
}
