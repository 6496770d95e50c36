use candle_core::{ModuleT, Result, Tensor};

use crate::kernels::cuda;
use crate::kernels::dropout::masked;
use crate::kernels::simd::Isa;
use crate::nn::{Path, path_of, require_float};
use crate::param::graph::{self, Backward};
use crate::{Error, context, host};

/// Zeroes each value with probability `drop_p`, and scales the others by `1 / (1 - drop_p)`.
///
/// [`seed_dropout`](crate::nn::seed_dropout) makes the masks repeatable. Backward draws the mask
/// again instead of keeping it.
pub fn dropout(xs: &Tensor, drop_p: f32) -> Result<Tensor> {
    require_float(xs)?;
    if !(0.0..1.0).contains(&drop_p) {
        return Err(Error::invalid("the dropout probability", drop_p, "in [0, 1)").into());
    }
    if drop_p == 0.0 {
        return Ok(graph::finish(xs.clone()));
    }
    let (isa, key) = (Isa::selected()?, context::draw());
    if path_of(&[xs]) == Path::Composed {
        let mask = masked(isa, &vec![1.0; xs.elem_count()], drop_p, key);
        let mask = Tensor::from_vec(mask, xs.shape(), xs.device())?.to_dtype(xs.dtype())?;
        return xs.mul(&mask).map(graph::finish);
    }
    let apply = move |x: &Tensor| match x.device().is_cpu() {
        true => host::with_f32([x], |[values]| {
            host::storage(masked(isa, values, drop_p, key), x.dtype())
        }),
        false => cuda::masked(x, drop_p, key),
    };
    let backward =
        move |Backward { dy, .. }: Backward| Ok(vec![Some(host::untracked(apply(dy)?, dy.dims()))]);
    Ok(graph::attach("dropout", &[Some(xs)], (apply(xs)?, xs.dims()), backward)?)
}

/// [`dropout`] as a layer.
#[derive(Clone, Debug)]
pub struct Dropout {
    drop_p: f32,
}

impl Dropout {
    /// A layer that drops with probability `drop_p`.
    pub fn new(drop_p: f32) -> Self {
        Self { drop_p }
    }

    /// Passes `xs` through unchanged unless `train` is set.
    pub fn forward(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        if train { dropout(xs, self.drop_p) } else { Ok(xs.clone()) }
    }
}

impl ModuleT for Dropout {
    fn forward_t(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        self.forward(xs, train)
    }
}
