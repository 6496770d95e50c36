//! Losses that are a mean over pairs of values. Each computes in f32, and has the dtype of `inp`.

use candle_core::{Result, Tensor};

use crate::error::Error;
use crate::nn::ops::masked;
use crate::nn::precision::in_f32;

/// The mean squared error.
pub fn mse(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    in_f32([inp, target], |[inp, target]| (inp - target)?.sqr()?.mean_all())
}

/// Half the squared error up to `delta`, and linear beyond it.
pub fn huber(inp: &Tensor, target: &Tensor, delta: f64) -> Result<Tensor> {
    if delta.is_nan() || delta < 0.0 {
        return Err(Error::invalid("huber's delta", delta, "0 or more").into());
    }
    in_f32([inp, target], |[inp, target]| {
        let error = (inp - target)?;
        let slope = masked(&masked(&error, &error.gt(delta)?, delta)?, &error.lt(-delta)?, -delta)?;
        (&slope * (error - (&slope * 0.5)?)?)?.mean_all()
    })
}

/// The binary cross-entropy of logits against probabilities. It is finite for any finite logit.
pub fn binary_cross_entropy_with_logit(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    in_f32([inp, target], |[x, target]| {
        // max(x, 0) - x t + ln(1 + e^-|x|), with one side of zero chosen for both kinks.
        let is_positive = x.ge(0.0)?;
        let side = is_positive.to_dtype(x.dtype())?;
        let small = is_positive.where_cond(&x.neg()?, x)?.exp()?;
        ((x * (side - target.to_dtype(x.dtype())?)?)? + ln_1p(&small)?)?.mean_all()
    })
}

/// `ln(1 + x)` for `x` in `[0, 1]`. Adding back what the sum rounded off keeps a tiny `x`.
fn ln_1p(x: &Tensor) -> Result<Tensor> {
    let sum = (x + 1.0)?;
    let rounded_off = ((x - (&sum - 1.0)?)? / &sum)?.detach();
    sum.log()? + rounded_off
}
