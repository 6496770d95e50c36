//! candle's tensor ops, with a backward for those that lack one.
//!
//! The fused ops take any strides and F32, F16 or BF16. For F64, and on a device without a kernel
//! of ours, they are composed from candle's differentiable ops.

mod dropout;
mod norm;
mod softmax;
mod swiglu;

pub use candle_nn::ops::*;
pub use dropout::{Dropout, dropout};
pub(super) use norm::normalize;
pub use norm::{layer_norm, rms_norm};
pub use softmax::{softmax, softmax_last_dim};
pub use swiglu::{silu_mul, swiglu};

pub use super::attention::compatible::sdpa;
