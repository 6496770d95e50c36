use candle_core::shape::Dim;
use candle_core::{D, Result, Tensor};

use crate::host;
use crate::kernels::simd::Isa;
use crate::kernels::{cuda, softmax as kernel};
use crate::nn::precision::in_f32;
use crate::nn::{Path, path_of, require_float};
use crate::param::graph::{self, Backward};

/// Softmax over the last dimension, fused.
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    require_float(xs)?;
    let width = xs.dim(D::Minus1)?;
    if xs.elem_count() == 0 {
        return Ok(graph::finish(xs.clone()));
    }
    if path_of(&[xs]) == Path::Cuda {
        let backward = |Backward { output, dy }: Backward| {
            Ok(vec![Some(cuda::softmax::backward(output, dy)?)])
        };
        return Ok(graph::attach(
            "softmax",
            &[Some(xs)],
            (cuda::softmax::forward(xs)?, xs.dims()),
            backward,
        )?);
    }
    if path_of(&[xs]) == Path::Composed {
        return in_f32([xs], |[x]| candle_nn::ops::softmax(x, D::Minus1));
    }
    let isa = Isa::selected()?;
    let y = host::with_f32([xs], |[x]| kernel::forward(isa, x, width))?;
    let backward = move |Backward { output, dy }: Backward| {
        let dx = host::with_f32([output, dy], |[y, dy]| kernel::backward(isa, y, dy, width))?;
        Ok(vec![Some(host::tensor_like(dx, output))])
    };
    Ok(graph::attach("softmax", &[Some(xs)], (host::storage(y, xs.dtype()), xs.dims()), backward)?)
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
