//! The public API, tested as a user calls it. One binary, so that it links once.

mod audit;
mod checkpoints;
mod compatibility;
mod concurrency;
mod decoder;
mod embedding;
mod full_precision;
mod fused_ops;
mod gradient_check;
mod gradients;
mod initialize;
mod layer;
mod layering;
mod low_level;
mod optimizers;
mod precision;
mod processes;
mod recipes;
mod recompute;
mod second_order;
mod stand_ins;
mod support;
mod training;
mod trajectories;
mod warnings;
mod weights;
