//! candle's tensor ops, with a right backward where theirs is missing or wrong, and stand-ins for the
//! methods of `Tensor` that cannot be trained through.
//!
//! The fused ops take any strides and F32, F16 or BF16. For F64, and on a device without a kernel
//! of ours, they are composed from candle's differentiable ops. Every sum is at least f32.

mod activation;
mod dropout;
mod image;
mod linear;
mod norm;
mod select;
mod softmax;
mod swiglu;

pub use activation::{activate, hard_sigmoid, leaky_relu, log_sigmoid, mish, selu, sigmoid, silu};
pub(super) use activation::{curve_of, masked};
pub use candle_nn::ops::*;
pub(crate) use dropout::require_probability;
pub use dropout::{Dropout, dropout};
pub use image::{
    avg_pool2d, max_pool2d, upsample_bilinear2d, upsample_bilinear2d_with_scale,
    upsample_nearest1d, upsample_nearest2d,
};
pub use linear::fp8_linear;
pub(super) use norm::normalize;
pub use norm::{layer_norm, layer_norm_slow, rms_norm, rms_norm_slow};
pub use select::{max, min, scatter, scatter_add, unfold};
pub use softmax::{log_softmax, softmax, softmax_last_dim};
pub use swiglu::{silu_mul, swiglu};

pub use super::attention::compatible::sdpa;
