//! Summing gradients over micro-batches in constant memory.

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor};
use rayon::prelude::*;

use super::AnyAdam;
use super::gradients::Terms;
use crate::error::{Error, Result};
use crate::host;
use crate::kernels::blocks::{Blocks, Encoding};
use crate::kernels::gradient::Rows;

impl AnyAdam {
    /// Adds `grads` to the sum that the next step applies, together with its own gradients. For a
    /// mean, divide each loss by the number of micro-batches.
    ///
    /// A low-bit optimizer sums matrices in block-scaled, stochastically rounded F16: two bytes a
    /// weight until that step, however many stores are added.
    pub fn accumulate(&mut self, grads: &GradStore) -> Result<()> {
        let all = self.gather(grads)?;
        let (isa, level) = (self.isa, self.level);
        let position = [self.options.seed, u64::MAX, self.counts.applied, self.micro_batches];
        self.parameters.par_iter_mut().zip(all).try_for_each(|(parameter, mut terms)| {
            parameter.accumulated.rows = terms.rows.take();
            if terms.dense.is_none() && terms.packed.is_empty() {
                return Ok(());
            }
            let noise = position.into_iter().fold(parameter.noise, |key, index| key.child(index));
            let encoding =
                if parameter.is_low_bit(level) { Encoding::ScaledF16 } else { Encoding::F32 };
            let (grid, sum) = (parameter.grid(), &mut parameter.accumulated.dense);
            let started = sum.is_some();
            let sum = sum.get_or_insert_with(|| Blocks::zeros(encoding, grid));
            terms.with(grid, None, |gradient| gradient.sum_into(isa, sum.as_mut(), started, noise))
        })?;
        self.micro_batches += 1;
        Ok(())
    }

    /// Adds a row-sparse gradient for the variable `name` to the sum that the next step applies.
    ///
    /// `values` has one row of the variable's shape for each of the integers in `rows`, which may
    /// repeat and be in any order. [`nn::Embedding`](crate::nn::Embedding) makes such gradients
    /// itself.
    pub fn accumulate_rows(&mut self, name: &str, rows: &Tensor, values: &Tensor) -> Result<()> {
        let position = self.position(name)?;
        let parameter = &mut self.parameters[position];
        let (dims, grid) = (parameter.var.dims(), parameter.grid());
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
        let check = |row: i64| {
            let valid = usize::try_from(row).ok().filter(|&row| row < grid.rows);
            valid.ok_or_else(|| {
                Error::invalid(
                    format_args!("a row of `{name}`"),
                    row,
                    format!("in 0..{}", grid.rows),
                )
            })
        };
        let indices = rows
            .to_dtype(DType::I64)?
            .to_vec1::<i64>()?
            .into_iter()
            .map(check)
            .collect::<Result<Vec<_>>>()?;
        let added = host::with_f32([&values.to_device(&Device::Cpu)?], |[values]| {
            Rows::summing(indices.into_iter().zip(values.chunks(grid.cols.max(1))))
        })?;
        let mut terms = Terms { rows: parameter.accumulated.rows.take(), ..Terms::default() };
        terms.add_rows(&added);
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
