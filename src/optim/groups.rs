use serde::{Deserialize, Serialize};

use super::hyperparameters::{betas, non_negative};
use super::{AnyAdam, TrainedVar};
use crate::error::{Error, Result};

/// What a group sets for its variables. The rest follows the optimizer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Overrides {
    pub weight_decay: Option<f64>,
    pub betas: Option<(f64, f64)>,
    pub lr_ratio: Option<f64>,
}

impl Overrides {
    /// These settings, and those of `earlier` that they leave open.
    fn over(self, earlier: Option<Self>) -> Self {
        let earlier = earlier.unwrap_or_default();
        Self {
            weight_decay: self.weight_decay.or(earlier.weight_decay),
            betas: self.betas.or(earlier.betas),
            lr_ratio: self.lr_ratio.or(earlier.lr_ratio),
        }
    }

    pub(super) fn validate(&self) -> Result<()> {
        non_negative("a group's weight_decay", self.weight_decay.unwrap_or(0.0))?;
        non_negative("a group's lr_ratio", self.lr_ratio.unwrap_or(1.0))?;
        self.betas.map_or(Ok(()), |(beta1, beta2)| betas(beta1, beta2))
    }
}

enum Members<'a> {
    Named(Box<dyn Fn(&str) -> bool + 'a>),
    Vectors,
}

/// Variables with settings of their own, for [`AnyAdam::set_group`].
pub struct ParamGroup<'a> {
    members: Members<'a>,
    overrides: Overrides,
}

impl<'a> ParamGroup<'a> {
    /// The variables whose names pass `filter`.
    pub fn matching(filter: impl Fn(&str) -> bool + 'a) -> Self {
        Self { members: Members::Named(Box::new(filter)), overrides: Overrides::default() }
    }

    /// No weight decay on variables of rank 0 or 1, which finds norms and biases under any name.
    pub fn no_decay_on_norms_and_biases() -> Self {
        Self { members: Members::Vectors, overrides: Overrides::default() }.weight_decay(0.0)
    }

    /// Sets the group's weight decay.
    pub fn weight_decay(mut self, weight_decay: f64) -> Self {
        self.overrides.weight_decay = Some(weight_decay);
        self
    }

    /// Sets the group's betas.
    pub fn betas(mut self, beta1: f64, beta2: f64) -> Self {
        self.overrides.betas = Some((beta1, beta2));
        self
    }

    /// Sets the group's learning rate as a multiple of the optimizer's.
    pub fn lr_ratio(mut self, ratio: f64) -> Self {
        self.overrides.lr_ratio = Some(ratio);
        self
    }

    fn has(&self, variable: &TrainedVar) -> bool {
        match &self.members {
            Members::Named(filter) => filter(&variable.name),
            Members::Vectors => variable.var.rank() < 2,
        }
    }
}

impl std::fmt::Debug for ParamGroup<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ParamGroup").field("settings", &self.overrides).finish_non_exhaustive()
    }
}

impl AnyAdam {
    /// Gives a group of variables settings of their own, which `initialize` and checkpoints keep.
    ///
    /// Groups combine: a member keeps each earlier setting that this group does not give. Call it again
    /// at any step to change one. An empty group is an error.
    ///
    /// ```
    /// # use candle_core::{DType, Device};
    /// # use msamp::{nn, optim::ParamGroup, OptLevel};
    /// # let varmap = nn::VarMap::new();
    /// # let vb = nn::VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu);
    /// # let layers = [nn::linear(2, 2, vb.pp("layers.0"))?, nn::linear(2, 2, vb.pp("layers.1"))?];
    /// # let (_, mut optimizer) = msamp::initialize(&varmap, None, OptLevel::O2)?;
    /// optimizer.set_group(ParamGroup::no_decay_on_norms_and_biases())?;
    /// for (layer, ratio) in [("layers.0.", 0.5), ("layers.1.", 0.75)] {
    ///     optimizer.set_group(ParamGroup::matching(|name| name.starts_with(layer)).lr_ratio(ratio))?;
    /// }
    /// # Ok::<(), msamp::Error>(())
    /// ```
    pub fn set_group(&mut self, group: ParamGroup) -> Result<()> {
        self.check_group(&group)?;
        if !self.variables.iter().any(|variable| group.has(variable)) {
            return Err(Error::no_match("the group", self.variable_names()));
        }
        self.apply_group(&group);
        Ok(())
    }

    /// Has every variable follow the optimizer's own settings again.
    pub fn clear_groups(&mut self) {
        self.variables.iter_mut().for_each(|own| own.group = None);
    }

    fn check_group(&self, group: &ParamGroup) -> Result<()> {
        group.overrides.validate()?;
        if matches!(group.members, Members::Named(_)) { self.require_names() } else { Ok(()) }
    }

    fn apply_group(&mut self, group: &ParamGroup) {
        for variable in self.variables.iter_mut().filter(|own| group.has(own)) {
            variable.group = Some(group.overrides.over(variable.group));
        }
    }
}
