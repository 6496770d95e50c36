//! A tensor as its bytes and back, without leaving its device.

use candle_core::{DType, Device, Tensor};

use crate::error::Result;
use crate::host;
use crate::kernels::cuda;

pub(super) fn on_host(bytes: &[u8], dtype: DType, dims: &[usize]) -> Result<Tensor> {
    if bytes.is_empty() {
        return Ok(Tensor::zeros(dims, dtype, &Device::Cpu)?);
    }
    Ok(Tensor::from_raw_buffer(bytes, dtype, dims, &Device::Cpu)?)
}

/// A vector of U8.
pub(crate) fn to_bytes(tensor: &Tensor) -> Result<Tensor> {
    from_bytes(tensor, DType::U8, &[tensor.elem_count() * tensor.dtype().size_in_bytes()])
}

/// The same bytes, as `dims` values of `dtype`.
pub(crate) fn from_bytes(tensor: &Tensor, dtype: DType, dims: &[usize]) -> Result<Tensor> {
    match tensor.device() {
        _ if tensor.dtype() == dtype => Ok(tensor.detach().reshape(dims)?),
        Device::Cpu => host::with_bytes(tensor, |bytes| on_host(bytes, dtype, dims))?,
        _ => cuda::reinterpreted(tensor, dtype, dims),
    }
}
