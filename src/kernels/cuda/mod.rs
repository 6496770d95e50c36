//! Launches the kernels of `cuda/kernels` on candle's device and stream.
//!
//! Only `driver` needs the `cuda` feature. Nothing here waits for the device. candle's stream
//! belongs to the calling thread, so none of this may run on rayon.

mod argument;
mod blocks;
mod cast;
#[cfg_attr(not(feature = "cuda"), path = "no_driver.rs")]
mod driver;
mod dropout;
mod gemm;
pub(crate) mod jobs;
#[cfg(feature = "nccl")]
mod nccl;
mod norm;
mod rope;
pub(crate) mod softmax;
mod sparse;
#[cfg(all(test, feature = "cuda"))]
mod tests;

use argument::{Argument, address};
pub(crate) use blocks::DeviceBlocks;
use candle_core::{DType, Device, Storage, Tensor};
pub(crate) use cast::{Cast, DeviceCodes, largest};
pub(crate) use dropout::masked;
pub(crate) use gemm::Gemm;
#[cfg(feature = "nccl")]
pub(crate) use nccl::Communicator;
pub(crate) use norm::{DeviceNorm, column_sums};
pub(crate) use rope::rotate;
pub(crate) use sparse::DeviceRows;

use super::blocks::Encoding;
use crate::error::{Error, Result};
use crate::host::{self, converted, untracked};

/// As in `run.cuh`.
const THREADS: usize = 256;
const WARP: usize = 32;
const RUN: usize = 16;

/// Runs `kernel` on at least `threads` threads.
///
/// # Safety
/// The arguments must have the kernel's types, and each buffer must cover what the sizes describe.
unsafe fn launch(
    device: &Device,
    kernel: &str,
    threads: usize,
    arguments: &[&dyn Argument],
) -> Result<()> {
    let words = argument::encode(device, arguments)?;
    match i32::try_from(threads.div_ceil(THREADS)) {
        Ok(0) => Ok(()),
        // SAFETY: the caller's condition.
        Ok(groups) => unsafe { driver::launch(device, kernel, groups as u32, &words) },
        Err(_) => Err(Error::invalid("the work of a kernel", threads, "under 2^39 threads")),
    }
}

/// A tensor for a kernel to fill. Until then its values are arbitrary.
fn output(device: &Device, dtype: DType, dims: &[usize]) -> Result<Tensor> {
    Ok(untracked(driver::allocate(device, dtype, dims.iter().product())?, dims))
}

/// A contiguous tensor of F32, F16 or BF16, seen as rows of its last dimension.
struct Floats {
    values: Tensor,
    encoding: Encoding,
    rows: usize,
    width: usize,
}

impl Floats {
    fn new(tensor: &Tensor) -> Result<Self> {
        let dtype = if tensor.dtype() == DType::F64 { DType::F32 } else { tensor.dtype() };
        let (&width, leading) = tensor.dims().split_last().unwrap_or((&1, &[]));
        Ok(Self {
            encoding: host::encoding(dtype)?,
            values: converted(tensor, dtype)?,
            rows: leading.iter().product(),
            width,
        })
    }

    /// The values of `other`, which must have this shape, in this dtype.
    fn alike(&self, other: &Tensor) -> Result<Tensor> {
        Ok(converted(other, self.values.dtype())?.reshape(self.values.shape())?)
    }

    fn allocate_alike(&self) -> Result<Storage> {
        driver::allocate(self.device(), self.values.dtype(), self.values.elem_count())
    }

    fn device(&self) -> &Device {
        self.values.device()
    }
}

/// `len` contiguous F32 values.
fn vector(tensor: &Tensor, len: usize) -> Result<Tensor> {
    Ok(converted(tensor, DType::F32)?.reshape(len)?)
}

/// A copy of a tensor's bytes, as `dims` values of `dtype`.
pub(crate) fn reinterpreted(tensor: &Tensor, dtype: DType, dims: &[usize]) -> Result<Tensor> {
    let (source, device) = (converted(tensor, tensor.dtype())?, tensor.device());
    let copy = output(device, dtype, dims)?;
    let [had, wanted] = [&source, &copy].map(|x| x.elem_count() * x.dtype().size_in_bytes());
    if had != wanted {
        return Err(Error::invalid("the number of bytes", had, wanted));
    }
    // SAFETY: both hold `wanted` bytes.
    unsafe { driver::copy(device, address(&source, device)?, address(&copy, device)?, wanted) }?;
    Ok(copy)
}
