//! One weight of a model, where a file holds it.

use std::sync::Arc;

use candle_core::{DType, Tensor};

use super::{Layout, TensorFile};
use crate::error::Result;

#[derive(Clone)]
pub(crate) struct Stored {
    pub file: Arc<TensorFile>,
    pub key: String,
    /// The key of its F32 copy, which a checkpoint may have beside a 16-bit weight.
    pub master: Option<String>,
    pub dims: Vec<usize>,
}

impl Stored {
    /// That of [`Self::read`].
    pub fn dtype(&self) -> Result<DType> {
        self.file.dtype(self.master.as_ref().unwrap_or(&self.key))
    }

    /// Its exact values, on the host.
    pub fn read(&self) -> Result<Tensor> {
        self.file.require_unchanged()?;
        let weight = self.file.stored(&self.key)?;
        self.master
            .as_ref()
            .map_or(Ok(weight.clone()), |master| most_precise(&weight, &self.file.stored(master)?))
    }

    /// Fails unless it can be written over `target` with only rounding lost.
    pub fn check_assignable(&self, target: Layout) -> Result<()> {
        self.file.check_assignable(&self.key, target)
    }

    pub fn read_as(&self, dtype: DType) -> Result<Tensor> {
        match self.master {
            Some(_) => self
                .check_assignable((&self.dims, dtype))
                .and_then(|()| Ok(self.read()?.to_dtype(dtype)?)),
            None => self.file.require_unchanged().and_then(|()| self.file.tensor(&self.key, dtype)),
        }
    }
}

/// The F32 `master` wherever it still rounds to `weight`. Elsewhere the program has written to that.
pub(crate) fn most_precise(weight: &Tensor, master: &Tensor) -> Result<Tensor> {
    let is_current = master.to_dtype(weight.dtype())?.eq(weight)?;
    Ok(is_current.where_cond(master, &weight.to_dtype(master.dtype())?)?)
}
