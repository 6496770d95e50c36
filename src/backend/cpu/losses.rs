//! Cross-entropy, of logits and of a linear head.

use std::sync::Arc;

use bytemuck::cast_slice_mut;
use candle_core::{DType, Tensor};

use super::HostFactor;
use super::slices::{storage, tensor_like, to_f32, with_f32};
use crate::backend::ops::offer;
use crate::backend::tensors::untracked;
use crate::backend::{
    Arithmetic, Array, Backward, HeadCall, HeadGradients, HeadLoss, Held, LARGE_HEAD, Offer,
    Quantized, Targets, WeightGradient,
};
use crate::error::Result;
use crate::kernels::gemm::Gemm;
use crate::kernels::head::{self, Head};
use crate::kernels::simd::Isa;
use crate::kernels::{memory, softmax};

pub(super) fn cross_entropy(
    isa: Isa,
    logits: &Tensor,
    target: &Tensor,
    ignored: Option<i64>,
    dtype: DType,
) -> Offer {
    let (x, (rows, classes)) = (logits.detach(), logits.dims2()?);
    let targets = Targets::read(target, &[rows], classes, ignored)?;
    let sum = with_f32([&x], |[x]| softmax::cross_entropy(isa, x, &targets.classes))?;
    offer(storage(vec![(sum / targets.divisor) as f32], dtype), move |Backward { dy, .. }| {
        let mut dx = memory::zeroed(x.elem_count());
        with_f32([&x, dy], |[x, dy]| {
            let factor = dy[0] / targets.divisor as f32;
            softmax::cross_entropy_gradient(isa, Some(x), &mut dx, &targets.classes, factor);
        })?;
        Ok(vec![Some(tensor_like(dx, &x))])
    })
}

fn head_gemm(isa: Isa, arithmetic: Arithmetic, [classes, width]: [usize; 2]) -> Gemm {
    match arithmetic {
        Arithmetic::Int8 => Gemm::int8(isa),
        Arithmetic::Fastest if Gemm::int8_pays(isa) && classes * width >= LARGE_HEAD => {
            Gemm::int8(isa)
        }
        _ => Gemm::exact(isa),
    }
}

/// The gradients are computed now, and backward only scales them.
pub(super) fn head_loss(isa: Isa, call: HeadCall) -> Result<HeadLoss> {
    let (hidden, bias) = (call.hidden.detach(), call.bias.map(Tensor::detach));
    let factor =
        call.weight.quantized().and_then(Quantized::factor).or(call.weight.cast().cloned());
    let weight = match factor {
        Some(factor) => factor.0.cpu()?.clone(),
        None => HostFactor::unrounded(&call.weight.exact_values()?)?,
    };
    let dtype = call.weight.tensor().map_or(DType::F32, Tensor::dtype);
    let leading = &hidden.dims()[..hidden.rank() - 1];
    let targets = Targets::read(call.target, leading, weight.dims()[0], call.ignored)?;
    let shifts = call.bias.map(to_f32).transpose()?;
    let gemm = head_gemm(isa, call.arithmetic, weight.dims());
    let mut outcome = weight.with_matrix(|weight| {
        let head = Head { isa, gemm, weight, bias: shifts.as_deref() };
        with_f32([&hidden], |[x]| head.mean_loss(x, &targets.classes, call.wanted))
    })??;
    let (dense, packed) = match outcome.weight.take() {
        Some(head::WeightGradient::Dense(values)) => {
            (Some(untracked(storage(values, DType::F32), &weight.dims())), None)
        }
        Some(head::WeightGradient::Packed(own)) => (None, Some(Arc::new(Array(Held::Cpu(own))))),
        None => (None, None),
    };
    let value = storage(vec![outcome.loss], DType::F32);
    let backward = move |dy: &Tensor| {
        let factor = to_f32(dy)?[0];
        let scaled = |values: &Option<Vec<f32>>, like: Option<&Tensor>| {
            Some(tensor_like(values.as_ref()?.iter().map(|x| x * factor).collect(), like?))
        };
        let weight = match &packed {
            Some(packed) => Some(WeightGradient::Packed(scaled_array(packed, factor)?)),
            None => match &dense {
                Some(dense) => {
                    let scaled =
                        if factor == 1.0 { dense.clone() } else { (dense * f64::from(factor))? };
                    Some(WeightGradient::Dense(scaled.to_dtype(dtype)?))
                }
                None => None,
            },
        };
        let (hidden, bias) =
            (scaled(&outcome.input, Some(&hidden)), scaled(&outcome.bias, bias.as_ref()));
        Ok(HeadGradients { hidden, weight, bias })
    };
    Ok(HeadLoss { value, backward: Box::new(backward) })
}

fn scaled_array(array: &Arc<Array>, factor: f32) -> Result<Arc<Array>> {
    if factor == 1.0 {
        return Ok(array.clone());
    }
    let mut blocks = array.0.cpu()?.clone();
    let span = blocks.as_mut();
    let scaled = if span.encoding.is_scaled() { span.scales } else { cast_slice_mut(span.bytes) };
    scaled.iter_mut().for_each(|value| *value *= factor);
    Ok(Arc::new(Array(Held::Cpu(blocks))))
}
