//! Running candle's backward pass.

use candle_core::Tensor;
use candle_core::backprop::GradStore;

use crate::autograd::modes;
use crate::autograd::{audit, shortcut};
use crate::backend::device;

/// Who gets the gradients of a pass.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reader {
    /// The program, which may make them part of a loss.
    Program,
    Optimizer,
    /// A caller that audits the graph itself, or reports wrong gradients.
    Unaudited,
}

/// `loss.backward()` for gradients that go straight to an optimizer.
pub(crate) fn first_order_backward(loss: &Tensor) -> candle_core::Result<GradStore> {
    run(loss, Reader::Optimizer)
}

/// `loss.backward()` on a stack that is large enough for any model, and with no dense copy of a packed
/// gradient. A model's first pass is [audited](audit).
pub(crate) fn run(loss: &Tensor, reader: Reader) -> candle_core::Result<GradStore> {
    // A rayon worker might take the mode into another task.
    let first_order = reader != Reader::Program && rayon::current_thread_index().is_none();
    let pass = || {
        let backward = || {
            let nodes = loss.sorted_nodes();
            if reader != Reader::Unaudited {
                audit::once(&nodes)?;
            }
            modes::with(
                |modes| modes.first_order = first_order,
                || shortcut::backward(loss, &nodes),
            )
        };
        modes::shielded(|| with_deep_stack(backward))
    };
    // candle's own rules wait on rayon while they hold the weights' locks. But a queue belongs to the
    // thread that made the graph.
    let is_queued = |node: &&Tensor| device::is_queued(node.device());
    if device::is_shared_worker() && !with_deep_stack(|| loss.sorted_nodes().iter().any(is_queued))
    {
        return device::apart(loss.device(), pass);
    }
    pass()
}

/// Runs `work` with room for candle's recursion over a deep graph. Untouched stack costs no memory,
/// but it does cost address space: where that is limited, this takes at most an eighth of the rest.
pub(crate) fn with_deep_stack<R>(work: impl FnOnce() -> R) -> R {
    const MIB: usize = 1 << 20;
    let mut size = if cfg!(target_pointer_width = "64") { 512 * MIB } else { 32 * MIB };
    let remaining = stacker::remaining_stack().unwrap_or(0);
    while size >= MIB && remaining < size / 2 {
        if device::can_map(8 * size) {
            return stacker::grow(size, work);
        }
        size /= 2;
    }
    work()
}
