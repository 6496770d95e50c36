//! The update rule, Adam: its state, and what one step asks of a back end.
//!
//! It sees one variable and its checked gradient. Gathering, clipping, skipping, checkpoints and
//! peers are the optimizer's, and know the state only by its names.

mod state;

use candle_core::Tensor;
pub(super) use state::{Encodings, State, StateName};

use super::groups::Overrides;
use super::{Options, ParamsFusedAdam};
use crate::backend::{AdamStep, Coefficients, GradientSum};
use crate::fp8::NoiseKey;

/// What all the variables of one step share.
pub(super) struct Rule<'a> {
    /// With the scheduled learning rate.
    pub hyperparameters: ParamsFusedAdam,
    pub options: &'a Options,
    /// The optimizer's applied steps before this one.
    pub applied: u64,
    /// For clipping, and for the mean over the ranks.
    pub gradient_scale: f64,
}

/// One variable, as the rule sees it.
pub(super) struct Subject<'a> {
    pub weight: &'a Tensor,
    pub gradient: &'a GradientSum<'a>,
    /// In the [`Encodings`] of this step.
    pub state: &'a mut State,
    pub group: Overrides,
    /// Its updates, this one included.
    pub steps: u64,
    pub noise: NoiseKey,
}

impl Rule<'_> {
    pub fn step<'a>(&self, subject: Subject<'a>) -> AdamStep<'a> {
        let State { first: Some(first), second: Some(second), peak, master } = subject.state else {
            unreachable!("all encodings have both moments");
        };
        let steps = if self.options.global_step { self.applied + 1 } else { subject.steps };
        AdamStep {
            weight: subject.weight,
            gradient: subject.gradient,
            first,
            second,
            peak: peak.as_mut(),
            master: master.as_mut(),
            coefficients: self.coefficients(subject.group, steps),
            noise: subject.noise,
            lazy: self.options.lazy_mode,
        }
    }

    fn coefficients(&self, group: Overrides, steps: u64) -> Coefficients {
        let shared = &self.hyperparameters;
        let (beta1, beta2) = group.betas.unwrap_or((shared.beta1, shared.beta2));
        let lr = shared.lr * group.lr_ratio.unwrap_or(1.0);
        let decay = group.weight_decay.unwrap_or(shared.weight_decay);
        let exponent = i32::try_from(steps).unwrap_or(i32::MAX);
        let correction =
            |beta: f64| if shared.bias_correction { 1.0 - beta.powi(exponent) } else { 1.0 };
        let (l2, decoupled) = if shared.adam_w_mode { (0.0, lr * decay) } else { (decay, 0.0) };
        let direction = if self.options.maximize { -1.0 } else { 1.0 };
        Coefficients {
            gradient_scale: (direction * self.gradient_scale) as f32,
            l2: l2 as f32,
            beta1: beta1 as f32,
            gain1: (1.0 - beta1) as f32,
            beta2: beta2 as f32,
            gain2: (1.0 - beta2) as f32,
            decay: decoupled as f32,
            step_size: (lr / correction(beta1)) as f32,
            root_correction: correction(beta2).sqrt().recip() as f32,
            eps: shared.eps as f32,
        }
    }
}
