//! Naming the variables, and finding them by name.

use std::collections::{HashMap, HashSet};

use candle_core::{TensorId, Var};
use candle_nn::VarMap;

use super::AnyAdam;
use crate::error::{Error, Result};
use crate::param::Slot;
use crate::sync::lock;

impl AnyAdam {
    /// Takes the names of the variables from `varmap`. Groups, checkpoints and repeatable rounding
    /// need names; `from_varmap` and `initialize` call this.
    pub fn name_variables(&mut self, varmap: &VarMap) -> Result<()> {
        let mut entries: Vec<_> =
            lock(varmap.data()).iter().map(|(name, var)| (name.clone(), var.id())).collect();
        // A variable under several names takes the first.
        entries.sort_by(|a, b| b.0.cmp(&a.0));
        self.assign_names(entries.into_iter().map(|(name, id)| (id, name)).collect())
    }

    /// Names a variable that is in no VarMap.
    pub fn name_variable(&mut self, var: &Var, name: &str) -> Result<()> {
        if !self.variables.iter().any(|variable| variable.var.id() == var.id()) {
            return Err(Error::UnknownVariable { name: name.to_owned() });
        }
        self.assign_names(HashMap::from([(var.id(), name.to_owned())]))
    }

    pub(super) fn assign_names(&mut self, names: HashMap<TensorId, String>) -> Result<()> {
        let mut seen = HashSet::new();
        for variable in &self.variables {
            let name = names.get(&variable.var.id()).unwrap_or(&variable.name);
            if !seen.insert(name) {
                return Err(Error::DuplicateName { name: name.clone() });
            }
        }
        for variable in &mut self.variables {
            if let Some(name) = names.get(&variable.var.id()) {
                variable.rename(name.clone());
            }
        }
        self.reindex();
        Ok(())
    }

    pub(crate) fn require_names(&self) -> Result<()> {
        let Some(variable) = self.variables.iter().find(|variable| !variable.named) else {
            return Ok(());
        };
        Err(Error::UnnamedVariable { position: variable.name.clone() })
    }

    pub(super) fn position(&self, name: &str) -> Result<usize> {
        let found = self.variables.binary_search_by(|variable| variable.name.as_str().cmp(name));
        found.map_err(|_| Error::UnknownVariable { name: name.to_owned() })
    }

    pub(crate) fn position_of(&self, var: &Var) -> Option<usize> {
        self.positions.get(&Slot::id_of(var)).copied()
    }
}
