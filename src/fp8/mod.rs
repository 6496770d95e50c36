//! The number formats, their scales, blocks, recipes and levels, and the noise for stochastic rounding.

mod encoding;
mod format;
mod grid;
mod level;
mod noise;
mod recipe;
mod scale;
mod weight_format;

pub(crate) use encoding::Encoding;
pub(crate) use format::Format;
pub(crate) use grid::{BLOCK, Grid, Place};
pub use level::OptLevel;
pub(crate) use noise::NoiseKey;
pub use recipe::Recipe;
pub(crate) use recipe::Scaling;
pub(crate) use scale::Scale;
pub use weight_format::WeightFormat;
