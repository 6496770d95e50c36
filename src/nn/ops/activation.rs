//! Activations with PyTorch's values and gradients at every finite input, kinks included.

use candle_core::{DType, Result, Tensor};
use candle_nn::Activation;

use super::swiglu;
use crate::autograd::graph;
use crate::backend::{Curve, GELU_CUBE, GELU_GAIN, HOST, LINEAR_FROM};
use crate::nn::precision::in_f32;
use crate::nn::{attach_fused, ops_for, require_float};

/// `activation.forward(xs)`, right at every finite input.
///
/// [`Activation`] is candle's own type, and its `forward` is not: in 16 bits or at large inputs,
/// several of its gradients are wrong or NaN.
pub fn activate(xs: &Tensor, activation: Activation) -> Result<Tensor> {
    curve_of(activation).map_or_else(|| swiglu(xs), |curve| apply(xs, curve))
}

/// `None` for SwiGLU, which is no function of one value.
pub(in crate::nn) fn curve_of(activation: Activation) -> Option<Curve> {
    Some(match activation {
        Activation::Swiglu => return None,
        Activation::Gelu => Curve::Gelu,
        Activation::NewGelu | Activation::GeluPytorchTanh => Curve::GeluTanh,
        Activation::Relu => Curve::Relu,
        Activation::Relu2 => Curve::ReluSquared,
        Activation::Relu6 => Curve::Relu6,
        Activation::Silu | Activation::Swish => Curve::Silu,
        Activation::Sigmoid => Curve::Sigmoid,
        Activation::HardSigmoid => Curve::HardSigmoid,
        Activation::Mish => Curve::Mish,
        Activation::HardSwish => Curve::HardSwish,
        Activation::Elu(alpha) => Curve::Elu { alpha, gain: 1.0 },
        Activation::LeakyRelu(slope) => Curve::LeakyRelu { slope },
    })
}

/// `x * sigmoid(x)`.
pub fn silu(xs: &Tensor) -> Result<Tensor> {
    apply(xs, Curve::Silu)
}

/// `1 / (1 + e^-x)`.
pub fn sigmoid(xs: &Tensor) -> Result<Tensor> {
    apply(xs, Curve::Sigmoid)
}

/// `ln(sigmoid(x))`, with PyTorch's value and gradient at every input. Taking the logarithm of
/// [`sigmoid`] gives an infinity from -104 down, and zero from 17 up.
pub fn log_sigmoid(xs: &Tensor) -> Result<Tensor> {
    require_float(xs)?;
    if xs.elem_count() == 0 {
        return Ok(graph::finish(xs.clone()));
    }
    in_f32([xs], |[x]| {
        let is_positive = x.gt(0.0)?;
        let small = is_positive.where_cond(&x.neg()?, x)?.exp()?;
        // `ln(1 + small)`, by a series where adding one would lose its digits.
        let cut = if x.dtype() == DType::F64 { 1e-3 } else { 0.04 };
        let horner = |sum: Tensor, power: f64| (sum * &small)?.affine(-1.0, power.recip());
        let series = [3.0, 2.0, 1.0].into_iter().try_fold(small.affine(-0.2, 0.25)?, horner)?;
        let log = small.lt(cut)?.where_cond(&(series * &small)?, &(&small + 1.0)?.log()?)?;
        masked(x, &is_positive, 0.0)? - log
    })
}

/// `(x + 3) / 6`, clamped to `[0, 1]`.
pub fn hard_sigmoid(xs: &Tensor) -> Result<Tensor> {
    apply(xs, Curve::HardSigmoid)
}

/// `x * tanh(ln(1 + e^x))`.
pub fn mish(xs: &Tensor) -> Result<Tensor> {
    apply(xs, Curve::Mish)
}

/// `x` above zero, and `negative_slope * x` elsewhere.
pub fn leaky_relu(xs: &Tensor, negative_slope: f64) -> Result<Tensor> {
    apply(xs, Curve::LeakyRelu { slope: negative_slope })
}

/// `gamma * x` above zero, and `gamma * alpha * (e^x - 1)` elsewhere.
pub fn selu(xs: &Tensor, alpha: f32, gamma: f32) -> Result<Tensor> {
    apply(xs, Curve::Elu { alpha: alpha.into(), gain: gamma.into() })
}

fn apply(xs: &Tensor, curve: Curve) -> Result<Tensor> {
    // candle's ReLUs take integers too.
    if !matches!(curve, Curve::Relu | Curve::Relu6 | Curve::LeakyRelu { .. }) {
        require_float(xs)?;
    }
    if xs.elem_count() == 0 {
        return Ok(graph::finish(xs.clone()));
    }
    match ops_for(&[xs])?.activation(xs, curve)? {
        Some(op) => attach_fused("activation", &[Some(xs)], xs.dims(), op),
        None => in_f32([xs], |[x]| composed(x, curve)),
    }
}

/// `x` with `constant`, and no gradient, where `mask` is set.
pub(in crate::nn) fn masked(x: &Tensor, mask: &Tensor, constant: f64) -> Result<Tensor> {
    let constant = Tensor::new(constant, &HOST)?.to_dtype(x.dtype())?.to_device(x.device())?;
    mask.where_cond(&constant.broadcast_as(x.shape())?, x)
}

/// Unlike candle's `clamp`, it passes no gradient at the bounds.
fn clamped(x: &Tensor, low: f64, high: f64) -> Result<Tensor> {
    masked(&masked(x, &x.le(low)?, low)?, &x.ge(high)?, high)
}

fn composed(x: &Tensor, curve: Curve) -> Result<Tensor> {
    let (relu, sigmoid) = (|| masked(x, &x.le(0.0)?, 0.0), candle_nn::ops::sigmoid);
    let ramp = || (clamped(x, -3.0, 3.0)? + 3.0)? / 6.0;
    // `x * gate(x)`. Keeping large inputs from the gate keeps infinity times zero from its gradient.
    let gated =
        |high: f64, gate: &dyn Fn(&Tensor) -> Result<Tensor>| x * gate(&clamped(x, -750.0, high)?)?;
    let linear_from = f64::from(LINEAR_FROM);
    match curve {
        Curve::Relu => relu(),
        Curve::ReluSquared => relu()?.sqr(),
        Curve::Relu6 => clamped(x, 0.0, 6.0),
        Curve::LeakyRelu { slope } => x.gt(0.0)?.where_cond(x, &(x * slope)?),
        Curve::Elu { alpha, gain } => {
            let is_positive = x.gt(0.0)?;
            let below = masked(x, &is_positive, 0.0)?.exp()?.affine(alpha, -alpha)?;
            is_positive.where_cond(x, &below)? * gain
        }
        Curve::Sigmoid => sigmoid(x),
        Curve::HardSigmoid => ramp(),
        Curve::HardSwish => x * ramp()?,
        Curve::Silu => gated(2.0 * linear_from, &sigmoid),
        Curve::Mish => gated(linear_from, &|x| {
            let e = x.exp()?;
            let n = (&e * (&e + 2.0)?)?;
            &n / (&n + 2.0)?
        }),
        Curve::Gelu => gated(linear_from, &|x| (x * 0.5f64.sqrt())?.erf()?.affine(0.5, 0.5)),
        Curve::GeluTanh => gated(linear_from, &|x| {
            sigmoid(&(x * x.sqr()?.affine(GELU_GAIN * GELU_CUBE, GELU_GAIN)?)?)
        }),
    }
}
