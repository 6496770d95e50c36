//! How often each layer has run with a graph, so that an optimizer can tell a cut one from a resting one.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use candle_core::TensorId;

use super::WeakMap;
use crate::sync::lock;

static RUNS: LazyLock<Mutex<WeakMap<Runs>>> = LazyLock::new(Mutex::default);

/// The count for one variable, which lives as long as a layer that holds it.
#[derive(Debug, Default)]
pub(crate) struct Runs(AtomicU64);

impl Runs {
    /// That of the variable `id`, made if no living layer has one.
    pub fn join(id: TensorId) -> Arc<Self> {
        let mut all = lock(&RUNS);
        let runs = all.get(id).unwrap_or_default();
        all.insert(id, &runs);
        runs
    }

    /// `None` for a variable that no layer of `nn` holds.
    pub fn of(id: TensorId) -> Option<u64> {
        Some(lock(&RUNS).get(id)?.0.load(Ordering::Relaxed))
    }

    pub fn count(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}
