//! Loss functions.

mod cross_entropy;
mod head;

pub use candle_nn::loss::*;
pub use cross_entropy::{cross_entropy, cross_entropy_ignoring};
pub use head::linear_cross_entropy;
