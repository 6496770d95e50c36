use serde::{Deserialize, Serialize};

use super::AnyAdam;
use super::hyperparameters::{betas, non_negative};
use crate::error::{Error, Result};

/// What a group sets for its variables. The rest follows the optimizer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Overrides {
    pub weight_decay: Option<f64>,
    pub betas: Option<(f64, f64)>,
    pub lr_ratio: Option<f64>,
}

impl Overrides {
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

/// Variables with settings of their own, for [`AnyAdam::add_group`].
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
}

impl std::fmt::Debug for ParamGroup<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ParamGroup").field("settings", &self.overrides).finish_non_exhaustive()
    }
}

impl AnyAdam {
    /// Gives a group of variables settings of their own, which `initialize` and checkpoints keep.
    ///
    /// A group that is empty, or that shares a variable with an earlier one, is an error.
    pub fn add_group(&mut self, group: ParamGroup) -> Result<()> {
        group.overrides.validate()?;
        if matches!(group.members, Members::Named(_)) {
            self.require_names()?;
        }
        let members = self.variables.iter_mut().filter(|variable| match &group.members {
            Members::Named(filter) => filter(&variable.name),
            Members::Vectors => variable.var.rank() < 2,
        });
        let members: Vec<_> = members.collect();
        if let Some(taken) = members.iter().find(|variable| variable.group.is_some()) {
            return Err(Error::invalid(
                format_args!("`{}`", taken.name),
                "in two groups",
                "in at most one",
            ));
        }
        if members.is_empty() {
            return Err(Error::invalid(
                "the group",
                "empty",
                "a match for at least one of the optimizer's variables",
            ));
        }
        members.into_iter().for_each(|variable| variable.group = Some(group.overrides));
        Ok(())
    }
}
