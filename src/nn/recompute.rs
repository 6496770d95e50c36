use candle_core::{DType, Result, Tensor, Var};

use crate::context::{self, GENERATOR, NO_GRAD, REPLAYING};
use crate::param::carrier;
use crate::param::graph::{self, Backward};
use crate::{Error, host};

/// `block(x)`, keeping none of the block's activations: backward runs it again.
///
/// The gradients are those of a plain call, dropout included. `block` must give the same output
/// the second time; on the CPU, backward fails if it does not. It may capture other tensors that need a
/// gradient, but their graphs are then walked once for each block.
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
    if NO_GRAD.get() {
        return block(x);
    }
    let (generator, tracked) = (GENERATOR.get(), graph::tracks(x));
    let saved = x.detach();
    let run = move || -> Result<(Tensor, Tensor)> {
        let input = if tracked { Var::from_tensor(&saved)?.into_inner() } else { saved.clone() };
        Ok((block(&input)?, input))
    };
    let (output, input) = run()?;
    let nodes = graph::with_deep_stack(|| output.sorted_nodes());
    let variables = nodes.into_iter().filter(|node| node.is_variable() && node.id() != input.id());
    let (carriers, leaves): (Vec<_>, Vec<_>) = variables.cloned().partition(carrier::is_carrier);
    // The second run makes carriers of its own, and this one takes over all that they receive.
    let carrier = if carriers.is_empty() { None } else { Some(carrier::new(x.device())?) };

    let operands: Vec<_> =
        [Some(x), carrier.as_ref()].into_iter().chain(leaves.iter().map(Some)).collect();
    let (carrier, leaves) = (carrier.clone(), leaves.clone());
    let backward = move |Backward { output, dy }: Backward| {
        let replay =
            || context::with(&GENERATOR, generator, || context::with(&REPLAYING, true, &run));
        let (again, input) = context::with(&NO_GRAD, false, replay)?;
        if !host::same_values(output, &again)? {
            return Err(Error::RecomputeMismatch);
        }
        let grads = graph::backward(&seeded(&again, dy)?)?;
        let packed = carrier
            .as_ref()
            .map(|carrier| carrier::forward(carrier, carrier::receive(&grads, |_| false)?));
        // A gradient that kept its graph would keep the block's activations too.
        let of = |leaf: &Tensor| grads.get(leaf).map(Tensor::detach);
        Ok([of(&input), packed.transpose()?].into_iter().chain(leaves.iter().map(of)).collect())
    };
    Ok(graph::attach(
        "recompute",
        &operands,
        (host::copied_storage(&output)?, output.dims()),
        backward,
    )?)
}

/// A scalar whose backward gives `output` the gradient `dy`.
fn seeded(output: &Tensor, dy: &Tensor) -> crate::Result<Tensor> {
    let (dy, zero) = (dy.clone(), Tensor::zeros((), DType::F32, dy.device())?);
    let value = (host::copied_storage(&zero)?, &[][..]);
    context::with(&NO_GRAD, false, || {
        graph::attach("seed", &[Some(output)], value, move |_| Ok(vec![Some(dy.clone())]))
    })
}
