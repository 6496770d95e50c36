//! Keeps a loss from taking the gradient of a network's input for a constant, as a PINN's would.
//!
//! A node of ours guards the gradients of the variables that are its own operands. candle's ops drop that
//! guard, so a layer makes the input variables behind them operands too.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use candle_core::Tensor;

use crate::autograd::backward::with_deep_stack;
use crate::autograd::frozen;
use crate::autograd::graph::{self, Backward};
use crate::autograd::modes;
use crate::backend::tensors;
use crate::error::Result;
use crate::param::{Runs, Slot};

/// Behind more nodes than this, an earlier layer has seen the inputs.
const NEAR_NODES: usize = 128;
/// A layer that finds no input in its first calls looks again only rarely.
const FIRST_CALLS: u64 = 8;
/// A prime, so that it comes to each of a step's calls in turn.
const RARELY: u64 = 61;

/// One layer's input. Walking its graph in every call would take time quadratic in the layers.
#[derive(Debug, Default)]
pub(super) struct InputGuard {
    is_deep: AtomicBool,
    /// With a graph, since the last that had an input.
    calls: AtomicU64,
}

/// Whether `node` is a variable that no layer holds and no optimizer of ours trains.
fn is_input(node: &Tensor) -> bool {
    let is_weight =
        |id| Runs::of(id).is_some() || frozen::has_optimizer(id) || frozen::is_frozen(id);
    node.is_variable() && !graph::is_carrier(node) && !is_weight(Slot::id_of(node))
}

impl InputGuard {
    /// `x`, as a copy that depends on the inputs behind it if there are any.
    pub fn apply(&self, x: Tensor) -> Result<Tensor> {
        if !graph::tracks(&x) || modes::second_order() || self.is_deep.load(Ordering::Relaxed) {
            return Ok(x);
        }
        let calls = self.calls.fetch_add(1, Ordering::Relaxed);
        if calls >= FIRST_CALLS && !calls.is_multiple_of(RARELY) {
            return Ok(x);
        }
        let nodes = with_deep_stack(|| x.sorted_nodes());
        self.is_deep.store(nodes.len() > NEAR_NODES, Ordering::Relaxed);
        let is_reachable = |node: &&Tensor| is_input(node) && node.device().same_device(x.device());
        let inputs: Vec<_> = nodes.into_iter().filter(is_reachable).cloned().collect();
        if inputs.is_empty() {
            return Ok(x);
        }
        self.calls.store(0, Ordering::Relaxed);
        let (operands, value) = ([&x].into_iter().chain(&inputs), tensors::copied_storage(&x)?);
        let guarded = inputs.clone();
        let backward = move |Backward { dy, .. }: Backward| {
            let zeros = |input: &Tensor| {
                (!modes::current().first_order).then(|| input.zeros_like()).transpose()
            };
            Ok([Ok(Some(dy.clone()))]
                .into_iter()
                .chain(guarded.iter().map(zeros))
                .collect::<candle_core::Result<_>>()?)
        };
        graph::attach("input", &operands.map(Some).collect::<Vec<_>>(), (value, x.dims()), backward)
    }
}
