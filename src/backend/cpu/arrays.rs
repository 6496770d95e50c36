use std::ops::Range;

use bytemuck::cast_slice;
use candle_core::{DType, Device, Tensor};
use half::f16;
use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;

use super::Cpu;
use super::slices::{self, Locked};
use crate::backend::tensors::untracked;
use crate::backend::{Array, Arrays, HOST, Held, SparseRows};
use crate::error::Result;
use crate::fp8::{Encoding, Grid};
use crate::kernels::blocks::Blocks;
use crate::kernels::gradient::Rows;
use crate::kernels::memory;
use crate::kernels::parallel::TASK_ELEMENTS;

impl Arrays for Cpu {
    fn zeros(&self, encoding: Encoding, grid: Grid, _: &Device) -> Result<Array> {
        Ok(Array(Held::Cpu(Blocks::zeros(encoding, grid))))
    }

    fn encode(&self, tensor: &Tensor, encoding: Encoding) -> Result<Array> {
        let (values, grid) = (tensor.detach().contiguous()?, Grid::of(tensor.dims()));
        let blocks = Blocks::transcoded(self.isa, Locked::new(&values)?.blocks(), grid, encoding);
        Ok(Array(Held::Cpu(blocks)))
    }

    fn transcode(&self, array: &Array, encoding: Encoding) -> Result<Array> {
        let own = array.0.cpu()?;
        Ok(Array(Held::Cpu(Blocks::transcoded(self.isa, own.as_ref(), own.grid, encoding))))
    }

    fn decode(&self, array: &Array, dims: &[usize]) -> Result<Tensor> {
        Ok(Tensor::from_vec(array.0.cpu()?.decoded(self.isa), dims, &HOST)?)
    }

    fn split_array(&self, array: &Array, rows: Range<usize>) -> Result<Vec<Tensor>> {
        let own = array.0.cpu()?;
        let stored = [own.as_ref().bytes, cast_slice(own.as_ref().scales)];
        let mut parts = Vec::new();
        for ((dtype, len), bytes) in Array::part_layouts(own.encoding, own.grid).zip(stored) {
            let stride = len * dtype.size_in_bytes();
            let bytes = &bytes[rows.start * stride..rows.end * stride];
            parts.push(slices::from_bytes(bytes, dtype, &[rows.len(), len])?);
        }
        Ok(parts)
    }

    fn join_array(&self, encoding: Encoding, grid: Grid, parts: &[Tensor]) -> Result<Array> {
        Array::filled(encoding, grid, &HOST, |stored| {
            for (target, part) in [stored.values, stored.scales].into_iter().zip(parts) {
                slices::with_bytes(part, |bytes| target.copy_from_slice(bytes))?;
            }
            Ok(())
        })
    }

    fn sum_rows(&self, indices: &Tensor, values: &Tensor, grid: Grid) -> Result<SparseRows> {
        let indices = indices.flatten_all()?.to_dtype(DType::I64)?.to_vec1::<i64>()?;
        slices::with_f32([values], |[values]| {
            let rows =
                indices.iter().map(|&index| index as usize).zip(values.chunks(grid.cols.max(1)));
            SparseRows(Held::Cpu(Rows::summing(rows.filter(|&(index, _)| index < grid.rows))))
        })
    }

    fn split_rows(&self, rows: &SparseRows, grid: Grid) -> Result<[Tensor; 2]> {
        let Rows { indices, values } = rows.0.cpu()?;
        Ok([
            Tensor::from_iter(indices.iter().map(|&index| index as i64), &HOST)?,
            Tensor::from_slice(values, (indices.len(), grid.cols), &HOST)?,
        ])
    }

    fn add_rows(&self, a: &SparseRows, b: &SparseRows, _: Grid) -> Result<SparseRows> {
        Ok(SparseRows(Held::Cpu(Rows::summing(a.0.cpu()?.iter().chain(b.0.cpu()?.iter())))))
    }

    fn reinterpret(&self, tensor: &Tensor, dtype: DType, dims: &[usize]) -> Result<Tensor> {
        slices::with_bytes(tensor, |bytes| slices::from_bytes(bytes, dtype, dims))?
    }

    fn exactly_in_16_bits(&self, weight: &Tensor) -> Result<Option<Tensor>> {
        let in_bf16 =
            |[part]: [&[f32]; 1]| part.iter().fold(0, |bits, x| bits | x.to_bits()) << 16 == 0;
        let in_f16 = |[part]: [&[f32]; 1]| Vec::<f16>::from_f32_slice(part).to_f32_vec() == part;
        let dtype = if slices::holds_in_each_part([weight], in_bf16)? {
            DType::BF16
        } else if slices::holds_in_each_part([weight], in_f16)? {
            DType::F16
        } else {
            return Ok(None);
        };
        let values = slices::with_f32([weight], |[values]| slices::narrowed(values, dtype))?;
        Ok(Some(untracked(values, weight.dims())))
    }

    fn narrow_to_f16(&self, tensor: &Tensor) -> Result<Tensor> {
        let [narrowed] = slices::with_f32([tensor], |[values]| {
            memory::generate(values.len(), TASK_ELEMENTS, |range, [part]: [&mut [f16]; 1]| {
                part.convert_from_f32_slice(&values[range]);
            })
        })?;
        Ok(Tensor::from_vec(narrowed, tensor.dims(), &HOST)?)
    }
}
