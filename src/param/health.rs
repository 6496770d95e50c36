use candle_core::Tensor;

use crate::kernels::cast::{self, Elements, Fp8Tensor};
use crate::kernels::simd::Isa;

/// What one cast to FP8 lost.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct TensorHealth {
    /// The largest magnitude before the cast.
    pub maximum: f32,
    /// The share of all values that were not zero and became zero.
    pub flushed: f64,
    /// The share of all values stored as the format's largest. The scale follows the current
    /// maximum, so these are rounded but never clipped.
    pub saturated: f64,
}

impl TensorHealth {
    pub(crate) fn measure(isa: Isa, source: Elements, cast: &Fp8Tensor) -> Self {
        let (flushed, saturated) = cast.count_losses(isa, source);
        Self::new(cast::largest(isa, source), [flushed as f64, saturated as f64], source.len())
    }

    pub(crate) fn new(maximum: f32, counts: [f64; 2], len: usize) -> Self {
        let [flushed, saturated] = counts.map(|count| count / len.max(1) as f64);
        Self { maximum, flushed, saturated }
    }
}

/// The tensors that a layer casts.
#[derive(Clone, Copy)]
pub(crate) enum Operand {
    Input,
    Weight,
    OutputGradient,
}

pub(crate) enum Measured {
    Known(TensorHealth),
    /// The counts of a cast of `len` values, which the next step fetches along with its norms.
    OnDevice {
        counts: Tensor,
        len: usize,
    },
}

/// One layer's latest casts. A tensor that was not cast since the last step is `None`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct LayerHealth {
    /// The name of the layer's weight.
    pub name: String,
    /// The input, in E4M3.
    pub input: Option<TensorHealth>,
    /// The weight, in E4M3.
    pub weight: Option<TensorHealth>,
    /// The gradient of the output, in E5M2.
    pub output_gradient: Option<TensorHealth>,
}
