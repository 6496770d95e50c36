//! One parameter's gradient, as the sum of the terms in which it arrived.

use std::borrow::Cow;
use std::sync::Arc;

use candle_core::{Device, Tensor};

use crate::array::{Array, SparseRows};
use crate::error::Result;
use crate::fp8::NoiseKey;
use crate::host::Locked;
use crate::kernels::blocks::{Blocks, Encoding, Grid};
use crate::kernels::cuda::{DeviceBlocks, jobs};
use crate::kernels::gradient::Gradient;
use crate::kernels::simd::Isa;

/// They are summed in the order of the fields.
#[derive(Default)]
pub(crate) struct Terms<'a> {
    pub packed: Vec<Arc<Array>>,
    pub dense: Option<Cow<'a, Tensor>>,
    pub rows: Option<SparseRows>,
}

impl Terms<'_> {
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

    /// Calls `read` with the terms of a parameter on the CPU.
    pub fn on_host<R>(&self, grid: Grid, read: impl FnOnce(Gradient) -> R) -> Result<R> {
        let locked = self.dense.as_deref().map(Locked::new).transpose()?;
        let rows = self.rows.as_ref().map(SparseRows::host).transpose()?;
        if let (Some(only), []) = (&locked, &self.packed[..]) {
            // Thousands of small tensors would notice an allocation each.
            return Ok(read(Gradient { grid, dense: &[only.blocks()], rows }));
        }
        let packed = self.packed.iter().map(|array| array.host().map(Blocks::as_ref));
        let dense: Result<Vec<_>> =
            packed.chain(locked.iter().map(|own| Ok(own.blocks()))).collect();
        Ok(read(Gradient { grid, dense: &dense?, rows }))
    }

    pub fn on_cuda(&self, grid: Grid) -> Result<jobs::Gradient> {
        let packed = self.packed.iter().map(|array| array.cuda());
        Ok(jobs::Gradient {
            grid,
            dense: packed
                .chain(self.dense.as_deref().map(DeviceBlocks::of))
                .collect::<Result<_>>()?,
            rows: self.rows.as_ref().map(SparseRows::cuda).transpose()?,
        })
    }

    /// The sum in one array, rounded stochastically.
    pub fn summed(
        &self,
        isa: Isa,
        (grid, device): (Grid, &Device),
        encoding: Encoding,
        noise: NoiseKey,
    ) -> Result<Arc<Array>> {
        if let Some(only) = self.only_packed().filter(|only| only.encoding() == encoding) {
            return Ok(only.clone());
        }
        let mut sum = Array::zeros(encoding, grid, device)?;
        match &mut sum {
            Array::Host(sum) => {
                self.on_host(grid, |terms| terms.sum_into(isa, sum.as_mut(), false, noise))
            }
            Array::Cuda(sum) => {
                jobs::sum_into(device, &[(self.on_cuda(grid)?, sum.clone(), noise)])
            }
        }?;
        Ok(Arc::new(sum))
    }
}
