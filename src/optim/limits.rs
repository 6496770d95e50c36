//! What a step does about values at a limit of their format: it widens moments, and refuses what F16
//! cannot hold.

use std::sync::atomic::{AtomicU8, Ordering};

use super::{AnyAdam, LimitedValues, TrainedVar};
use crate::backend::{Limited, Reading};
use crate::error::{Error, Result};

/// A gradient that is lost in F16 for fewer steps may be growing, as that of LoRA's A is at first.
const UNDERFLOW_STEPS: u32 = 10;

/// The counts of the latest update, by the variables' names.
#[derive(Default)]
pub(super) struct LimitLog {
    known: Vec<(String, Limited)>,
    /// Those that the next step fetches, along with its norms.
    waiting: Vec<(Vec<String>, Reading)>,
    /// The variables that the next step is to refuse.
    saturated: Vec<String>,
}

impl LimitLog {
    /// Notes the `counts` that an update gave for `len` variables.
    pub fn add(&mut self, len: usize, name_of: impl Fn(usize) -> String, counts: Reading) {
        let Some(values) = counts.values() else {
            return self.waiting.push(((0..len).map(name_of).collect(), counts));
        };
        for (at, limited) in Limited::each_of(values).enumerate() {
            if limited != Limited::default() {
                self.known.push((name_of(at), limited));
            }
        }
    }

    pub fn readings(&self) -> impl Iterator<Item = &Reading> {
        self.waiting.iter().map(|(_, counts)| counts)
    }

    /// The counts that have reached the host, sorted by name.
    fn take_known(&mut self) -> Vec<(String, Limited)> {
        for (names, counts) in std::mem::take(&mut self.waiting) {
            self.add(names.len(), |at| names[at].clone(), counts);
        }
        self.known.sort_by(|a, b| a.0.cmp(&b.0));
        std::mem::take(&mut self.known)
    }
}

/// Whether F16's rounding changes `len` values with this sum of squares by a seventh or more.
pub(super) fn is_lost_in_f16(squared_norm: f64, len: usize) -> bool {
    squared_norm > 0.0 && squared_norm < len as f64 * 2f64.powi(-46)
}

/// What a master's F16 entry in a store has done to its gradient.
#[derive(Clone, Copy)]
pub(super) enum F16Exposure {
    /// Some of the gradient has been F16, which matters if the whole is small.
    Passed = 1,
    Lost = 2,
}

#[derive(Default)]
pub(super) struct Underflow {
    /// The gravest [`F16Exposure`] since the last step.
    exposure: AtomicU8,
    steps_in_a_row: u32,
}

impl TrainedVar {
    pub(super) fn expose_to_f16(&self, exposure: F16Exposure, applies: bool) {
        if applies {
            self.underflow.exposure.fetch_max(exposure as u8, Ordering::Relaxed);
        }
    }
}

impl AnyAdam {
    /// Fails if F16 keeps losing a gradient.
    pub(super) fn refuse_underflow(&mut self, squared_norms: &[f64]) -> Result<()> {
        let mut refused = None;
        for (variable, &squared_norm) in self.variables.iter_mut().zip(squared_norms) {
            let (len, underflow) = (variable.whole_grid().len(), &mut variable.underflow);
            let exposure = std::mem::take(underflow.exposure.get_mut());
            let is_lost = exposure == F16Exposure::Lost as u8
                || exposure == F16Exposure::Passed as u8 && is_lost_in_f16(squared_norm, len);
            underflow.steps_in_a_row = if is_lost { underflow.steps_in_a_row + 1 } else { 0 };
            if underflow.steps_in_a_row >= UNDERFLOW_STEPS {
                refused.get_or_insert_with(|| variable.name.clone());
            }
        }
        refused.map_or(Ok(()), |name| Err(Error::GradientUnderflow { name }))
    }

    /// Fails once for each report of weights at the end of F16's range.
    pub(super) fn refuse_overflow(&mut self) -> Result<()> {
        let names = std::mem::take(&mut self.limits.saturated);
        if names.is_empty() { Ok(()) } else { Err(Error::WeightOverflow { names }) }
    }

    /// The counts for a step's report. Those of shards are acted on once all ranks' are known.
    pub(super) fn take_limited(&mut self) -> Vec<LimitedValues> {
        let public = |(name, Limited { floored, floored_blocks, saturated })| LimitedValues {
            name,
            floored,
            floored_blocks,
            saturated,
        };
        let limited: Vec<_> = self.limits.take_known().into_iter().map(public).collect();
        if self.variables.iter().all(|variable| variable.shard.is_none()) {
            self.act_on(&limited);
        }
        limited
    }

    pub(super) fn act_on(&mut self, limited: &[LimitedValues]) {
        for counts in limited {
            let Ok(position) = self.position(&counts.name) else { continue };
            let variable = &mut self.variables[position];
            variable.has_wide_moments |= is_held_back(variable, counts);
            self.limits.saturated.extend((counts.saturated > 0).then(|| counts.name.clone()));
        }
    }
}

/// Whether the floor holds back a column's worth of weights, beside an outlier or for longer than chance
/// does. Fewer are not worth five more bytes for each weight of the variable.
fn is_held_back(variable: &TrainedVar, counts: &LimitedValues) -> bool {
    let is_many = counts.floored > 0 && 512 * counts.floored >= variable.whole_grid().len() as u64;
    is_many && (counts.floored_blocks > 0 || variable.steps >= 10)
}
