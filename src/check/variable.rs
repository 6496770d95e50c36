//! A variable under test, and moving it along a direction.

use candle_core::{DType, Tensor, Var};

use crate::backend::{HOST, tensors};
use crate::error::Result;
use crate::fp8::NoiseKey;

/// Puts a variable's values back when it is dropped, even on an error or a panic.
pub(super) struct Restorer {
    var: Var,
    saved: Tensor,
}

impl Restorer {
    pub fn new(var: &Var) -> Result<Self> {
        Ok(Self { var: var.clone(), saved: var.detach().copy()? })
    }

    pub fn has_changed(&self) -> Result<bool> {
        let [now, before] = [self.var.as_tensor(), &self.saved]
            .map(|values| tensors::with_bytes(values, crc32fast::hash));
        Ok(now? != before?)
    }

    pub fn restore(&self) -> Result<()> {
        Ok(self.var.set(&self.saved)?)
    }
}

impl Drop for Restorer {
    fn drop(&mut self) {
        // It fails only with its device, and then so has whatever came before it.
        let _ = self.restore();
    }
}

/// The relative size of one step of a float type.
pub(super) fn epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => f64::EPSILON,
        DType::F16 => half::f16::EPSILON.into(),
        DType::BF16 => half::bf16::EPSILON.into(),
        _ => f32::EPSILON.into(),
    }
}

pub(super) fn values_of(tensor: &Tensor) -> Result<Vec<f64>> {
    Ok(tensors::converted(&tensor.to_device(&HOST)?, DType::F64)?.flatten_all()?.to_vec1()?)
}

pub(super) fn norm(values: &[f64]) -> f64 {
    values.iter().map(|x| x * x).sum::<f64>().sqrt()
}

pub(super) fn write(var: &Var, values: impl Iterator<Item = f64>) -> Result<()> {
    // Not every device has F64.
    let values = Tensor::from_iter(values, &HOST)?.to_dtype(var.dtype())?;
    Ok(var.set(&values.reshape(var.shape())?.to_device(var.device())?)?)
}

#[derive(Clone, Copy)]
pub(super) enum Direction {
    /// The steepest, in which a gradient of the wrong size shows best.
    Gradient,
    /// The numbered one of the random directions, in which a missing part shows too.
    Random(u64),
}

pub(super) struct Variable {
    pub name: String,
    pub var: Var,
    pub gradient: Option<Tensor>,
    /// Whether the gradient was computed in 16 bits.
    pub is_coarse: bool,
    pub weight_norm: f64,
    pub gradient_norm: f64,
}

impl Variable {
    /// The usual size of the gradient's slope along a direction of length 1.
    pub fn slope(&self, direction: Direction) -> f64 {
        match direction {
            Direction::Gradient => self.gradient_norm,
            Direction::Random(_) => self.gradient_norm / (self.var.elem_count() as f64).sqrt(),
        }
    }

    /// The share of [`Self::slope`] by which a right gradient may seem off.
    pub fn tolerance(&self) -> f64 {
        if self.is_coarse { 0.15 } else { 0.02 }
    }

    /// A whole number of `times` a move of about `length`.
    pub fn step(&self, direction: Direction, length: f64, times: f64) -> Result<Step> {
        let start = values_of(&self.var)?;
        let gradient = self.gradient.as_ref().map(values_of).transpose()?;
        let gradient_at = |at: usize| gradient.as_ref().map_or(0.0, |own| own[at]);
        let (key, each) =
            (NoiseKey::new(0).named(&self.name), length / (start.len() as f64).sqrt());
        let (signs, dither) = match direction {
            Direction::Gradient => (None, key.child(0)),
            Direction::Random(number) => {
                (Some(key.child(2 * number + 1)), key.child(2 * number + 2))
            }
        };
        let dtype = self.var.dtype();
        let change = |(at, &value): (usize, &f64)| {
            let wanted = match signs {
                // Uniform, with a deviation of `each`.
                Some(signs) => (signs.child(at as u64).uniform() - 0.5) * 12f64.sqrt() * each,
                None => gradient_at(at) * (length / self.gradient_norm),
            };
            // A whole number of the dtype's steps goes both ways exactly. Rounding at random keeps a
            // move that is smaller than one.
            let step = step_at(value.abs() + wanted.abs() * times, dtype);
            (wanted / step + dither.child(at as u64).uniform()).floor() * step * times
        };
        let change: Vec<f64> = start.iter().enumerate().map(change).collect();
        let predicted =
            change.iter().enumerate().map(|(at, change)| change * gradient_at(at)).sum::<f64>();
        let typical = match direction {
            Direction::Gradient => predicted.abs(),
            Direction::Random(_) => self.slope(direction) * norm(&change),
        };
        Ok(Step { restorer: Restorer::new(&self.var)?, start, change, predicted, typical })
    }
}

/// The distance between the values of `dtype` near `size`.
fn step_at(size: f64, dtype: DType) -> f64 {
    let smallest_normal = if dtype == DType::F16 { half::f16::MIN_POSITIVE.into() } else { 1e-30 };
    f64::from_bits(size.max(smallest_normal).to_bits() & f64::INFINITY.to_bits()) * epsilon(dtype)
}

/// A move of one variable, which is undone when this is dropped.
pub(super) struct Step {
    restorer: Restorer,
    start: Vec<f64>,
    change: Vec<f64>,
    /// The change of the loss, according to the gradient.
    pub predicted: f64,
    /// The usual size of `predicted`, which along a random direction may happen to be small.
    pub typical: f64,
}

impl Step {
    /// Moves the variable forward for a `sign` of 1, and back for -1.
    pub fn take(&self, sign: f64) -> Result<()> {
        let moved =
            self.start.iter().zip(&self.change).map(|(start, change)| start + sign * change);
        write(&self.restorer.var, moved)
    }
}
