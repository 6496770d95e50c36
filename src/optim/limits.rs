//! Reporting the values that a step pushed against a limit of their format.

use super::{AnyAdam, LimitedValues, TrainedVar};
use crate::backend::{Limited, Reading};
use crate::error::{list, warn};

/// The counts of the latest update, by the variables' names.
#[derive(Default)]
pub(super) struct LimitLog {
    known: Vec<(String, Limited)>,
    /// Those that the next step fetches, along with its norms.
    waiting: Vec<(Vec<String>, Reading)>,
    warned_of_floor: bool,
    warned_of_range: bool,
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

/// Whether the floor holds back a block's worth of weights beside an outlier, or a column's worth for
/// longer than chance does.
fn is_held_back(variable: &TrainedVar, limited: Limited) -> bool {
    let is_lasting = variable.steps >= 10 && 512 * limited.floored >= variable.grid().len() as u64;
    limited.floored_blocks > 0 || (limited.floored > 0 && is_lasting)
}

impl AnyAdam {
    /// The counts for a step's report. Each kind draws one warning.
    pub(super) fn take_limited(&mut self) -> Vec<LimitedValues> {
        let known = self.limits.take_known();
        let names = |is_shown: &dyn Fn(&TrainedVar, Limited) -> bool| -> Vec<String> {
            let shown = known.iter().filter(|(name, limited)| {
                self.position(name).is_ok_and(|at| is_shown(&self.variables[at], *limited))
            });
            shown.map(|(name, _)| name.clone()).collect()
        };
        let (floored, saturated) =
            (names(&is_held_back), names(&|_, limited| limited.saturated > 0));
        if !floored.is_empty() && !std::mem::replace(&mut self.limits.warned_of_floor, true) {
            warn(format_args!(
                "some weights of {} move more slowly than under Adam, because a neighbour's gradient \
                 is over 20,000 times theirs. `StepReport::limited` counts them. Level O1, or \
                 `Config::exclude`, has no such limit",
                list(&floored)
            ));
        }
        if !saturated.is_empty() && !std::mem::replace(&mut self.limits.warned_of_range, true) {
            warn(format_args!(
                "some weights of {} have reached 65504, and F16 goes no further. \
                 `StepReport::limited` counts them. For an F32 model, set `Config::f32_master`",
                list(&saturated)
            ));
        }
        let public =
            |(name, Limited { floored, saturated, .. })| LimitedValues { name, floored, saturated };
        known.into_iter().map(public).collect()
    }
}
