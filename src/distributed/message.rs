//! Many tensors as one message. Both sides know every shape, so only the values travel.

use candle_core::{DType, Device, Tensor};

use crate::backend::Array;
use crate::backend::tensors::{from_bytes, to_bytes};
use crate::error::{Error, Result};
use crate::fp8::{Encoding, Grid};

pub(super) fn pack(tensors: &[Tensor], device: &Device) -> Result<Tensor> {
    let filled = tensors.iter().filter(|tensor| tensor.elem_count() > 0);
    let parts = filled.map(|tensor| Ok(to_bytes(tensor)?.to_device(device)?));
    Ok(match &parts.collect::<Result<Vec<_>>>()?[..] {
        [] => Tensor::zeros(0, DType::U8, device)?,
        parts => Tensor::cat(parts, 0)?,
    })
}

/// Matrices of equal width, one below the other.
pub(super) fn stacked(mut parts: Vec<Tensor>) -> Result<Tensor> {
    if parts.iter().any(|part| part.elem_count() > 0) {
        parts.retain(|part| part.elem_count() > 0);
        return Ok(Tensor::cat(&parts, 0)?);
    }
    let mut dims = parts[0].dims().to_vec();
    dims[0] = parts.iter().map(|part| part.dims()[0]).sum();
    Ok(Tensor::zeros(dims, parts[0].dtype(), parts[0].device())?)
}

/// What is left of one rank's message.
pub(super) struct Reader(pub Tensor);

impl Reader {
    pub fn tensor(&mut self, dtype: DType, dims: &[usize]) -> Result<Tensor> {
        let len = dims.iter().product::<usize>() * dtype.size_in_bytes();
        let rest = self.0.elem_count().checked_sub(len).ok_or_else(out_of_step)?;
        let bytes = self.0.narrow(0, 0, len)?;
        self.0 = self.0.narrow(0, len, rest)?;
        from_bytes(&bytes, dtype, dims)
    }

    /// What [`Array::parts`] gave for an array of this encoding and grid.
    pub fn parts(&mut self, encoding: Encoding, grid: Grid) -> Result<Vec<Tensor>> {
        Array::part_layouts(encoding, grid)
            .map(|(dtype, len)| self.tensor(dtype, &[grid.rows, len]))
            .collect()
    }

    pub fn array(&mut self, encoding: Encoding, grid: Grid) -> Result<Array> {
        Array::from_parts(encoding, grid, &self.parts(encoding, grid)?)
    }
}

pub(super) fn finish(readers: Vec<Reader>) -> Result<()> {
    readers.iter().all(|reader| reader.0.elem_count() == 0).then_some(()).ok_or_else(out_of_step)
}

pub(super) fn out_of_step() -> Error {
    Error::RanksDiffer { what: "the order of their steps, saves and loads".to_owned() }
}
