//! What layers and optimizers share: the weight slot, and the way its gradient travels.

mod assign;
pub(crate) mod carrier;
pub(crate) mod early;
mod health;
pub(crate) mod placeholder;
mod slot;
mod stream;
mod weak_map;

pub(crate) use assign::assign;
pub use health::{LayerHealth, TensorHealth};
pub(crate) use health::{Measured, Operand};
pub(crate) use slot::{Claim, Fp8Mode, Role, Route, Slot, Wants};
pub(crate) use stream::Stream;
pub(crate) use weak_map::WeakMap;
