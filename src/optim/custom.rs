//! A step by the user's own rule.

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor};

use super::step::Outcome;
use super::{AnyAdam, StepReport, TrainedVar};
use crate::backend::tensors::own_copy;
use crate::backend::{Array, GradientSum, tensors};
use crate::error::{Error, Result};
use crate::fp8::{Encoding, NoiseKey};

/// One variable in [`AnyAdam::step_with`].
pub struct Parameter<'a> {
    optimizer: &'a AnyAdam,
    position: usize,
    terms: &'a GradientSum<'a>,
    gradient_scale: f64,
}

impl Parameter<'_> {
    fn variable(&self) -> &TrainedVar {
        &self.optimizer.variables[self.position]
    }

    /// Its name, under which a rule can keep state for it.
    pub fn name(&self) -> &str {
        &self.variable().name
    }

    /// Its shape.
    pub fn dims(&self) -> &[usize] {
        self.variable().var.dims()
    }

    /// A copy of its values in F32.
    pub fn weight(&self) -> Result<Tensor> {
        own_copy(&self.variable().precise_value()?)
    }

    /// Its gradient as a dense F32 tensor, which is finite: with what was accumulated, clipped, and
    /// negated under `maximize`.
    pub fn gradient(&self) -> Result<Tensor> {
        let gradient = self.optimizer.densified(self.position, self.terms)?;
        let gradient = gradient.expect("a rule sees only variables with a gradient");
        Ok(if self.gradient_scale == 1.0 { gradient } else { (gradient * self.gradient_scale)? })
    }

    /// The optimizer's rate, with the schedule and its group's ratio applied.
    pub fn learning_rate(&self) -> f64 {
        let ratio = self.variable().group.and_then(|group| group.lr_ratio);
        self.optimizer.scheduled_rate() * ratio.unwrap_or(1.0)
    }

    /// Its group's weight decay, or else the optimizer's. Applying it is the rule's work.
    pub fn weight_decay(&self) -> f64 {
        let own = self.variable().group.and_then(|group| group.weight_decay);
        own.unwrap_or(self.optimizer.params().weight_decay)
    }
}

impl std::fmt::Debug for Parameter<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Parameter").field("name", &self.name()).finish_non_exhaustive()
    }
}

impl TrainedVar {
    /// Its values plus `change`, rounded stochastically if it has 16 bits.
    fn changed_by(&self, change: &Tensor, noise: NoiseKey) -> Result<Tensor> {
        let (var, name) = (&self.var, &self.name);
        if change.dims() != var.dims() || !change.device().same_device(var.device()) {
            return Err(Error::mismatch(
                name,
                format_args!("is {:?}, but its update is {change:?}", var.as_tensor()),
            ));
        }
        tensors::encoding(change.dtype())?;
        let change = tensors::converted(change, DType::F32)?;
        if !change.abs()?.sum_all()?.to_scalar::<f32>()?.is_finite() {
            return Err(Error::not_finite(format_args!("the update of `{name}`")));
        }
        if !self.has_16_bits() {
            return Ok((var.detach() + change.to_dtype(var.dtype())?)?);
        }
        let (grid, encoding) = (self.grid(), tensors::encoding(var.dtype())?);
        let terms = GradientSum {
            packed: vec![Array::encoded(&change, Encoding::F32)?.into()],
            dense: Some(std::borrow::Cow::Borrowed(var.as_tensor())),
            rows: None,
        };
        let sum = terms.summed(grid, var.device(), encoding, noise)?;
        tensors::from_bytes(&sum.parts(0..grid.rows)?[0], var.dtype(), var.dims())
    }

    fn has_16_bits(&self) -> bool {
        matches!(self.var.dtype(), DType::F16 | DType::BF16)
    }
}

impl AnyAdam {
    /// [`Self::step_with_report`] by a rule of your own, such as Lion or Muon.
    ///
    /// `rule` sees each variable that has a gradient, in the order of their names. It returns the change
    /// to add to it, or `None` to leave it to Adam. The sum is rounded stochastically to a 16-bit
    /// variable, so that changes below its precision still add up.
    ///
    /// Accumulation, clipping, skipping, freezing and averaging work as in any step. Adam keeps no
    /// moments for a variable that is never left to it. The rule's own state is not in checkpoints.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use msamp::nn::{self, Module};
    /// # let varmap = nn::VarMap::new();
    /// # let model = nn::linear(2, 2, nn::VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu))?;
    /// # let x = Tensor::ones((1, 2), DType::F32, &Device::Cpu)?;
    /// let (_, mut optimizer) = msamp::initialize(&varmap, None, msamp::OptLevel::O2)?;
    /// let loss = model.forward(&x)?.sum_all()?;
    /// optimizer.step_with(&msamp::backward(&loss)?, |parameter| {
    ///     Ok(Some((parameter.gradient()?.sign()? * -parameter.learning_rate())?))
    /// })?;
    /// assert_eq!(optimizer.state_bytes(), 0);
    /// # Ok::<(), msamp::Error>(())
    /// ```
    ///
    /// # Errors
    /// The rule's, and a change that is not finite or not of its variable's shape. No weight has changed
    /// then: the new values wait in a copy until the last is known. Several ranks, `step_in_backward`,
    /// and a change to a 16-bit variable under `f32_master` are refused.
    pub fn step_with(
        &mut self,
        grads: &GradStore,
        mut rule: impl FnMut(&Parameter) -> Result<Option<Tensor>>,
    ) -> Result<StepReport> {
        self.refuse_in_backward("`step_with`")?;
        if self.has_peers() {
            return Err(Error::conflict(
                "`step_with`",
                "several ranks",
                "each rank would apply the rule on its own",
            ));
        }
        let (mut all, norms) = self.gather_and_measure(grads, &[])?;
        let missing_gradients = self.check(all.iter().map(|terms| !terms.is_empty()))?;
        self.refuse_underflow(&norms)?;
        let norm = norms.iter().sum::<f64>().sqrt();
        if norm.is_finite() {
            let direction = if self.options.maximize { -1.0 } else { 1.0 };
            for (position, values) in
                self.new_values(&all, direction * self.clipping(norm), &mut rule)?
            {
                self.variables[position].var.set(&values)?;
                all[position] = GradientSum::default();
            }
        }
        self.apply_checked(&all, &norms, Outcome { missing_gradients, ..Outcome::default() })
    }

    /// By position, for the variables that `rule` changes.
    fn new_values(
        &mut self,
        all: &[GradientSum],
        gradient_scale: f64,
        rule: &mut dyn FnMut(&Parameter) -> Result<Option<Tensor>>,
    ) -> Result<Vec<(usize, Tensor)>> {
        let mut values = Vec::new();
        for (position, terms) in all.iter().enumerate() {
            if terms.is_empty() || self.variables[position].var.elem_count() == 0 {
                continue;
            }
            let parameter = Parameter { optimizer: self, position, terms, gradient_scale };
            let Some(change) = rule(&parameter)? else { continue };
            let variable = &mut self.variables[position];
            if (self.options.f32_master || variable.state.master.is_some())
                && variable.has_16_bits()
            {
                return Err(Error::conflict(
                    "`step_with`",
                    "`f32_master`",
                    format_args!(
                        "a rule cannot change the F32 copy of the 16-bit `{}`",
                        variable.name
                    ),
                ));
            }
            let noise = variable.step_noise(self.options.seed, self.counts.applied)?;
            values.push((position, variable.changed_by(&change, noise)?));
        }
        Ok(values)
    }
}
