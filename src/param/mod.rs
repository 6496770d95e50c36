//! What layers and optimizers share: the weight slot, and the way its gradient travels.

mod assign;
pub(crate) mod carrier;
mod contribution;
pub(crate) mod early;
pub(crate) mod exported;
pub(crate) mod fetch;
mod health;
pub(crate) mod marker;
mod mirror;
mod origin;
pub(crate) mod placeholder;
mod runs;
mod slot;
mod stream;

pub(crate) use assign::assign;
pub(crate) use contribution::{Contribution, Parcel, Piece, Shown, add_pieces};
pub use health::{LayerHealth, TensorHealth};
pub(crate) use health::{Measured, Operand};
pub(crate) use origin::{Given, Kind, Origin};
pub(crate) use runs::Runs;
pub(crate) use slot::{Adapts, Claim, Fp8Mode, Role, Route, Slot, Wants};
pub(crate) use stream::Stream;
