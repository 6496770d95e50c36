//! Joining candle's graph and running its backward pass, and the per-thread modes that steer both.

pub(crate) mod attached;
pub(crate) mod audit;
pub(crate) mod backward;
pub(crate) mod frozen;
pub(crate) mod graph;
pub(crate) mod modes;
pub(crate) mod shortcut;
