use candle_nn::ParamsAdamW;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// The hyperparameters of [`Adam`](super::Adam) and [`LbAdam`](super::LbAdam).
#[derive(Clone, Debug, PartialEq)]
pub struct ParamsAdam {
    /// The learning rate; 0.001 by default.
    pub lr: f64,
    /// The decay of the first moment; 0.9 by default.
    pub beta1: f64,
    /// The decay of the second moment; 0.999 by default.
    pub beta2: f64,
    /// Added to the root of the second moment; 1e-8 by default.
    pub eps: f64,
    /// L2 decay, which is added to the gradient; 0 by default.
    pub weight_decay: f64,
}

/// The hyperparameters of [`FusedAdam`](super::FusedAdam) and [`DsAdam`](super::DsAdam), which
/// cover those of the other fronts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ParamsFusedAdam {
    /// The learning rate; 0.001 by default.
    pub lr: f64,
    /// The decay of the first moment; 0.9 by default.
    pub beta1: f64,
    /// The decay of the second moment; 0.999 by default.
    pub beta2: f64,
    /// Added to the root of the second moment; 1e-8 by default.
    pub eps: f64,
    /// 0 by default.
    pub weight_decay: f64,
    /// Decoupled weight decay (the default) instead of L2.
    pub adam_w_mode: bool,
    /// Corrects the moments for starting at zero (the default).
    pub bias_correction: bool,
}

impl Default for ParamsFusedAdam {
    fn default() -> Self {
        ParamsAdamW { weight_decay: 0.0, ..ParamsAdamW::default() }.into()
    }
}

impl Default for ParamsAdam {
    fn default() -> Self {
        let ParamsAdamW { lr, beta1, beta2, eps, .. } = ParamsAdamW::default();
        Self { lr, beta1, beta2, eps, weight_decay: 0.0 }
    }
}

impl From<ParamsAdamW> for ParamsFusedAdam {
    fn from(ParamsAdamW { lr, beta1, beta2, eps, weight_decay }: ParamsAdamW) -> Self {
        Self { lr, beta1, beta2, eps, weight_decay, adam_w_mode: true, bias_correction: true }
    }
}

impl From<ParamsAdam> for ParamsFusedAdam {
    fn from(ParamsAdam { lr, beta1, beta2, eps, weight_decay }: ParamsAdam) -> Self {
        Self { lr, beta1, beta2, eps, weight_decay, adam_w_mode: false, bias_correction: true }
    }
}

/// One set of hyperparameters in each front's type, so that `params()` can lend it.
#[derive(Clone, Debug)]
pub(crate) struct Hyperparameters {
    pub fused: ParamsFusedAdam,
    pub adam: ParamsAdam,
    pub adam_w: ParamsAdamW,
}

impl From<ParamsFusedAdam> for Hyperparameters {
    fn from(fused: ParamsFusedAdam) -> Self {
        let ParamsFusedAdam { lr, beta1, beta2, eps, weight_decay, .. } = fused;
        let adam = ParamsAdam { lr, beta1, beta2, eps, weight_decay };
        Self { fused, adam, adam_w: ParamsAdamW { lr, beta1, beta2, eps, weight_decay } }
    }
}

impl ParamsFusedAdam {
    pub(super) fn validate(&self) -> Result<()> {
        non_negative("lr", self.lr)?;
        non_negative("weight_decay", self.weight_decay)?;
        // With no eps, a gradient that has always been zero would give 0 / 0.
        positive("eps", self.eps)?;
        betas(self.beta1, self.beta2)
    }
}

pub(super) fn non_negative(name: &str, value: f64) -> Result<()> {
    let valid = value >= 0.0 && (value as f32).is_finite();
    valid.then_some(()).ok_or_else(|| Error::invalid(name, value, "finite and not negative"))
}

pub(super) fn positive(name: &str, value: f64) -> Result<()> {
    let valid = value > 0.0 && (value as f32).is_normal();
    valid
        .then_some(())
        .ok_or_else(|| Error::invalid(name, value, "a positive number that an f32 can hold"))
}

pub(super) fn betas(beta1: f64, beta2: f64) -> Result<()> {
    match [("beta1", beta1), ("beta2", beta2)]
        .into_iter()
        .find(|(_, beta)| !(0.0..1.0).contains(beta))
    {
        Some((name, beta)) => Err(Error::invalid(name, beta, "in [0, 1)")),
        None => Ok(()),
    }
}
