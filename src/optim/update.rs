//! Applying checked gradients to variables, in one call for each device.

use candle_core::Tensor;

use super::rule::{Rule, Subject};
use super::{AnyAdam, Layout, ParamsFusedAdam, TrainedVar};
use crate::backend::{AdamStep, Gate, GradientSum, Jobs, Reading, UpdateJob, device};
use crate::error::Result;

struct Job<'a> {
    rule: &'a Rule<'a>,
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
        let Self { rule, variable, gradient } = self;
        variable.conform_state(rule.layout())?;
        let noise = variable.step_noise(rule.options.seed, rule.applied)?;
        variable.steps += 1;
        Ok(rule.step(Subject {
            weight: &variable.var,
            gradient,
            state: &mut variable.state,
            group: variable.group.unwrap_or_default(),
            steps: variable.steps,
            has_rested: variable.has_rested,
            noise,
        }))
    }
}

impl AnyAdam {
    pub(super) fn update(&mut self, all: &[GradientSum], gradient_scale: f64) -> Result<()> {
        // Running out of memory must come before the first change.
        if self.sites.iter().any(|site| device::allocation_can_fail(&site.device)) {
            let layout = Layout {
                level: self.level,
                options: &self.options,
                beta1: self.hyperparameters.fused.beta1,
            };
            for (variable, gradient) in self.variables.iter_mut().zip(all) {
                if !gradient.is_empty() {
                    variable.conform_state(layout)?;
                }
            }
        }
        for site in 0..self.sites.len() {
            let own = all
                .iter()
                .enumerate()
                .filter(|(at, gradient)| self.site_of[*at] == site && !gradient.is_empty());
            self.update_site(site, &own.collect::<Vec<_>>(), gradient_scale, None)?;
        }
        Ok(())
    }

    /// Updates the variables of one site at the given positions, which rise. During backward, that is
    /// behind a gate, with the reading of their norms.
    pub(super) fn update_site(
        &mut self,
        site: usize,
        gradients: &[(usize, &GradientSum)],
        gradient_scale: f64,
        gated: Option<(&Reading, &mut Gate)>,
    ) -> Result<()> {
        let rule = Rule {
            hyperparameters: ParamsFusedAdam {
                lr: self.scheduled_rate(),
                ..self.hyperparameters.fused
            },
            level: self.level,
            options: &self.options,
            applied: self.counts.applied,
            gradient_scale,
        };
        let (site, mut variables) = (&self.sites[site], self.variables.iter_mut().enumerate());
        let job = |&(position, gradient)| {
            let (_, variable) =
                variables.find(|(at, _)| *at == position).expect("the positions rise");
            Job { rule: &rule, variable, gradient }
        };
        let mut jobs: Vec<_> = gradients.iter().map(job).collect();
        let all = site.jobs(jobs.iter_mut().map(|job| job as &mut dyn UpdateJob).collect());
        let counts = match gated {
            Some((norms, gate)) => {
                site.backend.update_if_finite(Jobs { in_backward: true, ..all }, norms, gate)?
            }
            None => site.backend.update(all)?,
        };
        self.limits.add(jobs.len(), |at| jobs[at].variable.name.clone(), counts);
        Ok(())
    }
}
