//! Refuses a graph in which one of four methods of `Tensor` gives a wrong gradient: `max_pool2d`,
//! `avg_pool2d`, `upsample_nearest` and `unfold`.
//!
//! candle hides a node's op. So a node is suspected for its shape and values, and is then measured: what
//! a gradient at its output gives the variables must be what the right gradient at its input gives them.
//! Each model is audited once, in its first backward pass.

mod suspects;
mod uses;

use std::cell::Cell;
use std::collections::HashSet;
use std::sync::{LazyLock, Mutex};

use candle_core::{Tensor, TensorId};
use suspects::Suspect;

use super::backward::with_deep_stack;
use super::modes;
use super::{frozen, graph, shortcut};
use crate::backend::tensors;
use crate::error::{Error, Result};
use crate::sync::{self, lock};

/// The [weights](weight_id) of the graphs that have passed.
static PASSED: LazyLock<Mutex<HashSet<TensorId>>> = LazyLock::new(Mutex::default);

thread_local! {
    static IS_MEASURING: Cell<bool> = const { Cell::new(false) };
}

/// Whether the backward pass that is running is one of an audit's own.
pub(crate) fn is_measuring() -> bool {
    IS_MEASURING.get()
}

/// What stands for a weight in a graph: its variable or, with `true`, its mirror.
#[derive(Clone, Copy)]
pub(super) struct WeightId(TensorId, bool);

pub(super) fn weight_id(node: &Tensor) -> Option<WeightId> {
    let is_mirror = graph::is_mirror(node);
    (is_mirror || node.is_variable() && !graph::is_carrier(node))
        .then(|| WeightId(node.id(), is_mirror))
}

/// Whether one of `weights` trains, and is in no graph that has passed. An input that is a new variable
/// in each step does not count.
fn has_new_weight(weights: &[WeightId]) -> bool {
    let passed = lock(&PASSED);
    let mut new = weights.iter().filter(|weight| !passed.contains(&weight.0));
    new.any(|&WeightId(id, is_mirror)| {
        is_mirror || frozen::has_optimizer(id) && !frozen::is_frozen(id)
    })
}

fn weights_of(nodes: &[&Tensor]) -> Vec<WeightId> {
    nodes.iter().copied().filter_map(weight_id).collect()
}

/// Whether the graph of the sorted `nodes` is still to be audited.
pub(crate) fn is_due(nodes: &[&Tensor]) -> bool {
    let weights = weights_of(nodes);
    let is_unknown = || weights.iter().all(|weight| !lock(&PASSED).contains(&weight.0));
    !modes::current().checking && (has_new_weight(&weights) || is_unknown())
}

/// Audits the graph of the sorted `nodes`, if it is due.
pub(crate) fn once(nodes: &[&Tensor]) -> Result<()> {
    if is_due(nodes) { run(nodes) } else { Ok(()) }
}

/// A plain `loss.backward()` does not show its loss. So the first node of ours that it meets audits the
/// graph behind its `output`, if one of its own `weights` is new.
pub(super) fn once_behind(output: &Tensor, weights: &[WeightId]) -> Result<()> {
    if weights.is_empty() || shortcut::is_open_to(output) || !has_new_weight(weights) {
        return Ok(());
    }
    with_deep_stack(|| run(&output.sorted_nodes()))
}

/// Audits the graph of the sorted `nodes`.
pub(crate) fn run(nodes: &[&Tensor]) -> Result<()> {
    if is_measuring() {
        return Ok(());
    }
    let audit = || {
        suspects::for_each(nodes, |suspect| {
            if is_wrong(&suspect)?
                && (!suspect.overwrites || uses::is_overwritten(nodes, &suspect)?)
            {
                let dims = suspect.input.dims().to_vec();
                return Err(Error::WrongGradient { method: suspect.method, dims });
            }
            Ok(())
        })
    };
    modes::shielded(|| sync::with(&IS_MEASURING, true, || with_deep_stack(audit)))?;
    lock(&PASSED).extend(weights_of(nodes).iter().map(|weight| weight.0));
    Ok(())
}

fn is_wrong(suspect: &Suspect) -> Result<bool> {
    /// Above what FP8's rounding makes of nearly equal gradients, and below any of the faults.
    const MISMATCH: f64 = 0.1;
    let &Suspect { input, output, ref dy, ref dx, overwrites, .. } = suspect;
    let variables: Vec<_> =
        input.sorted_nodes().into_iter().filter(|node| weight_id(node).is_some()).collect();
    let gradients = |seeds: &[(&Tensor, &Tensor)]| -> Result<Vec<Vec<f32>>> {
        let grads = graph::seeded(seeds)?.backward()?;
        let entries = variables.iter().map(|variable| grads.get(variable));
        entries.map(|entry| entry.map_or(Ok(Vec::new()), tensors::sampled_values)).collect()
    };
    let right = gradients(&[(input, dx)])?;
    let found = match gradients(&[(output, dy), (input, dx)][..1 + usize::from(overwrites)]) {
        // Only the suspect's own rule is in this pass and not in the first.
        Err(Error::Candle(_)) => return Ok(true),
        found => found?,
    };
    let (mut error, mut size) = (0.0, 0.0);
    for (found, right) in
        found.iter().zip(&right).flat_map(|(found, right)| found.iter().zip(right))
    {
        error += f64::from(found - right).powi(2);
        size += f64::from(*right).powi(2);
    }
    let allowed = MISMATCH * MISMATCH * size;
    Ok(if suspect.is_of_fault { error < allowed } else { error > allowed })
}
