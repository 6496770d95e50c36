//! The Adam family, at full precision and in low-bit form.
//!
//! Every optimizer here is a thin front on [`AnyAdam`], and dereferences to it for options, groups,
//! gradients, accumulation and checkpoints.
//!
//! | Full precision | Low-bit | Weight decay |
//! |---|---|---|
//! | [`Adam`] | [`LbAdam`] | L2 |
//! | [`AdamW`] | [`LbAdamW`] | decoupled |
//! | [`FusedAdam`] | [`DsAdam`] | either, by `adam_w_mode` |
//!
//! FP8 and row-sparse gradients are in the `GradStore`, but not under their variable, so a loop
//! over `grads.get(var)` misses them. Use [`Options::max_grad_norm`], [`AnyAdam::grad_norm`] and
//! [`AnyAdam::gradient`] instead.

mod accumulate;
pub(crate) mod checkpoint;
mod contributions;
mod engine;
pub(crate) mod fronts;
mod gradients;
mod groups;
mod limits;
mod options;
pub(crate) mod parameter;
mod params;
pub(crate) mod peers;
mod report;
mod schedule;
mod step;
pub(crate) mod terms;
mod update;

pub use candle_nn::ParamsAdamW;
pub use engine::AnyAdam;
pub use fronts::{Adam, AdamW, DsAdam, FusedAdam, LbAdam, LbAdamW};
pub use groups::ParamGroup;
pub use options::Options;
pub use params::{ParamsAdam, ParamsFusedAdam};
pub use report::{LimitedValues, SkipReason, StepReport};
pub use schedule::Schedule;

pub use crate::param::{LayerHealth, TensorHealth};
