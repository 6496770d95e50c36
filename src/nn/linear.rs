//! The linear layer, which [`initialize`](crate::initialize) switches to FP8.

use std::sync::Arc;

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

use super::{apart, fp8_linear};
use crate::context::FREEZE_AS_FP8;
use crate::host;
use crate::param::graph::{self, Backward};
use crate::param::{Role, Route, Slot, Weight};

/// `y = x W^T + b`. It computes exactly as candle's does until `initialize` converts it, and as
/// an [`Fp8Linear`](super::Fp8Linear) from then on. Clones switch together.
#[derive(Clone, Debug)]
pub struct Linear {
    pub(crate) slot: Arc<Slot>,
    bias: Option<Tensor>,
}

impl Linear {
    /// A layer with a weight of shape `[outputs, inputs]`.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        let is_table = || Slot::find(&weight).is_some_and(|slot| slot.has(Role::Table));
        let freeze = FREEZE_AS_FP8.get() && !weight.track_op() && !is_table();
        // A weight that is not a float matrix on a device with our kernels stays an ordinary one.
        let frozen = if freeze { fp8_linear::frozen_slot(&weight).ok() } else { None };
        Self { slot: frozen.unwrap_or_else(|| Slot::join(&weight, Role::Linear)), bias }
    }

    /// The current weight, in the dtype that the layer was built with.
    ///
    /// Unlike candle's this is owned, because a converted layer makes it from its master. A
    /// gradient through it, such as a weight penalty's, adds to the layer's. Call it for each
    /// forward: backward through a copy from an earlier step is an error.
    pub fn weight(&self) -> Tensor {
        fp8_linear::weight(&self.slot)
            .expect("a converted weight is a float matrix on its own device")
    }

    /// The bias, which is never converted.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    fn add_bias(&self, y: Tensor) -> Result<Tensor> {
        match &self.bias {
            Some(bias) => y.broadcast_add(bias).map(graph::finish),
            None => Ok(y),
        }
    }

    /// candle would compute the gradient of a constant weight, and then hold it in the store.
    fn forward_constant(&self, x: &Tensor, weight: Tensor) -> Result<Tensor> {
        let y = apart(&[x, &weight], || {
            candle_nn::Linear::new(weight.clone(), None).forward(&x.detach())
        })?;
        if !graph::tracks(x) {
            return self.add_bias(y);
        }
        let backward = move |Backward { dy, .. }: Backward| {
            let transposed = candle_nn::Linear::new(weight.t()?, None);
            Ok(vec![Some(apart(&[dy, &weight], || transposed.forward(&dy.contiguous()?))?)])
        };
        let value = (host::copied_storage(&y)?, y.dims());
        self.add_bias(graph::attach("linear", &[Some(x)], value, backward)?)
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        // candle's matmul stacks a batch of transposed matrices as if they were not transposed.
        let x = &if x.rank() > 2 { x.contiguous()? } else { x.clone() };
        let route = self.slot.route(|wants| wants.packed)?;
        match (route, self.slot.weight(), self.slot.fp8()) {
            (Route::Dense(weight), ..) => apart(&[x, &weight], || {
                candle_nn::Linear::new(weight.clone(), self.bias.clone()).forward(x)
            }),
            (Route::Nowhere, Weight::Tensor(weight), None) => {
                self.forward_constant(x, weight.detach())
            }
            (route, ..) => match &self.bias {
                Some(bias) if bias.dims() != &self.slot.shape.dims()[..1] => {
                    self.add_bias(fp8_linear::forward(&self.slot, route, x, None)?)
                }
                bias => Ok(fp8_linear::forward(&self.slot, route, x, bias.as_ref())?),
            },
        }
    }
}

impl From<candle_nn::Linear> for Linear {
    fn from(layer: candle_nn::Linear) -> Self {
        Self::new(layer.weight().clone(), layer.bias().cloned())
    }
}

/// A layer with a bias, initialised as candle's is.
pub fn linear(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, true, vb)
}

/// A layer without a bias, initialised as candle's is.
pub fn linear_no_bias(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, false, vb)
}

/// A layer with or without a bias, initialised as candle's is.
pub fn linear_b(in_dim: usize, out_dim: usize, bias: bool, vb: VarBuilder) -> Result<Linear> {
    candle_nn::linear_b(in_dim, out_dim, bias, vb).map(Linear::from)
}
