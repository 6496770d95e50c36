//! Takes variables' gradients past candle, which would add each to a fresh tensor of zeros.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, TensorId};

use crate::backend::tensors;
use crate::sync;

/// One backward pass.
struct Pass {
    /// Its graph. An op may run a pass of its own over another, and read that one's store.
    nodes: HashSet<TensorId>,
    taken: HashMap<TensorId, Tensor>,
}

thread_local! {
    static PASS: RefCell<Option<Pass>> = const { RefCell::new(None) };
}

/// `loss.backward()` over its `nodes`, with what [`take`] was given meanwhile put in its store.
pub(super) fn backward(loss: &Tensor, nodes: &[&Tensor]) -> Result<GradStore> {
    let nodes = nodes.iter().map(|node| node.id()).collect();
    let (grads, pass) =
        sync::with_owned(&PASS, Some(Pass { nodes, taken: HashMap::new() }), || loss.backward());
    let mut grads = grads?;
    for (id, gradient) in pass.into_iter().flat_map(|pass| pass.taken) {
        let sum = plus(grads.get_id(id), gradient)?;
        grads.insert_id(id, sum);
    }
    Ok(grads)
}

/// Whether [`backward`] is running over the graph of `node`, and not a plain `loss.backward()`.
pub(crate) fn is_open_to(node: &Tensor) -> bool {
    PASS.with_borrow(|pass| pass.as_ref().is_some_and(|pass| pass.nodes.contains(&node.id())))
}

/// Takes a gradient of `variable`, from a node that it [is open to](is_open_to).
pub(super) fn take(variable: &Tensor, gradient: Tensor) -> Result<()> {
    let earlier = PASS.with_borrow_mut(|pass| pass.as_mut()?.taken.remove(&variable.id()));
    let sum = plus(earlier.as_ref(), gradient)?;
    PASS.with_borrow_mut(|pass| {
        pass.as_mut().expect("it is open").taken.insert(variable.id(), sum)
    });
    Ok(())
}

fn plus(earlier: Option<&Tensor>, gradient: Tensor) -> Result<Tensor> {
    Ok(match earlier {
        Some(earlier) => tensors::sum(earlier, &gradient)?,
        None => gradient,
    })
}
