use candle_core::shape::Dim;
use candle_core::{D, Result, Tensor};

use crate::host;
use crate::kernels::simd::Isa;
use crate::kernels::{cuda, softmax as kernel};
use crate::nn::{Path, path_of, require_float, working_dtype};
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
        let y = candle_nn::ops::softmax(&xs.to_dtype(working_dtype(xs))?, D::Minus1)?;
        return y.to_dtype(xs.dtype()).map(graph::finish);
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
        dim => candle_nn::ops::softmax(xs, dim).map(graph::finish),
    }
}
