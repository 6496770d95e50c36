use candle_core::{ModuleT, Result, Tensor};

use crate::autograd::{graph, modes};
use crate::backend::dropout_mask;
use crate::error::Error;
use crate::nn::{attach_fused, ops_for, require_float};

/// Zeroes each value with probability `drop_p`, and scales the others by `1 / (1 - drop_p)`.
///
/// [`seed_dropout`](crate::nn::seed_dropout) makes the masks repeatable. Backward draws the mask
/// again instead of keeping it.
pub fn dropout(xs: &Tensor, drop_p: f32) -> Result<Tensor> {
    require_float(xs)?;
    require_probability(drop_p)?;
    if drop_p == 0.0 {
        return Ok(graph::finish(xs.clone()));
    }
    let key = modes::draw();
    if let Some(op) = ops_for(&[xs])?.dropout(xs, drop_p, key)? {
        return attach_fused("dropout", &[Some(xs)], xs.dims(), op);
    }
    let mask =
        Tensor::from_vec(dropout_mask(xs.elem_count(), drop_p, key)?, xs.shape(), xs.device())?;
    xs.mul(&mask.to_dtype(xs.dtype())?).map(graph::finish)
}

pub(crate) fn require_probability(drop_p: f32) -> crate::Result<()> {
    if (0.0..1.0).contains(&drop_p) {
        return Ok(());
    }
    Err(Error::invalid("the dropout probability", drop_p, "in [0, 1)"))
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
