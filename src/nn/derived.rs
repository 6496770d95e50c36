//! Weights that were computed from variables, such as `W + BA` or a weight norm.
//!
//! Such a tensor keeps the values that it had. A layer that outlives a step would go on sending its
//! variables gradients, and never change.

use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::input_guard::InputGuard;
use crate::autograd::backward::with_deep_stack;
use crate::autograd::frozen::Cut;
use crate::autograd::graph;
use crate::autograd::modes;
use crate::backend::tensors;
use crate::error::Error;
use crate::param::carrier::Users;
use crate::param::{Runs, Slot};

/// The most variables that are watched behind one weight.
const VARIABLES: usize = 32;

/// What a layer knows of the variables behind it.
#[derive(Clone, Debug, Default)]
pub(super) struct Sources {
    /// Those of its derived weights, each with a sample of its values at the time.
    watched: Arc<[(Tensor, Tensor)]>,
    /// At its input and at its output.
    cuts: Arc<[Cut; 2]>,
    inputs: Arc<InputGuard>,
    /// For each of its own variables and constants.
    runs: Arc<[Arc<Runs>]>,
}

impl Sources {
    pub fn of<'a>(weights: impl IntoIterator<Item = &'a Tensor>) -> Self {
        let (mut watched, mut runs) = (Vec::new(), Vec::new());
        for weight in weights {
            if weight.is_variable() || !weight.track_op() {
                runs.push(Runs::join(Slot::id_of(weight)));
                continue;
            }
            let nodes = with_deep_stack(|| weight.sorted_nodes());
            let carried: Vec<_> =
                nodes.iter().filter_map(|node| Users::of(node)).flat_map(|own| own.slots).collect();
            // A view follows its variable, and `Linear::weight` checks its own copies.
            let is_source = |node: &&Tensor| {
                node.is_variable()
                    && node.elem_count() > 0
                    && !graph::is_carrier(node)
                    && !carried.contains(&Slot::id_of(node))
                    && tensors::storage_address(node) != tensors::storage_address(weight)
            };
            // A device that fails here fails the forward too, which can say so.
            let sampled =
                |variable: &Tensor| Some((variable.clone(), tensors::sample(variable).ok()?));
            watched.extend(nodes.into_iter().filter(is_source).take(VARIABLES).filter_map(sampled));
        }
        Self { watched: watched.into(), runs: runs.into(), ..Self::default() }
    }

    /// Always false in evaluation mode, where nothing needs to know, and in a gradient check, which
    /// moves the variables itself.
    pub fn have_changed(&self) -> Result<bool> {
        if modes::current().checking {
            return Ok(false);
        }
        for (variable, before) in
            self.watched.iter().filter(|(variable, _)| graph::tracks(variable))
        {
            // NaN is no change: it gets a step skipped instead.
            let changed = (tensors::sample(variable)? - before)?.abs()?.gt(0.0)?;
            if changed.max_all()?.to_scalar::<u8>()? > 0 {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The layer's input, without a graph in which all is frozen, and with its [`InputGuard`].
    pub fn enter(&self, x: &Tensor) -> Result<Tensor> {
        Ok(self.inputs.apply(self.cuts[0].apply(x))?)
    }

    /// Notes that the layer has given `output`.
    pub fn count_run(&self, output: &Tensor) {
        if output.track_op() && output.elem_count() > 0 {
            self.runs.iter().for_each(|runs| runs.count());
        }
    }

    /// `forward(x)` for a layer: [guarded](Self::guard), and without a graph in which all is frozen.
    pub fn run(
        &self,
        layer: &'static str,
        x: &Tensor,
        forward: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        self.run_with(layer, x, false, forward)
    }

    /// [`Self::run`]. With `is_one_node`, `x` is an operand of a node of ours, which guards a variable itself.
    pub fn run_with(
        &self,
        layer: &'static str,
        x: &Tensor,
        is_one_node: bool,
        forward: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let x = if is_one_node && x.is_variable() { self.cuts[0].apply(x) } else { self.enter(x)? };
        let y = forward(&x)?;
        self.guard(layer, if x.track_op() { y } else { self.cuts[1].apply(&y) })
    }

    /// The layer's `output`, whose backward fails if a source has changed.
    pub fn guard(&self, layer: &'static str, output: Tensor) -> Result<Tensor> {
        self.count_run(&output);
        if self.have_changed()? { refuse_stale(layer, output) } else { Ok(output) }
    }
}

pub(super) fn refuse_stale(layer: &'static str, output: Tensor) -> Result<Tensor> {
    graph::fail_in_backward(layer, &[&output], output.clone(), move || Error::DerivedWeight {
        layer,
    })
}
