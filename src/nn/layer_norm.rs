//! Layer norm and RMS norm, fused, with a backward.

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;
pub use candle_nn::layer_norm::LayerNormConfig;

use super::adapter::in_use;
use super::derived::Sources;
use super::ops::normalize;
use super::wrap::wrap_layer;

wrap_layer! {
    /// Layer norm over the last dimension.
    LayerNorm in layer_norm;
    weights |layer| [Some(layer.weight()), layer.bias()];
    new new(weight: Tensor, bias: Tensor, eps: f64);
    new new_no_bias(weight: Tensor, eps: f64);
    new rms_norm(weight: Tensor, eps: f64);
    fn layer_norm_no_bias(size: usize, eps: f64, vb: VarBuilder);
}

/// As [`candle_nn::layer_norm()`].
pub fn layer_norm<C: Into<LayerNormConfig>>(
    size: usize,
    config: C,
    vb: VarBuilder,
) -> Result<LayerNorm> {
    candle_nn::layer_norm(size, config, vb).map(LayerNorm::from)
}

impl LayerNorm {
    pub(super) fn sources(&self) -> &Sources {
        &self.1
    }
}

impl Module for LayerNorm {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        self.1.run("LayerNorm", xs, |xs| {
            normalize(
                xs,
                &in_use(self.weight()),
                self.bias().map(in_use).as_ref(),
                self.eps(),
                self.remove_mean(),
            )
        })
    }
}

wrap_layer! {
    /// RMS norm over the last dimension.
    RmsNorm in layer_norm;
    weights |layer| [Some(layer.weight())];
    new new(weight: Tensor, eps: f64);
    fn rms_norm(size: usize, eps: f64, vb: VarBuilder);
}

impl RmsNorm {
    /// The same norm as a [`LayerNorm`] that keeps the mean.
    pub fn into_inner(self) -> LayerNorm {
        LayerNorm(self.0.into_inner(), self.1)
    }

    /// The same as `forward`, which has a gradient here.
    pub fn forward_diff(&self, xs: &Tensor) -> Result<Tensor> {
        self.forward(xs)
    }
}

impl From<RmsNorm> for LayerNorm {
    fn from(norm: RmsNorm) -> Self {
        norm.into_inner()
    }
}

impl Module for RmsNorm {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        self.1
            .run("RmsNorm", xs, |xs| normalize(xs, &in_use(self.weight()), None, self.eps(), false))
    }
}
