//! candle sums in the dtype of its operands, and a BF16 sum of ones stops at 256. These widen first.

use candle_core::{DType, Result, Tensor};

use crate::autograd::graph;

pub(super) fn is_16_bit(x: &Tensor) -> bool {
    matches!(x.dtype(), DType::F16 | DType::BF16)
}

/// `x` in F32 if it has 16 bits, with its graph.
pub(super) fn widened(x: &Tensor) -> Result<Tensor> {
    if is_16_bit(x) { x.to_dtype(DType::F32) } else { Ok(x.clone()) }
}

/// `op` of the widened operands, rounded once to the dtype of the first.
pub(super) fn in_f32<const N: usize>(
    operands: [&Tensor; N],
    op: impl FnOnce([&Tensor; N]) -> Result<Tensor>,
) -> Result<Tensor> {
    let wide = operands.into_iter().map(widened).collect::<Result<Vec<_>>>()?;
    let output = op(std::array::from_fn(|index| &wide[index]))?;
    output.to_dtype(operands[0].dtype()).map(graph::finish)
}

/// `y + bias`, broadcast. The bias's gradient is a sum over all that it is broadcast to.
pub(super) fn add_bias(y: Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    match bias {
        Some(bias) if graph::tracks(bias) => in_f32([&y, bias], |[y, bias]| y.broadcast_add(bias)),
        Some(bias) => y.broadcast_add(&bias.detach()).map(graph::finish),
        None => Ok(graph::finish(y)),
    }
}
