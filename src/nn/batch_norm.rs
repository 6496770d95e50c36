//! Batch normalization.

use std::sync::Arc;

use candle_core::{ModuleT, Result, Tensor, Var};
use candle_nn::VarBuilder;
pub use candle_nn::batch_norm::BatchNormConfig;

use super::wrap::wrap_layer;
use crate::context::REPLAYING;
use crate::param::{Role, Slot, graph};

/// candle's batch norm. Its running statistics are variables, and this tells the optimizers not to
/// expect a gradient for them.
#[derive(Clone, Debug)]
pub struct BatchNorm {
    layer: candle_nn::BatchNorm,
    _statistics: [Arc<Slot>; 2],
}

impl From<candle_nn::BatchNorm> for BatchNorm {
    fn from(layer: candle_nn::BatchNorm) -> Self {
        let statistics = [layer.running_mean(), layer.running_var()];
        Self { _statistics: statistics.map(|tensor| Slot::join(tensor, Role::Statistic)), layer }
    }
}

wrap_layer! {
    @calls BatchNorm in batch_norm, layer;
    try_new new(num_features: usize, running_mean: Tensor, running_var: Tensor, weight: Tensor, bias: Tensor, eps: f64);
    try_new new_no_bias(num_features: usize, running_mean: Tensor, running_var: Tensor, eps: f64);
    try_new new_with_momentum(
        num_features: usize, running_mean: Tensor, running_var: Tensor, weight: Tensor, bias: Tensor,
        eps: f64, momentum: f64
    );
    try_new new_no_bias_with_momentum(
        num_features: usize, running_mean: Tensor, running_var: Tensor, eps: f64, momentum: f64
    );
}

/// As [`candle_nn::batch_norm()`].
pub fn batch_norm<C: Into<BatchNormConfig>>(
    num_features: usize,
    config: C,
    vb: VarBuilder,
) -> Result<BatchNorm> {
    candle_nn::batch_norm(num_features, config, vb).map(BatchNorm::from)
}

impl BatchNorm {
    /// Normalizes by the batch's own statistics, and updates the running ones.
    pub fn forward_train(&self, x: &Tensor) -> Result<Tensor> {
        if !REPLAYING.get() {
            return self.layer.forward_train(x).map(graph::finish);
        }
        // The first run of a recomputed block has counted this batch already.
        let (mean, variance) = (self.running_mean(), self.running_var());
        let before = [mean.detach().copy()?, variance.detach().copy()?];
        let y = self.layer.forward_train(x)?;
        Var::from_tensor(mean)?.set(&before[0])?;
        Var::from_tensor(variance)?.set(&before[1])?;
        Ok(y)
    }
}

impl ModuleT for BatchNorm {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        if train {
            self.forward_train(x)
        } else {
            self.layer.forward_t(x, false).map(graph::finish)
        }
    }
}
