//! Per-thread settings, for the layers whose signatures (candle's) leave no room for a handle.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};

use crate::fp8::{NoiseKey, Recipe};
use crate::sync::with;

/// The dropout generator: every mask is a function of the seed and of how many came before.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Generator {
    pub seed: u64,
    pub draws: u64,
}

impl Generator {
    pub fn seeded(seed: u64) -> Self {
        Self { seed, draws: 0 }
    }

    pub fn random() -> Self {
        Self::seeded(RandomState::new().hash_one(()))
    }
}

/// Set while new layers keep their constant weights in FP8.
#[derive(Clone, Copy)]
pub(crate) struct Freezing {
    pub chosen: Option<Recipe>,
}

thread_local! {
    pub(crate) static NO_GRAD: Cell<bool> = const { Cell::new(false) };
    /// Set while a recomputed block runs for the second time.
    pub(crate) static REPLAYING: Cell<bool> = const { Cell::new(false) };
    pub(crate) static FREEZING: Cell<Option<Freezing>> = const { Cell::new(None) };
    /// Set while new layers fetch their weights as F16.
    pub(crate) static NARROWING: Cell<bool> = const { Cell::new(false) };
    /// Set while a builder gives what its files hold, and makes no variable of it.
    pub(crate) static PEEKING: Cell<bool> = const { Cell::new(false) };
    /// Set during a gradient check, in which nothing is rounded to FP8.
    pub(crate) static CHECKING: Cell<bool> = const { Cell::new(false) };
    /// Set while layers multiply by their masters, and round no operand.
    pub(crate) static FULL_PRECISION: Cell<bool> = const { Cell::new(false) };
    /// Set while layers leave their adapters out.
    pub(crate) static WITHOUT_ADAPTERS: Cell<bool> = const { Cell::new(false) };
    /// Set during a backward pass whose gradients go straight to an optimizer.
    pub(crate) static FIRST_ORDER: Cell<bool> = const { Cell::new(false) };
    pub(crate) static GENERATOR: Cell<Generator> = Cell::new(Generator::random());
}

/// Runs `work` with every mode off and with `generator`, and then restores this thread's own.
pub(crate) fn isolated<R>(generator: Generator, work: impl FnOnce() -> R) -> R {
    let work = || with(&GENERATOR, generator, || with(&FIRST_ORDER, false, work));
    let work = || with(&PEEKING, false, work);
    let work = || with(&CHECKING, false, || with(&FULL_PRECISION, false, work));
    let work = || with(&NARROWING, false, || with(&WITHOUT_ADAPTERS, false, work));
    with(&NO_GRAD, false, || with(&REPLAYING, false, || with(&FREEZING, None, work)))
}

/// Runs `work`, which may wait on the caller's rayon pool. A waiting worker takes on other tasks,
/// which must neither see this one's settings nor change them.
pub(crate) fn shielded<R>(work: impl FnOnce() -> R) -> R {
    isolated(Generator::random(), work)
}

/// Whether a layer's operands are cast to FP8 now.
pub(crate) fn rounds_operands() -> bool {
    !CHECKING.get() && !FULL_PRECISION.get()
}

/// Whether candle keeps the graph of its backward pass, as second derivatives need. It reads the
/// variable in the same way, once for each thread.
pub(crate) fn second_order() -> bool {
    thread_local! {
        static KEPT: bool = std::env::var("CANDLE_GRAD_DO_NOT_DETACH")
            .is_ok_and(|value| !value.is_empty() && value != "0");
    }
    KEPT.with(|&kept| kept)
}

pub(crate) fn draw() -> NoiseKey {
    let Generator { seed, draws } = GENERATOR.get();
    GENERATOR.set(Generator { seed, draws: draws.wrapping_add(1) });
    NoiseKey::new(seed).named("dropout").child(draws)
}
