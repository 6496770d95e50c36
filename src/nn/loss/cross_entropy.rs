use candle_core::{DType, Result, Tensor};

use crate::kernels::cuda::softmax::CrossEntropy;
use crate::kernels::memory;
use crate::kernels::simd::Isa;
use crate::kernels::softmax as kernel;
use crate::nn::precision::in_f32;
use crate::nn::{Path, ops, path_of, require_float, working_dtype};
use crate::param::graph::{self, Backward};
use crate::{Error, host};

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

pub(super) fn check_layout(target: &Tensor, dims: &[usize]) -> crate::Result<()> {
    if !target.dtype().is_int() || target.dims() != dims {
        let expected = format!("integers of shape {dims:?}");
        return Err(Error::invalid("the target", format!("{target:?}"), expected));
    }
    Ok(())
}

/// Checked class indexes.
pub(super) struct Targets {
    pub classes: Vec<Option<usize>>,
    /// What the sum of the losses is divided by.
    pub divisor: f64,
}

impl Targets {
    pub fn read(
        target: &Tensor,
        dims: &[usize],
        count: usize,
        ignored: Option<i64>,
    ) -> crate::Result<Self> {
        check_layout(target, dims)?;
        let indexes = host::converted(target, DType::I64)?.flatten_all()?.to_vec1::<i64>()?;
        let check = |index: i64| match usize::try_from(index) {
            _ if Some(index) == ignored => Ok(None),
            Ok(class) if class < count => Ok(Some(class)),
            _ => Err(Error::invalid("a target", index, format!("in 0..{count}"))),
        };
        let classes = indexes.into_iter().map(check).collect::<crate::Result<Vec<_>>>()?;
        let divisor = classes.iter().flatten().count().max(1) as f64;
        Ok(Self { classes, divisor })
    }
}

/// The loss in `dtype`.
pub(super) fn of_logits(
    logits: &Tensor,
    target: &Tensor,
    ignored: Option<i64>,
    dtype: DType,
) -> Result<Tensor> {
    require_float(logits)?;
    let ((rows, classes), path) = (logits.dims2()?, path_of(&[logits]));
    if path == Path::Cuda {
        check_layout(target, &[rows])?;
        if target.device().is_cpu() {
            Targets::read(target, &[rows], classes, ignored)?;
        }
        let (loss, saved) = CrossEntropy::forward(logits, target, ignored)?;
        let value = host::copied_storage(&loss.to_dtype(dtype)?)?;
        let backward = move |Backward { dy, .. }: Backward| Ok(vec![Some(saved.backward(dy)?)]);
        return Ok(graph::attach("cross-entropy", &[Some(logits)], (value, &[]), backward)?);
    }
    let targets = Targets::read(target, &[rows], classes, ignored)?;
    if path == Path::Composed {
        return composed(logits, &targets)?.to_dtype(dtype).map(graph::finish);
    }
    let isa = Isa::selected()?;
    let sum = host::with_f32([logits], |[x]| kernel::cross_entropy(isa, x, &targets.classes))?;
    let value = host::storage(vec![(sum / targets.divisor) as f32], dtype);
    let x = logits.detach();
    let backward = move |Backward { dy, .. }: Backward| {
        let mut dx = memory::zeroed(x.elem_count());
        host::with_f32([&x, dy], |[x, dy]| {
            let factor = dy[0] / targets.divisor as f32;
            kernel::cross_entropy_gradient(isa, Some(x), &mut dx, &targets.classes, factor);
        })?;
        Ok(vec![Some(host::tensor_like(dx, &x))])
    };
    Ok(graph::attach("cross-entropy", &[Some(logits)], (value, &[]), backward)?)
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
    mean_negated(&ops::log_softmax(&x, 1)?, &Tensor::new(classes, device)?)
}

/// The mean of `-scores[row, classes[row]]`. candle's `gather` has no second derivative.
fn mean_negated(scores: &Tensor, classes: &Tensor) -> Result<Tensor> {
    let (rows, width) = scores.dims2()?;
    let starts = Tensor::arange_step(0, (rows * width) as i64, width as i64, scores.device())?;
    scores.flatten_all()?.index_select(&(starts + classes)?, 0)?.mean_all()?.neg()
}
