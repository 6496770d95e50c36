use candle_core::{DType, Device, Tensor};

use super::update::{self, Means, Update};
use super::{Cuda, DeviceBlocks, jobs};
use crate::backend::{
    Array, Gate, GradientSum, Jobs, NormJob, Reading, SecondMoment, Steps, SumJob, UpdateJob,
};
use crate::error::Result;
use crate::fp8::Grid;

impl Steps for Cuda {
    fn squared_norms(&self, jobs: Jobs<dyn NormJob + '_>) -> Result<Reading> {
        let mut gradients = Vec::new();
        for job in jobs.list {
            let grid = Grid::of(job.variable().dims());
            let sum = job.gather()?;
            // With no rows to visit, a job costs nothing and sums to zero.
            gradients
                .push(terms(sum, if sum.is_empty() { Grid { rows: 0, ..grid } } else { grid })?);
        }
        if gradients.iter().all(|gradient| gradient.grid.len() == 0) {
            return Ok(Reading::known(vec![0.0; gradients.len()]));
        }
        jobs::squared_norms(jobs.device, &gradients).map(Reading::queued)
    }

    fn sum(&self, device: &Device, jobs: Vec<SumJob>) -> Result<()> {
        let mut sums = Vec::new();
        for SumJob { gradient, target, adds_to_target, noise } in jobs {
            let (mut gradient, target) = (terms(gradient, target.grid())?, blocks_of(target)?);
            gradient.dense.extend(adds_to_target.then(|| target.clone()));
            sums.push(jobs::Sum { gradient, target, noise });
        }
        jobs::sum_into(device, &sums)
    }

    fn update(&self, jobs: Jobs<dyn UpdateJob + '_>) -> Result<Reading> {
        update_behind(None, jobs)
    }

    fn update_if_finite(
        &self,
        jobs: Jobs<dyn UpdateJob + '_>,
        norms: &Reading,
        gate: &mut Gate,
    ) -> Result<Reading> {
        let flag = match &gate.flag {
            Some(flag) => flag,
            None => gate.flag.insert(Tensor::zeros(1, DType::U32, jobs.device)?),
        };
        norms.on_device().map_or(Ok(()), |norms| update::shut_unless_finite(flag, norms))?;
        update_behind(Some(flag), jobs)
    }
}

fn update_behind(gate: Option<&Tensor>, jobs: Jobs<dyn UpdateJob + '_>) -> Result<Reading> {
    let mut updates = Vec::new();
    for job in jobs.list {
        let step = job.begin()?;
        let grid = Grid::of(step.weight.dims());
        let (second, means) = match step.second {
            SecondMoment::Whole(second) => (Some(blocks_of(second)?), None),
            SecondMoment::Factored { rows, columns, limit } => {
                (None, Some(Means::new(grid, blocks_of(rows)?, blocks_of(columns)?, limit)?))
            }
        };
        updates.push(Update {
            gradient: terms(step.gradient, grid)?,
            weight: DeviceBlocks::of(step.weight)?,
            first: step.first.as_deref().map(blocks_of).transpose()?,
            second,
            means,
            peak: step.peak.as_deref().map(blocks_of).transpose()?,
            master: step.master.as_deref().map(blocks_of).transpose()?,
            coefficients: step.coefficients,
            noise: step.noise,
            lazy: step.lazy,
        });
    }
    if updates.is_empty() {
        return Ok(Reading::known(Vec::new()));
    }
    update::apply(jobs.device, &updates, gate).map(Reading::queued)
}

fn blocks_of(array: &Array) -> Result<DeviceBlocks> {
    array.0.cuda().cloned()
}

fn terms(sum: &GradientSum, grid: Grid) -> Result<jobs::Gradient> {
    let packed = sum.packed.iter().map(|array| blocks_of(array));
    Ok(jobs::Gradient {
        grid,
        dense: packed.chain(sum.dense.as_deref().map(DeviceBlocks::of)).collect::<Result<_>>()?,
        rows: sum.rows.as_ref().map(|rows| rows.0.cuda().cloned()).transpose()?,
    })
}
