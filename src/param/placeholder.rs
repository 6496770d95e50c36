//! What stands in for a weight that is not there: above all, in a VarMap, one that is sharded.

use candle_core::{DType, Tensor, Var};

use crate::backend::tensors::half_a_byte;
use crate::error::{Error, Result};

/// Even `VarMap::save` fails on this before it writes, where a missing or an old entry would give
/// a wrong file in silence.
pub(crate) fn new() -> Result<Var> {
    Ok(Var::from_tensor(&half_a_byte(true))?)
}

/// A tensor that fails every op.
pub(crate) fn unusable() -> Tensor {
    half_a_byte(false)
}

pub(crate) fn refuse(name: &str, var: &Var) -> Result<()> {
    if var.dtype() == DType::F4 && var.dims() == [1] {
        return Err(Error::Sharded { name: name.to_owned() });
    }
    Ok(())
}
