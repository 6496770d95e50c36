use serde::{Deserialize, Serialize};

use super::Schedule;
use super::hyperparameters::positive;
use crate::error::{Error, Result};
use crate::level::OptLevel;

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
    /// the number of gradients that the variable has had, as PyTorch does.
    pub global_step: bool,
    /// Keeps an F32 copy of each 16-bit variable, instead of rounding its updates stochastically.
    pub f32_master: bool,
    /// Stores the second moment of matrices in one byte. It needs level O2. With `amsgrad`, it is
    /// the maximum that takes one byte.
    pub second_moment_8bit: bool,
    /// Scales the gradients down so that their joint L2 norm is at most this.
    pub max_grad_norm: Option<f64>,
    /// Multiplies the learning rate by a factor that follows the count of applied steps.
    pub schedule: Option<Schedule>,
    /// Makes a variable without a gradient an error, before anything is updated, not a warning.
    pub strict: bool,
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
            max_grad_norm: None,
            schedule: None,
            strict: false,
            track_health: false,
            seed: 0,
            max_skipped_steps: 50,
        }
    }
}

impl Options {
    pub(crate) fn validate(&self, level: OptLevel) -> Result<()> {
        if self.second_moment_8bit && level != OptLevel::O2 {
            return Err(Error::invalid("the level", level, "O2 for `second_moment_8bit`"));
        }
        if self.max_skipped_steps == 0 {
            return Err(Error::invalid("max_skipped_steps", 0, "at least 1"));
        }
        self.max_grad_norm.map_or(Ok(()), |limit| positive("max_grad_norm", limit))?;
        self.schedule.as_ref().map_or(Ok(()), Schedule::validate)
    }
}
