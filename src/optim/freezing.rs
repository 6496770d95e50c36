//! Freezing and unfreezing variables during a run.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::{AnyAdam, TrainedVar};
use crate::autograd::frozen::{self, Hold, Stance};
use crate::error::{Error, Result};
use crate::param::Slot;

/// What freezing has done to a variable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Freezing {
    pub is_frozen: bool,
    /// It has missed steps, so the optimizer's count would not correct its moments' bias.
    pub has_rested: bool,
    /// `Config::freeze` took it out of the optimizer, so earlier checkpoints lack it.
    pub was_set_aside: bool,
}

impl Freezing {
    pub fn is_untouched(&self) -> bool {
        *self == Self::default()
    }
}

impl TrainedVar {
    /// By its optimizer, or as the base of adapters.
    pub fn is_frozen(&self) -> bool {
        self.freezing.is_frozen || frozen::is_pinned(self.id())
    }

    pub(super) fn set_freezing(&mut self, freezing: Freezing) {
        let stance = if freezing.is_frozen { Stance::Rests } else { Stance::Trains };
        if stance != self.hold.stance {
            self.hold = self.hold.with(stance);
        }
        self.freezing = freezing;
    }

    /// Also undoes `Config::freeze` on its layer.
    pub(super) fn thaw(&mut self) {
        self.set_freezing(Freezing { is_frozen: false, ..self.freezing });
        Slot::find(&self.var).inspect(|slot| slot.set_frozen(false));
    }

    /// Drops what only a trained variable needs.
    pub(super) fn put_aside(&mut self) {
        self.set_freezing(Freezing { is_frozen: true, has_rested: true, was_set_aside: true });
        (self.claim, self.steps, self.average) = (None, 0, None);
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
        for variable in self.matching("freeze", filter)? {
            variable.set_freezing(Freezing {
                is_frozen: true,
                has_rested: true,
                ..variable.freezing
            });
        }
        Ok(())
    }

    /// Trains the variables whose names pass `filter` again, from the next forward on.
    ///
    /// That includes those of [`Config::freeze`](crate::Config::freeze), but such a layer has no F16
    /// master, and trains in its own dtype. The base of [`Adapters`](crate::Adapters) stays frozen.
    ///
    /// # Errors
    /// A filter that matches nothing that can train. On several ranks, a variable of `Config::freeze`.
    pub fn unfreeze(&mut self, filter: impl Fn(&str) -> bool) -> Result<()> {
        let can_train = |own: &TrainedVar| filter(&own.name) && !frozen::is_pinned(own.hold.id);
        if !self.matching("unfreeze", &filter)?.iter().any(|own| can_train(own)) {
            let expected =
                "outside the adapters' base: merge them first, or use `Lora::also_train`";
            return Err(Error::invalid(
                "what `unfreeze` matches",
                "all frozen under adapters",
                expected,
            ));
        }
        let aside: HashSet<_> = self.set_aside.iter().map(|own| own.hold.id).collect();
        self.rearrange(|own| !aside.contains(&own.hold.id) || can_train(own))?;
        let is_averaging = self.has_average();
        for variable in self.variables.iter_mut().filter(|own| can_train(own)) {
            if is_averaging && variable.average.is_none() {
                variable.start_average()?;
            }
            variable.thaw();
        }
        Ok(())
    }

    /// The names of the variables that do not train now, sorted.
    pub fn frozen_names(&self) -> Vec<&str> {
        let frozen = self.variables.iter().chain(&self.set_aside).filter(|own| own.is_frozen());
        let mut names: Vec<_> = frozen.map(TrainedVar::name).collect();
        names.sort_unstable();
        names
    }

    /// An optimizer from before `Adapters::attach` would train nothing, and miss no gradient.
    pub(super) fn require_adapters(&self) -> Result<()> {
        let mut all = self.variables.iter().chain(&self.set_aside);
        let has_base = all.clone().any(|own| frozen::is_pinned(own.hold.id));
        if !has_base || all.any(|own| own.slot().is_some_and(|slot| slot.is_adapter())) {
            return Ok(());
        }
        let found = "over a model with adapters, but without their variables";
        Err(Error::invalid("the optimizer", found, "built after they were attached"))
    }

    fn matching(
        &mut self,
        call: &str,
        filter: impl Fn(&str) -> bool,
    ) -> Result<Vec<&mut TrainedVar>> {
        self.require_names()?;
        let all = self.variables.iter_mut().chain(&mut self.set_aside);
        let found: Vec<_> = all.filter(|own| filter(&own.name)).collect();
        if found.is_empty() {
            let expected = "a match for at least one of the optimizer's variables";
            return Err(Error::invalid(format_args!("what `{call}` matches"), "nothing", expected));
        }
        Ok(found)
    }

    /// Takes the variables of `Config::freeze` out. `others` are those that it never had.
    pub(crate) fn set_aside(&mut self, filter: impl Fn(&TrainedVar) -> bool, others: Vec<Hold>) {
        let mut taken: Vec<_> = self.variables.extract_if(.., |own| filter(own)).collect();
        taken.iter_mut().for_each(TrainedVar::put_aside);
        self.set_aside.extend(taken);
        self.foreign_holds.extend(others);
        self.reindex();
    }

    /// Has the variables that pass `is_inside` in the optimizer and the others aside, each as it is.
    pub(super) fn rearrange(&mut self, is_inside: impl Fn(&TrainedVar) -> bool) -> Result<()> {
        let leaving = self.variables.iter().filter(|own| !is_inside(own));
        let Some(first) = leaving.chain(self.set_aside.iter().filter(|own| is_inside(own))).next()
        else {
            return Ok(());
        };
        if self.has_peers() {
            let expected = "frozen by the optimizer's `freeze` to train later on several ranks";
            return Err(Error::invalid(
                format_args!("`{}`", first.name),
                "frozen by `Config::freeze`",
                expected,
            ));
        }
        let all = self.variables.drain(..).chain(self.set_aside.drain(..));
        (self.variables, self.set_aside) = all.partition(is_inside);
        self.reindex();
        Ok(())
    }
}
