//! One variable's gradient, as the sum of the terms in which it arrived.

use std::borrow::Cow;
use std::sync::Arc;

use candle_core::{Device, Tensor};

use super::{Array, SparseRows, SumJob};
use crate::error::Result;
use crate::fp8::{Encoding, Grid, NoiseKey};

/// The terms are summed in the order of the fields.
#[derive(Default)]
pub(crate) struct GradientSum<'a> {
    pub packed: Vec<Arc<Array>>,
    pub dense: Option<Cow<'a, Tensor>>,
    pub rows: Option<SparseRows>,
}

impl GradientSum<'_> {
    pub fn add_rows(&mut self, rows: &SparseRows, grid: Grid) -> Result<()> {
        self.rows = Some(match &self.rows {
            Some(earlier) => earlier.plus(rows, grid)?,
            None => rows.clone(),
        });
        Ok(())
    }

    pub fn has_dense(&self) -> bool {
        self.dense.is_some() || !self.packed.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        !self.has_dense() && self.rows.is_none()
    }

    /// The one term, if it is all there is and it is packed.
    pub fn only_packed(&self) -> Option<&Arc<Array>> {
        match self {
            Self { packed, dense: None, rows: None } if packed.len() == 1 => packed.first(),
            _ => None,
        }
    }

    /// The sum as an F32 tensor of `dims`.
    pub fn densified(&self, dims: &[usize], device: &Device) -> Result<Tensor> {
        match self.only_packed() {
            Some(only) => only.decoded(dims),
            None => {
                self.summed(Grid::of(dims), device, Encoding::F32, NoiseKey::new(0))?.decoded(dims)
            }
        }
    }

    /// The sum in one array, rounded stochastically.
    pub fn summed(
        &self,
        grid: Grid,
        device: &Device,
        encoding: Encoding,
        noise: NoiseKey,
    ) -> Result<Arc<Array>> {
        if let Some(only) = self.only_packed().filter(|only| only.encoding() == encoding) {
            return Ok(only.clone());
        }
        let mut sum = Array::zeros(encoding, grid, device)?;
        let job = SumJob { gradient: self, target: &mut sum, adds_to_target: false, noise };
        super::of(device)?.sum(device, vec![job])?;
        Ok(Arc::new(sum))
    }
}
