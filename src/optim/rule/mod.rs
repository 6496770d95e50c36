//! The update rule, Adam: its state, and what one step asks of a back end.
//!
//! It sees one variable and its checked gradient. Gathering, clipping, skipping, checkpoints and
//! peers are the optimizer's, and know the state only by its names.

mod state;

use candle_core::Tensor;
pub(crate) use state::Layout;
pub(super) use state::{Encodings, State, StateName};

use super::groups::Overrides;
use super::{Options, ParamsFusedAdam};
use crate::backend::{AdamStep, Coefficients, GradientSum, SecondMoment};
use crate::fp8::NoiseKey;
use crate::fp8::OptLevel;

/// Under a factored second moment, no weight moves by more than this many times the learning rate. Adam
/// moves a rare row by up to 3.2 times.
const LARGEST_STEP: f64 = 4.0;

/// What all the variables of one step share.
pub(super) struct Rule<'a> {
    /// With the scheduled learning rate.
    pub hyperparameters: ParamsFusedAdam,
    pub level: OptLevel,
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
    pub has_rested: bool,
    pub noise: NoiseKey,
}

impl Rule<'_> {
    pub fn layout(&self) -> Layout<'_> {
        Layout { level: self.level, options: self.options, beta1: self.hyperparameters.beta1 }
    }

    pub fn step<'a>(&self, subject: Subject<'a>) -> AdamStep<'a> {
        let State { first, second, rows, columns, peak, master } = subject.state;
        let is_global = self.options.global_step && !subject.has_rested;
        let steps = if is_global { self.applied + 1 } else { subject.steps };
        let second = match (second, rows, columns) {
            (Some(whole), ..) => SecondMoment::Whole(whole),
            (_, Some(rows), Some(columns)) => {
                let correction = self.correction(self.betas(subject.group).0, steps);
                SecondMoment::Factored { rows, columns, limit: (LARGEST_STEP * correction) as f32 }
            }
            _ => unreachable!("all encodings have a second moment"),
        };
        AdamStep {
            weight: subject.weight,
            gradient: subject.gradient,
            first: first.as_mut(),
            second,
            peak: peak.as_mut(),
            master: master.as_mut(),
            coefficients: self.coefficients(subject.group, steps),
            noise: subject.noise,
            lazy: self.options.lazy_mode,
        }
    }

    fn betas(&self, group: Overrides) -> (f64, f64) {
        group.betas.unwrap_or((self.hyperparameters.beta1, self.hyperparameters.beta2))
    }

    /// The share of its full size that a moment has after `steps`.
    fn correction(&self, beta: f64, steps: u64) -> f64 {
        let exponent = i32::try_from(steps).unwrap_or(i32::MAX);
        if self.hyperparameters.bias_correction { 1.0 - beta.powi(exponent) } else { 1.0 }
    }

    fn coefficients(&self, group: Overrides, steps: u64) -> Coefficients {
        let shared = &self.hyperparameters;
        let (beta1, beta2) = self.betas(group);
        let lr = shared.lr * group.lr_ratio.unwrap_or(1.0);
        let decay = group.weight_decay.unwrap_or(shared.weight_decay);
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
            step_size: (lr / self.correction(beta1, steps)) as f32,
            root_correction: self.correction(beta2, steps).sqrt().recip() as f32,
            eps: shared.eps as f32,
        }
    }
}
