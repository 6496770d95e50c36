//! candle's fused mixture-of-experts GEMMs, for CUDA inference. Backward through them is an error.

use candle_core::quantized::QTensor;
use candle_core::{DType, Result, Tensor};

use crate::autograd::graph::refuse_backward;

const ADVICE: &str = "build the experts from `nn::Linear` layers to train them";

/// As [`candle_nn::moe::moe_gemm`].
pub fn moe_gemm(
    input: &Tensor,
    weights: &Tensor,
    topk_weights: &Option<Tensor>,
    sorted_token_ids: &Tensor,
    experts_ids: &Tensor,
    topk: usize,
    is_prefill: bool,
) -> Result<Tensor> {
    let y = candle_nn::moe::moe_gemm(
        input,
        weights,
        topk_weights,
        sorted_token_ids,
        experts_ids,
        topk,
        is_prefill,
    )?;
    let inputs = [input, weights, topk_weights.as_ref().unwrap_or(input)];
    refuse_backward("moe_gemm", ADVICE, &inputs, y)
}

/// As [`candle_nn::moe::moe_gemm_gguf`].
#[expect(clippy::too_many_arguments, reason = "the signature is candle's")]
pub fn moe_gemm_gguf(
    input: &Tensor,
    weights: &QTensor,
    topk_weights: &Option<Tensor>,
    sorted_token_ids: &Tensor,
    experts_ids: &Tensor,
    topk: usize,
    is_prefill: bool,
    dtype: DType,
) -> Result<Tensor> {
    let y = candle_nn::moe::moe_gemm_gguf(
        input,
        weights,
        topk_weights,
        sorted_token_ids,
        experts_ids,
        topk,
        is_prefill,
        dtype,
    )?;
    refuse_backward("moe_gemm_gguf", ADVICE, &[input, topk_weights.as_ref().unwrap_or(input)], y)
}
