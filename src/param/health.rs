use crate::backend::Reading;

/// What one cast to FP8 lost.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct TensorHealth {
    /// The largest magnitude before the cast.
    pub maximum: f32,
    /// The share of all values that were not zero and became zero.
    pub flushed: f64,
    /// The share of all values stored as the format's largest. Each scale follows the current
    /// maximum, so these are rounded but never clipped.
    pub saturated: f64,
}

/// The tensors that a layer casts.
#[derive(Clone, Copy)]
pub(crate) enum Operand {
    Input,
    Weight,
    OutputGradient,
}

/// The health of a cast of `len` values. A step fetches it along with its norms.
pub(crate) struct Measured {
    pub counts: Reading,
    pub len: usize,
}

impl Measured {
    /// `None` if the counts were never fetched.
    pub fn health(&self) -> Option<TensorHealth> {
        let &[largest_bits, flushed, saturated] = self.counts.values()? else { return None };
        let len = self.len.max(1) as f64;
        Some(TensorHealth {
            maximum: f32::from_bits(largest_bits as u32),
            flushed: flushed / len,
            saturated: saturated / len,
        })
    }
}

/// One layer's latest casts. A tensor that was not cast since the last step is `None`, as all
/// are under [`Recipe::Int8`](crate::Recipe::Int8), which casts nothing to FP8.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct LayerHealth {
    /// The name of the layer's weight.
    pub name: String,
    /// The input, in E4M3.
    pub input: Option<TensorHealth>,
    /// The weight, in E4M3.
    pub weight: Option<TensorHealth>,
    /// The gradient of the output, in E5M2 or, with scales per row, E4M3.
    pub output_gradient: Option<TensorHealth>,
}
