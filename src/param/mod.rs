//! What layers and optimizers share: the weight slot, and the way its gradient travels.

mod assign;
pub(crate) mod backward;
pub(crate) mod carrier;
pub(crate) mod graph;
mod health;
pub(crate) mod placeholder;
mod slot;
mod stream;
mod weak_map;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use assign::assign;
pub use health::{LayerHealth, TensorHealth};
pub(crate) use health::{Measured, Operand};
pub(crate) use slot::{Claim, Fp8Mode, Role, Route, Slot, Wants, Weight};
pub(crate) use stream::Stream;
pub(crate) use weak_map::WeakMap;

/// Nothing that this crate guards is left half-written by a panic, so poisoning is ignored.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
