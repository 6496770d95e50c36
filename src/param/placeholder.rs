//! What stands in for a weight that is not there: above all, in a VarMap, one that is sharded.

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Storage, Tensor, Var};

use crate::error::{Error, Result};

/// Half a byte of F4. safetensors cannot store that, so even `VarMap::save` fails before it writes,
/// where a missing or an old entry would give a wrong file in silence.
pub(crate) fn new() -> Result<Var> {
    Ok(Var::from_tensor(&half_a_byte(true))?)
}

/// A tensor that fails every op.
pub(crate) fn unusable() -> Tensor {
    half_a_byte(false)
}

fn half_a_byte(is_variable: bool) -> Tensor {
    Tensor::from_storage(Storage::Cpu(CpuStorage::F4(vec![0])), 1, BackpropOp::none(), is_variable)
}

pub(crate) fn refuse(name: &str, var: &Var) -> Result<()> {
    if var.dtype() == DType::F4 && var.dims() == [1] {
        return Err(Error::Sharded { name: name.to_owned() });
    }
    Ok(())
}
