//! The model that adapters lie over, as its layers and variables by name.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::Var;
use candle_nn::VarMap;

use crate::error::Result;
use crate::param::{Role, Slot, placeholder};
use crate::pretrained::Pretrained;
use crate::pretrained::export::{self, Tensors};
use crate::sync::lock;

/// What [`Adapters`](super::Adapters) takes as a model: its `&VarMap`, or the `&Pretrained` that it
/// was built from. Only that knows the layers whose weights are constants.
#[derive(Clone)]
pub struct Base {
    pub(super) varmap: VarMap,
    pub(super) files: Option<Pretrained>,
}

impl From<&VarMap> for Base {
    fn from(varmap: &VarMap) -> Self {
        Self { varmap: varmap.clone(), files: None }
    }
}

impl From<&Pretrained> for Base {
    fn from(files: &Pretrained) -> Self {
        Self { varmap: files.varmap().clone(), files: Some(files.clone()) }
    }
}

fn is_adaptable(slot: &Slot) -> bool {
    let is_linear = slot.has(Role::Linear) || slot.fp8().is_some();
    is_linear && !slot.has(Role::Table) && slot.shape.rank() == 2 && slot.dtype.is_float()
}

impl Base {
    pub(super) fn variables(&self) -> Result<BTreeMap<String, Var>> {
        let all: BTreeMap<_, _> = lock(self.varmap.data()).clone().into_iter().collect();
        all.iter().try_for_each(|(name, var)| placeholder::refuse(name, var))?;
        Ok(all)
    }

    /// The Linear layers, by the names of their weights. A tied head is left out: merging its adapter
    /// would change the table.
    pub(super) fn layers(&self) -> Result<BTreeMap<String, Vec<Arc<Slot>>>> {
        let variables =
            self.variables()?.into_iter().filter_map(|(name, var)| Some((name, Slot::find(&var)?)));
        let mut layers: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (name, slot) in variables.chain(self.files.iter().flat_map(Pretrained::constant_slots))
        {
            layers.entry(name).or_default().push(slot);
        }
        // A constant that is read twice has a slot for each use.
        layers.retain(|_, slots| slots.iter().all(|slot| is_adaptable(slot)));
        Ok(layers)
    }

    /// What a whole export holds.
    pub(super) fn tensors(&self) -> Result<Tensors> {
        self.files
            .as_ref()
            .map_or_else(|| export::variables(&self.varmap, None), Pretrained::tensors)
    }
}

impl std::fmt::Debug for Base {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Base").field("files", &self.files).finish_non_exhaustive()
    }
}
