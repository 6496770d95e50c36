use serde::{Deserialize, Serialize};

use super::Schedule;
use super::hyperparameters::positive;
use crate::error::{Error, Result};
use crate::fp8::OptLevel;

/// What every optimizer offers beyond its hyperparameters. Set them with
/// [`AnyAdam::configure`](super::AnyAdam::configure). All are off by default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Options {
    /// Divides by the largest second moment so far, at the cost of a second array of that size.
    pub amsgrad: bool,
    /// Climbs the gradient.
    pub maximize: bool,
    /// Leaves the rows that a row-sparse gradient lacks untouched, moments and decay included, so
    /// that a step costs only the rows present. Otherwise they count as zeros.
    pub lazy_mode: bool,
    /// Corrects every variable's bias by the optimizer's step count, as candle does, instead of by
    /// the number of gradients that the variable has had, as PyTorch does. A variable that has been
    /// frozen counts its own.
    pub global_step: bool,
    /// Keeps every trained value in F32. `initialize` then gives no layer an F16 master, so the VarMap's
    /// entries stay as they are. A variable that has 16 bits already gets an F32 copy in the optimizer.
    pub f32_master: bool,
    /// Stores the second moment of matrices in one byte. It needs level O2. With `amsgrad`, it is
    /// the maximum that takes one byte.
    pub second_moment_8bit: bool,
    /// Keeps the second moment of a matrix as a mean for each row and each column, as Adafactor does,
    /// and limits a weight's step to four times the learning rate. This is no longer Adam. It needs a
    /// low-bit optimizer that is not sharded, without `amsgrad` or `second_moment_8bit`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub factored: bool,
    /// Has `backward_step` update each converted layer as soon as its gradient is complete, and free
    /// that gradient. The result is that of an ordinary step, unless one is cut short: see
    /// [`StepReport::updated_before_skip`](super::StepReport::updated_before_skip).
    ///
    /// It needs a low-bit optimizer in one process. No step has all the gradients, so `max_grad_norm`,
    /// `accumulate` and `step` are errors.
    #[serde(skip)]
    pub step_in_backward: bool,
    /// Scales the gradients down so that their joint L2 norm is at most this.
    pub max_grad_norm: Option<f64>,
    /// Multiplies the learning rate by a factor that follows the count of applied steps.
    pub schedule: Option<Schedule>,
    /// Keeps an exponential average of the weights in F32, at four bytes each, for
    /// [`AnyAdam::with_average`](super::AnyAdam::with_average). The first applied step copies them, and
    /// each later one keeps this share of the average. Unsetting it drops the average.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub average_decay: Option<f64>,
    /// Makes any step in which a variable has no gradient an error, before anything is updated.
    pub strict: bool,
    /// Accepts a layer that runs in each of the first ten steps and never gets a gradient, which is
    /// otherwise [`Error::MissingGradients`].
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub allow_unused: bool,
    /// Measures each FP8 cast for [`StepReport::health`](super::StepReport::health), which costs
    /// a further pass over every operand.
    pub track_health: bool,
    /// The seed of stochastic rounding; 0 by default.
    pub seed: u64,
    /// This many non-finite steps in a row are an error; 50 by default.
    pub max_skipped_steps: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            amsgrad: false,
            maximize: false,
            lazy_mode: false,
            global_step: false,
            f32_master: false,
            second_moment_8bit: false,
            factored: false,
            step_in_backward: false,
            max_grad_norm: None,
            schedule: None,
            average_decay: None,
            strict: false,
            allow_unused: false,
            track_health: false,
            seed: 0,
            max_skipped_steps: 50,
        }
    }
}

/// Declares [`Chosen`] over the options that a checkpoint may set. The others decide the memory, and stay.
macro_rules! chosen {
    ($($option:ident)+; $($kept:ident)+) => {
        /// Which options the program has changed itself.
        #[derive(Default)]
        pub(super) struct Chosen {
            $($option: bool,)+
        }

        impl Chosen {
            pub fn note(&mut self, before: &Options, after: &Options) {
                $(self.$option |= before.$option != after.$option;)+
            }

            /// The options of an optimizer that has `own`, once it has loaded `saved`.
            pub fn merge(&self, own: &Options, saved: &Options) -> Options {
                Options {
                    $($option: if self.$option { own.$option } else { saved.$option },)+
                    $($kept: own.$kept,)+
                }
            }
        }
    };
}
chosen! {
    amsgrad maximize lazy_mode global_step max_grad_norm schedule average_decay strict allow_unused
    track_health seed max_skipped_steps;
    f32_master second_moment_8bit factored step_in_backward
}

impl Options {
    /// Fails unless several ranks can have these options.
    pub(crate) fn validate_for_ranks(&self, is_sharded: bool) -> Result<()> {
        if self.step_in_backward {
            return Err(Error::conflict(
                "`step_in_backward`",
                "several ranks",
                "they sum their gradients after backward",
            ));
        }
        if self.factored && is_sharded {
            return Err(Error::conflict("`factored`", "sharding", "no rank has a whole column"));
        }
        Ok(())
    }

    pub(crate) fn validate(&self, level: OptLevel) -> Result<()> {
        if self.second_moment_8bit && level != OptLevel::O2 {
            return Err(Error::conflict("`second_moment_8bit`", level, "it needs level O2"));
        }
        for (name, is_set) in
            [("factored", self.factored), ("step_in_backward", self.step_in_backward)]
        {
            if is_set && level == OptLevel::O0 {
                return Err(Error::conflict(
                    format_args!("`{name}`"),
                    "a full-precision optimizer",
                    "it needs level O1 or O2",
                ));
            }
        }
        if self.factored && (self.amsgrad || self.second_moment_8bit) {
            let other = if self.amsgrad { "`amsgrad`" } else { "`second_moment_8bit`" };
            return Err(Error::conflict(
                other,
                "`factored`",
                "that keeps no second moment for each weight",
            ));
        }
        if self.step_in_backward && self.max_grad_norm.is_some() {
            return Err(Error::conflict(
                "`max_grad_norm`",
                "`step_in_backward`",
                "the layers are updated before the norm is known",
            ));
        }
        if let Some(decay) = self.average_decay.filter(|decay| !(0.0..1.0).contains(decay)) {
            return Err(Error::invalid("`average_decay`", decay, "in [0, 1)"));
        }
        if self.strict && self.allow_unused {
            return Err(Error::conflict(
                "`allow_unused`",
                "`strict`",
                "they ask for opposite things",
            ));
        }
        if self.max_skipped_steps == 0 {
            return Err(Error::invalid("max_skipped_steps", 0, "at least 1"));
        }
        self.max_grad_norm.map_or(Ok(()), |limit| positive("max_grad_norm", limit))?;
        self.schedule.as_ref().map_or(Ok(()), Schedule::validate)
    }
}
