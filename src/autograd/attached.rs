//! Values that are attached to tensors.
//!
//! candle's tensors have no room for our data, and its layers pass nothing else along. So this table finds a
//! value by its type and the tensor's id. It keeps neither alive.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, Weak};

use candle_core::TensorId;
use candle_nn::VarMap;

use crate::sync::lock;

static TABLE: LazyLock<Mutex<Table>> = LazyLock::new(Mutex::default);

/// What a value is attached to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    Tensor(TensorId),
    /// The address that its clones share. The value must hold one, so that no other map gets that address.
    VarMap(usize),
}

impl From<TensorId> for Key {
    fn from(id: TensorId) -> Self {
        Self::Tensor(id)
    }
}

impl From<&VarMap> for Key {
    fn from(varmap: &VarMap) -> Self {
        Self::VarMap(std::ptr::from_ref(varmap.data()).addr())
    }
}

#[derive(Default)]
struct Table {
    entries: HashMap<(Key, TypeId), Weak<dyn Any + Send + Sync>>,
    /// The number of entries at which the dead ones are next removed.
    sweep_at: usize,
}

impl Table {
    fn get<T: Any + Send + Sync>(&self, key: Key) -> Option<Arc<T>> {
        self.entries.get(&(key, TypeId::of::<T>()))?.upgrade()?.downcast().ok()
    }

    fn insert<T: Any + Send + Sync>(&mut self, key: Key, value: &Arc<T>) {
        if self.entries.len() >= self.sweep_at {
            self.entries.retain(|_, value| value.strong_count() > 0);
            self.sweep_at = 2 * self.entries.len() + 16;
        }
        self.entries.insert((key, TypeId::of::<T>()), Arc::<T>::downgrade(value));
    }
}

pub(crate) fn find<T: Any + Send + Sync>(key: impl Into<Key>) -> Option<Arc<T>> {
    lock(&TABLE).get(key.into())
}

/// Attaches `value` for as long as the caller keeps it, in place of any other of its type.
pub(crate) fn set<T: Any + Send + Sync>(key: impl Into<Key>, value: &Arc<T>) {
    lock(&TABLE).insert(key.into(), value);
}

/// The value that is attached, or else the one from `make`, which may use this table itself.
pub(crate) fn find_or<T: Any + Send + Sync>(id: TensorId, make: impl FnOnce() -> Arc<T>) -> Arc<T> {
    find(id).unwrap_or_else(|| {
        let made = make();
        let mut table = lock(&TABLE);
        table.get(id.into()).unwrap_or_else(|| {
            table.insert(id.into(), &made);
            made.clone()
        })
    })
}
