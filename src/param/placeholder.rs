//! What a VarMap holds in place of a weight that is sharded over the ranks.

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Storage, Tensor, Var};

use crate::error::{Error, Result};

/// Half a byte of F4. safetensors cannot store that, so even `VarMap::save` fails before it writes,
/// where a missing or an old entry would give a wrong file in silence.
pub(crate) fn new() -> Result<Var> {
    let storage = Storage::Cpu(CpuStorage::F4(vec![0]));
    Ok(Var::from_tensor(&Tensor::from_storage(storage, 1, BackpropOp::none(), true))?)
}

pub(crate) fn refuse(name: &str, var: &Var) -> Result<()> {
    if var.dtype() == DType::F4 && var.dims() == [1] {
        return Err(Error::Sharded { name: name.to_owned() });
    }
    Ok(())
}
