//! Tensors that keep their id, shape and dtype, but whose values cannot be read.

use candle_core::{CpuStorage, Storage, StorageRef, Tensor};

use super::tensors::copied_storage;
use crate::error::{Error, Result};

/// Gives `tensor` and all its views other memory, which candle's ops go by instead of its dtype.
pub(crate) fn replace_storage(tensor: &Tensor, storage: Storage) {
    let lock = StorageRef::rwlock(&tensor.storage_and_layout().0);
    let _freed_after_the_lock = std::mem::replace(&mut *lock.write(), storage);
}

/// Frees the values of `tensor`. candle's ops then fail on it, and so does `Var::set`.
///
/// candle does copy between two such tensors if their storage is of one type, and panics. So that type
/// follows `round`, and the type of round 0 does not come again.
pub(crate) fn empty(tensor: &Tensor, round: u64) -> Result<()> {
    let storage = match round.checked_sub(1).map(|round| round % 3) {
        _ if !tensor.device().is_cpu() => super::of(tensor.device())?.unusable(tensor.device())?,
        None => Storage::Cpu(CpuStorage::F4(Vec::new())),
        Some(0) => Storage::Cpu(CpuStorage::F6E2M3(Vec::new())),
        Some(1) => Storage::Cpu(CpuStorage::F6E3M2(Vec::new())),
        Some(_) => Storage::Cpu(CpuStorage::F8E8M0(Vec::new())),
    };
    replace_storage(tensor, storage);
    Ok(())
}

/// Gives an [emptied](empty) tensor a copy of `values`, which have its shape and dtype.
pub(crate) fn fill(tensor: &Tensor, values: &Tensor) -> Result<()> {
    replace_storage(tensor, copied_storage(values)?);
    Ok(())
}

/// Fails unless `stored`, the dtype of the storage of `tensor`, is its own.
pub(super) fn require_values(tensor: &Tensor, stored: candle_core::DType) -> Result<()> {
    if stored == tensor.dtype() {
        return Ok(());
    }
    Err(Error::StaleVariable { name: format!("the weight of {:?}", tensor.shape()) })
}
