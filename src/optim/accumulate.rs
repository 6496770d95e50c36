//! Summing gradients over micro-batches in constant memory.

use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor};

use super::AnyAdam;
use crate::autograd::backward::first_order_backward;
use crate::backend::{Array, GradientSum, SparseRows, SumJob, tensors};
use crate::error::{Error, Result};
use crate::fp8::{Encoding, NoiseKey};

impl AnyAdam {
    /// Adds `grads` to the sum that the next step applies, together with its own gradients. For a
    /// mean, divide each loss by the number of micro-batches.
    ///
    /// A low-bit optimizer sums matrices in block-scaled, stochastically rounded F16: two bytes a
    /// weight until that step, however many stores are added.
    pub fn accumulate(&mut self, grads: &GradStore) -> Result<()> {
        self.refuse_in_backward("`accumulate`")?;
        let mut all = self.gather(grads)?;
        let mut started = Vec::with_capacity(all.len());
        self.micro_batches += 1;
        for (variable, terms) in self.variables.iter_mut().zip(&mut all) {
            let (grid, low_bit) = (variable.whole_grid(), variable.is_low_bit(self.level));
            if variable.is_frozen() {
                started.push(false);
                continue;
            }
            let sum = &mut variable.accumulated;
            sum.rows = terms.rows.take();
            started.push(sum.dense.is_some());
            if sum.dense.is_some() {
                // The last term is the sum itself, which is about to be written in place.
                terms.packed.pop();
            } else if terms.has_dense() {
                let encoding = if low_bit { Encoding::ScaledF16 } else { Encoding::F32 };
                sum.dense = Some(Arc::new(Array::zeros(encoding, grid, variable.var.device())?));
            }
        }
        let position = [self.options.seed, u64::MAX, self.counts.applied, self.micro_batches - 1];
        let mut jobs: Vec<_> = self.sites.iter().map(|_| Vec::new()).collect();
        for (at, variable) in self.variables.iter_mut().enumerate() {
            let (gradient, adds_to_target) = (&all[at], started[at]);
            let Some(sum) = variable.accumulated.dense.as_mut() else { continue };
            let target = Arc::get_mut(sum).expect("only a step in progress shares the sum");
            if gradient.has_dense() {
                let noise = position.into_iter().fold(variable.noise, NoiseKey::child);
                jobs[self.site_of[at]].push(SumJob { gradient, target, adds_to_target, noise });
            }
        }
        self.sites
            .iter()
            .zip(jobs)
            .try_for_each(|(site, jobs)| site.backend.sum(&site.device, jobs))
    }

    /// Runs backward on `loss` and [accumulates](Self::accumulate) its gradients. As with `backward_step`,
    /// nothing else sees them, which takes the least time and memory.
    pub fn backward_accumulate(&mut self, loss: &Tensor) -> Result<()> {
        self.refuse_in_backward("`backward_accumulate`")?;
        self.accumulate(&first_order_backward(loss)?)
    }

    /// Adds a row-sparse gradient for the variable `name` to the sum that the next step applies.
    ///
    /// `values` has one row of the variable's shape for each of the integers in `rows`, which may
    /// repeat and be in any order. [`nn::Embedding`](crate::nn::Embedding) makes such gradients
    /// itself. The indexes are checked on the host, so keep them there.
    pub fn accumulate_rows(&mut self, name: &str, rows: &Tensor, values: &Tensor) -> Result<()> {
        self.refuse_in_backward("`accumulate_rows`")?;
        let position = self.position(name)?;
        let variable = &mut self.variables[position];
        if variable.is_frozen() {
            return Err(Error::FrozenVariable { name: name.to_owned() });
        }
        let (dims, grid) = (variable.whole_dims(), variable.whole_grid());
        let fits = dims.len() >= 2
            && rows.rank() == 1
            && values.dims() == [rows.dims(), &dims[1..]].concat();
        if !fits || !rows.dtype().is_int() {
            let found = format!("{values:?} for the rows {rows:?} of {dims:?}");
            return Err(Error::invalid(
                "the sparse gradient",
                found,
                "one row of the variable for each integer",
            ));
        }
        let (rows, device) = (tensors::converted(rows, DType::I64)?, variable.var.device());
        if let Some(row) = rows.to_vec1::<i64>()?.into_iter().find(|&row| row as usize >= grid.rows)
        {
            return Err(Error::out_of_range(format_args!("a row of `{name}`"), row, grid.rows));
        }
        let added =
            SparseRows::summing(&rows.to_device(device)?, &values.to_device(device)?, grid)?;
        let mut terms =
            GradientSum { rows: variable.accumulated.rows.clone(), ..GradientSum::default() };
        terms.add_rows(&added, grid)?;
        variable.accumulated.rows = terms.rows;
        self.micro_batches += 1;
        Ok(())
    }

    pub(super) fn clear_accumulated(&mut self) {
        if std::mem::take(&mut self.micro_batches) > 0 {
            self.variables
                .iter_mut()
                .for_each(|variable| variable.accumulated = Default::default());
        }
    }
}
