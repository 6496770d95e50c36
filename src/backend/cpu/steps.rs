//! Norms, sums and updates, each as one parallel pass over all variables.

use std::sync::Mutex;

use bytemuck::cast_slice_mut;
use candle_core::{Device, Tensor};
use rayon::prelude::*;

use super::Cpu;
use super::slices::{self, Locked};
use crate::backend::{
    AdamStep, Array, Gate, GradientSum, Jobs, Limited, NormJob, Reading, SecondMoment, Steps,
    SumJob, UpdateJob,
};
use crate::error::Result;
use crate::fp8::Grid;
use crate::kernels::adam::{Arrays, Means, Update};
use crate::kernels::average;
use crate::kernels::blocks::{Blocks, BlocksMut};
use crate::kernels::gradient::Gradient;
use crate::kernels::parallel::Threads;
use crate::kernels::pool::Pool;
use crate::sync::lock;

impl Steps for Cpu {
    fn squared_norms(&self, mut jobs: Jobs<dyn NormJob + '_>) -> Result<Reading> {
        if is_among_layers(&jobs) {
            let norms = jobs.list.into_iter().map(|job| self.squared_norm(job));
            return norms.collect::<Result<_>>().map(Reading::known);
        }
        let (batch, mut norms) = (batch_len(&jobs), vec![0.0; jobs.list.len()]);
        let batches = jobs.list.par_chunks_mut(batch).zip(norms.par_chunks_mut(batch));
        let measured = batches.map(|(jobs, norms)| {
            slices::prefetch(jobs.iter().map(|job| job.variable()));
            let dense: Vec<_> = jobs.iter().filter_map(|job| job.dense_term()).collect();
            slices::prefetch(dense.into_iter());
            for (job, norm) in jobs.iter_mut().zip(norms) {
                *norm = self.squared_norm(*job)?;
            }
            Ok(())
        });
        // Collecting them all first reports the same error whichever thread is faster.
        let measured: Vec<Result<()>> = Pool::Steps.run(|| measured.collect());
        measured.into_iter().collect::<Result<()>>()?;
        Ok(Reading::known(norms))
    }

    fn sum(&self, _: &Device, jobs: Vec<SumJob>) -> Result<()> {
        let sum = |SumJob { gradient, target, adds_to_target, noise }: SumJob| {
            with_terms(gradient, target.grid(), |terms| {
                terms.sum_into(self.isa, blocks_of(target)?, adds_to_target, noise);
                Ok(())
            })?
        };
        Pool::Steps.run(|| jobs.into_par_iter().try_for_each(sum))
    }

    /// Large variables are each spread over the threads, and the others are shared out whole. So no
    /// thread waits for one variable's lock while it holds another's.
    fn update(&self, mut jobs: Jobs<dyn UpdateJob + '_>) -> Result<Reading> {
        if is_among_layers(&jobs) {
            let mut counts = Vec::new();
            for job in jobs.list {
                counts.extend(self.apply(job.begin()?, Threads::Layers)?.counts());
            }
            return Ok(Reading::known(counts));
        }
        let (batch, large) = (batch_len(&jobs), jobs.values / (8 * rayon::current_num_threads()));
        let mut counts = vec![[0.0; 3]; jobs.list.len()];
        let batches = jobs.list.par_chunks_mut(batch).zip(counts.par_chunks_mut(batch));
        Pool::Steps.run(|| -> Result<()> {
            let waiting = Mutex::new(Vec::new());
            batches.with_max_len(1).try_for_each(|(jobs, counts)| -> Result<()> {
                let dense = jobs.iter().filter_map(|job| job.dense_term());
                slices::prefetch(jobs.iter().map(|job| job.variable()).chain(dense));
                for (job, counts) in jobs.iter_mut().zip(counts) {
                    if job.variable().elem_count() > large {
                        lock(&waiting).push((job, counts));
                    } else {
                        *counts = self.apply(job.begin()?, Threads::One)?.counts();
                    }
                }
                Ok(())
            })?;
            for (job, counts) in lock(&waiting).drain(..) {
                *counts = self.apply(job.begin()?, Threads::CurrentPool)?.counts();
            }
            Ok(())
        })?;
        Ok(Reading::known(counts.into_flattened()))
    }

    fn update_if_finite(
        &self,
        jobs: Jobs<dyn UpdateJob + '_>,
        norms: &Reading,
        gate: &mut Gate,
    ) -> Result<Reading> {
        gate.is_shut |=
            !norms.values().is_some_and(|norms| norms.iter().all(|norm| norm.is_finite()));
        if gate.is_shut { Ok(Reading::known(Vec::new())) } else { self.update(jobs) }
    }

    fn blend(&self, average: &Tensor, weight: &Tensor, share: f32) -> Result<()> {
        slices::with_elements(weight, |weight| {
            slices::with_blocks_mut(average, |own| {
                average::blend(self.isa, cast_slice_mut(own.bytes), weight, share)
            })
        })?
    }
}

impl Cpu {
    fn squared_norm(&self, job: &mut dyn NormJob) -> Result<f64> {
        let grid = Grid::of(job.variable().dims());
        let gradient = job.gather()?;
        match gradient.only_packed().and_then(|only| only.0.cpu().ok()?.squared_norm) {
            Some(known) => Ok(known),
            None if gradient.is_empty() => Ok(0.0),
            None => with_terms(gradient, grid, |terms| terms.squared_norm(self.isa)),
        }
    }

    fn apply(&self, step: AdamStep, threads: Threads) -> Result<Limited> {
        let AdamStep { weight, gradient, coefficients, noise, lazy, .. } = step;
        let grid = Grid::of(weight.dims());
        // candle refuses to write to some empty tensors.
        if grid.len() == 0 {
            return Ok(Limited::default());
        }
        let first = step.first.map(blocks_of).transpose()?;
        let (second, means) = match step.second {
            SecondMoment::Whole(second) => (Some(blocks_of(second)?), None),
            SecondMoment::Factored { rows, columns, limit } => {
                let [rows, columns] =
                    [blocks_of(rows)?, blocks_of(columns)?].map(|own| cast_slice_mut(own.bytes));
                (None, Some(Means { rows, columns, limit }))
            }
        };
        let peak = step.peak.map(blocks_of).transpose()?;
        let master = step.master.map(blocks_of).transpose()?;
        with_terms(gradient, grid, |gradient| {
            let update = Update { isa: self.isa, gradient, coefficients, noise, lazy, threads };
            slices::with_blocks_mut(weight, |weight| {
                update.apply(Arrays { weight, master, first, second, peak }, means)
            })
        })?
    }
}

/// Whether the jobs belong on the layers' threads.
fn is_among_layers<J: ?Sized>(jobs: &Jobs<J>) -> bool {
    jobs.in_backward && rayon::current_thread_index().is_none()
}

/// The jobs that one task takes, so that it can [`slices::prefetch`] them together.
fn batch_len<J: ?Sized>(jobs: &Jobs<J>) -> usize {
    const TASK_VALUES: usize = 1 << 16;
    let count = jobs.list.len();
    let by_size = TASK_VALUES * count / jobs.values.max(1);
    (count / (8 * rayon::current_num_threads())).min(by_size).clamp(1, 16)
}

fn blocks_of(array: &mut Array) -> Result<BlocksMut<'_>> {
    array.0.cpu_mut().map(Blocks::as_mut)
}

fn with_terms<R>(sum: &GradientSum, grid: Grid, read: impl FnOnce(Gradient) -> R) -> Result<R> {
    let dense: Option<&Tensor> = sum.dense.as_deref();
    let locked = dense.map(Locked::new).transpose()?;
    let rows = sum.rows.as_ref().map(|rows| rows.0.cpu()).transpose()?;
    if let (Some(only), []) = (&locked, &sum.packed[..]) {
        // Thousands of small tensors would notice an allocation each.
        return Ok(read(Gradient { grid, dense: &[only.blocks()], rows }));
    }
    let packed = sum.packed.iter().map(|array| array.0.cpu().map(Blocks::as_ref));
    let mut dense = packed.collect::<Result<Vec<_>>>()?;
    dense.extend(locked.as_ref().map(Locked::blocks));
    Ok(read(Gradient { grid, dense: &dense, rows }))
}
