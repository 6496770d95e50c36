//! Which optimizers train a slot.

use std::sync::Arc;

use super::Slot;

/// What an optimizer asks of the slots it trains.
#[derive(Clone, Copy, Default)]
pub(crate) struct Wants {
    /// A lookup's gradient as rows.
    pub rows: bool,
    /// The gradient of a head that is tied to a table as FP8.
    pub packed: bool,
    pub health: bool,
    /// To update a converted layer during backward.
    pub early: bool,
}

/// An optimizer's hold on a slot. Once it is dropped, a table has ordinary gradients again.
pub(crate) struct Claim {
    pub slot: Arc<Slot>,
    wants: Arc<Wants>,
}

impl Claim {
    pub fn new(slot: Arc<Slot>, wants: Wants) -> Self {
        let wants = Arc::new(wants);
        slot.state().claims.push(wants.clone());
        Self { slot, wants }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.slot.state().claims.retain(|claim| !Arc::ptr_eq(claim, &self.wants));
    }
}

impl Slot {
    pub fn is_wanted(&self, want: impl Fn(&Wants) -> bool) -> bool {
        self.state().claims.iter().any(|claim| want(claim))
    }

    /// Whether an optimizer may update the weight while backward is still running.
    pub fn is_updated_early(&self) -> bool {
        self.is_wanted(|wants| wants.early) && self.fp8().is_some()
    }
}
