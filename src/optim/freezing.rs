//! Freezing and unfreezing variables during a run.

use candle_core::TensorId;

use super::{AnyAdam, TrainedVar};
use crate::autograd::frozen::{Freezer, Hold};
use crate::error::{Error, Result};

impl TrainedVar {
    pub fn is_frozen(&self) -> bool {
        self.hold.is_frozen()
    }

    pub(super) fn is_under_adapters(&self) -> bool {
        self.hold.frozen.is_by(Freezer::Adapters)
    }

    /// Whether it has been frozen ever since `initialize`. It then has no master and no state, and is in no
    /// checkpoint of the optimizer's.
    pub fn is_dormant(&self) -> bool {
        self.began_frozen && self.hold.is_set() && self.steps == 0 && self.average.is_none()
    }

    fn freeze(&mut self) {
        self.hold.set(true);
        self.has_rested = true;
    }

    pub(super) fn unfreeze(&mut self) {
        self.hold.set(false);
        self.hold.frozen.set(Freezer::Config, false);
    }

    /// Freezes it, and drops what only a trained variable needs.
    pub(super) fn make_dormant(&mut self) {
        self.freeze();
        (self.began_frozen, self.steps, self.average) = (true, 0, None);
        (self.state, self.accumulated) = Default::default();
    }
}

impl AnyAdam {
    /// Stops training the variables whose names pass `filter`, until [`Self::unfreeze`].
    ///
    /// They keep their values and their moments, and no step applies a gradient or decay to them. The
    /// layers of [`nn`](crate::nn) compute none, and backward stops where nothing before it trains. Batch
    /// norm's statistics still follow its `train` flag. Checkpoints keep what is frozen.
    ///
    /// ```
    /// # use candle_core::{DType, Device};
    /// # use msamp::{nn, OptLevel};
    /// # let varmap = nn::VarMap::new();
    /// # let vb = nn::VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu);
    /// # let layers = [nn::linear(2, 2, vb.pp("body"))?, nn::linear(2, 2, vb.pp("head"))?];
    /// let (_, mut optimizer) = msamp::initialize(&varmap, None, OptLevel::O2)?;
    /// optimizer.freeze(|name| !name.starts_with("head."))?;
    /// assert_eq!(optimizer.frozen_names(), ["body.bias", "body.weight"]);
    /// optimizer.unfreeze(|_| true)?;
    /// # Ok::<(), msamp::Error>(())
    /// ```
    ///
    /// # Errors
    /// A filter that matches none of the optimizer's variables.
    pub fn freeze(&mut self, filter: impl Fn(&str) -> bool) -> Result<()> {
        self.require_match("the filter of `freeze`", &filter)?;
        self.variables
            .iter_mut()
            .filter(|variable| filter(&variable.name))
            .for_each(TrainedVar::freeze);
        self.reindex();
        Ok(())
    }

    /// Trains the variables whose names pass `filter` again, from the next forward on.
    ///
    /// That includes those of [`Config::freeze`](crate::Config::freeze), but such a layer has no F16
    /// master, and trains in its own dtype. The base of [`Adapters`](crate::Adapters) stays frozen.
    ///
    /// # Errors
    /// A filter that matches nothing that can train.
    pub fn unfreeze(&mut self, filter: impl Fn(&str) -> bool) -> Result<()> {
        let first = self.require_match("the filter of `unfreeze`", &filter)?.name.clone();
        let can_train =
            |variable: &TrainedVar| filter(&variable.name) && !variable.is_under_adapters();
        if !self.variables.iter().any(can_train) {
            return Err(Error::FrozenUnderAdapters { name: first });
        }
        let is_averaging = self.has_average();
        for variable in self.variables.iter_mut().filter(|variable| can_train(variable)) {
            if is_averaging && variable.average.is_none() {
                variable.start_average()?;
            }
            variable.unfreeze();
        }
        self.reindex();
        Ok(())
    }

    /// The names of the variables that do not train now, sorted.
    pub fn frozen_names(&self) -> Vec<&str> {
        self.variables
            .iter()
            .filter(|variable| variable.is_frozen())
            .map(TrainedVar::name)
            .collect()
    }

    /// Freezes the variable `id` for `initialize`, whether this optimizer has it or not.
    pub(crate) fn freeze_from_start(&mut self, id: TensorId) {
        match self.positions.get(&id) {
            Some(&position) => self.variables[position].make_dormant(),
            None => {
                let hold = Hold::of_optimizer(id);
                hold.set(true);
                self.foreign_holds.push(hold);
            }
        }
    }

    /// An optimizer from before `Adapters::attach` would train nothing, and miss no gradient.
    pub(super) fn require_adapters(&self) -> Result<()> {
        let has_base = self.variables.iter().any(TrainedVar::is_under_adapters);
        let is_adapter =
            |variable: &TrainedVar| variable.slot().is_some_and(|slot| slot.is_adapter());
        if has_base && !self.variables.iter().any(is_adapter) {
            return Err(Error::AdaptersNotInOptimizer);
        }
        Ok(())
    }

    /// The first variable whose name passes `filter`.
    fn require_match(&self, label: &str, filter: impl Fn(&str) -> bool) -> Result<&TrainedVar> {
        self.require_names()?;
        let first = self.variables.iter().find(|variable| filter(&variable.name));
        first.ok_or_else(|| Error::no_match(label, self.variables.iter().map(TrainedVar::name)))
    }
}
