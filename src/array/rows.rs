use candle_core::{DType, Device, Tensor};

use super::on_another_device;
use crate::error::Result;
use crate::host;
use crate::kernels::blocks::Grid;
use crate::kernels::cuda::DeviceRows;
use crate::kernels::gradient::Rows;

/// A gradient that is zero but for some rows.
#[derive(Clone)]
pub(crate) enum SparseRows {
    Host(Rows),
    Cuda(DeviceRows),
}

impl SparseRows {
    /// `values` has a row for each index. Repeated rows are summed in the order given, and those
    /// outside `grid` are passed over.
    pub fn summing(indices: &Tensor, values: &Tensor, grid: Grid) -> Result<Self> {
        if !values.device().is_cpu() {
            return DeviceRows::summing(indices, values, grid).map(Self::Cuda);
        }
        let indices = indices.flatten_all()?.to_dtype(DType::I64)?.to_vec1::<i64>()?;
        host::with_f32([values], |[values]| {
            let rows =
                indices.iter().map(|&index| index as usize).zip(values.chunks(grid.cols.max(1)));
            Self::Host(Rows::summing(rows.filter(|&(index, _)| index < grid.rows)))
        })
    }

    /// The I64 indices and F32 values of which [`Self::summing`] makes these rows again.
    pub fn tensors(&self, grid: Grid) -> Result<[Tensor; 2]> {
        Ok(match self {
            Self::Cuda(rows) => rows.tensors(),
            Self::Host(Rows { indices, values }) => [
                Tensor::from_iter(indices.iter().map(|&index| index as i64), &Device::Cpu)?,
                Tensor::from_slice(values, (indices.len(), grid.cols), &Device::Cpu)?,
            ],
        })
    }

    /// The length of each of [`Self::tensors`].
    pub fn count(&self) -> usize {
        match self {
            Self::Host(rows) => rows.indices.len(),
            Self::Cuda(rows) => rows.tensors()[0].elem_count(),
        }
    }

    pub fn plus(&self, other: &Self, grid: Grid) -> Result<Self> {
        if let (Self::Host(a), Self::Host(b)) = (self, other) {
            return Ok(Self::Host(Rows::summing(a.iter().chain(b.iter()))));
        }
        let (a, b) = (self.tensors(grid)?, other.tensors(grid)?);
        Self::summing(&Tensor::cat(&[&a[0], &b[0]], 0)?, &Tensor::cat(&[&a[1], &b[1]], 0)?, grid)
    }

    pub fn host(&self) -> Result<&Rows> {
        if let Self::Host(rows) = self { Ok(rows) } else { Err(on_another_device()) }
    }

    pub fn cuda(&self) -> Result<DeviceRows> {
        if let Self::Cuda(rows) = self { Ok(rows.clone()) } else { Err(on_another_device()) }
    }
}
