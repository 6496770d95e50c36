//! Puts a value that is already computed into candle's graph, with a closure as its backward.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::thread::ThreadId;

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, Device, Layout, MetalStorage, Shape,
    Storage, Tensor,
};

use crate::autograd::modes;
use crate::autograd::{audit, frozen, shortcut};
use crate::backend::{BackwardFn, Gradients, device, tensors};
use crate::error::{Error, Result};
use crate::sync::lock;

pub(crate) use crate::backend::Backward;

/// Whether a gradient could be asked for `tensor`.
pub(crate) fn tracks(tensor: &Tensor) -> bool {
    tensor.track_op()
        && !modes::current().no_grad
        && !(tensor.is_variable() && frozen::is_frozen(tensor.id()))
}

/// The result of candle's own ops, with its graph dropped in evaluation mode.
pub(crate) fn finish(output: Tensor) -> Tensor {
    if modes::current().no_grad { output.detach() } else { output }
}

/// A shape that no model uses marks a carrier: a tiny variable whose gradient owns packed ones.
/// candle allows at most eight dimensions.
pub(crate) const CARRIER_DIMS: [usize; 8] = [1, 1, 1, 1, 1, 1, 1, 3];

pub(crate) fn is_carrier(tensor: &Tensor) -> bool {
    tensor.dims() == CARRIER_DIMS
}

/// The shape of a mirror: the node through which a packed gradient also reaches a weight's own entry.
pub(crate) fn mirror_dims(device: &Device) -> [usize; 8] {
    let len = if device::is_queued(device) { device::fewest_values(device) } else { 1 };
    [1, 1, 1, 1, 1, 1, 3, len]
}

pub(crate) fn is_mirror(tensor: &Tensor) -> bool {
    matches!(tensor.dims(), [1, 1, 1, 1, 1, 1, 3, 0 | 1])
}

/// Whether the gradient of `carrier` may be on the host, where it costs its device no launch. The
/// backward pass that is running then takes it past candle.
pub(crate) fn is_served_by_host(carrier: &Tensor) -> bool {
    device::is_queued(carrier.device()) && shortcut::is_open_to(carrier)
}

/// A tensor of `value` that depends on `inputs`.
///
/// `backward` returns one entry for each of `inputs`, and may leave out those that [`tracks`]
/// denied at the time of this call. With no tracked input it is dropped at once. Its results have no
/// derivative of their own, so callers compose candle's ops instead under [`modes::second_order`].
pub(crate) fn attach(
    name: &'static str,
    inputs: &[Option<&Tensor>],
    value: (Storage, &[usize]),
    backward: impl Fn(Backward) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Tensor> {
    let tracked: Vec<bool> = inputs.iter().map(|input| input.is_some_and(tracks)).collect();
    let operands: Vec<&Tensor> = inputs
        .iter()
        .zip(&tracked)
        .filter_map(|(input, &tracked)| input.filter(|_| tracked))
        .collect();
    let weights: Vec<_> = operands.iter().copied().filter_map(audit::weight_id).collect();
    let backward = move |context: Backward| {
        audit::once_behind(context.output, &weights)?;
        let all = backward(context)?.into_iter().zip(&tracked);
        Ok(all.filter_map(|(gradient, &tracked)| tracked.then_some(gradient)).collect())
    };
    apply(name, &operands, value, Box::new(backward), true)
}

/// [`attach`] in place of an op of candle's whose gradient is a constant, which a later loss may use.
/// All `inputs` are tracked.
pub(crate) fn attach_unguarded(
    name: &'static str,
    inputs: &[&Tensor],
    value: (Storage, &[usize]),
    backward: BackwardFn,
) -> Result<Tensor> {
    apply(name, inputs, value, backward, false)
}

/// A scalar whose backward gives each tensor the gradient beside it.
pub(crate) fn seeded(pairs: &[(&Tensor, &Tensor)]) -> Result<Tensor> {
    let outputs: Vec<_> = pairs.iter().map(|&(output, _)| Some(output)).collect();
    let gradients: Gradients = pairs.iter().map(|&(_, dy)| Some(dy.clone())).collect();
    let value = (tensors::unread_storage(1, pairs[0].1.device())?, &[][..]);
    modes::with(
        |modes| modes.no_grad = false,
        || attach("seed", &outputs, value, move |_| Ok(gradients.clone())),
    )
}

/// A copy of `output` whose backward fails, for an op that would otherwise cut the graph.
pub(crate) fn refuse_backward(
    op: &'static str,
    advice: &'static str,
    inputs: &[&Tensor],
    output: Tensor,
) -> candle_core::Result<Tensor> {
    fail_in_backward(op, inputs, output, move || Error::NoBackward { op, advice })
}

/// A copy of `output` whose backward gives `error`.
pub(crate) fn fail_in_backward(
    name: &'static str,
    inputs: &[&Tensor],
    output: Tensor,
    error: impl Fn() -> Error + Send + Sync + 'static,
) -> candle_core::Result<Tensor> {
    if !inputs.iter().any(|input| tracks(input)) {
        return Ok(finish(output));
    }
    let inputs: Vec<_> = inputs.iter().copied().map(Some).collect();
    let value = (tensors::copied_storage(&output)?, output.dims());
    Ok(attach(name, &inputs, value, move |_| Err(error()))?)
}

fn apply(
    name: &'static str,
    operands: &[&Tensor],
    (value, dims): (Storage, &[usize]),
    backward: BackwardFn,
    is_guarded: bool,
) -> Result<Tensor> {
    // candle adds up the gradients of both.
    let largest = operands.iter().map(|x| x.elem_count()).fold(dims.iter().product(), usize::max);
    device::require_indexable(&value.device(), largest)?;
    let node = |value, backward| Node {
        name,
        value: Mutex::new(Some(value)),
        shape: dims.into(),
        backward,
        is_guarded,
    };
    Ok(match *operands {
        [] => tensors::untracked(value, dims),
        [a] => a.apply_op1(node(value, backward))?,
        [a, b] => a.apply_op2(b, node(value, backward))?,
        [a, b, c] => a.apply_op3(b, c, node(value, backward))?,
        // candle's ops take three operands at most. The rest hang on a link, whose backward runs
        // later on the same thread and hands out the gradients left for it.
        [a, b, ref rest @ ..] => {
            let left: Arc<Mutex<HashMap<ThreadId, Gradients>>> = Arc::default();
            let (taken, thread) = (left.clone(), || std::thread::current().id());
            let hand_out =
                move |_: Backward| Ok(lock(&taken).remove(&thread()).unwrap_or_default());
            let len = [device::fewest_values(a.device())];
            let nothing = (tensors::unread_storage(1, a.device())?, &len[..]);
            let link = apply(name, rest, nothing, Box::new(hand_out), is_guarded)?;
            let leave = move |context: Backward| {
                let mut gradients = backward(context)?;
                lock(&left).insert(thread(), gradients.split_off(2));
                Ok(gradients)
            };
            a.apply_op3(b, &link, node(value, Box::new(leave)))?
        }
    })
}

struct Node {
    name: &'static str,
    value: Mutex<Option<Storage>>,
    shape: Shape,
    backward: BackwardFn,
    /// Whether a loss that uses its gradients fails, instead of taking them for constants.
    is_guarded: bool,
}

impl Node {
    fn gradients<const N: usize>(
        &self,
        operands: [&Tensor; N],
        output: &Tensor,
        dy: &Tensor,
    ) -> candle_core::Result<[Option<Tensor>; N]> {
        let mut computed = (self.backward)(Backward { output, dy })?.into_iter();
        let mut gradients = [const { None }; N];
        for (gradient, operand) in gradients.iter_mut().zip(operands) {
            *gradient = match computed.next().flatten() {
                // candle panics when an inner node gets no gradient.
                None if !operand.is_variable() && operand.elem_count() == 0 => {
                    Some(operand.detach())
                }
                None if !operand.is_variable() => Some(operand.zeros_like()?),
                Some(computed)
                    if can_pass_candle(operand, &computed) && shortcut::is_open_to(output) =>
                {
                    shortcut::take(operand, computed)?;
                    None
                }
                Some(computed) if self.is_guarded && may_enter_a_loss(operand) => {
                    Some(without_derivative(operand, computed)?)
                }
                computed => computed,
            };
        }
        Ok(gradients)
    }
}

/// A gradient of another shape or dtype is left for candle to refuse.
fn can_pass_candle(operand: &Tensor, gradient: &Tensor) -> bool {
    if is_carrier(operand) {
        return is_served_by_host(operand);
    }
    let fits = gradient.shape() == operand.shape() && gradient.dtype() == operand.dtype();
    modes::current().first_order && operand.is_variable() && fits
}

/// candle detaches the gradients of inner nodes, unless it is asked for second derivatives.
fn may_enter_a_loss(operand: &Tensor) -> bool {
    let keeps_graph = operand.is_variable() || modes::second_order();
    keeps_graph && !modes::current().first_order && !is_carrier(operand) && !is_mirror(operand)
}

/// A loss that used `gradient` would take it for a constant. This makes its backward fail instead.
fn without_derivative(operand: &Tensor, gradient: Tensor) -> candle_core::Result<Tensor> {
    let advice = if modes::second_order() {
        "this op has only a first derivative, so `detach` the gradient before a loss uses it"
    } else {
        "for second derivatives, as in a gradient penalty, set CANDLE_GRAD_DO_NOT_DETACH=1; to use \
         it as a constant, `detach` it"
    };
    refuse_backward("a gradient from an earlier backward", advice, &[operand], gradient)
}

/// The forward methods of a custom op: each hands over the value that is waiting.
macro_rules! forwards {
    ($($operand:ident)+) => {
        fn name(&self) -> &'static str {
            self.name
        }
        forwards!(@ cpu_fwd, Cpu, CpuStorage, $($operand)+);
        forwards!(@ cuda_fwd, Cuda, CudaStorage, $($operand)+);
        forwards!(@ metal_fwd, Metal, MetalStorage, $($operand)+);
    };
    (@ $method:ident, $variant:ident, $storage:ty, $($operand:ident)+) => {
        fn $method(&self $(, $operand: &$storage, _: &Layout)+) -> candle_core::Result<($storage, Shape)> {
            match lock(&self.value).take() {
                Some(Storage::$variant(value)) => Ok((value, self.shape.clone())),
                _ => candle_core::bail!("the operands of {} are on different devices", self.name),
            }
        }
    };
}

impl CustomOp1 for Node {
    forwards!(_a);

    fn bwd(&self, a: &Tensor, y: &Tensor, dy: &Tensor) -> candle_core::Result<Option<Tensor>> {
        self.gradients([a], y, dy).map(|[gradient]| gradient)
    }
}

impl CustomOp2 for Node {
    forwards!(_a _b);

    fn bwd(
        &self,
        a: &Tensor,
        b: &Tensor,
        y: &Tensor,
        dy: &Tensor,
    ) -> candle_core::Result<(Option<Tensor>, Option<Tensor>)> {
        self.gradients([a, b], y, dy).map(Into::into)
    }
}

impl CustomOp3 for Node {
    forwards!(_a _b _c);

    fn bwd(
        &self,
        a: &Tensor,
        b: &Tensor,
        c: &Tensor,
        y: &Tensor,
        dy: &Tensor,
    ) -> candle_core::Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        self.gradients([a, b, c], y, dy).map(Into::into)
    }
}
