//! One step: check everything, update, and report.

use candle_core::backprop::GradStore;

use super::trained_var::TrainedVar;
use super::{AnyAdam, LayerHealth, SkipReason, StepReport, clip};
use crate::backend::GradientSum;
use crate::error::{Error, Result, list, warn};

/// What a step has found, for the fields of a [`StepReport`].
#[derive(Default)]
pub(super) struct Outcome {
    pub grad_norm: f64,
    pub missing_gradients: Vec<String>,
    pub updated_before_skip: Vec<String>,
}

impl AnyAdam {
    /// `Optimizer::step`, with its report and a typed error.
    ///
    /// It applies `grads` plus anything accumulated. If any of that is not finite, the step is
    /// skipped: weights, moments and step counts keep their bytes, and the sum is dropped.
    pub fn step_with_report(&mut self, grads: &GradStore) -> Result<StepReport> {
        self.refuse_in_backward("a step from stored gradients")?;
        if let Some(peers) = self.peers.clone() {
            return peers.step(self, Some(grads));
        }
        let (all, norms) = self.gather_and_measure(grads, &[])?;
        self.apply(&all, &norms)
    }

    /// A step with only what was accumulated.
    pub fn step_accumulated(&mut self) -> Result<StepReport> {
        self.step_with_report(&GradStore::default())
    }

    /// Counts a step as skipped, and drops what was accumulated for it.
    pub fn skip_step(&mut self) -> Result<StepReport> {
        match self.peers.clone() {
            Some(peers) => peers.step(self, None),
            None => self.skip_on_request(),
        }
    }

    pub(crate) fn skip_on_request(&mut self) -> Result<StepReport> {
        self.fetch_with_counts(&[])?;
        Ok(self.finish(Some(SkipReason::Requested), Outcome::default()))
    }

    /// Validates the settings, and names the trainable variables that have no gradient.
    pub(super) fn check(
        &mut self,
        has_gradient: impl Iterator<Item = bool>,
    ) -> Result<Vec<String>> {
        self.hyperparameters.fused.validate()?;
        self.require_adapters()?;
        self.options
            .schedule
            .map_or(Ok(()), |schedule| schedule.require_rate(self.counts.applied))?;
        self.refuse_overflow()?;
        self.missing(has_gradient)
    }

    /// Applies `all`, which is the sum over the ranks.
    pub(crate) fn apply(
        &mut self,
        all: &[GradientSum],
        squared_norms: &[f64],
    ) -> Result<StepReport> {
        let missing_gradients = self.check(all.iter().map(|terms| !terms.is_empty()))?;
        self.refuse_underflow(squared_norms)?;
        self.apply_checked(all, squared_norms, Outcome { missing_gradients, ..Outcome::default() })
    }

    /// [`Self::apply`] after [`Self::check`].
    pub(super) fn apply_checked(
        &mut self,
        all: &[GradientSum],
        squared_norms: &[f64],
        outcome: Outcome,
    ) -> Result<StepReport> {
        self.note_missing(&outcome.missing_gradients);
        let ranks = self.world_size() as f64;
        let norm = squared_norms.iter().sum::<f64>().sqrt() / ranks;
        let outcome = Outcome { grad_norm: norm, ..outcome };
        if let Some(position) = squared_norms.iter().position(|norm| !norm.is_finite()) {
            return self.skip_non_finite(self.variables[position].name.clone(), outcome);
        }
        self.variables
            .iter()
            .filter_map(TrainedVar::slot)
            .try_for_each(|slot| slot.note_write())?;
        self.update(all, self.clipping(norm) / ranks)?;
        let report = self.finish(None, Outcome { updated_before_skip: Vec::new(), ..outcome });
        self.update_averages()?;
        Ok(report)
    }

    /// The factor on gradients whose joint norm is `norm`.
    pub(super) fn clipping(&self, norm: f64) -> f64 {
        self.options.max_grad_norm.map_or(1.0, |limit| clip::factor(limit, norm))
    }

    fn skip_non_finite(&mut self, name: String, outcome: Outcome) -> Result<StepReport> {
        let report =
            self.finish(Some(SkipReason::NonFiniteGradient { name: name.clone() }), outcome);
        self.counts.non_finite_in_a_row += 1;
        match self.counts.non_finite_in_a_row {
            count if count >= self.options.max_skipped_steps => {
                return Err(Error::TooManySkippedSteps { count, name });
            }
            1 if !report.updated_before_skip.is_empty() => warn(format_args!(
                "cut a step short, because the gradient of `{name}` is not finite. It had updated {}",
                list(&report.updated_before_skip)
            )),
            1 => {
                warn(format_args!("skipped a step, because the gradient of `{name}` is not finite"))
            }
            _ => {}
        }
        Ok(report)
    }

    pub(super) fn scheduled_rate(&self) -> f64 {
        self.hyperparameters.fused.lr
            * self.options.schedule.map_or(1.0, |schedule| schedule.factor(self.counts.applied))
    }

    pub(super) fn finish(&mut self, skipped: Option<SkipReason>, outcome: Outcome) -> StepReport {
        let Outcome { grad_norm, missing_gradients, updated_before_skip } = outcome;
        let learning_rate = self.scheduled_rate();
        if skipped.is_some() {
            self.counts.skipped += 1;
        } else {
            (self.counts.applied, self.counts.non_finite_in_a_row) = (self.counts.applied + 1, 0);
        }
        self.clear_accumulated();
        let health = if self.options.track_health { self.take_health() } else { Vec::new() };
        let limited = self.take_limited();
        self.report
            .insert(StepReport {
                skipped,
                updated_before_skip,
                grad_norm,
                learning_rate,
                missing_gradients,
                health,
                limited,
            })
            .clone()
    }

    fn take_health(&self) -> Vec<LayerHealth> {
        let of = |variable: &TrainedVar| {
            let [input, weight, output_gradient] =
                variable.converted_slot()?.take_health().map(|measured| measured?.health());
            Some(LayerHealth { name: variable.name.clone(), input, weight, output_gradient })
        };
        self.variables.iter().filter_map(of).collect()
    }
}
