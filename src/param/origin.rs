//! Where a model's tensors came from, so that adapters can find its constants and an export can read them again.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, Weak};

use candle_core::{DType, Device, TensorId};
use candle_nn::VarMap;

use super::Slot;
use crate::autograd::attached;
use crate::file::Stored;
use crate::sync::lock;

/// One set of weight files, and what a model has been given from them. It is attached to each of those
/// tensors, and the model's slots keep it alive.
pub(crate) struct Origin {
    /// By the model's name for each tensor.
    pub stored: BTreeMap<String, Stored>,
    pub varmap: VarMap,
    given: Mutex<HashMap<TensorId, Given>>,
}

/// A tensor that a model was given. A constant that is asked for twice is given twice.
#[derive(Clone)]
pub(crate) struct Given {
    pub name: String,
    pub kind: Kind,
    /// That of the model, which a weight under `weights_in_f16` does not have.
    pub dtype: DType,
    /// Whether it is held in 16 bits, which have exactly its values in `dtype`.
    pub is_compact: bool,
    pub device: Device,
    /// Those of the layers that were built from it.
    pub slots: Vec<Weak<Slot>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Variable,
    /// A variable that the files lack.
    New,
    Constant,
    /// A constant that has the shape of the stored one, and none of its values.
    Unread,
}

impl Origin {
    pub fn new(stored: BTreeMap<String, Stored>, varmap: &VarMap) -> Arc<Self> {
        Arc::new(Self { stored, varmap: varmap.clone(), given: Mutex::default() })
    }

    pub fn note(self: &Arc<Self>, id: TensorId, given: Given) {
        lock(&self.given).insert(id, given);
        attached::set(id, self);
    }

    /// Notes that the tensor `new` holds the values of `old` in fewer bits, if that came from files.
    pub fn note_compacted(old: TensorId, new: TensorId) {
        let Some(origin) = attached::find::<Self>(old) else { return };
        let given = lock(&origin.given).remove(&old);
        given.into_iter().for_each(|given| origin.note(new, Given { is_compact: true, ..given }));
    }

    /// Notes that `slot` stands for the tensor `id`, if that came from files.
    pub fn note_slot(id: TensorId, slot: &Arc<Slot>) {
        let Some(origin) = attached::find::<Self>(id) else { return };
        if let Some(given) = lock(&origin.given).get_mut(&id) {
            given
                .slots
                .retain(|known| known.strong_count() > 0 && known.as_ptr() != Arc::as_ptr(slot));
            given.slots.push(Arc::downgrade(slot));
        }
    }

    pub fn given(&self, id: TensorId) -> Option<Given> {
        lock(&self.given).get(&id).cloned()
    }

    pub fn all_given(&self) -> Vec<(TensorId, Given)> {
        lock(&self.given).iter().map(|(&id, given)| (id, given.clone())).collect()
    }
}
