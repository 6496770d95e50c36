//! Applying checked gradients to every parameter: one parallel pass on the CPU, and one or two
//! launches on each GPU.

use std::sync::Mutex;

use rayon::prelude::*;

use super::limits::LimitLog;
use super::parameter::Parameter;
use super::terms::Terms;
use super::{AnyAdam, Options, ParamsFusedAdam};
use crate::OptLevel;
use crate::array::Array;
use crate::error::Result;
use crate::fp8::NoiseKey;
use crate::host;
use crate::kernels::adam::{Arrays, Coefficients, Update};
use crate::kernels::blocks::Blocks;
use crate::kernels::cuda::{DeviceBlocks, jobs};
use crate::kernels::pool::Pool;
use crate::kernels::simd::Isa;
use crate::param::lock;

/// What all the parameters of one step share.
struct Step<'a> {
    isa: Isa,
    level: OptLevel,
    params: ParamsFusedAdam,
    options: &'a Options,
    applied: u64,
    gradient_scale: f64,
    limits: &'a LimitLog,
}

impl AnyAdam {
    pub(super) fn update(&mut self, all: &[Terms], gradient_scale: f64) -> Result<()> {
        let step = Step {
            isa: self.isa,
            level: self.level,
            params: ParamsFusedAdam { lr: self.scheduled_rate(), ..self.hyper.fused },
            options: &self.options,
            applied: self.counts.applied,
            gradient_scale,
            limits: &self.limits,
        };
        // Running out of a GPU's memory must come before the first change.
        for (parameter, terms) in
            self.parameters.iter_mut().zip(all).take_while(|_| !self.gpus.is_empty())
        {
            if !terms.is_empty() {
                parameter.conform(step.isa, parameter.encodings(step.level, step.options))?;
            }
        }
        for gpu in &self.gpus {
            let own = self.parameters.iter_mut().zip(all).filter(|(parameter, terms)| {
                !terms.is_empty() && parameter.var.device().same_device(gpu)
            });
            let (mut names, mut updates) = (Vec::new(), Vec::new());
            for (parameter, terms) in own {
                names.push(parameter.name.clone());
                updates.push(step.on_cuda(parameter, terms)?);
            }
            if !updates.is_empty() {
                self.limits.add_from_device(names, jobs::apply(gpu, &updates)?);
            }
        }
        let batch = self.batch_len();
        let large = self.value_count / (8 * rayon::current_num_threads());
        Pool::Steps.run(|| step.all_on_host(&mut self.parameters, all, batch, large))
    }
}

impl Step<'_> {
    /// Parameters of more than `large` values are each spread over the threads, and the others are
    /// shared out whole. So no thread waits for one variable's lock while it holds another's.
    fn all_on_host(
        &self,
        parameters: &mut [Parameter],
        all: &[Terms],
        batch: usize,
        large: usize,
    ) -> Result<()> {
        let waiting = Mutex::new(Vec::new());
        let batches = parameters.par_chunks_mut(batch).zip(all.par_chunks(batch));
        batches.with_max_len(1).try_for_each(|(parameters, all)| {
            let variables = parameters.iter().map(|own| own.var.as_tensor());
            host::prefetch(variables.chain(all.iter().filter_map(|terms| terms.dense.as_deref())));
            for (parameter, terms) in parameters.iter_mut().zip(all) {
                if terms.is_empty() || !parameter.var.device().is_cpu() {
                    continue;
                }
                if parameter.var.elem_count() > large {
                    lock(&waiting).push((parameter, terms));
                } else {
                    self.on_host(parameter, terms, false)?;
                }
            }
            Result::<()>::Ok(())
        })?;
        let waiting = std::mem::take(&mut *lock(&waiting));
        waiting.into_iter().try_for_each(|(parameter, terms)| self.on_host(parameter, terms, true))
    }

    fn on_host(&self, parameter: &mut Parameter, terms: &Terms, threaded: bool) -> Result<()> {
        parameter.conform(self.isa, parameter.encodings(self.level, self.options))?;
        let ((coefficients, noise), grid) = (self.advance(parameter)?, parameter.grid());
        // candle refuses to write to some empty tensors.
        if grid.len() == 0 {
            return Ok(());
        }
        let [Some(first), Some(second), peak, master] = parameter
            .state
            .each_mut()
            .map(|array| array.as_mut()?.host_mut().ok().map(Blocks::as_mut))
        else {
            unreachable!("`conform` allocates both moments on the variable's device");
        };
        let limited = terms.on_host(grid, |gradient| {
            let lazy = self.options.lazy_mode;
            let update = Update { isa: self.isa, gradient, coefficients, noise, lazy, threaded };
            host::with_blocks_mut(&parameter.var, |weight| {
                update.apply(Arrays { weight, master, first, second, peak })
            })
        })??;
        self.limits.add(&parameter.name, limited);
        Ok(())
    }

    fn on_cuda(&self, parameter: &mut Parameter, terms: &Terms) -> Result<jobs::Update> {
        let (coefficients, noise) = self.advance(parameter)?;
        let [first, second, peak, master] =
            parameter.state.each_ref().map(|array| array.as_ref().map(Array::cuda).transpose());
        Ok(jobs::Update {
            gradient: terms.on_cuda(parameter.grid())?,
            arrays: [Some(DeviceBlocks::of(&parameter.var)?), master?, first?, second?, peak?],
            coefficients,
            noise,
            lazy: self.options.lazy_mode,
        })
    }

    /// Counts a step for `parameter`, and gives the scalars and the noise of that step.
    fn advance(&self, parameter: &mut Parameter) -> Result<(Coefficients, NoiseKey)> {
        let Self { params, options, gradient_scale, .. } = self;
        let seed = options.seed ^ parameter.stream_key()?;
        parameter.steps += 1;
        let step = if options.global_step { self.applied + 1 } else { parameter.steps };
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
        let coefficients = Coefficients {
            gradient_scale: if options.maximize { -gradient_scale } else { *gradient_scale } as f32,
            l2: l2 as f32,
            beta1: beta1 as f32,
            gain1: (1.0 - beta1) as f32,
            beta2: beta2 as f32,
            gain2: (1.0 - beta2) as f32,
            decay: decoupled as f32,
            step_size: (lr / correction(beta1)) as f32,
            root_correction: correction(beta2).sqrt().recip() as f32,
            eps: params.eps as f32,
        };
        Ok((coefficients, parameter.noise.child(seed).child(self.applied)))
    }
}
