use std::sync::Arc;

use bytemuck::cast_slice_mut;
use candle_core::{Module, Tensor};

use super::cross_entropy::{Targets, check_layout, of_logits};
use crate::array::Array;
use crate::error::{Error, Result};
use crate::host;

use crate::kernels::cast::Elements;
use crate::kernels::gemm::Matrix;
use crate::kernels::head::{Head, Wanted, WeightGradient};
use crate::kernels::simd::Isa;
use crate::nn::{Linear, is_fusable, working_dtype};
use crate::param::carrier::{self, Term};
use crate::param::graph::{self, Backward};
use crate::param::{Route, Weight};

/// The mean cross-entropy of `head.forward(hidden)`, without ever holding all the logits.
///
/// `hidden` is `[.., width]` and `target` is `[..]`. Rows whose target is `ignore_index` are not
/// computed at all. The head multiplies in f32 even when it is converted, and the gradients are
/// computed during this call, so evaluate under [`no_grad`](crate::nn::no_grad).
///
/// The loss of a 16-bit `hidden` is F32. On a GPU this is `head.forward` and then the fused loss,
/// so the logits exist whole.
pub fn linear_cross_entropy(
    head: &Linear,
    hidden: &Tensor,
    target: &Tensor,
    ignore_index: Option<i64>,
) -> candle_core::Result<Tensor> {
    let (classes, width) = head.slot.shape.dims2()?;
    let leading = match hidden.dims().split_last() {
        Some((&last, leading)) if last == width => leading,
        _ => {
            let found = format!("{:?}", hidden.shape());
            return Err(Error::invalid(
                "the hidden state's shape",
                found,
                format!("[.., {width}]"),
            )
            .into());
        }
    };
    if is_fusable(&[hidden])
        && classes > 0
        && head.bias().is_none_or(|bias| bias.dims() == [classes])
    {
        let loss = fused(head, hidden, &Targets::read(target, leading, classes, ignore_index)?)?;
        return head.sources.guard("Linear", loss);
    }
    check_layout(target, leading)?;
    let logits = head.forward(&hidden.reshape((target.elem_count(), width))?)?;
    of_logits(&logits, &target.flatten_all()?, ignore_index, working_dtype(hidden))
}

fn fused(head: &Linear, hidden: &Tensor, targets: &Targets) -> Result<Tensor> {
    let (slot, bias) = (head.slot.clone(), head.bias());
    let (classes, width) = slot.shape.dims2()?;
    let route = slot.route(|wants| wants.packed)?;
    let wanted = Wanted {
        input: graph::tracks(hidden),
        weight: route.operand().is_some(),
        packed: matches!(route, Route::Carried(_)).then(carrier::encoding),
        bias: bias.is_some_and(graph::tracks),
    };
    let isa = Isa::selected()?;
    let shifts = bias.map(|bias| host::with_f32([bias], |[bias]| bias.to_vec())).transpose()?;
    let run = |weight: Elements| {
        let head =
            Head { isa, weight: Matrix::new(weight, classes, width), bias: shifts.as_deref() };
        host::with_f32([hidden], |[x]| head.mean_loss(x, &targets.classes, wanted))
    };
    let mut outcome = match slot.weight() {
        Weight::Fp8(codes) => run(codes.host()?.elements())?,
        Weight::Tensor(weight) => host::with_elements(&weight, run)??,
    };
    let value = host::storage(vec![outcome.loss], working_dtype(hidden));

    let (dense, packed) = match outcome.weight.take() {
        Some(WeightGradient::Dense(values)) => (Some(values), None),
        Some(WeightGradient::Packed(blocks)) => (None, Some(Arc::new(Array::Host(blocks)))),
        None => (None, None),
    };
    let operand = route.operand().cloned();
    let saved = (hidden.detach(), operand.clone(), bias.map(Tensor::detach));
    let backward = move |Backward { dy, .. }: Backward| {
        let factor = host::with_f32([dy], |[dy]| dy[0])?;
        let scaled = |values: &Vec<f32>, like: &Tensor| {
            host::tensor_like(values.iter().map(|x| x * factor).collect(), like)
        };
        let (hidden, operand, bias) = &saved;
        let weight = match (&dense, &packed, operand) {
            (Some(values), _, Some(weight)) => Some(scaled(values, weight)),
            (_, Some(packed), Some(carrier)) => {
                Some(carrier::send(carrier, &slot, Term::Packed(scaled_array(packed, factor)?))?)
            }
            _ => None,
        };
        let bias =
            outcome.bias.as_ref().zip(bias.as_ref()).map(|(values, bias)| scaled(values, bias));
        Ok(vec![outcome.input.as_ref().map(|values| scaled(values, hidden)), weight, bias])
    };
    graph::attach(
        "linear-cross-entropy",
        &[Some(hidden), operand.as_ref(), bias],
        (value, &[]),
        backward,
    )
}

fn scaled_array(array: &Arc<Array>, factor: f32) -> Result<Arc<Array>> {
    if factor == 1.0 {
        return Ok(array.clone());
    }
    let mut blocks = array.host()?.clone();
    let span = blocks.as_mut();
    let scaled = if span.encoding.is_scaled() { span.scales } else { cast_slice_mut(span.bytes) };
    scaled.iter_mut().for_each(|value| *value *= factor);
    Ok(Arc::new(Array::Host(blocks)))
}
