//! How often each layer has run with a graph, so that an optimizer can tell a cut one from a resting one.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use candle_core::TensorId;

use crate::autograd::attached;

/// The count for one tensor, which lives as long as a layer that holds it.
#[derive(Debug, Default)]
pub(crate) struct Runs(AtomicU64);

impl Runs {
    /// That of the tensor `id`, made if no living layer has one.
    pub fn join(id: TensorId) -> Arc<Self> {
        attached::find_or(id, Arc::default)
    }

    /// `None` for a tensor that no layer of `nn` holds.
    pub fn of(id: TensorId) -> Option<u64> {
        Some(attached::find::<Self>(id)?.0.load(Ordering::Relaxed))
    }

    pub fn count(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}
