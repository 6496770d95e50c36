//! What an export that is given no dtype must do to lose no training.

use std::sync::Arc;

use candle_core::{DType, Tensor, TensorId};

use crate::autograd::attached;
use crate::error::{Error, Result};

/// Says, for as long as it lives, that a 16-bit variable is only the rounding of an optimizer's F32 copy.
pub(crate) struct F32Copy;

impl F32Copy {
    pub fn of(variable: TensorId) -> Arc<Self> {
        let copy = Arc::new(Self);
        attached::set(variable, &copy);
        copy
    }
}

/// Fails for a variable that has an [`F32Copy`].
pub(crate) fn refuse_rounding(name: &str, var: &Tensor) -> Result<()> {
    if attached::find::<F32Copy>(var.id()).is_none() {
        return Ok(());
    }
    let reason = "is only the rounding of the optimizer's F32 copy: write that with \
                  `Fp8Model::export_gathered`, or the rounding with `export_as`";
    Err(Error::mismatch(name, reason))
}

/// The dtype in which to write a variable, from the one that it was built with. `variables` has each one's
/// dtype now, and as it was built. BF16 cannot hold an F16 master, so a model with one becomes F32.
pub(crate) fn lossless(
    mut variables: impl Iterator<Item = (DType, DType)>,
) -> Box<dyn Fn(DType) -> DType> {
    let is_widened = variables.any(|dtypes| dtypes == (DType::F16, DType::BF16));
    Box::new(move |built| if is_widened && built == DType::BF16 { DType::F32 } else { built })
}
