//! The number formats, their scales and blocks, and the noise for stochastic rounding.

mod encoding;
mod format;
mod grid;
mod noise;
mod scale;

pub(crate) use encoding::Encoding;
pub(crate) use format::Format;
pub(crate) use grid::{BLOCK, Grid, Place};
pub(crate) use noise::NoiseKey;
pub(crate) use scale::Scale;
