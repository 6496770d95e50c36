//! One step: check everything, then update every parameter in one parallel pass.

use candle_core::backprop::GradStore;
use rayon::prelude::*;

use super::gradients::Terms;
use super::parameter::Parameter;
use super::{AnyAdam, LayerHealth, Options, ParamsFusedAdam, SkipReason, StepReport};
use crate::error::{Error, MISSING_GRADIENT_CAUSE, Result, list, warn};
use crate::host;
use crate::kernels::adam::{Arrays, Coefficients, Update};
use crate::kernels::blocks::Blocks;

impl AnyAdam {
    /// `Optimizer::step`, with its report and a typed error.
    ///
    /// It applies `grads` plus anything accumulated. If any of that is not finite, the step is
    /// skipped: weights, moments and step counts keep their bytes, and the sum is dropped.
    pub fn step_with_report(&mut self, grads: &GradStore) -> Result<StepReport> {
        let (all, norms) = self.gather_with_norms(grads)?;
        let missing = self.check(&self.presence(&all))?;

        self.apply(&all, &norms, missing)
    }

    /// A step with only what was accumulated.
    pub fn step_accumulated(&mut self) -> Result<StepReport> {
        self.step_with_report(&GradStore::default())
    }

    /// Counts a step as skipped, and drops what was accumulated for it.
    pub fn skip_step(&mut self) -> StepReport {
        self.finish(Some(SkipReason::Requested), 0.0, Vec::new())
    }

    pub(crate) fn presence(&self, all: &[Terms]) -> Vec<bool> {
        all.iter()
            .zip(&self.parameters)
            .map(|(terms, own)| !terms.is_empty(&own.accumulated))
            .collect()
    }

    /// Validates the settings, and names the trainable variables that have no gradient.
    pub(crate) fn check(&mut self, present: &[bool]) -> Result<Vec<String>> {
        self.hyper.fused.validate()?;
        let absent = self
            .parameters
            .iter()
            .zip(present)
            .filter(|&(own, present)| !present && !own.is_statistic());
        let names: Vec<_> = absent.map(|(parameter, _)| parameter.name.clone()).collect();
        if !names.is_empty() && self.options.strict {
            return Err(Error::MissingGradients { names });
        }
        if !names.is_empty() && !std::mem::replace(&mut self.warned_of_missing, true) {
            warn(format_args!("no gradient reached {}. {MISSING_GRADIENT_CAUSE}", list(&names)));
        }
        Ok(names)
    }

    pub(crate) fn apply(
        &mut self,
        all: &[Terms],
        squared_norms: &[f64],
        missing: Vec<String>,
    ) -> Result<StepReport> {
        let norm = squared_norms.iter().sum::<f64>().sqrt();
        if let Some(position) = squared_norms.iter().position(|norm| !norm.is_finite()) {
            return self.skip_non_finite(self.parameters[position].name.clone(), norm, missing);
        }
        let clip = self.options.max_grad_norm.map_or(1.0, |limit| (limit / (norm + 1e-6)).min(1.0));
        let params = ParamsFusedAdam { lr: self.scheduled_rate(), ..self.hyper.fused };
        let (isa, level, options, applied) =
            (self.isa, self.level, &self.options, self.counts.applied);
        self.parameters.par_iter_mut().zip(all).try_for_each(|(parameter, terms)| {
            if terms.is_empty(&parameter.accumulated) {
                return Ok(());
            }
            parameter.conform(isa, parameter.encodings(level, options));
            parameter.steps += 1;
            let step = if options.global_step { applied + 1 } else { parameter.steps };
            let coefficients = coefficients(&params, options, parameter, step, clip);
            let (grid, noise) =
                (parameter.grid(), parameter.noise.child(options.seed).child(applied));
            let [Some(first), Some(second), peak, master] =
                parameter.state.each_mut().map(|array| array.as_mut().map(Blocks::as_mut))
            else {
                unreachable!("`conform` allocates both moments");
            };
            terms.with(grid, parameter.accumulated.dense.as_ref(), |gradient| {
                let update = Update { isa, gradient, coefficients, noise, lazy: options.lazy_mode };
                host::with_blocks_mut(&parameter.var, |weight| {
                    update.apply(Arrays { weight, master, first, second, peak })
                })
            })?
        })?;
        Ok(self.finish(None, norm, missing))
    }

    fn skip_non_finite(
        &mut self,
        name: String,
        norm: f64,
        missing: Vec<String>,
    ) -> Result<StepReport> {
        let report =
            self.finish(Some(SkipReason::NonFiniteGradient { name: name.clone() }), norm, missing);
        self.counts.non_finite_in_a_row += 1;
        match self.counts.non_finite_in_a_row {
            count if count >= self.options.max_skipped_steps => {
                return Err(Error::TooManySkippedSteps { count, name });
            }
            1 => {
                warn(format_args!("skipped a step, because the gradient of `{name}` is not finite"))
            }
            _ => {}
        }
        Ok(report)
    }

    fn scheduled_rate(&self) -> f64 {
        self.hyper.fused.lr
            * self.options.schedule.map_or(1.0, |schedule| schedule.factor(self.counts.applied))
    }

    fn finish(
        &mut self,
        skipped: Option<SkipReason>,
        grad_norm: f64,
        missing_gradients: Vec<String>,
    ) -> StepReport {
        let learning_rate = self.scheduled_rate();
        if skipped.is_some() {
            self.counts.skipped += 1;
        } else {
            (self.counts.applied, self.counts.non_finite_in_a_row) = (self.counts.applied + 1, 0);
        }
        self.clear_accumulated();
        let health = if self.options.track_health { self.take_health() } else { Vec::new() };
        self.report
            .insert(StepReport { skipped, grad_norm, learning_rate, missing_gradients, health })
            .clone()
    }

    fn take_health(&self) -> Vec<LayerHealth> {
        let of = |parameter: &Parameter| {
            let slot = parameter.slot().filter(|slot| slot.fp8().is_some())?;
            Some(LayerHealth {
                name: parameter.name.clone(),
                ..std::mem::take(&mut slot.state().health)
            })
        };
        self.parameters.iter().filter_map(of).collect()
    }
}

fn coefficients(
    params: &ParamsFusedAdam,
    options: &Options,
    parameter: &Parameter,
    step: u64,
    clip: f64,
) -> Coefficients {
    let group = parameter.group.unwrap_or_default();
    let (beta1, beta2) = group.betas.unwrap_or((params.beta1, params.beta2));
    let (lr, decay) = (
        params.lr * group.lr_ratio.unwrap_or(1.0),
        group.weight_decay.unwrap_or(params.weight_decay),
    );
    let exponent = i32::try_from(step).unwrap_or(i32::MAX);
    let correction =
        |beta: f64| if params.bias_correction { 1.0 - beta.powi(exponent) } else { 1.0 };
    let (l2, decoupled) = if params.adam_w_mode { (0.0, lr * decay) } else { (decay, 0.0) };
    Coefficients {
        gradient_scale: if options.maximize { -clip } else { clip } as f32,
        l2: l2 as f32,
        beta1: beta1 as f32,
        gain1: (1.0 - beta1) as f32,
        beta2: beta2 as f32,
        gain2: (1.0 - beta2) as f32,
        decay: decoupled as f32,
        step_size: (lr / correction(beta1)) as f32,
        root_correction: correction(beta2).sqrt().recip() as f32,
        eps: params.eps as f32,
    }
}
