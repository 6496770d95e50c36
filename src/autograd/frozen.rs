//! Which variables are frozen, and cutting a graph in which nothing else is.
//!
//! A candle variable cannot stop being one, and candle's own ops track whatever they compute from it.
//! So the layers of `nn` drop such a graph when it reaches them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex};

use candle_core::{Tensor, TensorId};

use super::backward::with_deep_stack;
use crate::sync::lock;

static HOLDS: LazyLock<Mutex<HashMap<TensorId, Holds>>> = LazyLock::new(Mutex::default);
static FROZEN_COUNT: AtomicUsize = AtomicUsize::new(0);
/// Rises whenever a variable becomes frozen.
static EPOCH: AtomicU64 = AtomicU64::new(1);

/// What the owner of a [`Hold`] asks for its variable.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stance {
    Trains,
    /// Frozen, unless another owner trains it.
    Rests,
    /// Frozen for all, as the base of adapters is.
    Pinned,
}

/// How many holds of each [`Stance`] a variable has.
#[derive(Clone, Copy, Default, PartialEq)]
struct Holds([isize; 3]);

impl Holds {
    fn has(self, stance: Stance) -> bool {
        self.0[stance as usize] > 0
    }

    fn is_frozen(self) -> bool {
        self.has(Stance::Pinned) || (self.has(Stance::Rests) && !self.has(Stance::Trains))
    }
}

/// A stance that lasts until this is dropped.
#[derive(Debug)]
pub(crate) struct Hold {
    pub id: TensorId,
    pub stance: Stance,
}

impl Hold {
    pub fn new(id: TensorId, stance: Stance) -> Self {
        count(id, stance, 1);
        Self { id, stance }
    }

    pub fn with(&self, stance: Stance) -> Self {
        Self::new(self.id, stance)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        count(self.id, self.stance, -1);
    }
}

fn count(id: TensorId, stance: Stance, change: isize) {
    let mut all = lock(&HOLDS);
    let holds = all.entry(id).or_default();
    let was_frozen = holds.is_frozen();
    holds.0[stance as usize] += change;
    if holds.is_frozen() && !was_frozen {
        FROZEN_COUNT.fetch_add(1, Ordering::Relaxed);
        EPOCH.fetch_add(1, Ordering::Relaxed);
    } else if was_frozen && !holds.is_frozen() {
        FROZEN_COUNT.fetch_sub(1, Ordering::Relaxed);
    }
    if *holds == Holds::default() {
        all.remove(&id);
    }
}

fn any_is_frozen() -> bool {
    FROZEN_COUNT.load(Ordering::Relaxed) > 0
}

pub(crate) fn is_frozen(id: TensorId) -> bool {
    any_is_frozen() && lock(&HOLDS).get(&id).is_some_and(|holds| holds.is_frozen())
}

pub(crate) fn is_pinned(id: TensorId) -> bool {
    any_is_frozen() && lock(&HOLDS).get(&id).is_some_and(|holds| holds.has(Stance::Pinned))
}

pub(crate) fn is_trained(id: TensorId) -> bool {
    lock(&HOLDS).get(&id).is_some_and(|holds| holds.has(Stance::Trains))
}

/// One place in a model at which a graph is dropped if all its variables are frozen.
#[derive(Debug, Default)]
pub(crate) struct Cut {
    /// The epoch in which a trained variable was last found here. Walking its whole graph at every
    /// layer of every step would take quadratic time, and keeping a graph is never wrong.
    trained_in: AtomicU64,
}

impl Cut {
    pub fn apply(&self, x: &Tensor) -> Tensor {
        let epoch = EPOCH.load(Ordering::Relaxed);
        if !x.track_op() || !any_is_frozen() || self.trained_in.load(Ordering::Relaxed) == epoch {
            return x.clone();
        }
        let nodes = with_deep_stack(|| x.sorted_nodes());
        let mut variables = nodes.into_iter().filter(|node| node.is_variable()).peekable();
        if variables.peek().is_some() && variables.all(|variable| is_frozen(variable.id())) {
            return x.detach();
        }
        self.trained_in.store(epoch, Ordering::Relaxed);
        x.clone()
    }
}
