//! Which optimizers train a slot, and the warnings for gradients that none of them used.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::Slot;
use crate::error::warn;

/// The weights found with an unused gradient since an optimizer last used one.
static UNUSED_IN_A_ROW: AtomicU32 = AtomicU32::new(0);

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

pub(super) struct Claims {
    /// One entry for each optimizer that trains the slot.
    wants: Vec<Arc<Wants>>,
    /// How many more of its gradients other optimizers may pass over before that draws a warning.
    /// Networks that train in turn do so for a while.
    patience: u32,
    warned: bool,
}

impl Default for Claims {
    fn default() -> Self {
        Self { wants: Vec::new(), patience: 2, warned: false }
    }
}

/// An optimizer's hold on a slot. Once it is dropped, a table has ordinary gradients again.
pub(crate) struct Claim {
    pub slot: Arc<Slot>,
    wants: Arc<Wants>,
}

impl Claim {
    pub fn new(slot: Arc<Slot>, wants: Wants) -> Self {
        let wants = Arc::new(wants);
        slot.state().claims.wants.push(wants.clone());
        Self { slot, wants }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.slot.state().claims.wants.retain(|claim| !Arc::ptr_eq(claim, &self.wants));
    }
}

impl Slot {
    pub fn is_wanted(&self, want: impl Fn(&Wants) -> bool) -> bool {
        self.state().claims.wants.iter().any(|claim| want(claim))
    }

    /// Whether an optimizer may update the weight while backward is still running.
    pub fn is_updated_early(&self) -> bool {
        self.is_wanted(|wants| wants.early) && self.fp8().is_some()
    }

    /// candle's optimizers cannot see a packed gradient, and would skip the weight in silence.
    pub fn warn_if_unclaimed(&self) {
        let mut state = self.state();
        if state.claims.wants.is_empty() && !std::mem::replace(&mut state.claims.warned, true) {
            let name = state.name.clone().unwrap_or_default();
            drop(state);
            warn(format_args!(
                "`{name}` has an FP8 gradient but no optimizer from msamp::optim holds it, so it \
                 will not train: keep the optimizer that `initialize` returned"
            ));
        }
    }

    pub fn note_used(&self) {
        self.state().claims.patience = 1000;
        UNUSED_IN_A_ROW.store(0, Ordering::Relaxed);
    }

    pub fn note_passed_over(&self) {
        let mut state = self.state();
        state.claims.patience = state.claims.patience.saturating_sub(1);
        if state.claims.patience == 0 {
            drop(state);
            self.warn_of_unused_gradient();
        }
    }

    /// The optimizer that holds the slot is alive, but the gradient went elsewhere.
    pub fn warn_of_unused_gradient(&self) {
        // One dropped store would otherwise name every layer of the model.
        const NAMED: u32 = 4;
        let mut state = self.state();
        if state.claims.wants.is_empty() || std::mem::replace(&mut state.claims.warned, true) {
            return;
        }
        let name = state.name.clone().unwrap_or_else(|| format!("{:?}", self.shape));
        drop(state);
        if UNUSED_IN_A_ROW.fetch_add(1, Ordering::Relaxed) < NAMED {
            warn(format_args!(
                "a gradient of `{name}` was dropped unused, and perhaps those of other weights. If \
                 it should train, step the optimizer from msamp::optim that holds it: candle's \
                 optimizers cannot see FP8 or sparse gradients"
            ));
        }
    }
}
