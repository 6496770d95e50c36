//! Activation functions.
//!
//! [`Activation`] is candle's own. Apply it with [`ops::activate`](super::ops::activate).

use candle_core::{Module, Result, Tensor};
pub use candle_nn::activation::Activation;

use super::adapter::in_use;
use super::precision::in_f32;
use super::wrap::wrap_layer;
use crate::error::Error;

wrap_layer! {
    /// A ReLU with a learned negative slope.
    PReLU in activation;
    weights |layer| [Some(layer.weight())];
    new new(weight: Tensor, is_scalar: bool);
    fn prelu(num_channels: Option<usize>, vs: candle_nn::VarBuilder);
}

impl Module for PReLU {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        self.1.run("PReLU", xs, |xs| self.activate(xs))
    }
}

impl PReLU {
    fn activate(&self, xs: &Tensor) -> Result<Tensor> {
        in_f32([xs, &in_use(self.weight())], |[x, weight]| {
            let slopes = if self.is_scalar() {
                weight.reshape(())?
            } else if x.rank() < 2 || x.shape() == weight.shape() {
                weight.clone()
            } else if x.dim(1)? == weight.elem_count() {
                let mut dims = vec![1; x.rank()];
                dims[1] = weight.elem_count();
                weight.reshape(dims)?
            } else {
                return Err(Error::shape(
                    "PReLU's input",
                    x.dims(),
                    format_args!("[batch, {}, ..]", weight.elem_count()),
                )
                .into());
            };
            x.gt(0.0)?.where_cond(x, &x.broadcast_mul(&slopes)?)
        })
    }
}
