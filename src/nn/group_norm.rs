//! Group normalization.

use std::collections::HashMap;

use candle_core::{Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};

use super::precision::in_f32;
use super::twin::Twin;
use super::wrap::wrap_hidden_layer;
use crate::autograd::graph;
use crate::error::Error;

wrap_hidden_layer! {
    /// Normalizes each group of channels.
    GroupNorm in group_norm
}

impl GroupNorm {
    /// As [`candle_nn::GroupNorm::new`].
    pub fn new(
        weight: Tensor,
        bias: Tensor,
        num_channels: usize,
        num_groups: usize,
        eps: f64,
    ) -> Result<Self> {
        if num_groups == 0 {
            return Err(Error::invalid("the number of groups", 0, "at least 1").into());
        }
        let (dtype, device) = (weight.dtype(), weight.device().clone());
        let tensors = HashMap::from([("weight".to_owned(), weight), ("bias".to_owned(), bias)]);
        let (layer, twin) =
            Twin::record(VarBuilder::from_tensors(tensors, dtype, &device), move |vb| {
                let (weight, bias) = (vb.get_unchecked("weight")?, vb.get_unchecked("bias")?);
                candle_nn::GroupNorm::new(weight, bias, num_channels, num_groups, eps)
            })?;
        Ok(Self(layer, twin))
    }
}

/// As [`candle_nn::group_norm()`].
pub fn group_norm(
    num_groups: usize,
    num_channels: usize,
    eps: f64,
    vb: VarBuilder,
) -> Result<GroupNorm> {
    let weight = vb.get_with_hints(num_channels, "weight", Init::Const(1.0))?;
    GroupNorm::new(weight, vb.get(num_channels, "bias")?, num_channels, num_groups, eps)
}

impl Module for GroupNorm {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        self.1.sources.run("GroupNorm", xs, |xs| match self.1.rebuilt()? {
            Some(wide) => in_f32([xs], |[x]| wide.forward(x)),
            None => self.0.forward(xs).map(graph::finish),
        })
    }
}
