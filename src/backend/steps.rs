//! The optimizer's work on a device. Each call serves all its variables at once.

use candle_core::{DType, Device, Tensor};

use super::{Array, GradientSum, Reading, tensors};
use crate::error::Result;
use crate::fp8::NoiseKey;
pub(crate) use crate::kernels::adam::{Coefficients, Limited};

/// The part of a back end that measures, sums and applies gradients.
pub(crate) trait Steps {
    /// The sum of each gradient's squares.
    fn squared_norms(&self, jobs: Jobs<dyn NormJob + '_>) -> Result<Reading>;

    fn sum(&self, device: &Device, jobs: Vec<SumJob>) -> Result<()>;

    /// Applies every job. The reading has the three counts of a [`Limited`] for each.
    fn update(&self, jobs: Jobs<dyn UpdateJob + '_>) -> Result<Reading>;

    /// [`Self::update`] that changes no weight and no state if `gate` has seen a norm that is not finite,
    /// among these `norms` or earlier ones. The host does not wait, so a job may begin either way.
    fn update_if_finite(
        &self,
        jobs: Jobs<dyn UpdateJob + '_>,
        norms: &Reading,
        gate: &mut Gate,
    ) -> Result<Reading>;

    /// `average += share * (weight - average)`, in place. `average` is F32, contiguous and not empty.
    fn blend(&self, average: &Tensor, weight: &Tensor, share: f32) -> Result<()> {
        let change = ((tensors::converted(weight, DType::F32)? - average)? * f64::from(share))?;
        Ok(average.flatten_all()?.slice_set(&(average + change)?.flatten_all()?, 0, 0)?)
    }
}

/// Whether one device has met a gradient that is not finite.
#[derive(Default)]
pub(crate) struct Gate {
    /// For norms that the host can read.
    pub(super) is_shut: bool,
    /// For the others: a U32 on the device, which is zero while the gate is open.
    pub(super) flag: Option<Tensor>,
}

/// Work on the variables of one device. A back end asks each job for its data when it gets to it,
/// on any thread, so that thousands of small tensors are visited only once.
pub(crate) struct Jobs<'a, J: ?Sized> {
    pub device: &'a Device,
    /// About how many values the variables have together.
    pub values: usize,
    /// Whether they come between the layers of a backward pass.
    pub in_backward: bool,
    pub list: Vec<&'a mut J>,
}

pub(crate) trait NormJob: Send {
    fn variable(&self) -> &Tensor;

    /// The dense term that [`Self::gather`] will find, as a hint.
    fn dense_term(&self) -> Option<&Tensor>;

    /// The checked gradient, which may be empty.
    fn gather(&mut self) -> Result<&GradientSum<'_>>;
}

/// Stores a gradient in `target`, or adds it to what that holds.
pub(crate) struct SumJob<'a> {
    pub gradient: &'a GradientSum<'a>,
    pub target: &'a mut Array,
    pub adds_to_target: bool,
    pub noise: NoiseKey,
}

pub(crate) trait UpdateJob: Send {
    fn variable(&self) -> &Tensor;

    /// The gradient's dense term, as a hint.
    fn dense_term(&self) -> Option<&Tensor>;

    /// Counts the step, and gives what it reads and writes. It is called once.
    fn begin(&mut self) -> Result<AdamStep<'_>>;
}

/// One variable's step; [`Coefficients`] has the formula.
pub(crate) struct AdamStep<'a> {
    pub weight: &'a Tensor,
    pub gradient: &'a GradientSum<'a>,
    /// Without one, `beta1` is zero.
    pub first: Option<&'a mut Array>,
    pub second: SecondMoment<'a>,
    /// AMSGrad's running maximum of the second moment.
    pub peak: Option<&'a mut Array>,
    /// An F32 copy of a 16-bit weight.
    pub master: Option<&'a mut Array>,
    pub coefficients: Coefficients,
    pub noise: NoiseKey,
    /// Whether rows that a row-sparse gradient lacks are left as they are.
    pub lazy: bool,
}

pub(crate) enum SecondMoment<'a> {
    /// A value for each weight.
    Whole(&'a mut Array),
    /// The F32 means of each row and of each column. A weight's value is its row's, times its column's
    /// over the mean of the columns'. That can be far too small, so `|m / spread|` stops at `limit`.
    Factored { rows: &'a mut Array, columns: &'a mut Array, limit: f32 },
}

impl Limited {
    /// The counts of each job, from the reading of [`Steps::update`].
    pub fn each_of(counts: &[f64]) -> impl Iterator<Item = Self> {
        counts.as_chunks().0.iter().map(|counts: &[f64; 3]| {
            let [floored, floored_blocks, saturated] = counts.map(|count| count as u64);
            Self { floored, floored_blocks, saturated }
        })
    }

    pub(super) fn counts(self) -> [f64; 3] {
        [self.floored, self.floored_blocks, self.saturated].map(|count| count as f64)
    }
}
