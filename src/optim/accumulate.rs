//! Summing gradients over micro-batches in constant memory.

use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor};
use rayon::prelude::*;

use super::AnyAdam;
use super::parameter::Parameter;
use super::terms::Terms;
use crate::array::{Array, SparseRows};
use crate::error::{Error, Result};
use crate::host;
use crate::kernels::blocks::Encoding;
use crate::kernels::cuda::jobs;
use crate::kernels::pool::Pool;

impl AnyAdam {
    /// Adds `grads` to the sum that the next step applies, together with its own gradients. For a
    /// mean, divide each loss by the number of micro-batches.
    ///
    /// A low-bit optimizer sums matrices in block-scaled, stochastically rounded F16: two bytes a
    /// weight until that step, however many stores are added.
    pub fn accumulate(&mut self, grads: &GradStore) -> Result<()> {
        let mut all = self.gather(grads)?;
        let mut started = Vec::with_capacity(all.len());
        self.micro_batches += 1;
        for (parameter, terms) in self.parameters.iter_mut().zip(&mut all) {
            let (grid, low_bit) = (parameter.whole_grid(), parameter.is_low_bit(self.level));
            let sum = &mut parameter.accumulated;
            sum.rows = terms.rows.take();
            started.push(sum.dense.is_some());
            if sum.dense.is_some() {
                // The last term is the sum itself, which is about to be written in place.
                terms.packed.pop();
            } else if terms.has_dense() {
                let encoding = if low_bit { Encoding::ScaledF16 } else { Encoding::F32 };
                sum.dense = Some(Arc::new(Array::zeros(encoding, grid, parameter.var.device())?));
            }
        }
        let position = [self.options.seed, u64::MAX, self.counts.applied, self.micro_batches - 1];
        let noise =
            |own: &Parameter| position.into_iter().fold(own.noise, |key, index| key.child(index));
        for gpu in &self.gpus {
            let mut sums = Vec::new();
            for at in self.positions_on(gpu).filter(|&at| all[at].has_dense()) {
                let parameter = &self.parameters[at];
                let Some(sum) = &parameter.accumulated.dense else { continue };
                let mut gradient = all[at].on_cuda(parameter.whole_grid())?;
                gradient.dense.extend(started[at].then(|| sum.cuda()).transpose()?);
                sums.push((gradient, sum.cuda()?, noise(parameter)));
            }
            jobs::sum_into(gpu, &sums)?;
        }
        let isa = self.isa;
        let sums = self.parameters.par_iter_mut().zip(&all).zip(started);
        Pool::Steps.run(|| {
            sums.try_for_each(|((parameter, terms), started)| {
                let (grid, noise) = (parameter.whole_grid(), noise(parameter));
                match parameter.accumulated.dense.as_mut().map(Arc::get_mut) {
                    Some(Some(Array::Host(sum))) if terms.has_dense() => terms
                        .on_host(grid, |gradient| {
                            gradient.sum_into(isa, sum.as_mut(), started, noise)
                        }),
                    Some(None) => unreachable!("only a step in progress shares the sum"),
                    _ => Ok(()),
                }
            })
        })
    }

    /// Adds a row-sparse gradient for the variable `name` to the sum that the next step applies.
    ///
    /// `values` has one row of the variable's shape for each of the integers in `rows`, which may
    /// repeat and be in any order. [`nn::Embedding`](crate::nn::Embedding) makes such gradients
    /// itself. The indexes are checked on the host, so keep them there.
    pub fn accumulate_rows(&mut self, name: &str, rows: &Tensor, values: &Tensor) -> Result<()> {
        let position = self.position(name)?;
        let parameter = &mut self.parameters[position];
        let (dims, grid) = (parameter.whole_dims(), parameter.whole_grid());
        let fits = dims.len() >= 2
            && rows.rank() == 1
            && values.dims() == [rows.dims(), &dims[1..]].concat();
        if !fits || !rows.dtype().is_int() {
            let found = format!("{values:?} for the rows {rows:?} of {dims:?}");
            return Err(Error::invalid(
                "the sparse gradient",
                found,
                "one row of a matrix for each integer",
            ));
        }
        let (rows, device) = (host::converted(rows, DType::I64)?, parameter.var.device());
        if let Some(row) = rows.to_vec1::<i64>()?.into_iter().find(|&row| row as usize >= grid.rows)
        {
            let expected = format!("in 0..{}", grid.rows);
            return Err(Error::invalid(format_args!("a row of `{name}`"), row, expected));
        }
        let added =
            SparseRows::summing(&rows.to_device(device)?, &values.to_device(device)?, grid)?;
        let mut terms = Terms { rows: parameter.accumulated.rows.clone(), ..Terms::default() };
        terms.add_rows(&added, grid)?;
        parameter.accumulated.rows = terms.rows;
        self.micro_batches += 1;
        Ok(())
    }

    pub(crate) fn clear_accumulated(&mut self) {
        if std::mem::take(&mut self.micro_batches) > 0 {
            self.parameters
                .iter_mut()
                .for_each(|parameter| parameter.accumulated = Default::default());
        }
    }
}
