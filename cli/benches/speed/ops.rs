//! Each op of ours against candle's way to the same thing.

use anyhow::Result;
use candle_core::{D, DType, Device, Tensor};
use candle_nn::{ops as plain, rotary_emb as plain_rope};
use msamp::nn::attention::ScaledDotProduct;
use msamp::nn::{Activation, loss, ops, rotary_emb};
use serde_json::{Value, json};

use crate::layers::{random, seeded};
use crate::median_seconds;

type Op<'a> = &'a dyn Fn() -> candle_core::Result<Tensor>;

/// The shapes are those of SmolLM2-135M at 4 x 128 tokens.
pub fn run() -> Result<Value> {
    let var = |dims: &[usize]| random(dims, 1.0);
    let (hidden, weight, bias) = (var(&[512, 576])?, var(&[576])?, var(&[576])?);
    let (scores, tokens_first) = (var(&[4, 9, 128, 128])?, var(&[4, 128, 9, 64])?);
    let (q, k, v) = (var(&[4, 9, 128, 64])?, var(&[4, 3, 128, 64])?, var(&[4, 3, 128, 64])?);
    let (cos, sin) = (var(&[128, 32])?.detach(), var(&[128, 32])?.detach());
    let (gate, up, joined) = (var(&[512, 1536])?, var(&[512, 1536])?, var(&[512, 3072])?);
    let (logits, targets) = (var(&[512, 49152])?, Tensor::arange(0u32, 512, &Device::Cpu)?);
    let mask = Tensor::tril2(128, DType::F32, &Device::Cpu)?.log()?;
    let composed_attention = || {
        let repeated = |x: &Tensor| Tensor::cat(&[x, x, x], 2)?.reshape((4, 9, 128, 64));
        let scores = (q.matmul(&repeated(&k)?.t()?)? / 8.0)?.broadcast_add(&mask)?;
        plain::softmax(&scores, D::Minus1)?.matmul(&repeated(&v)?)
    };
    let pairs: [(&str, Op, Op); 11] = [
        ("softmax_last_dim", &|| ops::softmax_last_dim(&scores), &|| {
            plain::softmax(&scores, D::Minus1)
        }),
        ("rms_norm", &|| ops::rms_norm(&hidden, &weight, 1e-5), &|| {
            plain::rms_norm_slow(&hidden, &weight, 1e-5)
        }),
        ("layer_norm", &|| ops::layer_norm(&hidden, &weight, &bias, 1e-5), &|| {
            plain::layer_norm_slow(&hidden, &weight, &bias, 1e-5)
        }),
        ("rope", &|| rotary_emb::rope(&q, &cos, &sin), &|| plain_rope::rope_slow(&q, &cos, &sin)),
        ("rope_i", &|| rotary_emb::rope_i(&q, &cos, &sin), &|| {
            plain_rope::rope_i_slow(&q, &cos, &sin)
        }),
        ("rope_thd", &|| rotary_emb::rope_thd(&tokens_first, &cos, &sin), &|| {
            plain_rope::rope_slow(&tokens_first.transpose(1, 2)?, &cos, &sin)?.transpose(1, 2)
        }),
        (
            "attention",
            &|| ScaledDotProduct::new().causal(true).forward(&q, &k, &v),
            &composed_attention,
        ),
        ("silu_mul", &|| ops::silu_mul(&gate, &up), &|| gate.silu()?.mul(&up)),
        ("swiglu", &|| ops::swiglu(&joined), &|| plain::swiglu(&joined)),
        ("dropout", &|| ops::dropout(&hidden, 0.1), &|| plain::dropout(&hidden, 0.1)),
        ("cross_entropy", &|| loss::cross_entropy(&logits, &targets), &|| {
            candle_nn::loss::cross_entropy(&logits, &targets)
        }),
    ];
    time_pairs(&pairs)
}

/// On what an early layer of a convolutional network sees, and for the activations the MLP above.
pub fn stand_ins() -> Result<Value> {
    let (image, small) = (random(&[8, 64, 56, 56], 1.0)?, random(&[8, 64, 28, 28], 1.0)?);
    let (x, source) = (random(&[512, 1536], 1.0)?, random(&[512, 1536], 1.0)?);
    let index = source.arg_sort_last_dim(true)?;
    let pairs: [(&str, Op, Op); 11] = [
        ("max_pool2d", &|| ops::max_pool2d(&image, 2, 2), &|| image.max_pool2d(2)),
        ("avg_pool2d", &|| ops::avg_pool2d(&image, 2, 2), &|| image.avg_pool2d(2)),
        ("upsample_nearest2d", &|| ops::upsample_nearest2d(&small, 56, 56), &|| {
            small.upsample_nearest2d(56, 56)
        }),
        ("scatter", &|| ops::scatter(&x, &index, &source, 1), &|| x.scatter(&index, &source, 1)),
        ("scatter_add", &|| ops::scatter_add(&x, &index, &source, 1), &|| {
            x.scatter_add(&index, &source, 1)
        }),
        ("max", &|| ops::max(&x, 1), &|| x.max(1)),
        ("relu", &|| ops::activate(&x, Activation::Relu), &|| x.relu()),
        ("gelu", &|| ops::activate(&x, Activation::Gelu), &|| x.gelu_erf()),
        ("silu", &|| ops::silu(&x), &|| x.silu()),
        ("sigmoid", &|| ops::sigmoid(&x), &|| plain::sigmoid(&x)),
        ("mish", &|| ops::mish(&x), &|| plain::mish(&x)),
    ];
    time_pairs(&pairs)
}

fn time_pairs(pairs: &[(&str, Op, Op)]) -> Result<Value> {
    let mut figures = json!({});
    for &(name, fused, composed) in pairs {
        let dy = random(fused()?.dims(), 1.0)?;
        let runs = if name == "cross_entropy" { 3 } else { 21 };
        for (kind, op) in [("fused", fused), ("composed", composed)] {
            figures[format!("{name} {kind}")] = json!(
                1e3 * median_seconds(runs, || Ok(seeded(&op()?, &dy)?.backward().map(drop)?))?
            );
        }
    }
    Ok(figures)
}
