//! How far each recipe moves a real model's predictions.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::{D, DType, Device, Tensor, Var};
use msamp::models::{Decoder, DecoderConfig};
use msamp::nn::Module;
use msamp::{Config, OptLevel, Recipe, nn};
use serde_json::{Value, json};

use msamp_cli::hub::ModelFiles;
use msamp_cli::text;

const ROWS: usize = 4;
const TOKENS: usize = 128;

#[derive(clap::Args)]
pub struct Args {
    /// A text file
    pub text: PathBuf,
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    pub model: String,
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
    for recipe in [Recipe::PerTensor, Recipe::PerRow, Recipe::Int8] {
        let varmap = nn::VarMap::new();
        let vb = files.pretrained(&varmap)?.variables(DType::F32, &Device::Cpu);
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
    figures["head_divergence"] = json!(head_divergence(&files, batches[0])?);
    Ok(figures)
}

/// The f32 model's table, and what its head reads: the logits of a head that changes nothing.
fn table_and_hidden(files: &ModelFiles, ids: &[u32]) -> Result<(Tensor, Tensor)> {
    let (mut description, mut weights) = (files.json("config.json")?, HashMap::new());
    ensure!(description["tie_word_embeddings"] == true, "the model's head is not tied");
    description["tie_word_embeddings"] = json!(false);
    for file in files.weights()? {
        weights.extend(candle_core::safetensors::load(file, &Device::Cpu)?);
    }
    let table = weights["model.embed_tokens.weight"].to_dtype(DType::F32)?;
    let (classes, width) = table.dims2()?;
    let identity = Tensor::eye(width, DType::F32, &Device::Cpu)?;
    weights.insert("lm_head.weight".into(), identity.pad_with_zeros(0, 0, classes - width)?);
    let vb = nn::VarBuilder::from_tensors(weights, DType::F32, &Device::Cpu);
    let model = Decoder::new(&DecoderConfig::from_json(&description.to_string())?, vb)?;
    let logits = model.logits(&Tensor::from_slice(ids, (ROWS, TOKENS), &Device::Cpu)?)?;
    Ok((table, logits.narrow(2, 0, width)?.flatten_to(1)?.contiguous()?))
}

/// The mean KL divergence from f32's predictions of those that an int8 head's loss uses.
fn head_divergence(files: &ModelFiles, ids: &[u32]) -> Result<f64> {
    let (table, hidden) = table_and_hidden(files, ids)?;
    let (classes, width) = table.dims2()?;
    let (varmap, bias) = (nn::VarMap::new(), Var::zeros(classes, DType::F32, &Device::Cpu)?);
    let table = Var::from_tensor(&table)?;
    varmap.data().lock().expect("no thread panicked").insert("table".into(), table.clone());
    let _embedding = nn::Embedding::new(table.as_tensor().clone(), width);
    let head = nn::Linear::new(table.into_inner(), Some(bias.as_tensor().clone()));
    let exact = nn::no_grad(|| nn::ops::softmax_last_dim(&head.forward(&hidden)?))?;
    let exact = exact.to_dtype(DType::F64)?.maximum(1e-30)?;
    let config =
        Config::new(OptLevel::O2).recipe(Recipe::Int8).allow_no_layers(true).freeze(|_| true);
    let _optimizer = msamp::initialize_with(&varmap, None, config)?;
    // The bias's gradient is one token's prediction, less 1 at its target.
    let target = Tensor::new(&[0u32], &Device::Cpu)?;
    let one_hot = Tensor::new(&[1f32], &Device::Cpu)?.pad_with_zeros(0, 0, classes - 1)?;
    let in_loss = (0..ROWS * TOKENS).map(|token| -> Result<Tensor> {
        let loss =
            nn::loss::linear_cross_entropy(&head, &hidden.narrow(0, token, 1)?, &target, None)?;
        Ok((loss.backward()?.get(&bias).context("the bias has no gradient")? + &one_hot)?.detach())
    });
    let found = Tensor::stack(&in_loss.collect::<Result<Vec<_>>>()?, 0)?;
    let ratios = (&exact / found.to_dtype(DType::F64)?.maximum(1e-30)?)?;
    // Adding `q - p` cancels the rounding of each prediction's sum.
    let terms = (&exact * ((ratios.log()? + ratios.recip()?)? - 1.0)?)?;
    Ok(terms.sum(1)?.mean_all()?.to_scalar()?)
}
