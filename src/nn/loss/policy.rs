//! Group Relative Policy Optimization: learning from the rewards of a model's own samples.

use candle_core::{Result, Tensor};

use super::{matching, require_non_negative};
use crate::autograd::graph;
use crate::error::Error;
use crate::nn::ops::masked;
use crate::nn::precision::widened;
use crate::nn::require_float;

/// How much better each sample of one prompt is than the others: its reward less their mean, over their standard
/// deviation plus 1e-4, as in TRL. Equal rewards give zeros.
///
/// # Errors
/// A group of fewer than two, and a reward that is not finite.
pub fn group_advantages(rewards: &[f64]) -> crate::Result<Vec<f64>> {
    if rewards.len() < 2 {
        return Err(Error::invalid("the size of a group", rewards.len(), "at least 2"));
    }
    if !rewards.iter().all(|reward| reward.is_finite()) {
        return Err(Error::not_finite("a reward"));
    }
    // In this unit nothing overflows, and from the first reward equal ones are exactly zero.
    let unit = rewards.iter().fold(1.0, |largest, reward| reward.abs().max(largest));
    let offsets = Vec::from_iter(rewards.iter().map(|reward| reward / unit - rewards[0] / unit));
    let count = rewards.len() as f64;
    let mean = offsets.iter().sum::<f64>() / count;
    let variance =
        offsets.iter().map(|offset| (offset - mean).powi(2)).sum::<f64>() / (count - 1.0);
    Ok(offsets.iter().map(|offset| (offset - mean) / (variance.sqrt() + 1e-4 / unit)).collect())
}

/// The settings of [`grpo`]. The defaults are TRL's.
#[derive(Clone, Copy, Debug)]
pub struct Grpo<'a> {
    /// Those of the model that drew the samples. They are needed only if it has taken a step since.
    pub old_log_probs: Option<&'a Tensor>,
    /// A token stops gaining once its probability has moved from the old one by this share. 0.2 by default.
    pub clip: f64,
    /// The log-probabilities of a reference model, and the weight of a penalty on the KL divergence from it.
    pub penalty: Option<(&'a Tensor, f64)>,
}

impl Default for Grpo<'_> {
    fn default() -> Self {
        Self { old_log_probs: None, clip: 0.2, penalty: None }
    }
}

/// GRPO's loss, as a mean over the tokens where `mask` is not zero. That is TRL's default, `dapo`.
///
/// `log_probs` are those of the samples' tokens, such as `[batch, tokens]`, and `mask` has that shape.
/// [`advantages`](group_advantages) have it too, or are `[batch]`. Only `log_probs` get a gradient.
pub fn grpo(
    log_probs: &Tensor,
    advantages: &Tensor,
    mask: &Tensor,
    Grpo { old_log_probs, clip, penalty }: Grpo,
) -> Result<Tensor> {
    require_float(log_probs)?;
    require_non_negative("GRPO's clip", clip)?;
    let log_probs = widened(log_probs)?;
    let constant = |name, tensor: &Tensor| matching(name, &tensor.detach(), &log_probs);
    let advantages = match (advantages.dims(), log_probs.dims()) {
        ([rows], [batch, _]) if rows == batch => {
            advantages.unsqueeze(1)?.broadcast_as(log_probs.shape())?
        }
        _ => advantages.clone(),
    };
    let advantages = constant("the advantages", &advantages)?;
    let is_ignored = constant("the mask", mask)?.eq(0.0)?;
    // What is ignored may hold anything, and must not overflow.
    let change_from =
        |name, other| masked(&(&log_probs - constant(name, other)?)?, &is_ignored, 0.0);

    let ratios = change_from("`old_log_probs`", old_log_probs.unwrap_or(&log_probs))?.exp()?;
    let gains = (&ratios * &advantages)?;
    let clipped = (ratios.detach().clamp(1.0 - clip, 1.0 + clip)? * &advantages)?;
    let mut losses = clipped.lt(&gains)?.where_cond(&clipped, &gains)?.neg()?;
    if let Some((reference, weight)) = penalty {
        require_non_negative("the weight of GRPO's penalty", weight)?;
        let drift = change_from("the reference's log-probabilities", reference)?;
        let divergence = (((drift.neg()?.exp()? + drift)? - 1.0)? * &ratios)?;
        losses = (losses + (divergence * weight)?)?;
    }
    let count = is_ignored.eq(0u8)?.to_dtype(losses.dtype())?.sum_all()?.maximum(1.0)?;
    (masked(&losses, &is_ignored, 0.0)?.sum_all()? / count).map(graph::finish)
}
