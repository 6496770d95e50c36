//! Losses that learn from preferences. Each takes the log-probabilities of whole answers: sums over their tokens.

use candle_core::{Result, Tensor};

use super::{matching, require_non_negative, require_positive};
use crate::autograd::graph;
use crate::error::Error;
use crate::nn::precision::widened;
use crate::nn::{ops, require_float};

/// How much likelier each answer is than under the reference model, which gets no gradient.
fn log_ratios(log_probs: &Tensor, reference: &Tensor) -> Result<Tensor> {
    require_float(log_probs)?;
    if log_probs.rank() != 1 || log_probs.elem_count() == 0 {
        let expected = "[answers], with the sum over each answer's tokens";
        return Err(Error::shape("the log-probabilities", log_probs.dims(), expected).into());
    }
    let log_probs = widened(log_probs)?;
    &log_probs - matching("the reference's log-probabilities", &reference.detach(), &log_probs)?
}

/// The mean loss of Direct Preference Optimization, as TRL's `sigmoid` loss. All four tensors are `[pairs]`.
///
/// It is ln 2 while the model equals the reference. A larger `beta` keeps it nearer to that; 0.1 is usual.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let chosen = Tensor::new(&[-12f32, -30.], &Device::Cpu)?;
/// let rejected = Tensor::new(&[-15f32, -9.], &Device::Cpu)?;
/// let loss = msamp::nn::loss::dpo(&chosen, &rejected, &chosen, &rejected, 0.1)?;
/// assert!((loss.to_scalar::<f32>()? - 2f32.ln()).abs() < 1e-6);
/// # Ok::<(), msamp::Error>(())
/// ```
pub fn dpo(
    chosen: &Tensor,
    rejected: &Tensor,
    reference_chosen: &Tensor,
    reference_rejected: &Tensor,
    beta: f64,
) -> Result<Tensor> {
    require_positive("DPO's beta", beta)?;
    let (chosen, rejected) =
        (log_ratios(chosen, reference_chosen)?, log_ratios(rejected, reference_rejected)?);
    let margins = ((&chosen - matching("`rejected`", &rejected, &chosen)?)? * beta)?;
    ops::log_sigmoid(&margins)?.mean_all()?.neg().map(graph::finish)
}

/// The settings of [`kto`]. The defaults are TRL's.
#[derive(Clone, Copy, Debug)]
pub struct Kto {
    /// A larger one keeps the model nearer to the reference. 0.1 by default.
    pub beta: f64,
    /// The factor on the loss of a good answer. Raise that of the rarer kind, so that both count equally.
    pub good_weight: f64,
    /// The factor on the loss of a bad answer.
    pub bad_weight: f64,
}

impl Default for Kto {
    fn default() -> Self {
        Self { beta: 0.1, good_weight: 1.0, bad_weight: 1.0 }
    }
}

/// The mean loss of Kahneman-Tversky Optimization, for answers that are each good or bad. Both tensors are `[answers]`.
///
/// `kl` says how far the model has moved as a whole: the mean of `log_probs - reference` over answers that are put
/// after another record's prompt. Below zero, it counts as zero.
pub fn kto(
    log_probs: &Tensor,
    reference: &Tensor,
    is_good: &[bool],
    kl: f64,
    Kto { beta, good_weight, bad_weight }: Kto,
) -> Result<Tensor> {
    require_positive("KTO's beta", beta)?;
    require_non_negative("`good_weight`", good_weight)?;
    require_non_negative("`bad_weight`", bad_weight)?;
    let ratios = log_ratios(log_probs, reference)?;
    let by_label = |good: f64, bad: f64| {
        let values = is_good.iter().map(|&is_good| if is_good { good } else { bad });
        matching("`is_good`", &Tensor::from_iter(values, &crate::backend::HOST)?, &ratios)
    };
    // Unlike `max`, this keeps a NaN.
    let gains = (&ratios - kl.clamp(0.0, f64::INFINITY))?;
    let losses = ops::sigmoid(&(gains * by_label(-beta, beta)?)?)?;
    (losses * by_label(good_weight, bad_weight)?)?.mean_all().map(graph::finish)
}
