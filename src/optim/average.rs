//! An exponential average of the weights, in F32.

use candle_core::{DType, Tensor, Var};

use super::{AnyAdam, TrainedVar};
use crate::backend::tensors::{self, own_copy};
use crate::error::{Error, Result};

impl TrainedVar {
    /// Its values in F32, from its master copy if it has one. They may share the variable's memory.
    pub(super) fn precise_value(&self) -> Result<Tensor> {
        match &self.state.master {
            Some(master) => master.decoded(self.var.dims()),
            None => tensors::converted(&self.var, DType::F32),
        }
    }

    pub(super) fn start_average(&mut self) -> Result<()> {
        self.average = Some(own_copy(&self.precise_value()?)?);
        Ok(())
    }

    fn update_average(&mut self, share: f32) -> Result<()> {
        match &self.average {
            // What has never moved is its own average.
            None if self.is_frozen() && !self.is_statistic() => Ok(()),
            None => self.start_average(),
            Some(_) if self.var.elem_count() == 0 => Ok(()),
            Some(average) if self.state.master.is_some() => {
                self.backend.blend(average, &self.precise_value()?, share)
            }
            Some(average) => self.backend.blend(average, &self.var, share),
        }
    }
}

/// The trained values of variables that hold their averages. A panic puts them back too.
#[derive(Default)]
struct Swapped(Vec<(Var, Tensor)>);

impl Swapped {
    fn swap_in(&mut self, variables: &[TrainedVar]) -> Result<()> {
        for TrainedVar { var, average, .. } in variables {
            if let Some(average) = average.as_ref().filter(|average| average.elem_count() > 0) {
                self.0.push((var.clone(), own_copy(var)?));
                var.set(&tensors::converted(average, var.dtype())?)?;
            }
        }
        Ok(())
    }

    fn swap_back(&mut self) -> Result<()> {
        let results: Vec<_> = self.0.drain(..).map(|(var, trained)| var.set(&trained)).collect();
        Ok(results.into_iter().collect::<candle_core::Result<()>>()?)
    }
}

impl Drop for Swapped {
    fn drop(&mut self) {
        let _ = self.swap_back();
    }
}

impl AnyAdam {
    pub(super) fn update_averages(&mut self) -> Result<()> {
        let Some(decay) = self.options.average_decay else { return Ok(()) };
        self.variables.iter_mut().try_for_each(|own| own.update_average((1.0 - decay) as f32))
    }

    pub(super) fn has_average(&self) -> bool {
        self.variables.iter().any(|variable| variable.average.is_some())
    }

    /// Runs `work`, such as an evaluation or an export, while each variable holds its average, rounded
    /// to its dtype. The trained values then come back to the bit, even after a panic.
    ///
    /// It keeps a copy of the weights meanwhile. On several ranks, all must call it.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use msamp::nn::{self, Module, Optimizer};
    /// # let varmap = nn::VarMap::new();
    /// # let model = nn::linear(2, 2, nn::VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu))?;
    /// # let x = Tensor::ones((1, 2), DType::F32, &Device::Cpu)?;
    /// let (_, mut optimizer) = msamp::initialize(&varmap, None, msamp::OptLevel::O2)?;
    /// optimizer.configure(|options| options.average_decay = Some(0.999))?;
    /// optimizer.backward_step(&model.forward(&x)?.sum_all()?)?;
    /// let y = optimizer.with_average(|| nn::no_grad(|| model.forward(&x)))??;
    /// # Ok::<(), msamp::Error>(())
    /// ```
    ///
    /// # Errors
    /// No step has been applied under [`Options::average_decay`](super::Options::average_decay).
    pub fn with_average<R>(&mut self, work: impl FnOnce() -> R) -> Result<R> {
        if !self.has_average() {
            return Err(Error::NoAverage);
        }
        let mut swapped = Swapped::default();
        let result = self.spread(swapped.swap_in(&self.variables)).map(|()| work());
        self.spread(swapped.swap_back())?;
        result
    }

    /// Has the sharded layers follow what was `written` to the variables.
    fn spread(&self, written: Result<()>) -> Result<()> {
        match &self.peers {
            Some(peers) => peers.after_load(self, written),
            None => written,
        }
    }
}
