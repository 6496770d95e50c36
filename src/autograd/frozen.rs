//! Which variables are frozen, and cutting a graph in which nothing else is.
//!
//! candle cannot turn off a variable's gradient, so msamp records the frozen ones. If a layer's input depends
//! only on frozen variables, the layer detaches it, and backward stops there.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use candle_core::{Tensor, TensorId};

use super::attached;
use super::backward::with_deep_stack;
use crate::sync::{self, lock};

/// How often a variable has become frozen.
static EPOCH: AtomicU64 = AtomicU64::new(0);

/// Who has frozen a variable, which decides when that ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Freezer {
    /// One optimizer, for itself alone. It ends with `unfreeze`, or with that optimizer.
    Optimizer(u64),
    /// `Config::freeze`, for every optimizer. It ends with `unfreeze`.
    Config,
    /// Adapters, for every optimizer. It ends when they are merged or removed.
    Adapters,
}

/// The one record of whether a variable is frozen. Its layers, optimizers and adapters share it.
#[derive(Debug, Default)]
pub(crate) struct Frozen(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    frozen_by: Vec<Freezer>,
    /// How many optimizers have the variable.
    optimizers: usize,
}

impl State {
    fn is_frozen(&self) -> bool {
        let binds_all = |freezer: &Freezer| !matches!(freezer, Freezer::Optimizer(_));
        self.frozen_by.iter().any(binds_all) || self.frozen_by.len() >= self.optimizers.max(1)
    }
}

impl Frozen {
    pub fn of(variable: TensorId) -> Arc<Self> {
        attached::find_or(variable, Arc::default)
    }

    /// Whether no optimizer wants the variable's gradient.
    pub fn is_set(&self) -> bool {
        lock(&self.0).is_frozen()
    }

    pub fn is_by(&self, freezer: Freezer) -> bool {
        lock(&self.0).frozen_by.contains(&freezer)
    }

    pub fn set(&self, freezer: Freezer, is_frozen: bool) {
        self.change(|state| {
            state.frozen_by.retain(|other| *other != freezer);
            state.frozen_by.extend(is_frozen.then_some(freezer));
        });
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.0);
        let was_frozen = state.is_frozen();
        change(&mut state);
        if state.is_frozen() && !was_frozen {
            EPOCH.fetch_add(1, Ordering::Relaxed);
        }
    }
}

/// One freezer's say in a variable, which ends when this is dropped.
#[derive(Debug)]
pub(crate) struct Hold {
    pub frozen: Arc<Frozen>,
    freezer: Freezer,
}

impl Hold {
    /// The optimizer trains the variable, until [`Self::set`].
    pub fn of_optimizer(variable: TensorId) -> Self {
        let frozen = Frozen::of(variable);
        frozen.change(|state| state.optimizers += 1);
        Self { frozen, freezer: Freezer::Optimizer(sync::tick()) }
    }

    /// It freezes the variable.
    pub fn of_adapters(variable: TensorId) -> Self {
        let hold = Self { frozen: Frozen::of(variable), freezer: Freezer::Adapters };
        hold.set(true);
        hold
    }

    pub fn set(&self, is_frozen: bool) {
        self.frozen.set(self.freezer, is_frozen);
    }

    /// Whether this very holder has frozen the variable.
    pub fn is_set(&self) -> bool {
        self.frozen.is_by(self.freezer)
    }

    /// Whether the variable is frozen for this holder, whoever did that.
    pub fn is_frozen(&self) -> bool {
        let binds = |freezer: &Freezer| {
            *freezer == self.freezer || !matches!(freezer, Freezer::Optimizer(_))
        };
        lock(&self.frozen.0).frozen_by.iter().any(binds)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.frozen.change(|state| {
            state.frozen_by.retain(|other| *other != self.freezer);
            state.optimizers -= usize::from(self.freezer != Freezer::Adapters);
        });
    }
}

pub(crate) fn is_frozen(variable: TensorId) -> bool {
    EPOCH.load(Ordering::Relaxed) > 0
        && attached::find::<Frozen>(variable).is_some_and(|frozen| frozen.is_set())
}

pub(crate) fn is_under_adapters(variable: TensorId) -> bool {
    attached::find::<Frozen>(variable).is_some_and(|frozen| frozen.is_by(Freezer::Adapters))
}

/// Whether an optimizer of ours has the variable, frozen or not.
pub(crate) fn has_optimizer(variable: TensorId) -> bool {
    attached::find::<Frozen>(variable).is_some_and(|frozen| lock(&frozen.0).optimizers > 0)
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
        if !x.track_op() || self.trained_in.load(Ordering::Relaxed) == epoch {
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
