//! Batch normalization.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::{ModuleT, Result, Tensor, TensorId, Var};
use candle_nn::VarBuilder;
pub use candle_nn::batch_norm::BatchNormConfig;

use super::adapter::{in_use, is_substituted};
use super::derived::Sources;
use super::precision::{in_f32, is_16_bit, widened};
use super::twin::recorded;
use super::wrap::wrap_layer;
use crate::autograd::modes;
use crate::error::Error;
use crate::param::{Origin, Role, Slot};

/// candle's batch norm. Its running statistics are variables, and this tells the optimizers not to
/// expect a gradient for them. In 16 bits it computes in F32.
#[derive(Clone, Debug)]
pub struct BatchNorm {
    layer: candle_nn::BatchNorm,
    statistics: [Arc<Slot>; 2],
    sources: Sources,
}

impl From<candle_nn::BatchNorm> for BatchNorm {
    fn from(layer: candle_nn::BatchNorm) -> Self {
        let statistics = [layer.running_mean(), layer.running_var()];
        Self {
            statistics: statistics.map(|tensor| Slot::join(tensor, Role::Statistic)),
            sources: Sources::of(layer.weight_and_bias().into_iter().flat_map(<[_; 2]>::from)),
            layer,
        }
    }
}

wrap_layer! { @calls BatchNorm in batch_norm, layer; }

macro_rules! constructors {
    ($($new:ident($($arg:ident: $type:ty),*);)*) => {
        impl BatchNorm {$(
            #[doc = concat!("As [`candle_nn::BatchNorm::", stringify!($new), "`].")]
            pub fn $new(num_features: usize, running_mean: Tensor, running_var: Tensor, $($arg: $type),*) -> Result<Self> {
                let given = [running_mean.id(), running_var.id()];
                let layer = candle_nn::BatchNorm::$new(num_features, running_mean, running_var, $($arg),*)?;
                Ok(Self::from(layer).made_from(given))
            }
        )*}
    };
}
constructors! {
    new(weight: Tensor, bias: Tensor, eps: f64);
    new_no_bias(eps: f64);
    new_with_momentum(weight: Tensor, bias: Tensor, eps: f64, momentum: f64);
    new_no_bias_with_momentum(eps: f64, momentum: f64);
}

/// As [`candle_nn::batch_norm()`].
pub fn batch_norm<C: Into<BatchNormConfig>>(
    num_features: usize,
    config: C,
    vb: VarBuilder,
) -> Result<BatchNorm> {
    let (layer, given) = recorded(vb, |vb| candle_nn::batch_norm(num_features, config, vb))?;
    Ok(BatchNorm::from(layer).made_from([given["running_mean"].id(), given["running_var"].id()]))
}

impl BatchNorm {
    /// Normalizes by the batch's own statistics, and updates the running ones.
    pub fn forward_train(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_t(x, true)
    }

    /// candle copies constant statistics into variables of its own, which an export must find.
    fn made_from(self, given: [TensorId; 2]) -> Self {
        self.statistics.iter().zip(given).for_each(|(slot, id)| Origin::note_slot(id, slot));
        self
    }

    /// candle's layer in at least F32, with running statistics of its own.
    fn scratch_copy(&self) -> Result<candle_nn::BatchNorm> {
        let mean = widened(&in_use(self.running_mean()).detach())?;
        let (features, dtype, device) = (mean.elem_count(), mean.dtype(), mean.device().clone());
        let mut tensors =
            vec![("running_mean", mean), ("running_var", in_use(self.running_var()).detach())];
        if let Some((weight, bias)) = self.weight_and_bias() {
            tensors.extend([("weight", in_use(weight)), ("bias", in_use(bias))]);
        }
        let config = BatchNormConfig {
            eps: self.eps(),
            // It has no accessor.
            remove_mean: format!("{:?}", self.layer).contains("remove_mean: true"),
            affine: self.weight_and_bias().is_some(),
            momentum: self.momentum(),
        };
        let tensors: HashMap<_, _> =
            tensors.into_iter().map(|(name, own)| (name.to_owned(), own)).collect();
        candle_nn::batch_norm(features, config, VarBuilder::from_tensors(tensors, dtype, &device))
    }
}

impl ModuleT for BatchNorm {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        self.sources.run("BatchNorm", x, |x| self.normalize(x, train))
    }
}

impl BatchNorm {
    fn normalize(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        if train && x.rank() >= 2 && x.elem_count() < 2 * x.dim(1)? {
            return Err(Error::shape(
                "a batch norm's input",
                x.dims(),
                "one with two or more values for each channel, to have a variance",
            )
            .into());
        }
        let differs = |tensor: &Tensor| is_16_bit(tensor) || is_substituted(tensor);
        let is_other = differs(self.running_mean())
            || self.weight_and_bias().is_some_and(|(weight, _)| differs(weight));
        // The first run of a recomputed block has counted this batch already, and the original model
        // never changes.
        let updates = train && !modes::current().replaying && !is_substituted(self.running_mean());
        let scratch = (is_other || train != updates).then(|| self.scratch_copy()).transpose()?;
        let y = in_f32([x], |[x]| scratch.as_ref().unwrap_or(&self.layer).forward_t(x, train))?;
        if let Some(scratch) = scratch.filter(|_| updates) {
            let pairs = [
                (self.running_mean(), scratch.running_mean()),
                (self.running_var(), scratch.running_var()),
            ];
            for (own, updated) in pairs {
                Var::from_tensor(own)?.set(&updated.detach().to_dtype(own.dtype())?)?;
            }
        }
        Ok(y)
    }
}
