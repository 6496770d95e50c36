//! Finding each parameter's gradient in a `GradStore`, whatever its form.

use std::borrow::Cow;
use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor};
use rayon::prelude::*;

use super::AnyAdam;
use super::parameter::{Accumulated, Parameter};
use crate::error::{Error, Result};
use crate::fp8::NoiseKey;
use crate::host::{self, Locked};
use crate::kernels::blocks::{Blocks, Grid};
use crate::kernels::gradient::{Gradient, Rows};
use crate::param::Weight;
use crate::param::carrier::{self, Term};

/// What one store holds for one parameter.
#[derive(Default)]
pub(crate) struct Terms<'a> {
    pub dense: Option<Cow<'a, Tensor>>,
    pub packed: Vec<Arc<Blocks>>,
    pub rows: Option<Rows>,
}

impl Terms<'_> {
    pub fn add_rows(&mut self, rows: &Rows) {
        self.rows = Some(Rows::summing(self.rows.iter().flat_map(Rows::iter).chain(rows.iter())));
    }

    pub fn is_empty(&self, accumulated: &Accumulated) -> bool {
        self.dense.is_none()
            && self.packed.is_empty()
            && self.rows.is_none()
            && accumulated.dense.is_none()
            && accumulated.rows.is_none()
    }

    /// Calls `read` with the sum of these terms and of `accumulated`'s dense part.
    pub fn with<R>(
        &self,
        grid: Grid,
        accumulated: Option<&Blocks>,
        read: impl FnOnce(Gradient) -> R,
    ) -> Result<R> {
        let locked = self.dense.as_deref().map(Locked::new).transpose()?;
        if let (Some(only), None, []) = (&locked, accumulated, &self.packed[..]) {
            // Thousands of small tensors would notice an allocation each.
            return Ok(read(Gradient { grid, dense: &[only.blocks()], rows: self.rows.as_ref() }));
        }
        let packed =
            accumulated.into_iter().chain(self.packed.iter().map(Arc::as_ref)).map(Blocks::as_ref);
        let dense: Vec<_> = packed.chain(locked.as_ref().map(Locked::blocks)).collect();
        Ok(read(Gradient { grid, dense: &dense, rows: self.rows.as_ref() }))
    }
}

impl AnyAdam {
    /// One entry for each parameter, with the rows accumulated so far merged in.
    pub(crate) fn gather<'a>(&self, grads: &'a GradStore) -> Result<Vec<Terms<'a>>> {
        self.gather_with(grads, |_, _| Ok(())).map(|(all, _)| all)
    }

    /// [`Self::gather`], and the squared norm of each gradient.
    pub(crate) fn gather_with_norms<'a>(
        &self,
        grads: &'a GradStore,
    ) -> Result<(Vec<Terms<'a>>, Vec<f64>)> {
        self.gather_with(grads, |parameter, terms| match terms {
            _ if terms.is_empty(&parameter.accumulated) => Ok(0.0),
            Terms { dense: None, packed, rows: None }
                if parameter.accumulated.dense.is_none()
                    && let [only] = &packed[..]
                    && let Some(known) = only.squared_norm =>
            {
                Ok(known)
            }
            _ => terms.with(parameter.grid(), parameter.accumulated.dense.as_ref(), |sum| {
                sum.squared_norm(self.isa)
            }),
        })
    }

    /// Measuring each gradient as it is found saves a pass over thousands of small tensors.
    fn gather_with<'a, R: Send>(
        &self,
        grads: &'a GradStore,
        measure: impl Fn(&Parameter, &Terms) -> Result<R> + Sync,
    ) -> Result<(Vec<Terms<'a>>, Vec<R>)> {
        let accumulated = |parameter: &Parameter| Terms {
            rows: parameter.accumulated.rows.clone(),
            ..Terms::default()
        };
        let mut all: Vec<_> = self.parameters.iter().map(accumulated).collect();
        for contribution in carrier::receive(grads, |id| self.positions.contains_key(&id))? {
            let Some(&position) = self.positions.get(&contribution.slot.id) else { continue };
            let parameter = &self.parameters[position];
            if matches!(contribution.slot.weight(), Weight::Tensor(master) if master.id() != parameter.var.id())
            {
                let name = contribution.slot.state().name.clone();
                return Err(Error::StaleVariable {
                    name: name.unwrap_or_else(|| parameter.name.clone()),
                });
            }
            match &contribution.term {
                Term::Blocks(blocks) => all[position].packed.push(blocks.clone()),
                Term::Rows(rows) => all[position].add_rows(rows),
            }
        }
        let measured: Vec<_> = self
            .parameters
            .par_iter()
            .zip(&mut all)
            .map(|(parameter, terms)| {
                terms.dense = self.dense_gradient(parameter, grads)?;
                measure(parameter, terms)
            })
            .collect();
        Ok((all, measured.into_iter().collect::<Result<_>>()?))
    }

    fn dense_gradient<'a>(
        &self,
        parameter: &Parameter,
        grads: &'a GradStore,
    ) -> Result<Option<Cow<'a, Tensor>>> {
        let Parameter { var, name, .. } = parameter;
        if parameter.id() != var.id() && grads.get_id(parameter.id()).is_some() {
            return Err(Error::StaleVariable { name: name.clone() });
        }
        let Some(gradient) = grads.get(var) else { return Ok(None) };
        if gradient.shape() != var.shape() || !gradient.device().same_device(var.device()) {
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

    /// The joint L2 norm of what a step with `grads` would apply, before clipping: FP8, row-sparse
    /// and dense gradients, and anything accumulated.
    pub fn grad_norm(&self, grads: &GradStore) -> Result<f64> {
        Ok(self.gather_with_norms(grads)?.1.iter().sum::<f64>().sqrt())
    }

    /// The gradient that a step with `grads` would apply to `name`, before clipping, as a dense F32
    /// tensor. `None` if it has none.
    pub fn gradient(&self, name: &str, grads: &GradStore) -> Result<Option<Tensor>> {
        let position = self.position(name)?;
        let (parameter, terms) = (&self.parameters[position], &self.gather(grads)?[position]);
        if terms.is_empty(&parameter.accumulated) {
            return Ok(None);
        }
        let dense = Tensor::zeros(parameter.var.shape(), DType::F32, parameter.var.device())?;
        terms.with(parameter.grid(), parameter.accumulated.dense.as_ref(), |sum| {
            host::with_blocks_mut(&dense, |target| {
                sum.sum_into(self.isa, target, false, NoiseKey::new(0))
            })
        })??;
        Ok(Some(dense))
    }
}
