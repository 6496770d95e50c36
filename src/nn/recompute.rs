use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::thread::{self, ThreadId};

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};

use crate::autograd::backward::{first_order_backward, with_deep_stack};
use crate::autograd::graph::{self, Backward};
use crate::autograd::modes::{
    self, CHECKING, FULL_PRECISION, GENERATOR, NO_GRAD, REPLAYING, WITHOUT_ADAPTERS,
};
use crate::backend::tensors;
use crate::error::Error;
use crate::param::carrier::{self, Carrier};
use crate::param::{WeakMap, early};
use crate::sync::{self, lock};

/// The blocks by their outputs.
static BLOCKS: LazyLock<Mutex<WeakMap<Block>>> = LazyLock::new(Mutex::default);
static FINISHED: AtomicU64 = AtomicU64::new(0);

/// A recomputed block, as the later ones that capture its output know it.
struct Block {
    /// How many blocks finished their first run before it.
    number: u64,
    /// For each thread on which a later block is in backward, the gradient that has reached this
    /// one. The later block passes it on, so that this one runs again only once.
    diverted: Mutex<HashMap<ThreadId, Option<Tensor>>>,
}

/// `block(x)`, keeping none of the block's activations: backward runs it again.
///
/// The gradients are those of a plain call, dropout included. `block` must give the same output
/// the second time; on the CPU, backward fails if it does not. It may capture other tensors that
/// need a gradient. Their graphs are then walked once for each block, but no block runs a third time.
///
/// Second derivatives need the activations, so under `CANDLE_GRAD_DO_NOT_DETACH` this is a plain call.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use msamp::nn::{self, Module};
/// # let varmap = nn::VarMap::new();
/// # let layer = nn::linear(2, 2, nn::VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu))?;
/// # let x = Tensor::ones((1, 2), DType::F32, &Device::Cpu)?;
/// let block = layer.clone();
/// let y = nn::recompute(&x, move |x| block.forward(x)?.tanh())?;
/// assert!(y.backward()?.get(&layer.weight()).is_some());
/// # Ok::<(), msamp::Error>(())
/// ```
pub fn recompute(
    x: &Tensor,
    block: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    if NO_GRAD.get() || modes::second_order() {
        return block(x);
    }
    let (generator, tracked) = (GENERATOR.get(), graph::tracks(x));
    let (saved, checking, is_precise) = (x.detach(), CHECKING.get(), FULL_PRECISION.get());
    let is_reference = WITHOUT_ADAPTERS.get();
    let run = move || -> Result<(Tensor, Tensor)> {
        let input = if tracked { Var::from_tensor(&saved)?.into_inner() } else { saved.clone() };
        let output = sync::with(&CHECKING, checking, || {
            sync::with(&FULL_PRECISION, is_precise, || {
                sync::with(&WITHOUT_ADAPTERS, is_reference, || block(&input))
            })
        })?;
        Ok((output, input))
    };
    let finished_before = FINISHED.load(Ordering::Relaxed);
    let (first_run, mut slots) = early::constant_reads(&run);
    let (output, input) = first_run?;
    let nodes = with_deep_stack(|| output.sorted_nodes());
    let (captured, earlier): (Vec<_>, Vec<_>) = {
        let blocks = lock(&BLOCKS);
        let found = nodes.iter().filter_map(|&node| Some((node, blocks.get(node.id())?)));
        found.filter(|(_, block)| block.number < finished_before).unzip()
    };
    let variables = nodes.into_iter().filter(|node| node.is_variable() && node.id() != input.id());
    let (carriers, leaves): (Vec<_>, Vec<_>) = variables.cloned().partition(graph::is_carrier);
    // The second run makes carriers of its own, and this one takes over all that they receive.
    slots.extend(carriers.iter().filter_map(carrier::slots_of).flatten());
    let carrier = (!slots.is_empty()).then(|| Carrier::new(x.device(), slots)).transpose()?;

    let mut operands = vec![Some(x), carrier.as_ref().map(|carrier| &carrier.tensor)];
    operands.extend(leaves.iter().chain(captured).map(Some));
    let number = FINISHED.fetch_add(1, Ordering::Relaxed);
    let identity = Arc::new(Block { number, diverted: Mutex::default() });
    let (carrier, leaves, own) = (carrier.clone(), leaves.clone(), identity.clone());
    let operand_count = operands.len();
    let backward = move |Backward { output, dy }: Backward| {
        if let Some(waiting) = lock(&own.diverted).get_mut(&thread::current().id()) {
            *waiting = Some(dy.clone());
            return Ok(vec![None; operand_count]);
        }
        let (again, input) = modes::isolated(generator, || sync::with(&REPLAYING, true, &run))?;
        if !tensors::same_values(output, &again)? {
            return Err(Error::RecomputeMismatch);
        }
        let (grads, diverted) = backward_up_to(&earlier, &seeded(&again, dy)?)?;
        let packed =
            carrier.as_ref().map(|carrier| carrier.forward(carrier::receive(&grads, |_| false)?));
        // A gradient that kept its graph would keep the block's activations too.
        let of = |leaf: &Tensor| grads.get(leaf).map(Tensor::detach);
        let mut gradients = vec![of(&input), packed.transpose()?];
        gradients.extend(leaves.iter().map(of).chain(diverted));
        Ok(gradients)
    };
    let value = (tensors::copied_storage(&output)?, output.dims());
    let result = graph::attach("recompute", &operands, value, backward)?;
    lock(&BLOCKS).insert(result.id(), &identity);
    Ok(result)
}

/// The gradients of `loss`, and those that reach the output of each of `blocks`, where they stop.
fn backward_up_to(
    blocks: &[Arc<Block>],
    loss: &Tensor,
) -> Result<(GradStore, Vec<Option<Tensor>>)> {
    /// Ends a diversion even on a panic. Inside another, it puts that one back.
    struct Diversion<'a>(&'a Block, Option<Option<Tensor>>);
    impl Drop for Diversion<'_> {
        fn drop(&mut self) {
            let (mut diverted, thread) = (lock(&self.0.diverted), thread::current().id());
            match self.1.take() {
                Some(outer) => diverted.insert(thread, outer),
                None => diverted.remove(&thread),
            };
        }
    }
    let thread = thread::current().id();
    let _diversions: Vec<_> = blocks
        .iter()
        .map(|block| Diversion(block, lock(&block.diverted).insert(thread, None)))
        .collect();
    // No weight may change until the whole block is done.
    let grads = early::with_taker(None, || first_order_backward(loss))?;
    let arrived = |block: &Arc<Block>| lock(&block.diverted).get_mut(&thread)?.take();
    Ok((grads, blocks.iter().map(arrived).collect()))
}

/// A scalar whose backward gives `output` the gradient `dy`.
fn seeded(output: &Tensor, dy: &Tensor) -> crate::Result<Tensor> {
    let (dy, value) = (dy.clone(), (tensors::unread_storage(1, dy.device())?, &[][..]));
    sync::with(&NO_GRAD, false, || {
        graph::attach("seed", &[Some(output)], value, move |_| Ok(vec![Some(dy.clone())]))
    })
}
