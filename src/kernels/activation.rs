//! Activations and their slopes, finite wherever the true ones are.
//!
//! At a kink the slope is the one that PyTorch takes.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use candle_core::cpu::erf::erfc_f32;

use super::memory::generate;
use super::parallel::TASK_ELEMENTS;

/// GELU's tanh form is `x * sigmoid(GELU_GAIN * (x + GELU_CUBE * x^3))`.
pub(crate) const GELU_GAIN: f64 = std::f64::consts::SQRT_2 * std::f64::consts::FRAC_2_SQRT_PI;
pub(crate) const GELU_CUBE: f64 = 0.044715;

/// From here on, Mish and both GELUs equal their input to within F64's rounding.
pub(crate) const LINEAR_FROM: f32 = 20.0;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Curve {
    Relu,
    ReluSquared,
    Relu6,
    LeakyRelu {
        slope: f64,
    },
    /// `gain * x` above zero, and `gain * alpha * (e^x - 1)` below.
    Elu {
        alpha: f64,
        gain: f64,
    },
    Sigmoid,
    HardSigmoid,
    Silu,
    HardSwish,
    Mish,
    Gelu,
    GeluTanh,
}

#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

#[inline(always)]
fn one_if(condition: bool) -> f32 {
    f32::from(u8::from(condition))
}

impl Curve {
    /// The value and the slope. NaN gives a NaN value.
    #[inline(always)]
    fn at(self, x: f32) -> (f32, f32) {
        let positive = if x <= 0.0 { 0.0 } else { x };
        let ramp = (x + 3.0).clamp(0.0, 6.0) / 6.0;
        let ramp_slope = one_if(x.abs() < 3.0) / 6.0;
        // The gated curves are `x * gate(x)`. Their gates are flat beyond these bounds.
        let bounded = x.clamp(-110.0, LINEAR_FROM);
        let gated = |gate: f32, gate_slope: f32| (x * gate, gate + bounded * gate_slope);
        match self {
            Self::Relu => (positive, one_if(x > 0.0)),
            Self::ReluSquared => (positive * positive, 2.0 * positive),
            Self::Relu6 => (x.clamp(0.0, 6.0), one_if(x > 0.0 && x < 6.0)),
            Self::LeakyRelu { slope } => {
                let slope = if x > 0.0 { 1.0 } else { slope as f32 };
                (x * slope, slope)
            }
            Self::Elu { gain, .. } if x > 0.0 => (x * gain as f32, gain as f32),
            Self::Elu { alpha, gain } => {
                let depth = (alpha * gain) as f32;
                (depth * x.exp_m1(), depth * x.exp())
            }
            Self::Sigmoid => {
                let y = sigmoid(x);
                (y, y * (1.0 - y))
            }
            Self::HardSigmoid => (ramp, ramp_slope),
            Self::HardSwish => gated(ramp, ramp_slope),
            Self::Silu => {
                let gate = sigmoid(x);
                gated(gate, gate * (1.0 - gate))
            }
            Self::Mish => {
                // tanh(ln(1 + e)) = n / (n + 2), which needs no logarithm.
                let e = bounded.exp();
                let n = e * (e + 2.0);
                gated(n / (n + 2.0), 4.0 * e * (e + 1.0) / (n + 2.0) / (n + 2.0))
            }
            Self::Gelu => {
                let z = bounded * FRAC_1_SQRT_2;
                gated(0.5 * erfc_f32(-z), 0.5 * FRAC_1_SQRT_2 * FRAC_2_SQRT_PI * (-z * z).exp())
            }
            Self::GeluTanh => {
                let (gain, square) = (GELU_GAIN as f32, GELU_CUBE as f32 * bounded * bounded);
                let gate = sigmoid(gain * bounded * (1.0 + square));
                gated(gate, gate * (1.0 - gate) * gain * (1.0 + 3.0 * square))
            }
        }
    }

    pub fn forward(self, x: &[f32]) -> Vec<f32> {
        let [y] = generate(x.len(), TASK_ELEMENTS, |range, [y]| {
            y.iter_mut().zip(&x[range]).for_each(|(y, &x)| *y = self.at(x).0);
        });
        y
    }

    pub fn backward(self, x: &[f32], dy: &[f32]) -> Vec<f32> {
        let [dx] = generate(x.len(), TASK_ELEMENTS, |range, [dx]| {
            let inputs = x[range.clone()].iter().zip(&dy[range]);
            dx.iter_mut().zip(inputs).for_each(|(dx, (&x, dy))| *dx = self.at(x).1 * dy);
        });
        dx
    }
}
