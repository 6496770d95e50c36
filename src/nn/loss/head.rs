use std::sync::Arc;

use candle_core::Tensor;

use super::cross_entropy::of_logits;
use crate::autograd::graph::{self, Backward};
use crate::backend::{Arithmetic, HeadCall, HeadLoss, Targets, Wanted, WeightGradient};
use crate::error::{Error, Result};
use crate::nn::{Linear, ops_for, rounded, working_dtype};
use crate::param::{Fp8Mode, Piece, Role, Route, Slot, carrier};

/// The mean cross-entropy of `head.forward(hidden)`, without ever holding all the logits, unless the
/// head has an [adapter](crate::Adapters).
///
/// `hidden` is `[.., width]` and `target` is `[..]`. Rows whose target is `ignore_index` are not
/// computed at all, unless the targets are on a GPU. The gradients are computed during this call, so
/// evaluate under [`no_grad`](crate::nn::no_grad).
///
/// No operand is cast to FP8, on any device. After `initialize`, a head of a million weights or more
/// multiplies in BF16 on a GPU, with F32 logits. On the CPU it multiplies in int8 where that is faster,
/// as any head does under [`Recipe::Int8`](crate::Recipe::Int8), and the logits of the target and the
/// likely classes are then summed again in f32. Its backward then takes an unbiased sample of the tiny
/// probabilities, unless the predictions are flat.
///
/// A head from [`weights_in_f16`](crate::nn::weights_in_f16), or under `step_in_backward`, never has a
/// whole low-bit gradient in f32: chunks of rows are summed in block-scaled F16.
///
/// The loss of a 16-bit `hidden` is F32.
pub fn linear_cross_entropy(
    head: &Linear,
    hidden: &Tensor,
    target: &Tensor,
    ignore_index: Option<i64>,
) -> candle_core::Result<Tensor> {
    let head = &head.in_use();
    let (classes, width) = head.slot.shape.dims2()?;
    let leading = match hidden.dims().split_last() {
        Some((&last, leading)) if last == width => leading,
        _ => {
            return Err(Error::shape(
                "the hidden state",
                hidden.dims(),
                format_args!("[.., {width}]"),
            )
            .into());
        }
    };
    let (route, bias) = (head.route()?, head.bias());
    let hidden = &head.sources.enter(hidden)?;
    if classes > 0 && head.adapter().is_none() && bias.is_none_or(|bias| bias.dims() == [classes]) {
        let wanted = Wanted {
            input: graph::tracks(hidden),
            weight: route.trains(),
            packed: matches!(route, Route::Carried(_)).then(|| carrier::encoding(&head.slot)),
            sums_in_f16: head.slot.is_built_narrow || head.slot.is_wanted(|wants| wants.early),
            bias: bias.is_some_and(graph::tracks),
        };
        let weight = rounded::weight_in_use(&head.slot, Role::Linear)?;
        let arithmetic = head.slot.rounding().map_or(Arithmetic::Exact, Fp8Mode::arithmetic);
        let call =
            HeadCall { hidden, weight, bias, target, ignored: ignore_index, wanted, arithmetic };
        if let Some(loss) = ops_for(&[hidden])?.head_loss(call)? {
            let loss = attach_loss(&head.slot, route, hidden, bias, loss)?;
            return head.sources.guard("Linear", loss);
        }
    }
    Targets::check_layout(target, leading)?;
    let logits = head.forward_along(route, &hidden.reshape((target.elem_count(), width))?)?;
    of_logits(&logits, &target.flatten_all()?, ignore_index, working_dtype(hidden))
}

fn attach_loss(
    slot: &Arc<Slot>,
    route: Route,
    hidden: &Tensor,
    bias: Option<&Tensor>,
    loss: HeadLoss,
) -> Result<Tensor> {
    let (slot, operands) = (slot.clone(), route.operands());
    let backward = move |Backward { dy, .. }: Backward| {
        let gradients = (loss.backward)(dy)?;
        let weight = match (gradients.weight, &route) {
            (Some(WeightGradient::Dense(gradient)), Route::Dense(weight)) => {
                vec![Some(gradient.to_dtype(weight.dtype())?)]
            }
            (Some(WeightGradient::Dense(gradient)), _) => vec![Some(gradient)],
            (Some(WeightGradient::Packed(array)), Route::Carried(carrier)) => {
                carrier.send(&slot, Piece::Packed(array))?
            }
            _ => vec![None; route.operands().len()],
        };
        Ok([vec![gradients.hidden], weight, vec![gradients.bias]].concat())
    };
    let inputs: Vec<_> =
        [Some(hidden)].into_iter().chain(operands.iter().map(Some)).chain([bias]).collect();
    graph::attach("linear-cross-entropy", &inputs, (loss.value, &[]), backward)
}
