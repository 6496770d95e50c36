//! Between candle's CPU tensors and the kernels' slices.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::{cast_slice, cast_slice_mut};
use candle_core::backend::BackendStorage;
use candle_core::{
    CpuStorage, CustomOp1, DType, InplaceOp1, Layout, Shape, Storage, StorageRef, Tensor,
};
use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use half::{bf16, f16};

use super::HostFactor;
use crate::backend::hollow::require_values;
use crate::backend::tensors::{encoding, untracked};
use crate::backend::{HOST, unsupported_device};
use crate::error::{Error, Result};
use crate::fp8::Encoding;
use crate::kernels::blocks::{BlocksMut, BlocksRef, Span};
use crate::kernels::cast::Elements;
use crate::kernels::floats::{Floats, Width};
use crate::kernels::parallel::{self, TASK_ELEMENTS};
use crate::kernels::simd::Isa;
use crate::kernels::{memory, pool};
use crate::sync;

/// Calls `read` with the bytes of a CPU tensor's values, in row-major order.
pub(in crate::backend) fn with_bytes<R>(
    tensor: &Tensor,
    read: impl FnOnce(&[u8]) -> R,
) -> Result<R> {
    let tensor = tensor.detach().contiguous()?;
    let (storage, layout) = tensor.storage_and_layout();
    require_values(&tensor, storage.dtype())?;
    if let Storage::Cpu(CpuStorage::U8(bytes)) = &*storage {
        return Ok(read(&bytes[contiguous_range(layout)?]));
    }
    drop(storage);
    Ok(read(&safetensors::View::data(&tensor)))
}

/// A read lock on the values of a contiguous CPU tensor. It queues behind a writer, so a variable
/// that is read beside other tensors needs [`with_blocks`].
pub(in crate::backend) struct Locked<'a> {
    storage: StorageRef<'a>,
    range: Range<usize>,
}

impl<'a> Locked<'a> {
    pub fn new(tensor: &'a Tensor) -> Result<Self> {
        require_cpu_floats(tensor)?;
        let (storage, layout) = tensor.storage_and_layout();
        require_values(tensor, storage.dtype())?;
        Ok(Self { storage, range: contiguous_range(layout)? })
    }

    pub fn blocks(&self) -> BlocksRef<'_> {
        let Storage::Cpu(storage) = &*self.storage else {
            unreachable!("`new` checked the device");
        };
        blocks_of(storage, self.range.clone())
    }
}

fn require_cpu_floats(tensor: &Tensor) -> Result<()> {
    encoding(tensor.dtype())?;
    if tensor.device().is_cpu() {
        Ok(())
    } else {
        Err(unsupported_device("a tensor", tensor.device()))
    }
}

fn blocks_of(storage: &CpuStorage, range: Range<usize>) -> BlocksRef<'_> {
    let (encoding, bytes) = match storage {
        CpuStorage::F64(values) => (Encoding::F64, cast_slice(&values[range])),
        CpuStorage::F32(values) => (Encoding::F32, cast_slice(&values[range])),
        CpuStorage::F16(values) => (Encoding::F16, cast_slice(&values[range])),
        CpuStorage::BF16(values) => (Encoding::Bf16, cast_slice(&values[range])),
        _ => unreachable!("the caller checked the dtype"),
    };
    Span::new(encoding, bytes, &[])
}

/// Calls `read` with the values of a contiguous CPU tensor. Calls can nest while another thread
/// steps: only a thread's first lock queues behind a writer, which is enough to give that its turn.
/// The others are the kind that candle's own ops take.
fn with_blocks<R>(tensor: &Tensor, read: impl FnOnce(BlocksRef) -> R) -> Result<R> {
    struct Read<'a, F, R>(Cell<Option<F>>, Cell<Option<R>>, &'a Tensor);

    impl<F: FnOnce(BlocksRef) -> R, R> CustomOp1 for Read<'_, F, R> {
        fn name(&self) -> &'static str {
            "msamp-read"
        }

        fn cpu_fwd(
            &self,
            storage: &CpuStorage,
            layout: &Layout,
        ) -> candle_core::Result<(CpuStorage, Shape)> {
            require_values(self.2, storage.dtype())?;
            let blocks = blocks_of(storage, contiguous_range(layout)?);
            self.1.set(self.0.take().map(|read| read(blocks)));
            Ok((CpuStorage::U8(Vec::new()), 0.into()))
        }
    }

    thread_local! {
        static IS_READING: Cell<bool> = const { Cell::new(false) };
    }
    // One of our pools' threads may be in the middle of an op of candle's.
    if !IS_READING.get() && !pool::is_ours() {
        let locked = Locked::new(tensor)?;
        return Ok(sync::with(&IS_READING, true, || read(locked.blocks())));
    }
    require_cpu_floats(tensor)?;
    let op = Read(Cell::new(Some(read)), Cell::new(None), tensor);
    tensor.apply_op1_no_bwd(&op)?;
    op.1.take().ok_or_else(|| unsupported_device("a tensor", tensor.device()))
}

fn contiguous_range(layout: &Layout) -> Result<Range<usize>> {
    match layout.contiguous_offsets() {
        _ if layout.shape().elem_count() == 0 => Ok(0..0),
        Some((start, end)) => Ok(start..end),
        None => Err(candle_core::Error::RequiresContiguous { op: "msamp" }.into()),
    }
}

/// Starts loading what describes `tensors`. Each is a chain of pointers, and following the chains
/// side by side overlaps the cache misses that are most of a small tensor's step.
pub(in crate::backend) fn prefetch<'a>(tensors: impl Iterator<Item = &'a Tensor> + Clone) {
    tensors.clone().for_each(|tensor| memory::prefetch(&**tensor));
    for tensor in tensors.clone() {
        memory::prefetch(tensor.dims());
        memory::prefetch(tensor.stride());
    }
    for tensor in tensors {
        if let Storage::Cpu(CpuStorage::F32(values)) = &*tensor.storage_and_layout().0 {
            memory::prefetch(&values[..]);
        }
    }
}

/// Calls `read` with a float tensor's values in row-major order, copying them only if it must.
pub(in crate::backend) fn with_elements<R>(
    tensor: &Tensor,
    read: impl FnOnce(Elements) -> R,
) -> Result<R> {
    let mut tensor = tensor.detach().contiguous()?;
    if tensor.dtype() == DType::F64 {
        tensor = tensor.to_dtype(DType::F32)?;
    }
    with_blocks(&tensor, |Span { encoding, bytes, .. }| {
        read(match encoding {
            Encoding::F16 => Elements::F16(cast_slice(bytes)),
            Encoding::Bf16 => Elements::BF16(cast_slice(bytes)),
            _ => Elements::F32(cast_slice(bytes)),
        })
    })
}

/// [`with_elements`] of several tensors.
pub(super) fn with_all_elements<const N: usize, R>(
    tensors: [&Tensor; N],
    read: impl FnOnce([Elements; N]) -> R,
) -> Result<R> {
    let factors = tensors.into_iter().map(HostFactor::unrounded).collect::<Result<Vec<_>>>()?;
    HostFactor::with_matrices(&factors, |all| {
        read(std::array::from_fn(|index| all[index].elements))
    })
}

/// A detached, contiguous F32 tensor with the same values.
pub(super) fn widened(tensor: &Tensor) -> Result<Tensor> {
    let copy = with_16_bits(tensor)?;
    match copy {
        Some(values) => Ok(Tensor::from_vec(values, tensor.shape(), tensor.device())?),
        None => Ok(tensor.detach().to_dtype(DType::F32)?.contiguous()?),
    }
}

/// `half` converts slices with vector instructions; candle goes one value at a time.
fn with_16_bits(tensor: &Tensor) -> Result<Option<Vec<f32>>> {
    if !tensor.device().is_cpu() || !matches!(tensor.dtype(), DType::F16 | DType::BF16) {
        return Ok(None);
    }
    with_elements(tensor, |elements| match elements {
        Elements::F16(values) => Some(values.to_f32_vec()),
        Elements::BF16(values) => Some(values.to_f32_vec()),
        _ => None,
    })
}

/// Calls `read` with the tensors' values as f32, in row-major order.
pub(in crate::backend) fn with_f32<const N: usize, R>(
    tensors: [&Tensor; N],
    read: impl FnOnce([&[f32]; N]) -> R,
) -> Result<R> {
    let tensors = tensors.into_iter().map(widened).collect::<Result<Vec<_>>>()?;
    with_all_elements(std::array::from_fn(|index| &tensors[index]), |all| read(all.map(floats_of)))
}

/// Whether `holds` for each part of some equally long tensors, in f32. The parts are tested in parallel.
pub(in crate::backend) fn holds_in_each_part<const N: usize>(
    tensors: [&Tensor; N],
    holds: impl Fn([&[f32]; N]) -> bool + Sync,
) -> Result<bool> {
    let (isa, has_failed) = (Isa::selected()?, AtomicBool::new(false));
    let starts = (0..tensors[0].elem_count()).step_by(TASK_ELEMENTS);
    with_all_elements(tensors, |all| {
        let spaces = || [(); N].map(|()| vec![0.0; all[0].len().min(TASK_ELEMENTS)]);
        parallel::for_each_with(starts, spaces, |spaces, start| {
            let mut parts = all.iter().map(|own| own.part(start, TASK_ELEMENTS));
            let widened = spaces.each_mut().map(|space| {
                let part = parts.next().expect("each tensor has a space");
                part.as_f32(isa, &mut space[..part.len()])
            });
            if !has_failed.load(Ordering::Relaxed) && !holds(widened) {
                has_failed.store(true, Ordering::Relaxed);
            }
        });
    })?;
    Ok(!has_failed.into_inner())
}

/// The values of a tensor that has been [`widened`].
pub(super) fn floats_of(elements: Elements<'_>) -> &[f32] {
    let Elements::F32(values) = elements else { unreachable!("the tensor has been widened") };
    values
}

/// A copy of a tensor's values as f32.
pub(in crate::backend) fn to_f32(tensor: &Tensor) -> Result<Vec<f32>> {
    with_f32([tensor], |[values]| values.to_vec())
}

/// Calls `write` with the values of a contiguous CPU tensor, under its write lock.
pub(in crate::backend) fn with_blocks_mut<R>(
    tensor: &Tensor,
    write: impl FnOnce(BlocksMut) -> R,
) -> Result<R> {
    struct Write<F, R>(Cell<Option<F>>, Cell<Option<R>>);

    impl<F: FnOnce(BlocksMut) -> R, R> InplaceOp1 for Write<F, R> {
        fn name(&self) -> &'static str {
            "msamp-write"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
            let range = contiguous_range(layout)?;
            let (encoding, bytes) = match storage {
                CpuStorage::F64(values) => (Encoding::F64, cast_slice_mut(&mut values[range])),
                CpuStorage::F32(values) => (Encoding::F32, cast_slice_mut(&mut values[range])),
                CpuStorage::F16(values) => (Encoding::F16, cast_slice_mut(&mut values[range])),
                CpuStorage::BF16(values) => (Encoding::Bf16, cast_slice_mut(&mut values[range])),
                _ => return Ok(()),
            };
            self.1.set(self.0.take().map(|write| write(Span::new(encoding, bytes, &mut []))));
            Ok(())
        }
    }

    let op = Write(Cell::new(Some(write)), Cell::new(None));
    tensor.inplace_op1(&op)?;
    op.1.take().ok_or_else(|| Error::dtype("the tensor", tensor.dtype(), "a float type"))
}

/// `values` as storage of a float dtype, rounded to nearest.
pub(in crate::backend) fn storage(values: Vec<f32>, dtype: DType) -> Storage {
    if dtype == DType::F32 {
        Storage::Cpu(CpuStorage::F32(values))
    } else {
        narrowed(&values, dtype)
    }
}

/// What a kernel should write for a result of `dtype`.
pub(super) fn width(dtype: DType) -> Width {
    if dtype == DType::BF16 { Width::Bf16 } else { Width::F32 }
}

/// [`storage`] of what a kernel wrote.
pub(super) fn stored(values: Floats, dtype: DType) -> Storage {
    match values {
        Floats::Bf16(values) if dtype == DType::BF16 => Storage::Cpu(CpuStorage::BF16(values)),
        values => storage(values.into_f32(), dtype),
    }
}

/// [`storage`] of borrowed values.
pub(in crate::backend) fn narrowed(values: &[f32], dtype: DType) -> Storage {
    Storage::Cpu(match dtype {
        DType::F16 => CpuStorage::F16(Vec::<f16>::from_f32_slice(values)),
        DType::BF16 => CpuStorage::BF16(Vec::<bf16>::from_f32_slice(values)),
        DType::F64 => CpuStorage::F64(values.iter().copied().map(f64::from).collect()),
        _ => CpuStorage::F32(values.to_vec()),
    })
}

/// A CPU tensor of `values`, with the shape and dtype of `like`.
pub(in crate::backend) fn tensor_like(values: Vec<f32>, like: &Tensor) -> Tensor {
    untracked(storage(values, like.dtype()), like.dims())
}

pub(in crate::backend) fn from_bytes(bytes: &[u8], dtype: DType, dims: &[usize]) -> Result<Tensor> {
    if bytes.is_empty() {
        return Ok(Tensor::zeros(dims, dtype, &HOST)?);
    }
    Ok(Tensor::from_raw_buffer(bytes, dtype, dims, &HOST)?)
}
