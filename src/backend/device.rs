//! How candle itself behaves on a device, whether or not that has a back end.

use candle_core::Device;

use crate::error::{Error, Result};
pub(crate) use crate::kernels::heap::{OWN_MAPPING, prepare as prepare_heap};
pub(crate) use crate::kernels::memory::can_map;
use crate::kernels::pool::{self, Pool};

/// Whether work is queued, so that reading a value makes the host wait for all before it.
pub(crate) fn is_queued(device: &Device) -> bool {
    !device.is_cpu()
}

/// The fewest values that a graph node can have. With none, its gradient costs a GPU no launch.
pub(crate) fn fewest_values(device: &Device) -> usize {
    usize::from(!super::of(device).is_ok_and(|backend| backend.has_empty_tensors(device)))
}

/// Whether running out of memory is an error that a program can outlive.
pub(crate) fn allocation_can_fail(device: &Device) -> bool {
    !device.is_cpu()
}

/// Fails if candle would get a tensor of `len` values wrong. On a GPU it counts them, and its threads,
/// in 32 bits.
pub(crate) fn require_indexable(device: &Device, len: usize) -> Result<()> {
    if device.is_cpu() || len <= (u32::MAX - 1023) as usize {
        return Ok(());
    }
    Err(Error::too_large(
        "the number of values in a tensor",
        len,
        "2^32 on a GPU. Use a smaller batch, or `linear_cross_entropy` in place of the logits",
    ))
}

/// Whether candle's convolutions take both 16-bit dtypes, and sum them in f32.
pub(crate) fn convolves_16_bits(device: &Device) -> bool {
    !device.is_cpu()
}

/// Runs candle's own products or convolutions. On the CPU they wait on rayon while they hold their
/// operands' locks, so they get a [`Pool`] where no other task can come between.
pub(crate) fn apart<R: Send>(device: &Device, work: impl FnOnce() -> R + Send) -> R {
    if device.is_cpu() { Pool::Layers.run(work) } else { work() }
}

/// [`apart`] for matrix products of at most `size` multiplications each, which candle keeps on one
/// thread if they are small.
pub(crate) fn product_apart<R: Send>(
    device: &Device,
    size: usize,
    work: impl FnOnce() -> R + Send,
) -> R {
    if size < gemm::get_threading_threshold() { work() } else { apart(device, work) }
}

/// Whether this thread would run the caller's other tasks while it waits.
pub(crate) fn is_shared_worker() -> bool {
    rayon::current_thread_index().is_some() && !pool::is_ours()
}

/// Runs a backward pass that also updates weights. On a rayon worker it moves to the optimizers' [`Pool`],
/// unless it `is_queued`: a queue belongs to the thread that made the graph.
pub(crate) fn among_steps<R: Send>(is_queued: bool, work: impl FnOnce() -> R + Send) -> R {
    if is_shared_worker() && !is_queued { Pool::Steps.run(work) } else { work() }
}
