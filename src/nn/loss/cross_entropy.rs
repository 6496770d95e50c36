use candle_core::{DType, Result, Tensor};

use crate::autograd::graph;
use crate::backend::Targets;
use crate::nn::precision::in_f32;
use crate::nn::{attach_fused, ops, ops_for, require_float, working_dtype};

/// The mean cross-entropy of `[rows, classes]` logits against `[rows]` class indexes, fused.
///
/// A target out of range is an error. If the targets are on a GPU, it makes the loss NaN instead.
pub fn cross_entropy(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    of_logits(inp, target, None, inp.dtype())
}

/// Like [`cross_entropy`], over the rows whose target is not `ignore_index`. With no such row, the
/// loss and its gradient are zero.
pub fn cross_entropy_ignoring(inp: &Tensor, target: &Tensor, ignore_index: i64) -> Result<Tensor> {
    of_logits(inp, target, Some(ignore_index), inp.dtype())
}

/// The mean of `-inp[row, target[row]]`, for `[rows, classes]` log-probabilities.
pub fn nll(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    in_f32([inp], |[inp]| candle_nn::loss::nll(&inp.contiguous()?, &target.contiguous()?))
}

/// The loss in `dtype`.
pub(super) fn of_logits(
    logits: &Tensor,
    target: &Tensor,
    ignored: Option<i64>,
    dtype: DType,
) -> Result<Tensor> {
    require_float(logits)?;
    let (rows, classes) = logits.dims2()?;
    if let Some(op) = ops_for(&[logits])?.cross_entropy(logits, target, ignored, dtype)? {
        return attach_fused("cross-entropy", &[Some(logits)], &[], op);
    }
    let targets = Targets::read(target, &[rows], classes, ignored)?;
    composed(logits, &targets)?.to_dtype(dtype).map(graph::finish)
}

fn composed(logits: &Tensor, targets: &Targets) -> Result<Tensor> {
    let counted = targets.classes.iter().enumerate();
    let (rows, classes): (Vec<i64>, Vec<i64>) =
        counted.filter_map(|(row, &class)| Some((row as i64, class? as i64))).unzip();
    if rows.is_empty() {
        return logits.narrow(0, 0, 0)?.sum_all();
    }
    let device = logits.device();
    let x = logits
        .to_dtype(working_dtype(logits))?
        .contiguous()?
        .index_select(&Tensor::new(rows, device)?, 0)?;
    picked(&ops::log_softmax(&x, 1)?, &Tensor::new(classes, device)?)?.mean_all()?.neg()
}

/// `scores[row, classes[row]]` for each row. candle's `gather` has no second derivative.
pub(super) fn picked(scores: &Tensor, classes: &Tensor) -> Result<Tensor> {
    let (rows, width) = scores.dims2()?;
    let starts = Tensor::arange_step(0, (rows * width) as i64, width as i64, scores.device())?;
    scores.flatten_all()?.index_select(&(starts + classes)?, 0)
}
