use bytemuck::cast_slice;
use candle_core::Tensor;

use super::Held;
use super::array::checksum;
use super::cuda::DeviceRows;
use crate::error::Result;
use crate::fp8::Grid;
use crate::kernels::gradient::Rows;

/// A gradient that is zero but for some rows.
#[derive(Clone)]
pub(crate) struct SparseRows(pub(super) Held<Rows, DeviceRows>);

impl SparseRows {
    /// `values` has a row for each index. Repeated rows are summed in the order given, and those
    /// outside `grid` are passed over.
    pub fn summing(indices: &Tensor, values: &Tensor, grid: Grid) -> Result<Self> {
        super::of(values.device())?.sum_rows(indices, values, grid)
    }

    /// The I64 indices and F32 values of which [`Self::summing`] makes these rows again.
    pub fn tensors(&self, grid: Grid) -> Result<[Tensor; 2]> {
        self.0.backend()?.split_rows(self, grid)
    }

    /// The length of each of [`Self::tensors`].
    pub fn count(&self) -> usize {
        match &self.0 {
            Held::Cpu(rows) => rows.indices.len(),
            Held::Cuda(rows) => rows.tensors()[0].elem_count(),
        }
    }

    pub fn plus(&self, other: &Self, grid: Grid) -> Result<Self> {
        self.0.backend()?.add_rows(self, other, grid)
    }

    pub fn scaled(&self, factor: f64, grid: Grid) -> Result<Self> {
        let [indices, values] = self.tensors(grid)?;
        Self::summing(&indices, &(values * factor)?, grid)
    }

    /// `None` where reading the values would make the host wait.
    pub fn checksum(&self) -> Option<u32> {
        let rows = self.0.cpu().ok()?;
        Some(checksum([cast_slice(&rows.indices), cast_slice(&rows.values)]))
    }
}
