//! A stand-in for `candle_nn` in which everything can be trained.
//!
//! `use msamp::nn as candle_nn;` is all that a model file needs. Whatever is not listed here is
//! candle's own. One signature differs: [`Linear::weight`] returns an owned tensor.

pub mod activation;
pub mod attention;
pub mod batch_norm;
mod builders;
pub mod conv;
mod derived;
pub mod embedding;
mod fp8_linear;
pub mod group_norm;
pub mod kv_cache;
pub mod layer_norm;
pub mod linear;
mod lora;
pub mod loss;
mod modes;
pub mod moe;
pub mod ops;
mod precision;
mod recompute;
pub mod rnn;
pub mod rotary_emb;
mod twin;
mod wrap;

pub use activation::{PReLU, prelu};
pub use attention::cpu_flash::standard as cpu_flash_attention;
pub use attention::varlen as varlen_attention;
pub use batch_norm::{BatchNorm, batch_norm};
pub use builders::{seeded_var_builder, streaming_var_builder};
pub use candle_nn::*;
pub use conv::{
    Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, conv_transpose1d, conv_transpose1d_no_bias,
    conv_transpose2d, conv_transpose2d_no_bias, conv1d, conv1d_no_bias, conv2d, conv2d_no_bias,
};
pub use embedding::{Embedding, embedding};
pub use fp8_linear::Fp8Linear;
pub use group_norm::{GroupNorm, group_norm};
pub use layer_norm::{LayerNorm, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};
pub use linear::{Linear, linear, linear_b, linear_no_bias};
pub use lora::LoraLinear;
pub use modes::{frozen_as_fp8, isolated, no_grad, seed_dropout};
pub use ops::Dropout;
pub use recompute::recompute;
pub use rnn::{GRU, LSTM, gru, lstm};

use candle_core::{DType, Device, Tensor};

use crate::kernels::pool::Pool;

/// Which kernels serve an op.
#[derive(PartialEq)]
enum Path {
    Cpu,
    Cuda,
    /// candle's differentiable ops.
    Composed,
}

/// Our kernels compute in f32, so F64 is left to candle, as are empty tensors, other devices and
/// second derivatives.
fn path_of(operands: &[&Tensor]) -> Path {
    let device = operands[0].device();
    let served = operands.iter().all(|x| {
        x.device().same_device(device)
            && x.elem_count() > 0
            && matches!(x.dtype(), DType::F32 | DType::F16 | DType::BF16)
    });
    match served && crate::host::has_kernels(device) && !crate::context::second_order() {
        true if device.is_cpu() => Path::Cpu,
        true => Path::Cuda,
        false => Path::Composed,
    }
}

/// For an op that has only CPU kernels.
fn is_fusable(operands: &[&Tensor]) -> bool {
    path_of(operands) == Path::Cpu
}

/// Runs candle's own products or convolutions. On the CPU they wait on rayon while
/// they hold their operands' locks, so they get a [`Pool`] where no other task can come between.
fn apart<R: Send>(device: &Device, work: impl FnOnce() -> R + Send) -> R {
    if device.is_cpu() { Pool::Layers.run(work) } else { work() }
}

/// [`apart`] for matrix products of at most `size` multiplications each, which candle keeps on one
/// thread if they are small.
fn product_apart<R: Send>(device: &Device, size: usize, work: impl FnOnce() -> R + Send) -> R {
    if size < gemm::get_threading_threshold() { work() } else { apart(device, work) }
}

/// The dtype in which the composed fallbacks compute.
fn working_dtype(x: &Tensor) -> DType {
    if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 }
}

/// Fails unless `x` is a float tensor.
fn require_float(x: &Tensor) -> crate::Result<()> {
    crate::host::encoding(x.dtype()).map(drop)
}
