//! A linear probe's step against a forward, on a vision transformer of DINOv2-small's size. Like the
//! stock models, it uses some variables outside any layer.

use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::{D, DType, Device, Module, Tensor};
use msamp::nn::{self, Init, Optimizer, VarBuilder};
use msamp::{Config, OptLevel};
use serde_json::{Value, json};

const WIDTH: usize = 384;
const HEADS: usize = 6;
const ROUNDS: usize = 9;

fn block(vb: VarBuilder) -> Result<nn::Func<'static>> {
    let norms = [
        nn::layer_norm(WIDTH, 1e-6, vb.pp("norm1"))?,
        nn::layer_norm(WIDTH, 1e-6, vb.pp("norm2"))?,
    ];
    let (qkv, mix) =
        (nn::linear(WIDTH, 3 * WIDTH, vb.pp("qkv"))?, nn::linear(WIDTH, WIDTH, vb.pp("mix"))?);
    let (up, down) =
        (nn::linear(WIDTH, 4 * WIDTH, vb.pp("up"))?, nn::linear(4 * WIDTH, WIDTH, vb.pp("down"))?);
    let gain = vb.get_with_hints(WIDTH, "gain", Init::Const(0.1))?;
    Ok(nn::func(move |x| {
        let (batch, tokens, _) = x.dims3()?;
        let all = x.apply(&norms[0])?.apply(&qkv)?.reshape((batch, tokens, 3 * HEADS, ()))?;
        let parts = all.transpose(1, 2)?.chunk(3, 1)?;
        let [q, k, v] = [0, 1, 2].map(|at| parts[at].contiguous());
        let weights = nn::ops::softmax(&(q?.matmul(&k?.t()?)? / 8.0)?, D::Minus1)?;
        let mixed = weights.matmul(&v?)?.transpose(1, 2)?.reshape(x.shape())?.apply(&mix)?;
        let x = (x + mixed.broadcast_mul(&gain)?)?;
        let hidden = nn::ops::activate(&x.apply(&norms[1])?.apply(&up)?, nn::Activation::Gelu)?;
        x + hidden.apply(&down)?.broadcast_mul(&gain)?
    }))
}

fn model(vb: VarBuilder) -> Result<nn::Func<'static>> {
    let patches = nn::conv2d(
        3,
        WIDTH,
        14,
        nn::Conv2dConfig { stride: 14, ..Default::default() },
        vb.pp("patches"),
    )?;
    let positions = vb.get_with_hints((256, WIDTH), "positions", Init::Const(0.1))?;
    let blocks =
        (0..12).map(|index| block(vb.pp("blocks").pp(index))).collect::<Result<Vec<_>>>()?;
    let head = nn::linear(WIDTH, 10, vb.pp("head"))?;
    Ok(nn::func(move |images| {
        let x =
            images.apply(&patches)?.flatten_from(2)?.transpose(1, 2)?.broadcast_add(&positions)?;
        blocks.iter().try_fold(x, |x, block| x.apply(block))?.mean(1)?.apply(&head)
    }))
}

/// For each way to train, the median over the rounds of a step's time over a `no_grad` forward's.
pub fn run() -> Result<Value> {
    let is_backbone = |name: &str| !name.starts_with("head.");
    let images = Tensor::randn(0f32, 1.0, (2, 3, 224, 224), &Device::Cpu)?;
    let (labels, mut figures) = (Tensor::new(&[3u32, 7], &Device::Cpu)?, json!({}));
    for way in ["config", "optimizer", "unfrozen"] {
        let varmap = nn::VarMap::new();
        let model = model(nn::seeded_var_builder(&varmap, 0, DType::F32, &Device::Cpu))?;
        let config = Config::new(OptLevel::O2);
        let config = if way == "config" { config.freeze(is_backbone) } else { config };
        let (_, mut optimizer) = msamp::initialize_with(&varmap, None, config)?;
        if way == "optimizer" {
            optimizer.freeze(is_backbone)?;
        }
        let loss = || nn::loss::cross_entropy(&model.forward(&images)?, &labels);
        let mut ratios = Vec::new();
        for _ in 0..=ROUNDS {
            let start = Instant::now();
            nn::no_grad(loss)?;
            let forward = start.elapsed();
            optimizer.backward_step(&loss()?)?;
            ratios.push((start.elapsed() - forward).div_duration_f64(forward));
        }
        ensure!(optimizer.skipped_steps() == 0, "a skipped step would make the timing too good");
        let ratios = &mut ratios[1..];
        ratios.sort_by(f64::total_cmp);
        figures[way] = json!(ratios[ROUNDS / 2]);
    }
    Ok(figures)
}
