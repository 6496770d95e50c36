//! Per-thread settings, for the layers whose signatures (candle's) leave no room for a handle.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};

use crate::fp8::{NoiseKey, Recipe};
use crate::sync;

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

/// How new layers keep their constant weights in FP8.
#[derive(Clone, Copy)]
pub(crate) struct Fp8Constants {
    pub chosen: Option<Recipe>,
}

/// All that steers the layers of one thread. By default, everything is off.
#[derive(Clone, Copy, Default)]
pub(crate) struct Modes {
    /// No graph is built.
    pub no_grad: bool,
    /// Layers multiply by their masters, and round no operand.
    pub full_precision: bool,
    /// Layers multiply by their masters in forward, and keep to their recipe in backward.
    pub precise_forward: bool,
    /// Layers leave their adapters out.
    pub without_adapters: bool,
    /// A gradient check is running, in which nothing is rounded to FP8.
    pub checking: bool,
    /// A recomputed block is running for the second time.
    pub replaying: bool,
    /// A backward pass is running whose gradients go straight to an optimizer.
    pub first_order: bool,
    /// New layers keep their constant weights in FP8.
    pub fp8_constants: Option<Fp8Constants>,
    /// New layers fetch their weights as F16.
    pub f16_weights: bool,
    /// New layers keep their F32 constants in 16 bits, where that changes no value.
    pub compact_constants: bool,
    /// A model is generating, so even its plain layers multiply on the back end's kernels. This is a checksum of
    /// its weights.
    pub generating: Option<u32>,
    /// A builder gives what its files hold, and makes no variable of it.
    pub peeking: bool,
}

impl Modes {
    /// Whether a forward needs the master weights themselves, and not their casts.
    pub fn reads_masters(self) -> bool {
        self.full_precision || self.precise_forward
    }
}

thread_local! {
    static MODES: Cell<Modes> = Cell::default();
    /// It is no mode, because what is drawn inside a scope stays drawn after it.
    pub(crate) static GENERATOR: Cell<Generator> = Cell::new(Generator::random());
}

pub(crate) fn current() -> Modes {
    MODES.get()
}

/// Runs `work` under this thread's modes as `change` leaves them.
pub(crate) fn with<R>(change: impl FnOnce(&mut Modes), work: impl FnOnce() -> R) -> R {
    let mut modes = current();
    change(&mut modes);
    sync::with(&MODES, modes, work)
}

/// Runs `work` with `modes` and `generator` in place of this thread's own.
pub(crate) fn isolated<R>(modes: Modes, generator: Generator, work: impl FnOnce() -> R) -> R {
    sync::with(&MODES, modes, || sync::with(&GENERATOR, generator, work))
}

/// Runs `work`, which may wait on the caller's rayon pool. A waiting worker takes on other tasks,
/// which must neither see this one's settings nor change them.
pub(crate) fn shielded<R>(work: impl FnOnce() -> R) -> R {
    isolated(Modes::default(), Generator::random(), work)
}

/// Whether a layer's operands are cast to FP8 now.
pub(crate) fn rounds_operands() -> bool {
    let modes = current();
    !modes.checking && !modes.full_precision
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
