use candle_core::{DType, Tensor, Var};

use super::{Slot, stream};
use crate::backend::{range, tensors};
use crate::error::{Result, warn};

/// Writes `value` over the variable `name`, converting its dtype and device.
pub(crate) fn assign(name: &str, var: &Var, value: &Tensor) -> Result<()> {
    if var.elem_count() == 0 {
        return Ok(());
    }
    let slot = Slot::find(var);
    let is_master = var.dtype() == DType::F16
        && slot.as_ref().is_some_and(|slot| slot.fp8().is_some() || slot.is_narrowed());
    if is_master && range::vanishes_in_f16(value)? {
        warn(format_args!(
            "the values for `{name}` are too small for its F16 master, and are mostly lost: load \
             them before `initialize`, or set `Config::f32_master`"
        ));
    }
    var.set(&tensors::converted(value, var.dtype())?.to_device(var.device())?)?;
    stream::note_values(slot.map_or(var.id(), |slot| slot.id), var)
}
