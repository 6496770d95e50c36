use candle_core::{Result, Tensor};

use crate::autograd::graph;
use crate::backend::tensors::require_same_device;
use crate::error::Error;
use crate::fp8::Recipe;
use crate::nn::{fp8_linear, require_float};
use crate::param::{Fp8Mode, Route, Slot};

/// `x W^T + b`, with the operands of this product and of both gradients cast to FP8 by `recipe`.
///
/// `x` is `[.., inputs]`, `weight` is `[outputs, inputs]` and `bias` is `[outputs]`. They may be any
/// float tensors, computed ones included, and the result has the dtype of `x`. Each gets an ordinary
/// gradient in its own dtype, so this needs no `initialize` and works with any optimizer. It saves
/// none of the memory that a converted [`Linear`](crate::nn::Linear) does.
///
/// As in such a layer, nothing is rounded under [`full_precision`](crate::nn::full_precision), in a
/// gradient check, or when candle is asked for second derivatives.
///
/// ```
/// use candle_core::{Device, Tensor, Var};
/// use msamp::{Recipe, nn};
///
/// let weight = Var::new(&[[1f32, 2.0], [0.5, -4.0]], &Device::Cpu)?;
/// let x = Tensor::new(&[[2f32, 1.0]], &Device::Cpu)?;
/// let y = nn::ops::fp8_linear(&x, &weight, None, Recipe::PerRow)?;
/// assert!(y.sum_all()?.backward()?.get(&weight).is_some());
/// # Ok::<(), msamp::Error>(())
/// ```
pub fn fp8_linear(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    recipe: Recipe,
) -> Result<Tensor> {
    require_float(weight)?;
    let &[outputs, _] = weight.dims() else {
        return Err(Error::shape("the weight", weight.dims(), "[outputs, inputs]").into());
    };
    if let Some(bias) = bias {
        require_float(bias)?;
        require_same_device("linear", weight.device(), bias.device())?;
        if bias.dims() != [outputs] {
            return Err(Error::shape("the bias", bias.dims(), format_args!("[{outputs}]")).into());
        }
    }
    let slot = Slot::private(weight);
    slot.convert(Fp8Mode::new(false, Some(recipe)));
    let route = if graph::tracks(weight) { Route::Dense(weight.clone()) } else { Route::Nowhere };
    Ok(fp8_linear::forward(&slot, route, x, bias)?)
}
