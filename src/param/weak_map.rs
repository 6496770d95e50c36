use std::collections::HashMap;
use std::sync::{Arc, Weak};

use candle_core::TensorId;

/// Attaches values to tensors without keeping either alive.
pub(crate) struct WeakMap<T> {
    entries: HashMap<TensorId, Weak<T>>,
    sweep_at: usize,
}

impl<T> Default for WeakMap<T> {
    fn default() -> Self {
        Self { entries: HashMap::new(), sweep_at: 0 }
    }
}

impl<T> WeakMap<T> {
    pub fn get(&self, id: TensorId) -> Option<Arc<T>> {
        self.entries.get(&id)?.upgrade()
    }

    pub fn insert(&mut self, id: TensorId, value: &Arc<T>) {
        if self.entries.len() >= self.sweep_at {
            self.entries.retain(|_, value| value.strong_count() > 0);
            self.sweep_at = 2 * self.entries.len() + 16;
        }
        self.entries.insert(id, Arc::downgrade(value));
    }
}
