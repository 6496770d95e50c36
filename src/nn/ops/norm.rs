use candle_core::{D, Result, Tensor};

use crate::kernels::cuda::{DeviceNorm, column_sums};
use crate::kernels::norm::Norm;
use crate::kernels::simd::Isa;
use crate::nn::{Path, path_of, require_float, working_dtype};
use crate::param::graph::{self, Backward};
use crate::{Error, host};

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
            let (found, expected) = (format!("{:?}", wrong.shape()), format!("[{width}]"));
            Err(Error::invalid("the shape of a norm's weight or bias", found, expected).into())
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
    let parameters = [weight, bias.unwrap_or(weight)];
    match path_of(&[xs, weight, parameters[1]]) {
        Path::Cpu if parameters.iter().all(|p| p.dims() == [width]) => {}
        Path::Cuda if parameters.iter().all(|p| p.dims() == [width]) => {
            return Ok(on_cuda(xs, weight, bias, eps as f32, remove_mean)?);
        }
        _ => return composed(xs, weight, bias, eps, remove_mean).map(graph::finish),
    }
    let (isa, eps) = (Isa::selected()?, eps as f32);
    let y = host::with_f32([xs, weight, parameters[1]], |[x, weight, shift]| {
        Norm { isa, weight, eps, remove_mean }.forward(x, bias.map(|_| shift))
    })?;
    let saved = (xs.detach(), weight.detach(), bias.map(Tensor::detach));
    let backward = move |Backward { dy, .. }: Backward| {
        let (x, weight, bias) = &saved;
        let gradients = host::with_f32([x, weight, dy], |[x, weight, dy]| {
            Norm { isa, weight, eps, remove_mean }.backward(x, dy)
        })?;
        Ok(vec![
            Some(host::tensor_like(gradients.input, x)),
            Some(host::tensor_like(gradients.weight, weight)),
            bias.as_ref().map(|bias| host::tensor_like(gradients.bias, bias)),
        ])
    };
    let value = (host::storage(y, xs.dtype()), xs.dims());
    Ok(graph::attach("norm", &[Some(xs), Some(weight), bias], value, backward)?)
}

fn on_cuda(
    xs: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    eps: f32,
    remove_mean: bool,
) -> crate::Result<Tensor> {
    let (y, norm) = DeviceNorm::forward(xs, weight, bias, eps, remove_mean)?;
    let [weight_dtype, bias_dtype] =
        [Some(weight), bias].map(|own| own.filter(|own| graph::tracks(own)).map(Tensor::dtype));
    let backward = move |Backward { dy, .. }: Backward| {
        Ok(vec![
            Some(norm.input_gradient(dy)?),
            weight_dtype
                .map(|dtype| host::converted(&norm.weight_gradient(dy)?, dtype))
                .transpose()?,
            bias_dtype.map(|dtype| host::converted(&column_sums(dy)?, dtype)).transpose()?,
        ])
    };
    graph::attach("norm", &[Some(xs), Some(weight), bias], (y, xs.dims()), backward)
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
