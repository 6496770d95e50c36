//! How far `token_log_probs` of a real model is from f32's, and how steady it is.

use anyhow::{Result, anyhow, ensure};
use candle_core::{DType, Device, Tensor};
use msamp::models::{Decoder, DecoderConfig, Lora};
use msamp::nn::{self, Optimizer};
use msamp::{Adapters, OptLevel};
use msamp_cli::hub::ModelFiles;
use msamp_cli::text;
use serde_json::{Value, json};

use crate::recipes::Args;

const ROWS: usize = 4;
const TOKENS: usize = 128;

fn log_probs(model: &Decoder, ids: &Tensor) -> Result<Tensor> {
    Ok(model.token_log_probs(&ids.narrow(1, 0, TOKENS - 1)?, &ids.narrow(1, 1, TOKENS - 1)?)?)
}

fn mean_change(found: &Tensor, expected: &Tensor) -> Result<f32> {
    Ok((found - expected)?.abs()?.mean_all()?.to_scalar()?)
}

/// The mean change of a token's value, in nats.
pub fn run(args: &Args) -> Result<Value> {
    let files = ModelFiles::open(&args.model)?;
    let config = DecoderConfig::from_json(&files.json("config.json")?.to_string())?;
    let encoding = files.tokenizer()?.encode(text::read(&args.text)?, false);
    let all = encoding.map_err(|error| anyhow!(error))?.get_ids().to_vec();
    ensure!(all.len() >= 2 * ROWS * TOKENS, "the text is too short");
    let batch = |first: usize| {
        Tensor::from_slice(&all[first..][..ROWS * TOKENS], (ROWS, TOKENS), &Device::Cpu)
    };
    let (ids, half) = (batch(0)?, TOKENS / 2);
    let other_ending =
        Tensor::cat(&[ids.narrow(1, 0, half)?, batch(ROWS * TOKENS)?.narrow(1, 0, half)?], 1)?;

    let varmap = nn::VarMap::new();
    let model =
        Decoder::new(&config, files.pretrained(&varmap)?.variables(DType::F32, &Device::Cpu))?;
    let exact = nn::no_grad(|| log_probs(&model, &ids))?;
    let _optimizer = msamp::initialize(&varmap, None, OptLevel::O2)?;
    let [own, other] = [&ids, &other_ending].map(|ids| nn::no_grad(|| log_probs(&model, ids)));
    let (own, start) = (own?, |all: &Tensor| all.narrow(1, 0, half - 1));

    let constants = files.pretrained(&nn::VarMap::new())?.constants(DType::F32, &Device::Cpu);
    let model = Decoder::new(&config, constants)?;
    let adapters =
        Adapters::attach(&model, Lora::new(8, 16.0).seed(0), |name| name != "lm_head.weight")?;
    let adamw = nn::AdamW::new_lr(adapters.varmap().all_vars(), 1e-6)?;
    let (_, mut optimizer) = msamp::initialize(adapters.varmap(), adamw, OptLevel::O2)?;
    let before = log_probs(&model, &ids)?;
    optimizer.backward_step(&before.mean_all()?.neg()?)?;
    Ok(json!({
        "against_f32": mean_change(&own, &exact)?,
        "with_other_later_tokens": mean_change(&start(&own)?, &start(&other?)?)?,
        "after_a_lora_step": mean_change(&nn::no_grad(|| log_probs(&model, &ids))?, &before)?,
    }))
}
