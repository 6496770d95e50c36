use candle_core::{D, Result, Tensor};

use crate::autograd::graph;
use crate::backend::NormCall;
use crate::error::Error;
use crate::nn::{attach_fused, ops_for, require_float, working_dtype};

/// `xs / sqrt(mean(xs^2) + eps) * alpha` over the last dimension, fused.
pub fn rms_norm(xs: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    require_width(xs, &[alpha])?;
    normalize(xs, alpha, None, eps.into(), false)
}

/// `(xs - mean) / sqrt(variance + eps) * alpha + beta` over the last dimension, fused.
pub fn layer_norm(xs: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    require_width(xs, &[alpha, beta])?;
    normalize(xs, alpha, Some(beta), eps.into(), true)
}

/// [`rms_norm`] for an `alpha` of any shape that broadcasts.
pub fn rms_norm_slow(x: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    normalize(x, alpha, None, eps.into(), false)
}

/// [`layer_norm`] for an `alpha` and a `beta` of any shapes that broadcast.
pub fn layer_norm_slow(x: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    normalize(x, alpha, Some(beta), eps.into(), true)
}

fn require_width(xs: &Tensor, parameters: &[&Tensor]) -> Result<()> {
    let width = xs.dim(D::Minus1)?;
    match parameters.iter().find(|parameter| parameter.dims() != [width]) {
        Some(wrong) => {
            Err(Error::shape("a norm's weight or bias", wrong.dims(), format_args!("[{width}]"))
                .into())
        }
        None => Ok(()),
    }
}

/// Either norm. Parameters of another shape than `[width]` broadcast, as in candle's modules.
pub(in crate::nn) fn normalize(
    xs: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    eps: f64,
    remove_mean: bool,
) -> Result<Tensor> {
    require_float(xs)?;
    let width = xs.dim(D::Minus1)?;
    let shift = bias.unwrap_or(weight);
    if weight.dims() == [width] && shift.dims() == [width] {
        let call = NormCall {
            x: xs,
            weight,
            bias,
            eps: eps as f32,
            remove_mean,
            dtype: xs.dtype(),
            trains_weight: graph::tracks(weight),
            trains_bias: bias.is_some_and(graph::tracks),
        };
        if let Some(op) = ops_for(&[xs, weight, shift])?.norm(call)? {
            return attach_fused("norm", &[Some(xs), Some(weight), bias], xs.dims(), op);
        }
    }
    composed(xs, weight, bias, eps, remove_mean).map(graph::finish)
}

fn composed(
    xs: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    eps: f64,
    remove_mean: bool,
) -> Result<Tensor> {
    if xs.elem_count() == 0 {
        return Ok(xs.clone());
    }
    let dtype = working_dtype(xs);
    let mut x = xs.to_dtype(dtype)?;
    if remove_mean {
        x = x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?;
    }
    let deviation = (x.sqr()?.mean_keepdim(D::Minus1)? + eps)?.sqrt()?;
    let mut y = x.broadcast_div(&deviation)?.broadcast_mul(&weight.to_dtype(dtype)?)?;
    if let Some(bias) = bias {
        y = y.broadcast_add(&bias.to_dtype(dtype)?)?;
    }
    y.to_dtype(xs.dtype())
}
