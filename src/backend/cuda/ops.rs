use candle_core::{DType, Tensor};

use super::norm::{DeviceNorm, column_sums};
use super::softmax::{self, CrossEntropy};
use super::{Cuda, dropout, rope};
use crate::backend::ops::offer;
use crate::backend::tensors::{converted, copied_storage, untracked};
use crate::backend::{Backward, NormCall, Offer, Ops, Rope, Targets};
use crate::fp8::NoiseKey;

impl Ops for Cuda {
    fn dropout(&self, x: &Tensor, drop_p: f32, key: NoiseKey) -> Offer {
        offer(dropout::masked(x, drop_p, key)?, move |Backward { dy, .. }| {
            Ok(vec![Some(untracked(dropout::masked(dy, drop_p, key)?, dy.dims()))])
        })
    }

    fn softmax(&self, x: &Tensor) -> Offer {
        offer(softmax::forward(x)?, |Backward { output, dy }| {
            Ok(vec![Some(softmax::backward(output, dy)?)])
        })
    }

    fn norm(&self, call: NormCall) -> Offer {
        let NormCall { x, weight, bias, eps, remove_mean, .. } = call;
        if call.dtype != x.dtype() {
            return Ok(None);
        }
        let (y, norm) = DeviceNorm::forward(x, weight, bias, eps, remove_mean)?;
        let weight_dtype = call.trains_weight.then(|| weight.dtype());
        let bias_dtype = bias.filter(|_| call.trains_bias).map(Tensor::dtype);
        offer(y, move |Backward { dy, .. }| {
            Ok(vec![
                Some(norm.input_gradient(dy)?),
                weight_dtype
                    .map(|dtype| converted(&norm.weight_gradient(dy)?, dtype))
                    .transpose()?,
                bias_dtype.map(|dtype| converted(&column_sums(dy)?, dtype)).transpose()?,
            ])
        })
    }

    fn rope(&self, rope: Rope, x: &Tensor, cos: &Tensor, sin: &Tensor) -> Offer {
        let (cos, sin) = (cos.clone(), sin.clone());
        offer(rope::rotate(rope, x, [&cos, &sin], 1.0)?, move |Backward { dy, .. }| {
            Ok(vec![Some(untracked(rope::rotate(rope, dy, [&cos, &sin], -1.0)?, dy.dims()))])
        })
    }

    fn cross_entropy(
        &self,
        logits: &Tensor,
        target: &Tensor,
        ignored: Option<i64>,
        dtype: DType,
    ) -> Offer {
        let (rows, classes) = logits.dims2()?;
        Targets::check_layout(target, &[rows])?;
        // Checking targets on the device would make the host wait.
        if target.device().is_cpu() {
            Targets::read(target, &[rows], classes, ignored)?;
        }
        let (loss, saved) = CrossEntropy::forward(logits, target, ignored)?;
        offer(copied_storage(&loss.to_dtype(dtype)?)?, move |Backward { dy, .. }| {
            Ok(vec![Some(saved.backward(dy)?)])
        })
    }
}
