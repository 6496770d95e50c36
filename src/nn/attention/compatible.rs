//! candle's attention functions, none of which has a backward. Each runs [`ScaledDotProduct`] when
//! a gradient is needed.

use candle_core::{DType, Result, Tensor, WithDType};
use candle_nn::attention::{self as theirs, AttnMask};
use num_traits::Float;

use super::ScaledDotProduct;
use crate::autograd::graph::{finish, refuse_backward, tracks};
use crate::backend::device::apart;

const ALIBI_ADVICE: &str = "pass the ALiBi terms to `ScaledDotProduct::bias` instead";

/// As [`candle_nn::ops::sdpa`], on every device: `mask` is added to the scores, and a
/// `softcapping` of 1 means none.
pub fn sdpa(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    scale: f32,
    softcapping: f32,
) -> Result<Tensor> {
    let mut attention = ScaledDotProduct::new().scale(scale.into()).causal(do_causal);
    attention.softcap = (softcapping != 1.0).then_some(softcapping.into());
    mask.into_iter().fold(attention, ScaledDotProduct::bias).forward(q, k, v)
}

/// As [`candle_nn::attention::flash_attn`]. With ALiBi, backward is an error.
pub fn flash_attn<T: WithDType + Float>(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    attn_mask: AttnMask,
    max_bias: Option<f32>,
    softcap: Option<f32>,
) -> Result<Tensor> {
    let mut inputs = vec![q, k, v];
    let mut attention = ScaledDotProduct::new().scale(softmax_scale.into()).tokens_first(true);
    attention.softcap = softcap.filter(|&cap| cap != 0.0).map(f64::from);
    match &attn_mask {
        AttnMask::None => {}
        AttnMask::Causal { kv_offset } => {
            attention = attention.causal(true);
            attention.first_query = Some(*kv_offset);
        }
        AttnMask::Mask(mask) => {
            attention = attention.bias(mask);
            inputs.push(mask);
        }
    }
    if max_bias.is_some_and(|bias| bias > 0.0) || !inputs.iter().any(|input| tracks(input)) {
        let y = apart(q.device(), || {
            theirs::flash_attn::<T>(q, k, v, softmax_scale, attn_mask.clone(), max_bias, softcap)
        })?;
        return refuse_backward("flash_attn with ALiBi", ALIBI_ADVICE, &inputs, y);
    }
    let y = attention.forward(q, k, v)?.transpose(1, 2)?.contiguous()?;
    // candle's kernels for one sequence return F32 whatever they are given.
    if q.dim(0)? == 1 { y.to_dtype(DType::F32) } else { Ok(y) }
}

/// [`flash_attn`] with an explicit mask, or none.
pub fn run_flash_attn_cpu<T: WithDType + Float>(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    softmax_scale: f32,
    max_bias: Option<f32>,
    softcap: Option<f32>,
) -> Result<Tensor> {
    let mask = mask.cloned().map_or(AttnMask::None, AttnMask::Mask);
    flash_attn::<T>(q, k, v, softmax_scale, mask, max_bias, softcap)
}

/// [`flash_attn`] with a causal mask.
pub fn run_causal_attn_cpu<T: WithDType + Float>(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    kv_offset: usize,
    max_bias: Option<f32>,
    softcap: Option<f32>,
) -> Result<Tensor> {
    flash_attn::<T>(q, k, v, softmax_scale, AttnMask::Causal { kv_offset }, max_bias, softcap)
}

macro_rules! varlen {
    ($name:ident) => {
        #[doc = concat!("As [`candle_nn::attention::", stringify!($name), "`]. With ALiBi, backward is an error.")]
        #[expect(clippy::too_many_arguments, reason = "the signature is candle's")]
        pub fn $name(
            q: &Tensor,
            k: &Tensor,
            v: &Tensor,
            alibi_slopes: Option<&Tensor>,
            seqlens_q: &Tensor,
            seqlens_k: &Tensor,
            max_seqlen_q: usize,
            max_seqlen_k: usize,
            softmax_scale: f32,
            causal: bool,
            window_left: Option<usize>,
            window_right: Option<usize>,
        ) -> Result<Tensor> {
            if alibi_slopes.is_none() && [q, k, v].into_iter().any(tracks) {
                let attention = ScaledDotProduct::new().scale(softmax_scale.into()).causal(causal);
                return each_sequence(attention, [q, k, v], [seqlens_q, seqlens_k], [window_left, window_right]);
            }
            let y = apart(q.device(), || theirs::$name(
                q, k, v, alibi_slopes, seqlens_q, seqlens_k, max_seqlen_q, max_seqlen_k,
                softmax_scale, causal, window_left, window_right,
            ))?;
            refuse_backward("packed attention with ALiBi", ALIBI_ADVICE, &[q, k, v], y)
        }
    };
}
varlen!(flash_attn_varlen_cpu);
varlen!(flash_attn_varlen_unfused);

/// Attention within each of the sequences that `[tokens, heads, width]` operands pack.
fn each_sequence(
    attention: ScaledDotProduct,
    [q, k, v]: [&Tensor; 3],
    lengths: [&Tensor; 2],
    [left, right]: [Option<usize>; 2],
) -> Result<Tensor> {
    let [queries, keys] = lengths.map(|lengths| lengths.to_dtype(DType::U32)?.to_vec1::<u32>());
    let (mut outputs, mut first_query, mut first_key) = (Vec::new(), 0, 0);
    for (queries, keys) in queries?.into_iter().zip(keys?) {
        let (queries, keys) = (queries as usize, keys as usize);
        let mut attention = attention.clone().tokens_first(true);
        if left.is_some() || right.is_some() {
            // As in candle, a window with no right edge ends at the query.
            let within = |index: usize| {
                let (position, key) = (index / keys + keys, index % keys + queries);
                position.saturating_sub(key) <= left.unwrap_or(usize::MAX)
                    && key.saturating_sub(position) <= right.unwrap_or(0)
            };
            let window = (0..queries * keys)
                .map(|index| if within(index) { 0.0 } else { f32::NEG_INFINITY });
            attention =
                attention.bias(&Tensor::from_iter(window, q.device())?.reshape((queries, keys))?);
        }
        let [k, v] = [k, v].map(|x| x.narrow(0, first_key, keys)?.unsqueeze(0));
        outputs.push(
            attention
                .forward(&q.narrow(0, first_query, queries)?.unsqueeze(0)?, &k?, &v?)?
                .squeeze(0)?,
        );
        (first_query, first_key) = (first_query + queries, first_key + keys);
    }
    Tensor::cat(&outputs, 0).map(finish)
}
