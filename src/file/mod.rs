//! Safetensors files, read and written a piece at a time.

mod read;
mod replace;
mod write;

use candle_core::{DType, Device, Tensor};
pub(crate) use read::{TensorFile, WeightFiles};
pub(crate) use write::{Entry, NewFile, Sink};

use crate::error::{Error, Result};
use crate::host;

/// The last tensor of a checksummed file: the CRC-32 of every byte before it.
const CHECKSUM: &str = "checksum";

/// The elements converted at once.
const CHUNK: usize = 1 << 20;

/// Whether every finite value of `tensor` stays finite in `dtype`.
pub(crate) fn fits(tensor: &Tensor, dtype: DType) -> Result<bool> {
    let limit = match dtype {
        _ if dtype == tensor.dtype() || !tensor.dtype().is_float() => return Ok(true),
        DType::F16 => half::f16::MAX.to_f32(),
        DType::BF16 => half::bf16::MAX.to_f32(),
        _ => return Ok(true),
    };
    if !tensor.device().is_cpu() && tensor.elem_count() > 0 {
        let size = host::converted(tensor, DType::F32)?.flatten_all()?.abs()?;
        return Ok((size.gt(limit)? * size.lt(f32::INFINITY)?)?.max(0)?.to_scalar::<u8>()? == 0);
    }
    for chunk in chunks(tensor)? {
        let too_large = |x: &f32| (x.abs() > limit) & x.is_finite();
        if host::with_f32([&chunk?], |[values]| {
            values.iter().fold(false, |any, x| any | too_large(x))
        })? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Whether `tensor` is not zero, and yet so small that F16 keeps under seven bits of even its largest
/// value. It then loses as much as FP8 does, for good.
pub(crate) fn vanishes_in_f16(tensor: &Tensor) -> Result<bool> {
    const SMALLEST_HELD: f32 = 1.0 / (1 << 18) as f32;
    if tensor.dtype() == DType::F16 || tensor.elem_count() == 0 {
        return Ok(false);
    }
    let largest_of = |values: &Tensor| -> Result<f32> {
        Ok(host::converted(values, DType::F32)?.abs()?.max_all()?.to_scalar()?)
    };
    // A sample settles it for nearly every tensor.
    if largest_of(&host::sample(tensor)?)? >= SMALLEST_HELD {
        return Ok(false);
    }
    let largest = largest_of(tensor)?;
    Ok(largest > 0.0 && largest < SMALLEST_HELD)
}

/// Fails unless `source` can be written over `target` with only rounding lost.
pub(crate) fn check_assignable(name: &str, source: &Tensor, target: &Tensor) -> Result<()> {
    check_layout(name, (source.dims(), source.dtype()), (target.dims(), target.dtype()))?;
    check_range(name, source, target.dtype())
}

fn check_range(name: &str, source: &Tensor, dtype: DType) -> Result<()> {
    if fits(source, dtype)? {
        return Ok(());
    }
    Err(Error::mismatch(name, format!("it has values too large for {}", dtype.as_str())))
}

/// A shape and a dtype.
type Layout<'a> = (&'a [usize], DType);

fn check_layout(name: &str, (dims, dtype): Layout, (own_dims, own_dtype): Layout) -> Result<()> {
    if dims != own_dims {
        let reason = format!("its shape is {dims:?}, but the model's is {own_dims:?}");
        return Err(Error::mismatch(name, reason));
    }
    if dtype != own_dtype && !(dtype.is_float() && own_dtype.is_float()) {
        let (theirs, ours) = (dtype.as_str(), own_dtype.as_str());
        return Err(Error::mismatch(
            name,
            format!("its dtype is {theirs}, but the model's is {ours}"),
        ));
    }
    Ok(())
}

/// The values in row-major order, as CPU vectors of bounded size.
fn chunks(tensor: &Tensor) -> Result<impl Iterator<Item = candle_core::Result<Tensor>>> {
    let (flat, len) = (tensor.detach().flatten_all()?, tensor.elem_count());
    Ok((0..len).step_by(CHUNK).map(move |start| {
        flat.narrow(0, start, CHUNK.min(len - start))?.force_contiguous()?.to_device(&Device::Cpu)
    }))
}
