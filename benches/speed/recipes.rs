//! How far each recipe moves a real model's predictions.

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use candle_core::{D, DType, Device, Tensor};
use msamp::models::{Decoder, DecoderConfig};
use msamp::{Config, OptLevel, Recipe, nn};
use serde_json::{Value, json};

use crate::hub::ModelFiles;
use crate::text;

const ROWS: usize = 4;
const TOKENS: usize = 128;

#[derive(clap::Args)]
pub struct Args {
    /// A text file
    text: PathBuf,
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
}

/// The log-probabilities that the model gives the first half of the first row.
fn scores(model: &Decoder, ids: &[u32]) -> Result<Tensor> {
    let ids = Tensor::from_slice(ids, (ROWS, TOKENS), &Device::Cpu)?;
    let logits = nn::no_grad(|| model.logits(&ids))?.get(0)?.narrow(0, 0, TOKENS / 2 - 1)?;
    let next = ids.get(0)?.narrow(0, 1, TOKENS / 2 - 1)?.unsqueeze(1)?;
    Ok(nn::ops::log_softmax(&logits, D::Minus1)?.gather(&next, 1)?)
}

/// The mean change of a token's log-probability, in nats.
pub fn run(args: &Args) -> Result<Value> {
    const BATCHES: usize = 8;
    let files = ModelFiles::open(&args.model)?;
    let config = DecoderConfig::from_json(&files.json("config.json")?.to_string())?;
    let encoding = files.tokenizer()?.encode(text::read(&args.text)?, false);
    let ids = encoding.map_err(|error| anyhow!(error))?.get_ids().to_vec();
    let batches: Vec<_> = ids.chunks_exact(ROWS * TOKENS).take(BATCHES + 1).collect();
    ensure!(batches.len() > BATCHES, "the text is too short");

    let mut figures = json!({});
    for recipe in [Recipe::PerTensor, Recipe::PerRow] {
        let varmap = nn::VarMap::new();
        let vb =
            nn::streaming_var_builder(&files.weights()?, Some(&varmap), DType::F32, &Device::Cpu)?;
        let model = Decoder::new(&config, vb)?;
        let _optimizer =
            msamp::initialize_with(&varmap, None, Config::new(OptLevel::O2).recipe(recipe))?;
        let (mut from_neighbours, mut from_rounding) = (0.0, 0.0);
        for pair in batches.windows(2) {
            let own = scores(&model, pair[0])?;
            let change = |other: Tensor| -> Result<f32> {
                Ok((other - &own)?.abs()?.mean_all()?.to_scalar::<f32>()? / BATCHES as f32)
            };
            let other_neighbours = [&pair[0][..TOKENS / 2], &pair[1][TOKENS / 2..]].concat();
            from_neighbours += change(scores(&model, &other_neighbours)?)?;
            from_rounding += change(nn::full_precision(|| scores(&model, pair[0]))?)?;
        }
        figures[recipe.to_string()] =
            json!({ "other_tokens": from_neighbours, "full_precision": from_rounding });
    }
    Ok(figures)
}
