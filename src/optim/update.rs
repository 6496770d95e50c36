//! Applying checked gradients to every variable, in one call for each device.

use candle_core::Tensor;

use super::rule::{Rule, Subject};
use super::{AnyAdam, ParamsFusedAdam, TrainedVar};
use crate::backend::{AdamStep, GradientSum, UpdateJob, device};
use crate::error::Result;
use crate::level::OptLevel;

struct Job<'a> {
    rule: &'a Rule<'a>,
    level: OptLevel,
    variable: &'a mut TrainedVar,
    gradient: &'a GradientSum<'a>,
}

impl UpdateJob for Job<'_> {
    fn variable(&self) -> &Tensor {
        &self.variable.var
    }

    fn dense_term(&self) -> Option<&Tensor> {
        self.gradient.dense.as_deref()
    }

    fn begin(&mut self) -> Result<AdamStep<'_>> {
        let Self { rule, level, variable, gradient } = self;
        variable.conform_state(*level, rule.options)?;
        let seed = rule.options.seed ^ variable.stream_key()?;
        variable.steps += 1;
        Ok(rule.step(Subject {
            weight: &variable.var,
            gradient,
            state: &mut variable.state,
            group: variable.group.unwrap_or_default(),
            steps: variable.steps,
            noise: variable.noise.child(seed).child(rule.applied),
        }))
    }
}

impl AnyAdam {
    pub(super) fn update(&mut self, all: &[GradientSum], gradient_scale: f64) -> Result<()> {
        let lr = self.scheduled_rate();
        let rule = Rule {
            hyperparameters: ParamsFusedAdam { lr, ..self.hyperparameters.fused },
            options: &self.options,
            applied: self.counts.applied,
            gradient_scale,
        };
        // Running out of memory must come before the first change.
        if self.sites.iter().any(|site| device::allocation_can_fail(&site.device)) {
            for (variable, gradient) in self.variables.iter_mut().zip(all) {
                if !gradient.is_empty() {
                    variable.conform_state(self.level, rule.options)?;
                }
            }
        }
        for (index, site) in self.sites.iter().enumerate() {
            let mut jobs = Vec::with_capacity(all.len());
            for (at, (variable, gradient)) in self.variables.iter_mut().zip(all).enumerate() {
                if self.site_of[at] == index && !gradient.is_empty() {
                    jobs.push(Job { rule: &rule, level: self.level, variable, gradient });
                }
            }
            let list = jobs.iter_mut().map(|job| job as &mut dyn UpdateJob).collect();
            let counts = site.backend.update(site.jobs(list))?;
            self.limits.add(jobs.len(), |at| jobs[at].variable.name.clone(), counts);
        }
        Ok(())
    }
}
