use std::ops::Range;

use candle_core::{DType, Device, Storage, Tensor};

use super::{Cuda, DeviceBlocks, DeviceRows, address, driver, output};
use crate::backend::tensors::{converted, untracked, with_bytes};
use crate::backend::{Array, Arrays, Held, SparseRows};
use crate::error::{Error, Result};
use crate::fp8::{Encoding, Grid};

impl From<DeviceBlocks> for Array {
    fn from(own: DeviceBlocks) -> Self {
        Self(Held::Cuda(own))
    }
}

/// The bytes of a contiguous tensor, as `len` values of `dtype`.
fn copied_as(source: &Tensor, dtype: DType, len: usize) -> Result<Storage> {
    let (device, had) = (source.device(), source.elem_count() * source.dtype().size_in_bytes());
    let (copy, wanted) = (driver::allocate(device, dtype, len)?, len * dtype.size_in_bytes());
    if had != wanted {
        return Err(Error::internal(format_args!(
            "an array has {} bytes, and not {}",
            had, wanted
        )));
    }
    // SAFETY: both hold `wanted` bytes.
    unsafe { driver::copy(device, address(source, device)?, driver::address(&copy)?, wanted) }?;
    Ok(copy)
}

impl Arrays for Cuda {
    fn zeros(&self, encoding: Encoding, grid: Grid, device: &Device) -> Result<Array> {
        DeviceBlocks::zeros(encoding, grid, device).map(Array::from)
    }

    fn encode(&self, tensor: &Tensor, encoding: Encoding) -> Result<Array> {
        DeviceBlocks::of(tensor)?.transcoded(encoding).map(Array::from)
    }

    fn transcode(&self, array: &Array, encoding: Encoding) -> Result<Array> {
        array.0.cuda()?.transcoded(encoding).map(Array::from)
    }

    fn split_array(&self, array: &Array, rows: Range<usize>) -> Result<Vec<Tensor>> {
        array.0.cuda()?.parts().map(|part| Ok(part.narrow(0, rows.start, rows.len())?)).collect()
    }

    fn join_array(&self, encoding: Encoding, grid: Grid, parts: &[Tensor]) -> Result<Array> {
        DeviceBlocks::from_parts(encoding, grid, parts).map(Array::from)
    }

    fn sum_rows(&self, indices: &Tensor, values: &Tensor, grid: Grid) -> Result<SparseRows> {
        Ok(SparseRows(Held::Cuda(DeviceRows::summing(indices, values, grid)?)))
    }

    fn split_rows(&self, rows: &SparseRows, _: Grid) -> Result<[Tensor; 2]> {
        Ok(rows.0.cuda()?.tensors())
    }

    fn reinterpret(&self, tensor: &Tensor, dtype: DType, dims: &[usize]) -> Result<Tensor> {
        let source = converted(tensor, tensor.dtype())?;
        Ok(untracked(copied_as(&source, dtype, dims.iter().product())?, dims))
    }

    fn copy_once(&self, tensor: &Tensor) -> Result<Option<Storage>> {
        let (dtype, len) = (tensor.dtype(), tensor.elem_count());
        let is_served = len > 0 && matches!(dtype, DType::F32 | DType::F16 | DType::BF16);
        is_served.then(|| copied_as(tensor, dtype, len)).transpose()
    }

    fn unread(&self, len: usize, device: &Device) -> Result<Storage> {
        driver::allocate(device, DType::F32, len)
    }

    fn has_empty_tensors(&self, device: &Device) -> bool {
        // Without a memory pool, the driver refuses to allocate no bytes.
        driver::has_memory_pool(device)
    }

    fn unusable(&self, device: &Device) -> Result<Storage> {
        driver::allocate(device, DType::F4, 1)
    }

    fn upload(&self, tensor: &Tensor, device: &Device) -> Result<Tensor> {
        let copy = output(device, tensor.dtype(), tensor.dims())?;
        let start = address(&copy, device)?;
        // SAFETY: the copy has as many bytes as the tensor.
        with_bytes(tensor, |bytes| unsafe { driver::upload(device, bytes, start) })??;
        Ok(copy)
    }

    fn narrow_to_f16(&self, tensor: &Tensor) -> Result<Tensor> {
        converted(&converted(tensor, DType::F32)?, DType::F16)
    }
}
