//! The `msamp` program.

#![allow(missing_docs)]

mod data;
mod device;
mod finetune;
pub mod hub;
pub mod plot;
pub mod records;
pub mod text;

pub use finetune::{main, main as finetune_main};
