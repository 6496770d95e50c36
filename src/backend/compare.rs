//! Whether a tensor is the rounding of another, value by value.

use candle_core::{DType, Tensor};

use super::cpu::slices::holds_in_each_part;
use super::tensors::converted;
use crate::error::Result;

/// A value may be `relative * size + absolute` from the expected one.
pub(crate) struct Slack<'a> {
    /// In F32. Only its magnitudes count.
    pub size: &'a Tensor,
    pub relative: f32,
    pub absolute: f32,
    /// Where the size is NaN or beyond this, the value may be NaN or infinite.
    pub largest: f32,
}

/// Whether `found` is within `slack` of `factor` times `expected`, which is F32. The host waits for it.
pub(crate) fn is_near(
    found: &Tensor,
    expected: &Tensor,
    factor: f32,
    slack: Slack,
) -> Result<bool> {
    let Slack { size, relative, absolute, largest } = slack;
    if found.device().is_cpu() || found.elem_count() == 0 {
        let on_host = |tensor: &Tensor| tensor.to_device(&super::HOST);
        let tensors = [&on_host(found)?, &on_host(expected)?, &on_host(size)?];
        return holds_in_each_part(tensors, move |all| {
            let [found, expected, size] = all;
            found.iter().zip(expected).zip(size).fold(true, |so_far, ((found, expected), size)| {
                let is_near = (found - factor * expected).abs() <= relative * size.abs() + absolute;
                let may_overflow = (size.abs() > largest) | size.is_nan();
                so_far & (is_near | (may_overflow & !found.is_finite()))
            })
        });
    }
    let (found, size) = (converted(found, DType::F32)?, size.abs()?);
    let bound = size.affine(relative.into(), absolute.into())?;
    let is_near = (&found - (expected * f64::from(factor))?)?.abs()?.le(&bound)?;
    let either_is_finite = size.le(largest)?.maximum(&found.abs()?.le(f32::MAX)?)?;
    // Where it is not near, neither may be finite.
    Ok(is_near.ge(&either_is_finite)?.min_all()?.to_scalar::<u8>()? == 1)
}
