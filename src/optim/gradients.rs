//! Finding each variable's gradient in a `GradStore`, whatever its form, and measuring it.

use std::borrow::Cow;
use std::collections::BTreeMap;

use candle_core::Tensor;
use candle_core::backprop::GradStore;

use super::trained_var::TrainedVar;
use super::{AnyAdam, contributions};
use crate::backend::{self, GradientSum, Jobs, NormJob, Reading, Weight, tensors};
use crate::error::{Error, Result};
use crate::fp8::{Encoding, NoiseKey};
use crate::param::carrier::{self, Contribution};

/// Measures one variable's gradient, after adding its dense term from `grads` if that is given.
struct Job<'a, 'g> {
    optimizer: &'a AnyAdam,
    variable: &'a TrainedVar,
    sum: &'a mut GradientSum<'g>,
    grads: Option<&'g GradStore>,
}

impl NormJob for Job<'_, '_> {
    fn variable(&self) -> &Tensor {
        &self.variable.var
    }

    fn dense_term(&self) -> Option<&Tensor> {
        self.grads?.get(&self.variable.var)
    }

    fn gather(&mut self) -> Result<&GradientSum<'_>> {
        if let Some(grads) = self.grads {
            self.sum.dense = self.optimizer.dense_gradient(self.variable, grads)?;
        }
        Ok(self.sum)
    }
}

impl TrainedVar {
    /// Fails if the layer that gave `contribution` now has another master.
    pub(super) fn require_current(&self, contribution: &Contribution) -> Result<()> {
        let is_current = match contribution.slot.weight() {
            Weight::Tensor(master) => master.id() == self.var.id(),
            Weight::Fp8(_) => self.shard.is_some(),
        };
        let name = || contribution.slot.name().unwrap_or_else(|| self.name.clone());
        is_current.then_some(()).ok_or_else(|| Error::StaleVariable { name: name() })
    }
}

impl AnyAdam {
    /// For each variable, what was accumulated and what `grads` holds.
    pub(crate) fn gather<'a>(&self, grads: &'a GradStore) -> Result<Vec<GradientSum<'a>>> {
        let mut all = self.gather_packed(grads)?;
        for (variable, terms) in self.variables.iter().zip(&mut all) {
            terms.dense = self.dense_gradient(variable, grads)?;
        }
        self.warn_of_f16_gradients(&all);
        Ok(all)
    }

    fn gather_packed<'a>(&self, grads: &GradStore) -> Result<Vec<GradientSum<'a>>> {
        let mut by_position: BTreeMap<usize, Vec<_>> = BTreeMap::new();
        let received = carrier::receive(grads, |id| self.positions.contains_key(&id))?;
        for contribution in &received {
            contribution.mark_seen(self.positions.contains_key(&contribution.slot.id));
        }
        for contribution in received {
            let Some(&position) = self.positions.get(&contribution.slot.id) else { continue };
            self.variables[position].require_current(&contribution)?;
            by_position.entry(position).or_default().push(contribution);
        }
        let terms_of = |(position, variable): (usize, &TrainedVar)| {
            if variable.is_frozen() {
                return Ok(GradientSum::default());
            }
            let mut terms =
                GradientSum { rows: variable.accumulated.rows.clone(), ..GradientSum::default() };
            if let Some(own) = by_position.remove(&position) {
                contributions::add_all(variable, own, &mut terms)?;
            }
            terms.packed.extend(variable.accumulated.dense.clone());
            Ok(terms)
        };
        self.variables.iter().enumerate().map(terms_of).collect()
    }

    fn dense_gradient<'a>(
        &self,
        variable: &TrainedVar,
        grads: &'a GradStore,
    ) -> Result<Option<Cow<'a, Tensor>>> {
        if variable.is_frozen() {
            return Ok(None);
        }
        let TrainedVar { var, name, shard, .. } = variable;
        let mut replaced =
            [variable.id()].into_iter().chain(shard.as_ref().map(|shard| shard.master));
        if replaced.any(|id| id != var.id() && grads.get_id(id).is_some()) {
            return Err(Error::StaleVariable { name: name.clone() });
        }
        let Some(gradient) = grads.get(var) else { return Ok(None) };
        if !gradient.dims().iter().eq(var.dims()) || !gradient.device().same_device(var.device()) {
            return Err(Error::mismatch(
                name,
                format!("it is {:?}, but its gradient is {gradient:?}", var.as_tensor()),
            ));
        }
        tensors::encoding(gradient.dtype())?;
        if gradient.is_contiguous() && !self.addresses.contains(&tensors::storage_address(gradient))
        {
            return Ok(Some(Cow::Borrowed(gradient)));
        }
        Ok(Some(Cow::Owned(gradient.detach().force_contiguous()?)))
    }

    /// [`Self::gather`] and [`Self::squared_norms`]. Measuring each gradient as it is found saves a
    /// pass over thousands of small tensors. The `earlier` readings are fetched with the norms.
    pub(super) fn gather_and_measure<'a>(
        &self,
        grads: &'a GradStore,
        earlier: &[Reading],
    ) -> Result<(Vec<GradientSum<'a>>, Vec<f64>)> {
        let mut all = self.gather_packed(grads)?;
        let norms = self.measure(&mut all, Some(grads), earlier)?;
        self.warn_of_f16_gradients(&all);
        Ok((all, norms))
    }

    /// The sum of each gradient's squares.
    pub(crate) fn squared_norms(&self, all: &mut [GradientSum]) -> Result<Vec<f64>> {
        self.measure(all, None, &[])
    }

    fn measure<'a>(
        &self,
        all: &mut [GradientSum<'a>],
        grads: Option<&'a GradStore>,
        earlier: &[Reading],
    ) -> Result<Vec<f64>> {
        let mut readings = Vec::new();
        for (index, site) in self.sites.iter().enumerate() {
            let mut jobs = Vec::with_capacity(all.len());
            for (at, (variable, sum)) in self.variables.iter().zip(&mut *all).enumerate() {
                if self.site_of[at] == index {
                    jobs.push(Job { optimizer: self, variable, sum, grads });
                }
            }
            let list = jobs.iter_mut().map(|job| job as &mut dyn NormJob).collect();
            readings.push(site.backend.squared_norms(site.jobs(list))?);
        }
        self.fetch_with_counts(&[&readings, earlier].concat())?;
        let mut of_site: Vec<_> =
            readings.iter().map(|reading| reading.values().unwrap_or_default().iter()).collect();
        Ok(self.site_of.iter().filter_map(|&site| of_site[site].next().copied()).collect())
    }

    /// The squared norms of some gradients of one site, by position, without waiting for its device.
    pub(super) fn measure_in_backward(
        &self,
        site: usize,
        sums: &mut [(usize, GradientSum)],
    ) -> Result<Reading> {
        let mut jobs: Vec<_> = (sums.iter_mut())
            .map(|(at, sum)| Job {
                optimizer: self,
                variable: &self.variables[*at],
                sum,
                grads: None,
            })
            .collect();
        let site = &self.sites[site];
        let jobs = site.jobs(jobs.iter_mut().map(|job| job as &mut dyn NormJob).collect());
        site.backend.squared_norms(Jobs { in_backward: true, ..jobs })
    }

    /// The one place where a step waits for a device. The counts for its report come in the same
    /// transfer as `readings`.
    pub(super) fn fetch_with_counts(&self, readings: &[Reading]) -> Result<()> {
        if !self.has_queued_site() {
            return Ok(());
        }
        let slots = self.variables.iter().filter_map(TrainedVar::slot);
        let health: Vec<_> = slots.flat_map(|slot| slot.health_readings()).collect();
        backend::fetch(readings.iter().chain(&health).chain(self.limits.readings()))
    }

    /// The joint L2 norm of what a step with `grads` would apply, before clipping: FP8, row-sparse
    /// and dense gradients, and anything accumulated.
    pub fn grad_norm(&self, grads: &GradStore) -> Result<f64> {
        let norms = match &self.peers {
            Some(peers) => peers.measure(self, grads)?,
            None => self.gather_and_measure(grads, &[])?.1,
        };
        Ok(norms.iter().sum::<f64>().sqrt() / self.world_size() as f64)
    }

    /// The gradient that a step with `grads` would apply to `name`, before clipping, as a dense F32
    /// tensor. `None` if it has none.
    pub fn gradient(&self, name: &str, grads: &GradStore) -> Result<Option<Tensor>> {
        let position = self.position(name)?;
        match &self.peers {
            Some(peers) => peers.gradient(self, position, grads),
            None => self.densified(position, &self.gather(grads)?[position]),
        }
    }

    pub(crate) fn densified(&self, position: usize, terms: &GradientSum) -> Result<Option<Tensor>> {
        let variable = &self.variables[position];
        let dense = || {
            let (grid, device) = (variable.grid(), variable.var.device());
            terms
                .summed(grid, device, Encoding::F32, NoiseKey::new(0))?
                .decoded(variable.var.dims())
        };
        (!terms.is_empty()).then(dense).transpose()
    }
}
