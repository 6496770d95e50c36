//! One weight of a model, where a file holds it.

use std::sync::Arc;

use candle_core::{DType, IndexOp, Tensor};

use super::{Layout, TensorFile, check_layout};
use crate::error::Result;

#[derive(Clone)]
pub(crate) struct Stored {
    pub file: Arc<TensorFile>,
    pub key: String,
    /// The key of its F32 copy, which a checkpoint may have beside a 16-bit weight.
    pub master: Option<String>,
    pub dims: Vec<usize>,
    /// Rows that lie over those of the file, or after them, with the index of the first.
    pub new_rows: Option<(usize, Tensor)>,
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
        let weight = match &self.master {
            Some(master) => most_precise(&weight, &self.file.stored(master)?)?,
            None => weight,
        };
        let Some((first, rows)) = &self.new_rows else { return Ok(weight) };
        let end = weight.dim(0)?.min(first + rows.dim(0)?);
        let parts = [weight.i(..*first)?, rows.to_dtype(weight.dtype())?, weight.i(end..)?];
        let parts: Vec<_> = parts.into_iter().filter(|part| part.elem_count() > 0).collect();
        Ok(Tensor::cat(&parts, 0)?)
    }

    /// Fails unless it can be written over `target` with only rounding lost.
    pub fn check_assignable(&self, target: Layout) -> Result<()> {
        if self.new_rows.is_none() {
            return self.file.check_assignable(&self.key, target);
        }
        check_layout(&self.key, (&self.dims, self.dtype()?), target)?;
        self.file.check_assignable(&self.key, (&self.file.info(&self.key)?.shape, target.1))
    }

    pub fn read_as(&self, dtype: DType) -> Result<Tensor> {
        if self.master.is_none() && self.new_rows.is_none() {
            self.file.require_unchanged()?;
            return self.file.tensor(&self.key, dtype);
        }
        self.check_assignable((&self.dims, dtype))?;
        Ok(self.read()?.to_dtype(dtype)?)
    }
}

/// The F32 `master` wherever it still rounds to `weight`. Elsewhere the program has written to that.
pub(crate) fn most_precise(weight: &Tensor, master: &Tensor) -> Result<Tensor> {
    let is_current = master.to_dtype(weight.dtype())?.eq(weight)?;
    Ok(is_current.where_cond(master, &weight.to_dtype(master.dtype())?)?)
}
