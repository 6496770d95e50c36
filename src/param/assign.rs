use candle_core::{Tensor, Var};

use super::{Slot, stream};
use crate::backend::tensors;
use crate::error::Result;

/// Writes `value` over a variable, converting its dtype and device.
pub(crate) fn assign(var: &Var, value: &Tensor) -> Result<()> {
    if var.elem_count() == 0 {
        return Ok(());
    }
    let value = tensors::converted(value, var.dtype())?.to_device(var.device())?;
    Slot::find(var).map_or(Ok(()), |slot| slot.note_write())?;
    var.set(&value)?;
    stream::note_values(Slot::id_of(var), var)
}
