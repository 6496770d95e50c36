//! Reporting the values that a step pushed against a limit of their format.

use std::sync::Mutex;

use candle_core::{Device, Tensor};

use super::parameter::Parameter;
use super::{AnyAdam, LimitedValues};
use crate::error::{list, warn};
use crate::kernels::adam::Limited;
use crate::param::lock;

/// The counts of the latest update, by the parameters' names.
#[derive(Default)]
pub(super) struct LimitLog {
    known: Mutex<Vec<(String, Limited)>>,
    /// Those that the next step fetches from a GPU, along with its norms.
    waiting: Mutex<Vec<(Vec<String>, Tensor)>>,
    warned_of_floor: bool,
    warned_of_range: bool,
}

impl LimitLog {
    pub fn add(&self, name: &str, limited: Limited) {
        if limited != Limited::default() {
            lock(&self.known).push((name.to_owned(), limited));
        }
    }

    pub fn add_from_device(&self, names: Vec<String>, counts: Tensor) {
        lock(&self.waiting).push((names, counts));
    }

    /// The names, and three counts for each, that wait on `gpu`.
    pub fn take_waiting(&self, gpu: &Device) -> Vec<(Vec<String>, Tensor)> {
        lock(&self.waiting).extract_if(.., |(_, counts)| counts.device().same_device(gpu)).collect()
    }
}

/// Whether the floor holds back a block's worth of weights beside an outlier, or a column's worth for
/// longer than chance does.
fn is_held_back(parameter: &Parameter, limited: Limited) -> bool {
    let is_lasting =
        parameter.steps >= 10 && 512 * limited.floored >= parameter.grid().len() as u64;
    limited.floored_blocks > 0 || (limited.floored > 0 && is_lasting)
}

impl AnyAdam {
    /// The counts for a step's report. Each kind draws one warning.
    pub(super) fn take_limited(&mut self) -> Vec<LimitedValues> {
        let mut known = std::mem::take(&mut *lock(&self.limits.known));
        known.sort_by(|a, b| a.0.cmp(&b.0));
        let names = |is_shown: &dyn Fn(&Parameter, Limited) -> bool| -> Vec<String> {
            let shown = known.iter().filter(|(name, limited)| {
                self.position(name).is_ok_and(|at| is_shown(&self.parameters[at], *limited))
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
