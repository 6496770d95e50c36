//! Fine-tunes a language model on a text in FP8, and saves it for transformers.
//!
//! ```sh
//! cargo run --release --example finetune                          # a tiny model, offline
//! cargo run --release --example finetune -- smollm2/ my-text.txt  # a folder from Hugging Face
//! ```

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};
use candle_core::{DType, Device, Tensor};
use clap::Parser;
use msamp::OptLevel;
use msamp::models::{Decoder, ExportFormat};
use msamp::nn::{self, Optimizer};
use tokenizers::Tokenizer;

const TINY_MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/models/llama");
const BUILT_IN_TEXT: &str = include_str!("../README.md");
const BATCH_SIZE: usize = 4;
/// 64 inputs, and the token after the last.
const WINDOW: usize = 65;

/// Fine-tunes all the weights of a language model on a text
#[derive(Parser)]
struct Args {
    /// A folder with config.json, safetensors weights and tokenizer.json [default: a tiny model]
    model: Option<PathBuf>,
    /// A UTF-8 text file [default: msamp's README]
    text: Option<PathBuf>,
    /// A new folder for the trained model
    #[arg(long, default_value = "finetuned-model")]
    output: PathBuf,
    /// Optimizer steps
    #[arg(long, default_value_t = 30)]
    steps: usize,
    /// The learning rate [default: 5e-5, or 1e-2 for the tiny model]
    #[arg(long)]
    lr: Option<f64>,
}

fn main() -> Result<()> {
    finetune(&Args::parse()).map(drop)
}

/// Returns the held-out loss before training, and after it.
fn finetune(args: &Args) -> Result<[f32; 2]> {
    ensure!(
        !args.output.exists(),
        "{} exists already: pass another --output",
        args.output.display()
    );
    let folder = args.model.as_deref().unwrap_or(Path::new(TINY_MODEL));
    let batches = read_batches(folder, args.text.as_deref())?;
    let (training, held_out) = batches.split_at(batches.len() - (batches.len() / 10).clamp(1, 8));

    let varmap = nn::VarMap::new();
    let model = Decoder::load(folder, Some(&varmap), DType::F32, &Device::Cpu)?;
    let lr = args.lr.unwrap_or(if args.model.is_some() { 5e-5 } else { 1e-2 });
    let optimizer = nn::AdamW::new_lr(varmap.all_vars(), lr)?;
    // From here on, the model's Linear layers multiply in FP8.
    let (fp8, mut optimizer) = msamp::initialize(&varmap, optimizer, OptLevel::O2)?;
    println!("{}", fp8.report().summary());

    let before = evaluate(&model, held_out)?;
    for (step, batch) in (1..=args.steps).zip(training.iter().cycle()) {
        let loss = loss(&model, batch)?;
        optimizer.backward_step(&loss)?;
        println!("step {step:3}  loss {:.4}", loss.to_scalar::<f32>()?);
    }
    let after = evaluate(&model, held_out)?;
    println!("held-out loss: {before:.4} before, {after:.4} after");

    // 16 bits would erase most of a short fine-tune's updates.
    model.export(&args.output, ExportFormat::F32)?;
    copy_tokenizer(folder, &args.output)?;
    println!("saved to {}", args.output.display());
    Ok([before, after])
}

/// The text's tokens, as two or more tensors of `[BATCH_SIZE, WINDOW]`.
fn read_batches(folder: &Path, text: Option<&Path>) -> Result<Vec<Tensor>> {
    let text = match text {
        Some(path) => {
            fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?
        }
        None => BUILT_IN_TEXT.to_owned(),
    };
    let path = folder.join("tokenizer.json");
    let mut tokenizer = Tokenizer::from_file(&path)
        .map_err(Error::msg)
        .with_context(|| format!("cannot read {}", path.display()))?;
    tokenizer.with_padding(None).with_truncation(None).map_err(Error::msg)?;
    let tokens = tokenizer.encode(text, true).map_err(Error::msg)?;
    let least = 2 * BATCH_SIZE * WINDOW;
    ensure!(tokens.len() >= least, "the text has {} tokens, and needs {least}", tokens.len());
    let batch = |ids| Ok(Tensor::from_slice(ids, (BATCH_SIZE, WINDOW), &Device::Cpu)?);
    tokens.get_ids().chunks_exact(BATCH_SIZE * WINDOW).map(batch).collect()
}

/// Each position's target is the token that follows it.
fn loss(model: &Decoder, batch: &Tensor) -> Result<Tensor> {
    Ok(model.loss(&batch.narrow(1, 0, WINDOW - 1)?, &batch.narrow(1, 1, WINDOW - 1)?)?)
}

/// The mean loss of the weights as they will be saved, with no FP8 rounding.
fn evaluate(model: &Decoder, batches: &[Tensor]) -> Result<f32> {
    let mut sum = 0.0;
    for batch in batches {
        sum += nn::no_grad(|| nn::full_precision(|| loss(model, batch)))?.to_scalar::<f32>()?;
    }
    Ok(sum / batches.len() as f32)
}

fn copy_tokenizer(from: &Path, to: &Path) -> Result<()> {
    let names = [
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
        "generation_config.json",
    ];
    for name in names.into_iter().filter(|name| from.join(name).exists()) {
        fs::copy(from.join(name), to.join(name))?;
    }
    Ok(())
}

#[test]
fn the_tiny_model_learns_and_its_output_trains_on() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [first, second] =
        ["first", "second"].map(|name| folder.path().join(name).display().to_string());
    let [before, after] = finetune(&Args::parse_from(["finetune", "--output", &first]))?;
    assert!(after < 0.9 * before, "{before} to {after}");
    let [reloaded, _] =
        finetune(&Args::parse_from(["finetune", &first, "--output", &second, "--steps", "1"]))?;
    assert!((reloaded - after).abs() < 1e-4, "{after} reloads as {reloaded}");
    Ok(())
}
