//! Plain tensors on any device: converting, copying and comparing them, and their bytes.

use candle_core::backend::BackendDevice;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Device, Storage, Tensor};
use rayon::prelude::*;

use super::HOST;
use super::cpu::slices::{self, with_f32};
use crate::error::{Error, Result};
use crate::fp8::Encoding;
use crate::kernels::parallel::TASK_ELEMENTS;
use crate::kernels::pool::Pool;
use crate::kernels::{gemm, memory};

pub(crate) fn encoding(dtype: DType) -> Result<Encoding> {
    match dtype {
        DType::F64 => Ok(Encoding::F64),
        DType::F32 => Ok(Encoding::F32),
        DType::F16 => Ok(Encoding::F16),
        DType::BF16 => Ok(Encoding::Bf16),
        other => Err(Error::dtype("the tensor", other, "f16, bf16, f32 or f64")),
    }
}

/// A detached, contiguous tensor of `dtype` on any device, where candle's kernels refuse an empty one.
pub(crate) fn converted(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    if tensor.device().is_cuda()
        && matches!(tensor.dtype(), DType::I16 | DType::I32)
        && dtype != tensor.dtype()
    {
        return Err(Error::dtype("an index on a GPU", tensor.dtype(), "u8, u32 or i64"));
    }
    if dtype != tensor.dtype() || !tensor.is_contiguous() {
        super::device::require_indexable(tensor.device(), tensor.elem_count())?;
    }
    Ok(match tensor.elem_count() {
        0 => Tensor::zeros(tensor.shape(), dtype, tensor.device())?,
        // candle's direct conversion never returns.
        _ if (tensor.dtype(), dtype) == (DType::F8E4M3, DType::F64) => {
            tensor.detach().to_dtype(DType::F32)?.to_dtype(dtype)?
        }
        _ => tensor.detach().to_dtype(dtype)?.contiguous()?,
    })
}

/// An F32 tensor in a float `dtype`. candle narrows to F16 a value at a time.
pub(crate) fn rounded(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    match dtype {
        DType::F16 => super::of(tensor.device())?.narrow_to_f16(tensor),
        _ => converted(tensor, dtype),
    }
}

/// `a + b`, outside the graph. candle's own add would fault in a large result a small page at a time.
pub(crate) fn sum(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let is_plain = |x: &Tensor| x.device().is_cpu() && x.dtype() == DType::F32;
    if !is_plain(a) || !is_plain(b) || a.shape() != b.shape() {
        return Ok((a.detach() + b.detach())?);
    }
    let [sum] = with_f32([a, b], |[a, b]| {
        memory::generate(a.len(), TASK_ELEMENTS, |range, [sum]| {
            sum.copy_from_slice(&a[range.clone()]);
            gemm::add(sum, &b[range]);
        })
    })?;
    Ok(slices::tensor_like(sum, a))
}

pub(crate) fn require_same_device(op: &'static str, a: &Device, b: &Device) -> Result<()> {
    if a.same_device(b) {
        return Ok(());
    }
    Err(candle_core::Error::DeviceMismatchBinaryOp { lhs: a.location(), rhs: b.location(), op }
        .into())
}

/// The shape of the matrix whose rows are a tensor's last dimension.
pub(crate) fn matrix_dims(tensor: &Tensor) -> [usize; 2] {
    let (&cols, leading) = tensor.dims().split_last().unwrap_or((&1, &[]));
    [leading.iter().product(), cols]
}

/// Identifies the memory behind a tensor, which its views share.
pub(crate) fn storage_address(tensor: &Tensor) -> usize {
    std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0).addr()
}

pub(crate) fn untracked(storage: Storage, dims: &[usize]) -> Tensor {
    Tensor::from_storage(storage, dims, BackpropOp::none(), false)
}

pub(crate) fn zeroed_storage(dtype: DType, len: usize, device: &Device) -> Result<Storage> {
    match device {
        Device::Cuda(own) => Ok(Storage::Cuda(own.zeros_impl(&len.into(), dtype)?)),
        _ => copied_storage(&Tensor::zeros(len, dtype, device)?),
    }
}

/// F32 values that nothing will read, which cost a GPU no launch.
pub(crate) fn unread_storage(len: usize, device: &Device) -> Result<Storage> {
    if !super::serves(device) {
        return zeroed_storage(DType::F32, len, device);
    }
    super::of(device)?.unread(len, device)
}

/// `tensor` on `device`. Unlike candle's, a copy from the host does not wait for the device.
pub(crate) fn uploaded(tensor: &Tensor, device: &Device) -> Result<Tensor> {
    if tensor.device().is_cpu() && tensor.elem_count() > 0 && super::serves(device) {
        return super::of(device)?.upload(tensor, device);
    }
    Ok(tensor.to_device(device)?)
}

/// The index for which candle looks up zeros: the largest of an integer `dtype`.
pub(super) fn padding_index(dtype: DType) -> i64 {
    match dtype {
        DType::U8 => u8::MAX.into(),
        DType::I16 => i16::MAX.into(),
        DType::I32 => i32::MAX.into(),
        DType::U32 => u32::MAX.into(),
        _ => i64::MAX,
    }
}

/// The rows of `table` at a vector of `indexes`. It has a graph only if `table` does.
pub(crate) fn rows_at(table: &Tensor, indexes: &Tensor) -> Result<Tensor> {
    let is_served = super::serves(table.device())
        && !table.track_op()
        && (table.rank(), indexes.rank()) == (2, 1)
        && table.elem_count() * indexes.elem_count() > 0
        && matches!(table.dtype(), DType::F32 | DType::F16 | DType::BF16);
    let rows = if is_served { super::of(table.device())?.rows_at(table, indexes)? } else { None };
    rows.map_or_else(|| Ok(table.index_select(indexes, 0)?), Ok)
}

/// A copy of a tensor's values, on any device.
pub(crate) fn copied_storage(tensor: &Tensor) -> Result<Storage> {
    let mut copy = converted(tensor, tensor.dtype())?;
    if super::serves(copy.device())
        && let Some(storage) = super::of(copy.device())?.copy_once(&copy)?
    {
        return Ok(storage);
    }
    if copy.elem_count() > 0 && !fills_its_storage(&copy) {
        copy = copy.force_contiguous()?;
    }
    let (storage, layout) = copy.storage_and_layout();
    Ok(storage.try_clone(layout)?)
}

/// Known only for the commonest kind of contiguous tensor, which it saves a copy.
fn fills_its_storage(tensor: &Tensor) -> bool {
    let (storage, _) = tensor.storage_and_layout();
    matches!(&*storage, Storage::Cpu(CpuStorage::F32(values)) if values.len() == tensor.elem_count())
}

/// About a thousand values from all over a tensor that is not empty, in F32 on its device.
pub(crate) fn sample(tensor: &Tensor) -> Result<Tensor> {
    let len = tensor.elem_count() as i64;
    // An odd step does not line up with a column.
    let positions = Tensor::arange_step(0, len, (len / 1024) | 1, tensor.device())?;
    Ok(tensor.detach().flatten_all()?.index_select(&positions, 0)?.to_dtype(DType::F32)?)
}

/// A [`sample`] on the host, which waits for it. An empty tensor has an empty one.
pub(crate) fn sampled_values(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(if tensor.elem_count() == 0 { Vec::new() } else { sample(tensor)?.to_vec1()? })
}

/// `Tensor::copy` would keep all of a view's storage, and fails on a GPU for no values.
pub(crate) fn own_copy(tensor: &Tensor) -> Result<Tensor> {
    Ok(if tensor.elem_count() == 0 {
        tensor.detach()
    } else {
        tensor.detach().force_contiguous()?
    })
}

/// Whether two tensors hold the same values. NaN counts as equal to NaN, so that such a step is
/// skipped rather than refused.
pub(crate) fn same_values(a: &Tensor, b: &Tensor) -> Result<bool> {
    if a.shape() != b.shape() || !a.device().is_cpu() {
        // Comparing on another device would make the host wait for it.
        return Ok(a.shape() == b.shape());
    }
    with_f32([a, b], |[a, b]| {
        a.iter().zip(b).fold(true, |same, (a, b)| same & ((a == b) | (a.is_nan() & b.is_nan())))
    })
}

/// Whether the sum of its values is.
pub(crate) fn is_finite(tensor: &Tensor) -> Result<bool> {
    Ok(converted(tensor, DType::F32)?.sum_all()?.to_scalar::<f32>()?.is_finite())
}

/// Calls `read` with the bytes of a tensor's values in row-major order, on the host.
pub(crate) fn with_bytes<R>(tensor: &Tensor, read: impl FnOnce(&[u8]) -> R) -> Result<R> {
    slices::with_bytes(&tensor.to_device(&HOST)?, read)
}

/// A vector of U8, on the same device.
pub(crate) fn to_bytes(tensor: &Tensor) -> Result<Tensor> {
    from_bytes(tensor, DType::U8, &[tensor.elem_count() * tensor.dtype().size_in_bytes()])
}

/// The same bytes, as `dims` values of `dtype`.
pub(crate) fn from_bytes(tensor: &Tensor, dtype: DType, dims: &[usize]) -> Result<Tensor> {
    if tensor.dtype() == dtype {
        return Ok(tensor.detach().reshape(dims)?);
    }
    super::of(tensor.device())?.reinterpret(tensor, dtype, dims)
}

/// A tensor on `device` whose value at each index is `value` of it, rounded to `dtype`.
pub(crate) fn generated(
    dims: &[usize],
    dtype: DType,
    device: &Device,
    value: impl Fn(usize) -> f64 + Send + Sync,
) -> candle_core::Result<Tensor> {
    let values = (0..dims.iter().product()).into_par_iter().with_min_len(4096).map(value);
    let values = Pool::Layers.run(|| match dtype {
        DType::F64 => Tensor::from_vec(values.collect(), dims, &HOST),
        _ => Tensor::from_vec(values.map(|x| x as f32).collect(), dims, &HOST),
    })?;
    values.to_dtype(dtype)?.to_device(device)
}

/// The values in row-major order, as vectors of bounded size on the host.
pub(crate) fn chunks(tensor: &Tensor) -> Result<impl Iterator<Item = candle_core::Result<Tensor>>> {
    const CHUNK: usize = 1 << 20;
    let (flat, len) = (tensor.detach().flatten_all()?, tensor.elem_count());
    Ok((0..len).step_by(CHUNK).map(move |start| {
        flat.narrow(0, start, CHUNK.min(len - start))?.force_contiguous()?.to_device(&HOST)
    }))
}

/// Half a byte of F4 on the host, which no op accepts and safetensors cannot store.
pub(crate) fn half_a_byte(is_variable: bool) -> Tensor {
    Tensor::from_storage(Storage::Cpu(CpuStorage::F4(vec![0])), 1, BackpropOp::none(), is_variable)
}

pub(crate) fn require_integers(name: &str, tensor: &Tensor) -> Result<()> {
    if tensor.dtype().is_int() {
        Ok(())
    } else {
        Err(Error::dtype(name, tensor.dtype(), "an integer type"))
    }
}
