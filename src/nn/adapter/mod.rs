//! What [`Adapters`](crate::Adapters) attach to a layer, and which tensors the layer then uses.

mod low_rank;
mod tokens;

use std::sync::Arc;

use candle_core::Tensor;
pub(crate) use low_rank::LowRank;
pub(crate) use tokens::Tokens;

use super::Linear;
use crate::autograd::frozen::Hold;
use crate::autograd::{attached, modes};
use crate::error::{Error, Result};
use crate::param::{Role, Slot};

/// What one use of a weight has attached. A table and the head that is tied to it have one each.
pub(crate) struct Adapter {
    pub change: Change,
    pub model: Arc<AdaptedModel>,
}

pub(crate) enum Change {
    LowRank(LowRank),
    Tokens(Tokens),
    /// The weight trains whole.
    Whole(Substitute<Arc<Slot>>),
}

/// What a layer uses in place of something that it was built with. `None` stands for that thing itself.
///
/// A variable trains in place, and its `original` is a copy. A constant stays, and the copy trains.
pub(crate) struct Substitute<T> {
    pub adapted: Option<T>,
    pub original: Option<T>,
}

impl<T: Clone> Substitute<T> {
    fn in_use(&self) -> Option<T> {
        if modes::current().without_adapters { self.original.clone() } else { self.adapted.clone() }
    }
}

/// What lasts for as long as a model has any of its adapters.
pub(crate) struct AdaptedModel {
    /// They keep the base frozen.
    pub _holds: Vec<Hold>,
    /// Each is attached to a bias, a gain or another tensor that has no slot of a Linear or a table.
    pub _substitutes: Vec<Arc<Substitute<Tensor>>>,
    /// A variable that trains whole, and that no layer of `nn` holds.
    pub bare_variable: Option<String>,
}

impl Adapter {
    pub fn of(slot: &Slot, role: Role) -> Option<Arc<Self>> {
        slot.adapter(role)
    }

    /// The one that a forward applies now.
    pub(super) fn in_use(slot: &Slot, role: Role) -> Option<Arc<Self>> {
        let changes = |adapter: &Arc<Self>| !matches!(adapter.change, Change::Whole(_));
        Self::of(slot, role)
            .filter(|adapter| changes(adapter) && !modes::current().without_adapters)
    }

    /// `weight` with the change in it, in at least F32. `read` gives the weight of each of its layers.
    pub fn merged(&self, weight: &Tensor, read: fn(&Linear) -> Result<Tensor>) -> Result<Tensor> {
        match &self.change {
            Change::LowRank(low_rank) => low_rank.merged(weight, read),
            Change::Tokens(tokens) => tokens.merged(weight, read),
            Change::Whole(_) => Ok(weight.clone()),
        }
    }

    pub fn magnitude(&self) -> Option<&Tensor> {
        if let Change::LowRank(low_rank) = &self.change {
            low_rank.magnitude.as_ref()
        } else {
            None
        }
    }

    pub fn layers(&self) -> Vec<Linear> {
        match &self.change {
            Change::LowRank(low_rank) => vec![low_rank.down.clone(), low_rank.up.clone()],
            Change::Tokens(tokens) => vec![tokens.head.clone()],
            Change::Whole(_) => Vec::new(),
        }
    }
}

/// The weight that a forward uses now, for a layer that was built with `slot`.
pub(super) fn slot_in_use(slot: &Arc<Slot>, role: Role) -> Arc<Slot> {
    match Adapter::of(slot, role).as_deref() {
        Some(Adapter { change: Change::Whole(substitute), .. }) => substitute.in_use(),
        _ => None,
    }
    .unwrap_or_else(|| slot.clone())
}

/// What a forward uses now, for a layer that was built with `tensor`.
pub(crate) fn in_use(tensor: &Tensor) -> Tensor {
    let substitute = attached::find::<Substitute<Tensor>>(tensor.id());
    substitute.and_then(|substitute| substitute.in_use()).unwrap_or_else(|| tensor.clone())
}

pub(super) fn is_substituted(tensor: &Tensor) -> bool {
    in_use(tensor).id() != tensor.id()
}

/// Fails under `without_adapters` if the model of `slot` cannot give its original results.
pub(super) fn require_original(slot: &Slot, role: Role) -> Result<()> {
    let adapter = modes::current().without_adapters.then(|| Adapter::of(slot, role)).flatten();
    let Some(name) = adapter.and_then(|adapter| adapter.model.bare_variable.clone()) else {
        return Ok(());
    };
    let reason = "it trains whole, and no layer of `msamp::nn` holds it, so nothing can give the model its original values";
    Err(Error::conflict("`without_adapters`", format_args!("`{name}`"), reason))
}
