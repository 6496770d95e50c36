use candle_core::shape::Dim;
use candle_core::{D, Result, Tensor};

use crate::autograd::graph;
use crate::nn::precision::in_f32;
use crate::nn::{attach_fused, ops_for, require_float};

/// Softmax over the last dimension, fused.
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    require_float(xs)?;
    xs.dim(D::Minus1)?;
    if xs.elem_count() == 0 {
        return Ok(graph::finish(xs.clone()));
    }
    match ops_for(&[xs])?.softmax(xs)? {
        Some(op) => attach_fused("softmax", &[Some(xs)], xs.dims(), op),
        None => in_f32([xs], |[x]| candle_nn::ops::softmax(x, D::Minus1)),
    }
}

/// Softmax over `dim`; fused when that is the last.
pub fn softmax<I: Dim>(xs: &Tensor, dim: I) -> Result<Tensor> {
    match dim.to_index(xs.shape(), "softmax")? {
        dim if dim + 1 == xs.rank() => softmax_last_dim(xs),
        dim => in_f32([xs], |[x]| candle_nn::ops::softmax(x, dim)),
    }
}

/// The logarithm of [`softmax`].
pub fn log_softmax<I: Dim>(xs: &Tensor, d: I) -> Result<Tensor> {
    let dim = d.to_index(xs.shape(), "log-softmax")?;
    in_f32([xs], |[x]| {
        // The shift has no effect, so a gradient through it would be only rounding.
        let shifted = x.broadcast_sub(&x.detach().max_keepdim(dim)?)?;
        shifted.broadcast_sub(&shifted.exp()?.sum_keepdim(dim)?.log()?)
    })
}
