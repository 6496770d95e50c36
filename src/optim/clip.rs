//! Clipping a store between backward and the step.

use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor};

use super::AnyAdam;
use super::edits::Verdict;
use super::hyperparameters::positive;
use super::trained_var::TrainedVar;
use crate::backend::tensors;
use crate::error::Result;
use crate::param::{Contribution, Parcel, marker};

/// PyTorch's factor on gradients whose joint norm is `norm`.
pub(super) fn factor(max_norm: f64, norm: f64) -> f64 {
    (max_norm / (norm + 1e-6)).min(1.0)
}

/// A small factor would lose its digits in 16 bits.
fn scaled(entry: &Tensor, factor: f64) -> Result<Tensor> {
    match entry.dtype() {
        dtype @ (DType::F16 | DType::BF16) => {
            tensors::rounded(&(tensors::converted(entry, DType::F32)? * factor)?, dtype)
        }
        _ => Ok((entry.detach() * factor)?),
    }
}

impl TrainedVar {
    /// Scales the `parcel` that `grads` carries for it, and its entries there.
    fn scale_in(&self, grads: &mut GradStore, parcel: &Parcel, factor: f64) -> Result<()> {
        let own = || vec![self.var.as_tensor().clone()];
        let is_dense = |key: &Tensor| grads.get(key).is_some_and(|entry| !marker::is_marker(entry));
        let mut keys = self.slot().map_or_else(own, |slot| slot.keys());
        keys.retain(is_dense);
        // A mere copy is made anew, since in F16 it may have overflowed.
        let copied = match self.slot().filter(|_| !parcel.is_empty() && !keys.is_empty()) {
            Some(slot) => match self.judge(slot, parcel, grads)? {
                Verdict::Carried { factor, plus: None } => Some(factor),
                _ => None,
            },
            None => None,
        };
        parcel.iter().try_for_each(|own| own.scale(factor * copied.unwrap_or(1.0)))?;
        let sum = copied.map(|_| Contribution::dense_sum(parcel)).transpose()?;
        for key in keys {
            let entry = match (&sum, grads.get(&key)) {
                (None, Some(entry)) => scaled(entry, factor)?,
                (Some(sum), _) => tensors::rounded(sum, key.dtype())?,
                (None, None) => continue,
            };
            grads.insert(&key, entry);
        }
        Ok(())
    }
}

impl AnyAdam {
    /// Scales this optimizer's gradients down so that their joint L2 norm is at most `max_norm`, and
    /// returns the norm that they had, as PyTorch's `clip_grad_norm_` does.
    ///
    /// It covers what a step with `grads` would apply: FP8, row-sparse and dense gradients, and anything
    /// accumulated. A norm that is not finite scales nothing, and the step is then skipped. An infinite
    /// `max_norm` only measures. On several ranks, all must call it.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use msamp::nn::{self, Module, Optimizer};
    /// # let varmap = nn::VarMap::new();
    /// # let model = nn::linear(2, 2, nn::VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu))?;
    /// # let loss = || model.forward(&Tensor::ones((9, 2), DType::F32, &Device::Cpu)?)?.sum_all();
    /// let (_, mut optimizer) = msamp::initialize(&varmap, None, msamp::OptLevel::O2)?;
    /// let mut grads = msamp::backward(&loss()?)?;
    /// let norm = optimizer.clip_grad_norm(&mut grads, 1.0)?;
    /// assert!(norm > 20.0 && optimizer.grad_norm(&grads)? < 1.001);
    /// optimizer.step(&grads)?;
    /// # Ok::<(), msamp::Error>(())
    /// ```
    pub fn clip_grad_norm(&mut self, grads: &mut GradStore, max_norm: f64) -> Result<f64> {
        self.refuse_in_backward("`clip_grad_norm`")?;
        if max_norm != f64::INFINITY {
            positive("max_norm", max_norm)?;
        }
        let norm = self.grad_norm(grads)?;
        let factor = factor(max_norm, norm);
        if factor == 1.0 || !norm.is_finite() {
            return Ok(norm);
        }
        let parcels = self.parcels(grads)?;
        for (variable, parcel) in self.variables.iter_mut().zip(parcels) {
            if variable.is_frozen() {
                continue;
            }
            variable.scale_in(grads, &parcel, factor)?;
            let (grid, sum) = (variable.whole_grid(), &mut variable.accumulated);
            if let Some(dense) = &mut sum.dense {
                *dense = Arc::new(dense.scaled(factor)?);
            }
            if let Some(rows) = &mut sum.rows {
                *rows = rows.scaled(factor, grid)?;
            }
        }
        Ok(norm)
    }
}
