//! The CUDA back end: it launches the kernels of `cuda/kernels` on candle's device and stream.
//!
//! Only `driver` needs the `cuda` feature. Nothing here waits for the device. candle's stream
//! belongs to the calling thread, so none of this may run on rayon.

mod argument;
mod arrays;
mod blocks;
mod cast;
#[cfg_attr(not(feature = "cuda"), path = "no_driver.rs")]
mod driver;
mod dropout;
mod gemm;
mod jobs;
#[cfg(feature = "nccl")]
mod nccl;
mod norm;
mod ops;
mod products;
mod rope;
mod softmax;
mod sparse;
mod steps;
#[cfg(all(test, feature = "cuda"))]
mod tests;

use argument::{Argument, address};
pub(super) use blocks::DeviceBlocks;
use candle_core::{DType, Device, Storage, Tensor};
pub(super) use cast::DeviceCodes;
#[cfg(feature = "nccl")]
pub(crate) use nccl::Communicator;
pub(super) use sparse::DeviceRows;

use super::Backend;
use crate::backend::tensors::{self, converted, untracked};
use crate::error::{Error, Result};
use crate::fp8::Encoding;

pub(super) struct Cuda;

impl Backend for Cuda {}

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
        let [rows, width] = tensors::matrix_dims(tensor);
        Ok(Self {
            encoding: tensors::encoding(dtype)?,
            values: converted(tensor, dtype)?,
            rows,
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
