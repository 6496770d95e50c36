//! Finding each parameter's gradient in a `GradStore`, whatever its form, and measuring it.

use std::borrow::Cow;
use std::collections::BTreeMap;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor};
use rayon::prelude::*;

use super::parameter::Parameter;
use super::terms::Terms;
use super::{AnyAdam, contributions};
use crate::error::{Error, Result};
use crate::fp8::NoiseKey;
use crate::host;
use crate::kernels::adam::Limited;
use crate::kernels::blocks::Encoding;
use crate::kernels::cuda::jobs;
use crate::kernels::pool::Pool;
use crate::param::carrier;
use crate::param::{Measured, TensorHealth, Weight};

/// For each parameter, its gradient and the sum of that gradient's squares.
pub(crate) type Measurement<'a> = (Vec<Terms<'a>>, Vec<f64>);

impl AnyAdam {
    /// For each parameter, what was accumulated and what `grads` holds.
    pub(crate) fn gather<'a>(&self, grads: &'a GradStore) -> Result<Vec<Terms<'a>>> {
        let mut all = self.gather_packed(grads)?;
        for (parameter, terms) in self.parameters.iter().zip(&mut all) {
            terms.dense = self.dense_gradient(parameter, grads)?;
        }
        self.warn_of_f16_gradients(&all);
        Ok(all)
    }

    fn gather_packed<'a>(&self, grads: &GradStore) -> Result<Vec<Terms<'a>>> {
        let mut by_position: BTreeMap<usize, Vec<_>> = BTreeMap::new();
        let received = carrier::receive(grads, |id| self.positions.contains_key(&id))?;
        for contribution in &received {
            contribution.mark_seen(self.positions.contains_key(&contribution.slot.id));
        }
        for contribution in received {
            let Some(&position) = self.positions.get(&contribution.slot.id) else { continue };
            let parameter = &self.parameters[position];
            let is_stale = match contribution.slot.weight() {
                Weight::Tensor(master) => master.id() != parameter.var.id(),
                Weight::Fp8(_) => parameter.shard.is_none(),
            };
            if is_stale {
                let name = contribution.slot.state().name.clone();
                return Err(Error::StaleVariable {
                    name: name.unwrap_or_else(|| parameter.name.clone()),
                });
            }
            by_position.entry(position).or_default().push(contribution);
        }
        let terms_of = |(position, parameter): (usize, &Parameter)| {
            let mut terms = Terms { rows: parameter.accumulated.rows.clone(), ..Terms::default() };
            if let Some(own) = by_position.remove(&position) {
                contributions::add_all(self.isa, parameter, own, &mut terms)?;
            }
            terms.packed.extend(parameter.accumulated.dense.clone());
            Ok(terms)
        };
        self.parameters.iter().enumerate().map(terms_of).collect()
    }

    fn dense_gradient<'a>(
        &self,
        parameter: &Parameter,
        grads: &'a GradStore,
    ) -> Result<Option<Cow<'a, Tensor>>> {
        let Parameter { var, name, shard, .. } = parameter;
        let mut replaced =
            [parameter.id()].into_iter().chain(shard.as_ref().map(|shard| shard.master));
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
        host::encoding(gradient.dtype())?;
        if gradient.is_contiguous() && !self.addresses.contains(&host::storage_address(gradient)) {
            return Ok(Some(Cow::Borrowed(gradient)));
        }
        Ok(Some(Cow::Owned(gradient.detach().force_contiguous()?)))
    }

    /// [`Self::gather`] and [`Self::squared_norms`]. On the CPU, measuring each gradient as it is
    /// found saves a pass over thousands of small tensors.
    pub(super) fn gather_and_measure<'a>(&self, grads: &'a GradStore) -> Result<Measurement<'a>> {
        if !self.gpus.is_empty() {
            let all = self.gather(grads)?;
            return self.squared_norms(&all).map(|norms| (all, norms));
        }
        let mut all = self.gather_packed(grads)?;
        let mut norms = vec![0.0; all.len()];
        let batch = self.batch_len();
        let batches = self
            .parameters
            .par_chunks(batch)
            .zip(all.par_chunks_mut(batch))
            .zip(norms.par_chunks_mut(batch));
        let measured = batches.map(|((parameters, all), norms)| {
            let mut tensors = Vec::with_capacity(2 * batch);
            tensors.extend(parameters.iter().map(|own| own.var.as_tensor()));
            host::prefetch(tensors.iter().copied());
            tensors.clear();
            tensors.extend(parameters.iter().filter_map(|own| grads.get(&own.var)));
            host::prefetch(tensors.iter().copied());
            for ((parameter, terms), norm) in parameters.iter().zip(all).zip(norms) {
                terms.dense = self.dense_gradient(parameter, grads)?;
                *norm = self.squared_norm_on_host(parameter, terms)?;
            }
            Ok(())
        });
        let measured: Vec<Result<()>> = Pool::Steps.run(|| measured.collect());
        measured.into_iter().collect::<Result<()>>()?;
        self.warn_of_f16_gradients(&all);
        Ok((all, norms))
    }

    /// The parameters that one task takes, so that it can [`host::prefetch`] them together.
    pub(super) fn batch_len(&self) -> usize {
        const TASK_VALUES: usize = 1 << 16;
        let count = self.parameters.len();
        let by_size = TASK_VALUES * count / self.value_count.max(1);
        (count / (8 * rayon::current_num_threads())).min(by_size).clamp(1, 16)
    }

    /// Zero for a parameter that is not on the CPU.
    fn squared_norm_on_host(&self, parameter: &Parameter, terms: &Terms) -> Result<f64> {
        match terms.only_packed().and_then(|only| only.host().ok()?.squared_norm) {
            Some(known) => Ok(known),
            None if terms.is_empty() || !parameter.var.device().is_cpu() => Ok(0.0),
            None => terms.on_host(parameter.grid(), |sum| sum.squared_norm(self.isa)),
        }
    }

    /// This is the one place where a step waits for a GPU.
    pub(crate) fn squared_norms(&self, all: &[Terms]) -> Result<Vec<f64>> {
        let on_host = |(parameter, terms)| self.squared_norm_on_host(parameter, terms);
        let mut norms = Pool::Steps
            .run(|| self.parameters.par_iter().zip(all).map(on_host).collect::<Result<Vec<_>>>())?;
        for gpu in &self.gpus {
            let own: Vec<_> = self.positions_on(gpu).filter(|&at| !all[at].is_empty()).collect();
            let gradient = |&at: &usize| all[at].on_cuda(self.parameters[at].grid());
            let gradients = own.iter().map(gradient).collect::<Result<Vec<_>>>()?;
            let on_device = (!own.is_empty()).then(|| jobs::squared_norms(gpu, &gradients));
            let fetched = self.fetch_with_health(gpu, on_device.transpose()?)?;
            own.into_iter().zip(fetched).for_each(|(at, norm)| norms[at] = norm);
        }
        Ok(norms)
    }

    /// Copies an F64 vector to the host, and in the same transfer the counts that wait on `gpu`.
    pub(super) fn fetch_with_health(
        &self,
        gpu: &Device,
        values: Option<Tensor>,
    ) -> Result<Vec<f64>> {
        let own_len = values.as_ref().map_or(0, Tensor::elem_count);
        let (mut parts, mut waiting) = (Vec::from_iter(values), Vec::new());
        for slot in self.positions_on(gpu).filter_map(|at| self.parameters[at].slot()) {
            for (operand, measured) in slot.state().health.iter().enumerate() {
                if let Some(Measured::OnDevice { counts, len }) = measured {
                    parts.push(counts.to_dtype(DType::F64)?);
                    waiting.push((slot, operand, *len));
                }
            }
        }
        let mut names = Vec::new();
        for (own, counts) in self.limits.take_waiting(gpu) {
            names.extend(own);
            parts.push(counts.to_dtype(DType::F64)?);
        }
        let mut fetched =
            if parts.is_empty() { Vec::new() } else { Tensor::cat(&parts, 0)?.to_vec1::<f64>()? };
        let limited = fetched.split_off(own_len + 3 * waiting.len());
        for (name, counts) in names.iter().zip(limited.as_chunks().0) {
            let [floored, floored_blocks, saturated] = counts.map(|count| count as u64);
            self.limits.add(name, Limited { floored, floored_blocks, saturated });
        }
        let counts = fetched.split_off(own_len);
        for ((slot, operand, len), &[bits, flushed, saturated]) in
            waiting.into_iter().zip(counts.as_chunks().0)
        {
            let health = TensorHealth::new(f32::from_bits(bits as u32), [flushed, saturated], len);
            slot.state().health[operand] = Some(Measured::Known(health));
        }
        Ok(fetched)
    }

    /// The joint L2 norm of what a step with `grads` would apply, before clipping: FP8, row-sparse
    /// and dense gradients, and anything accumulated.
    pub fn grad_norm(&self, grads: &GradStore) -> Result<f64> {
        let norms = match &self.peers {
            Some(peers) => peers.measure(self, grads)?,
            None => self.gather_and_measure(grads)?.1,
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

    pub(crate) fn densified(&self, position: usize, terms: &Terms) -> Result<Option<Tensor>> {
        let parameter = &self.parameters[position];
        let dense = || {
            let place = (parameter.grid(), parameter.var.device());
            let sum = terms.summed(self.isa, place, Encoding::F32, NoiseKey::new(0))?;
            sum.decoded(self.isa, parameter.var.dims())
        };
        (!terms.is_empty()).then(dense).transpose()
    }
}
