use candle_core::{Module, Result, Tensor};

use crate::autograd::graph;
use crate::nn::adapter::in_use;
use crate::nn::ops::normalize;
use crate::nn::{LayerNorm, working_dtype};

/// A norm whose weight is its gain or, as in Gemma, the gain's distance from one.
#[derive(Clone, Debug)]
pub(crate) struct Norm {
    pub layer: LayerNorm,
    pub is_offset: bool,
}

impl From<LayerNorm> for Norm {
    fn from(layer: LayerNorm) -> Self {
        Self { layer, is_offset: false }
    }
}

impl Norm {
    pub(super) fn bias(&self) -> Option<Tensor> {
        self.layer.bias().map(in_use)
    }

    pub(super) fn gain(&self) -> Result<Tensor> {
        let weight = &in_use(self.layer.weight());
        // In 16 bits, adding one would lose most of a small weight.
        if self.is_offset {
            let gain = (weight.to_dtype(working_dtype(weight))? + 1.0)?;
            Ok(if graph::tracks(weight) { gain } else { gain.detach() })
        } else {
            Ok(weight.clone())
        }
    }
}

impl Module for Norm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let layer = &self.layer;
        layer.sources().run("LayerNorm", x, |x| {
            normalize(x, &self.gain()?, self.bias().as_ref(), layer.eps(), layer.remove_mean())
        })
    }
}
