//! LoRA, and DoRA on top of it.

use candle_core::{Module, Tensor};

use super::Tokens;
use crate::autograd::{graph, modes};
use crate::backend::device::apart;
use crate::error::Result;
use crate::nn::precision::{in_f32, widened};
use crate::nn::{Linear, ops};
use crate::param::Slot;

/// Adds `scale * up * down` to a weight. A table counts as a layer with one input for each token, so
/// its change is the transpose of that.
pub(crate) struct LowRank {
    pub down: Linear,
    pub up: Linear,
    pub scale: f64,
    pub drop_p: f32,
    pub is_on_table: bool,
    /// DoRA's length for each output's weights, in at least F32.
    pub magnitude: Option<Tensor>,
    /// For a tied head: the trained rows of its table, which are part of the weight under this adapter.
    pub tokens: Option<Tokens>,
}

impl LowRank {
    /// The probability of dropping an input in this forward, if there is any.
    pub(in crate::nn) fn dropout(&self) -> Option<f32> {
        (self.drop_p > 0.0 && !modes::current().no_grad).then_some(self.drop_p)
    }

    /// The length of each output's weights.
    pub fn lengths(weight: &Tensor, is_table: bool) -> Result<Tensor> {
        Ok(widened(weight)?.sqr()?.sum(usize::from(!is_table))?.sqrt()?)
    }

    /// `weight` plus the low-rank product.
    fn sum(&self, weight: &Tensor, read: fn(&Linear) -> Result<Tensor>) -> Result<Tensor> {
        let (up, down) = ((widened(&read(&self.up)?)? * self.scale)?, widened(&read(&self.down)?)?);
        let product =
            || if self.is_on_table { down.t()?.matmul(&up.t()?) } else { up.matmul(&down) };
        let change = apart(up.device(), product)?;
        Ok((weight.to_device(change.device())?.to_dtype(change.dtype())? + change)?)
    }

    /// What DoRA multiplies each output of the weight `sum` by.
    fn factors(&self, magnitude: &Tensor, sum: &Tensor) -> Result<Tensor> {
        // DoRA takes the lengths for constants. A gradient check would call that wrong.
        let sum = if modes::current().checking { sum.clone() } else { sum.detach() };
        let lengths = Self::lengths(&sum, self.is_on_table)?.maximum(1e-30)?;
        Ok((if graph::tracks(magnitude) { magnitude.clone() } else { magnitude.detach() }
            / lengths)?)
    }

    /// [`Self::factors`] over the weight in `base`. `None` for plain LoRA.
    fn factors_over(&self, base: &Slot) -> Result<Option<Tensor>> {
        let Some(magnitude) = &self.magnitude else { return Ok(None) };
        let read = if modes::current().checking { Linear::try_weight } else { Linear::master };
        self.factors(magnitude, &self.sum(&base.values()?, read)?).map(Some)
    }

    pub(super) fn merged(
        &self,
        weight: &Tensor,
        read: fn(&Linear) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let with_tokens =
            self.tokens.as_ref().map(|tokens| tokens.merged(weight, read)).transpose()?;
        let sum = self.sum(with_tokens.as_ref().unwrap_or(weight), read)?;
        let Some(magnitude) = &self.magnitude else { return Ok(sum) };
        let factors = self.factors(magnitude, &sum)?.unsqueeze(usize::from(!self.is_on_table))?;
        Ok(sum.broadcast_mul(&factors)?)
    }

    /// The output of `layer` with this adapter. `y` is its output without.
    pub(in crate::nn) fn forward(&self, layer: &Linear, x: &Tensor, y: Tensor) -> Result<Tensor> {
        let y = match &self.tokens {
            Some(tokens) => tokens.forward(layer, x, &y)?,
            None => y,
        };
        let kept = self.dropout().map(|drop_p| ops::dropout(x, drop_p)).transpose()?;
        let reduced = (self.down.forward(kept.as_ref().unwrap_or(x))? * self.scale)?;
        let change = self.up.forward(&reduced)?;
        let Some(factors) = self.factors_over(&layer.slot)? else { return Ok((y + change)?) };
        let product = match (&kept, layer.bias()) {
            (None, None) => y.clone(),
            _ => layer.product(kept.as_ref().unwrap_or(x))?,
        };
        Ok(in_f32([&y, &product, &change], |[y, product, change]| {
            (y + product.broadcast_mul(&(&factors - 1.0)?)?)? + change.broadcast_mul(&factors)?
        })?)
    }

    /// The `rows` that `ids` have in the table of `base`, with this adapter.
    pub(in crate::nn) fn look_up(
        &self,
        base: &Slot,
        ids: &Tensor,
        rows: &Tensor,
    ) -> Result<Tensor> {
        let reduced = in_f32([&self.down.try_weight()?], |[down]| {
            down.index_select(ids, 1)?.t()?.contiguous()? * self.scale
        })?;
        let sum = (rows + self.up.forward(&reduced)?)?;
        match self.factors_over(base)? {
            Some(factors) => Ok(in_f32([&sum], |[sum]| sum.broadcast_mul(&factors))?),
            None => Ok(sum),
        }
    }
}
