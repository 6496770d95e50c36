//! Whether a tensor's values survive a narrower dtype.

use candle_core::{DType, Tensor};

use super::cpu::slices::with_f32;
use super::tensors::{chunks, converted, sample};
use crate::error::Result;

/// Whether every finite value of `tensor` stays finite in `dtype`.
pub(crate) fn fits(tensor: &Tensor, dtype: DType) -> Result<bool> {
    let limit = match dtype {
        _ if dtype == tensor.dtype() || !tensor.dtype().is_float() => return Ok(true),
        DType::F16 => half::f16::MAX.to_f32(),
        DType::BF16 => half::bf16::MAX.to_f32(),
        _ => return Ok(true),
    };
    if !tensor.device().is_cpu() && tensor.elem_count() > 0 {
        let size = converted(tensor, DType::F32)?.flatten_all()?.abs()?;
        return Ok((size.gt(limit)? * size.lt(f32::INFINITY)?)?.max(0)?.to_scalar::<u8>()? == 0);
    }
    for chunk in chunks(tensor)? {
        let too_large = |x: &f32| (x.abs() > limit) & x.is_finite();
        if with_f32([&chunk?], |[values]| values.iter().fold(false, |any, x| any | too_large(x)))? {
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
        Ok(converted(values, DType::F32)?.abs()?.max_all()?.to_scalar()?)
    };
    // A sample settles it for nearly every tensor.
    if largest_of(&sample(tensor)?)? >= SMALLEST_HELD {
        return Ok(false);
    }
    let largest = largest_of(tensor)?;
    Ok(largest > 0.0 && largest < SMALLEST_HELD)
}
