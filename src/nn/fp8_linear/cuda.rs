//! A converted layer on a CUDA device.

use std::sync::Arc;

use candle_core::{DType, Tensor};

use crate::array::Array;
use crate::error::Result;
use crate::fp8::Format;
use crate::host::{self, converted};
use crate::kernels::blocks::Encoding;
use crate::kernels::cuda::{Cast, DeviceCodes, Gemm, column_sums};
use crate::param::carrier;
use crate::param::graph::{self, Backward};
use crate::param::{Fp8Mode, Measured, Operand, Route, Slot, Weight};

/// The codes of `tensor` and of its transpose, each if wanted. cuBLASLt transposes no FP8 itself.
fn cast(
    slot: &Slot,
    tensor: &Tensor,
    operand: Operand,
    [plain, transposed]: [bool; 2],
) -> Result<[Option<DeviceCodes>; 2]> {
    let format =
        if matches!(operand, Operand::OutputGradient) { Format::E5M2 } else { Format::E4M3 };
    let health = slot.is_wanted(|wants| wants.health);
    let result = Cast { format, plain, transposed, health }.of(tensor)?;
    if let Some(counts) = result.health {
        slot.record(operand, Measured::OnDevice { counts, len: tensor.elem_count() });
    }
    Ok([result.plain, result.transposed])
}

pub(super) fn forward(
    slot: &Arc<Slot>,
    Fp8Mode { isa, exact }: Fp8Mode,
    route: Route,
    x: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    if x.dtype() == DType::F64 {
        let y = forward(slot, Fp8Mode { isa, exact }, route, &x.to_dtype(DType::F32)?, bias)?;
        return Ok(y.to_dtype(DType::F64)?);
    }
    let (gemm, dtype, tracked) = (Gemm::on(x.device(), exact)?, x.dtype(), graph::tracks(x));
    let carrier = route.operand().cloned();
    let [input, input_t] = cast(slot, x, Operand::Input, [true, carrier.is_some()])?;
    // A layer that is applied many times keeps a few casts, and makes the others again in backward.
    let token =
        (tracked && Arc::strong_count(&slot.kept_casts) <= 2).then(|| slot.kept_casts.clone());
    let stored = slot.weight();
    let [weight, weight_t] = match &stored {
        Weight::Tensor(master) => cast(slot, master, Operand::Weight, [true, token.is_some()])?,
        // Keeping its transpose until backward would double a weight that exists only in FP8.
        Weight::Fp8(codes) => [Some(codes.clone().cuda()?), None],
    };
    let (Some(input), Some(weight)) = (input, weight) else {
        unreachable!("both plain casts were asked for");
    };
    let y = gemm.multiply([&input, &weight], bias, dtype)?;
    let dims = [&x.dims()[..x.rank() - 1], &slot.shape.dims()[..1]].concat();

    let (slot, x_dims) = (slot.clone(), x.dims().to_vec());
    let bias_dtype = bias.filter(|bias| graph::tracks(bias)).map(Tensor::dtype);
    let backward = move |Backward { dy, .. }: Backward| {
        let mut gradients = vec![None, None, None];
        let [codes, codes_t] =
            cast(&slot, dy, Operand::OutputGradient, [tracked, carrier.is_some()])?;
        let weight_t = match &stored {
            _ if !tracked => None,
            Weight::Fp8(codes) => Some(codes.clone().cuda()?.transposed()?),
            Weight::Tensor(_) if token.is_some() => weight_t.clone(),
            Weight::Tensor(master) => {
                cast(&slot, master, Operand::Weight, [false, true])?[1].take()
            }
        };
        if let (Some(dy), Some(weight_t)) = (&codes, &weight_t) {
            gradients[0] =
                Some(host::untracked(gemm.multiply([dy, weight_t], None, dtype)?, &x_dims));
        }
        if let (Some(dy_t), Some(input_t), Some(carrier)) = (codes_t, input_t.clone(), &carrier) {
            let shape = slot.shape.clone();
            let product = move || {
                let values = gemm.multiply([&dy_t, &input_t], None, DType::F32)?;
                Array::encoded(isa, &host::untracked(values, shape.dims()), Encoding::ScaledE4m3)
            };
            let bytes = dy.elem_count() + x_dims.iter().product::<usize>();
            gradients[1] =
                Some(carrier::send_product((carrier, &slot), bytes, || Ok(None), product)?);
        }
        if let Some(dtype) = bias_dtype {
            gradients[2] = Some(converted(&column_sums(dy)?, dtype)?);
        }
        Ok(gradients)
    };
    graph::attach("fp8-linear", &[Some(x), route.operand(), bias], (y, &dims), backward)
}

/// Off the CPU, an old copy of a weight cannot be refused without making the host wait. Its gradient
/// becomes NaN instead, so that the step is skipped and reported.
pub(super) fn nan_where_stale(dy: &Tensor, used: &Tensor, current: &Tensor) -> Result<Tensor> {
    if dy.device().is_cpu() || dy.elem_count() == 0 {
        return Ok(dy.clone());
    }
    let nan = Tensor::new(f32::NAN, dy.device())?.to_dtype(dy.dtype())?.broadcast_as(dy.shape())?;
    Ok(used.detach().eq(current)?.where_cond(&dy.detach(), &nan)?)
}
