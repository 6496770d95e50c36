//! The 8-bit number formats, their scales, and the noise for stochastic rounding.

mod format;
mod noise;
mod scale;

pub(crate) use format::Format;
pub(crate) use noise::NoiseKey;
pub(crate) use scale::Scale;
