//! The calls into cudarc. `no_driver.rs` takes this module's place without the `cuda` feature.

mod cublaslt;

use candle_core::cuda::cudarc::driver::{DevicePtr, LaunchConfig, PushKernelArg, result};
use candle_core::cuda::{CudaStorageSlice as Slice, WrapErr};
use candle_core::{CudaStorage, DType, Device, Storage};
pub(super) use cublaslt::multiply;

use super::THREADS;
use super::argument::Word;
use crate::error::{Error, Result};

const PTX: &str = include_str!(concat!(env!("OUT_DIR"), "/kernels.ptx"));

/// candle finds a loaded module by its name alone.
const MODULE: &str = concat!("msamp-", env!("CARGO_PKG_VERSION"));

/// Declares the two functions that must know each dtype's slice.
macro_rules! slices {
    ($($dtype:ident)+) => {
        /// Memory whose values are arbitrary.
        pub(super) fn allocate(device: &Device, dtype: DType, len: usize) -> Result<Storage> {
            let device = device.as_cuda_device()?.clone();
            let slice = match dtype {
                // SAFETY: the host never refers to device memory, and any bits are a valid number.
                $(DType::$dtype => Slice::$dtype(unsafe { device.alloc(len) }?),)+
                other => return Err(Error::invalid("the dtype", other.as_str(), "a plain number")),
            };
            Ok(Storage::Cuda(CudaStorage { slice, device }))
        }

        /// All work on a device's tensors is on its one stream, so cudarc's events are not needed.
        pub(super) fn address(storage: &Storage) -> Result<u64> {
            match storage {
                $(Storage::Cuda(CudaStorage { slice: Slice::$dtype(slice), .. }) => {
                    Ok(slice.device_ptr(slice.stream()).0)
                })+
                _ => Err(Error::invalid("the dtype", storage.dtype().as_str(), "a plain number")),
            }
        }
    };
}
slices!(U8 U32 I16 I32 I64 F16 BF16 F32 F64);

/// The compute capability, as in `sm_89`.
pub(super) fn architecture(device: &Device) -> Result<i32> {
    let (major, minor) =
        device.as_cuda_device()?.cuda_stream().context().compute_capability().w()?;
    Ok(10 * major + minor)
}

/// # Safety
/// As for [`super::launch`].
pub(super) unsafe fn launch(
    device: &Device,
    kernel: &str,
    groups: u32,
    words: &[Word],
) -> Result<()> {
    let function = device.as_cuda_device()?.get_or_load_custom_func(kernel, MODULE, PTX)?;
    let mut builder = function.builder();
    for word in words {
        builder.arg(&word.bits);
    }
    let (grid_dim, block_dim) = ((groups, 1, 1), (THREADS as u32, 1, 1));
    // SAFETY: the caller's condition.
    unsafe { builder.launch(LaunchConfig { grid_dim, block_dim, shared_mem_bytes: 0 }) }.w()?;
    Ok(())
}

/// # Safety
/// Both addresses must have `len` bytes on `device`.
pub(super) unsafe fn copy(device: &Device, from: u64, to: u64, len: usize) -> Result<()> {
    let stream = device.as_cuda_device()?.cuda_stream();
    stream.context().bind_to_thread().w()?;
    if len > 0 {
        // SAFETY: the caller's condition.
        unsafe { result::memcpy_dtod_async(to, from, len, stream.cu_stream()) }.w()?;
    }
    Ok(())
}
