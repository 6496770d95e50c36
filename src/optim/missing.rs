//! Variables without a gradient: telling a layer whose graph is cut from one that rests.

use super::{AnyAdam, TrainedVar};
use crate::autograd::frozen::Freezer;
use crate::error::{Error, MISSING_GRADIENT_CAUSE, Result, list, warn};
use crate::param::Runs;

/// A layer that runs in each of so many first steps must have had a gradient by the last.
const FIRST_STEPS: u64 = 10;

/// What a variable's layer has done while the variable waits for its first gradient.
#[derive(Default)]
pub(super) struct Wait {
    is_over: bool,
    steps: u64,
    /// Those in which the layer ran with a graph.
    steps_with_runs: u64,
    /// The layer's count at the last step.
    runs: u64,
}

impl Wait {
    pub fn new(runs: Option<u64>) -> Self {
        Self { runs: runs.unwrap_or(0), ..Self::default() }
    }
}

impl TrainedVar {
    fn expects_gradient(&self) -> bool {
        !self.is_statistic() && !self.is_frozen()
    }

    fn is_waiting(&self) -> bool {
        !self.wait.is_over && self.steps == 0
    }

    /// Whether a step without its gradient would be the last of the first, with its layer run in each.
    fn is_cut(&self) -> bool {
        let Wait { steps, steps_with_runs, runs, .. } = self.wait;
        self.is_waiting()
            && [steps, steps_with_runs] == [FIRST_STEPS - 1; 2]
            && Runs::of(self.id()).is_some_and(|now| now != runs)
    }
}

impl AnyAdam {
    /// The names of the trainable variables that have no gradient, unless that is an error.
    pub(super) fn missing(&self, has_gradient: impl Iterator<Item = bool>) -> Result<Vec<String>> {
        let all = self.variables.iter().zip(has_gradient);
        let absent =
            all.filter(|(variable, has_gradient)| !has_gradient && variable.expects_gradient());
        let absent: Vec<_> = absent.map(|(variable, _)| variable).collect();
        let is_refused = |variable: &TrainedVar| {
            self.options.strict || !self.options.allow_unused && variable.is_cut()
        };
        let names = |keep: &dyn Fn(&TrainedVar) -> bool| -> Vec<_> {
            absent.iter().filter(|variable| keep(variable)).map(|kept| kept.name.clone()).collect()
        };
        match names(&is_refused) {
            refused if refused.is_empty() => Ok(names(&|_| true)),
            names => Err(Error::MissingGradients { names }),
        }
    }

    /// Counts a step in which the sorted `missing` had no gradient.
    pub(super) fn note_missing(&mut self, missing: &[String]) {
        let mut doubtful = Vec::new();
        for variable in
            self.variables.iter_mut().filter(|own| own.is_waiting() && own.expects_gradient())
        {
            if missing.binary_search(&variable.name).is_err() {
                variable.wait.is_over = true;
                continue;
            }
            let runs = Runs::of(variable.id());
            let wait = &mut variable.wait;
            // A variable that no layer holds may have been used in any step.
            let may_have_run = runs.is_none_or(|now| std::mem::replace(&mut wait.runs, now) != now);
            wait.steps += 1;
            wait.steps_with_runs += u64::from(may_have_run);
            if may_have_run && wait.steps_with_runs == FIRST_STEPS {
                doubtful.push(variable.name.clone());
            }
        }
        if !doubtful.is_empty() && !self.options.allow_unused {
            warn(format_args!(
                "no gradient has reached {} so far. {MISSING_GRADIENT_CAUSE}",
                list(&doubtful)
            ));
        }
        self.warn_of_earlier_freeze();
    }

    /// Names, once, what `Config::freeze` froze before this optimizer was built.
    fn warn_of_earlier_freeze(&mut self) {
        let mut frozen = Vec::new();
        for variable in self.variables.iter_mut().filter(|variable| variable.is_waiting()) {
            if variable.hold.frozen.is_by(Freezer::Config) && !variable.hold.is_set() {
                variable.wait.is_over = true;
                frozen.push(variable.name.clone());
            }
        }
        if !frozen.is_empty() {
            warn(format_args!(
                "no gradient reached {}. A layer that `Config::freeze` matched stays frozen under any \
                 later optimizer: leave it out of this one, or `unfreeze` it",
                list(&frozen)
            ));
        }
    }
}
