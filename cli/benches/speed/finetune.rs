use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use msamp::models::{Decoder, DecoderConfig, Lora};
use msamp::nn::{self, Optimizer};
use msamp::optim::{AdamW, AnyAdam, ParamsAdamW};
use msamp::{Adapters, Config, Fp8Model, OptLevel, Recipe, WeightFormat};
use serde_json::{Value, json};

use crate::median_seconds;
use crate::plain_llama::PlainLlama;
use msamp_cli::hub::ModelFiles;
use msamp_cli::text;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Mode {
    /// candle_nn's own layers, differentiable ops and AdamW
    Candle,
    /// msamp::nn and its full-precision AdamW
    F32,
    O1,
    O2,
}

#[derive(clap::Args)]
pub struct Args {
    mode: Mode,
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    #[arg(long, default_value_t = 4)]
    batch: usize,
    /// In each sequence
    #[arg(long, default_value_t = 128)]
    tokens: usize,
    /// Train adapters of this rank, over a base that is held in Q8_0, or as a GGUF file has it
    #[arg(long, conflicts_with = "layers")]
    lora_rank: Option<usize>,
    /// Use random weights, this many blocks, and a vocabulary in proportion
    #[arg(long)]
    layers: Option<usize>,
    #[arg(long)]
    recompute: bool,
    #[arg(long)]
    exact: bool,
    /// [default: the fastest, as in the program]
    #[arg(long)]
    recipe: Option<Recipe>,
    /// The text to train on, of which each step takes the next batch. How sure a model is of its predictions
    /// decides the work of its head
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/src/data/lighthouse.txt"))]
    text: PathBuf,
    #[arg(long, default_value_t = 5)]
    runs: usize,
}

/// Loads, trains and saves, so that the process's peak memory is that of a whole fine-tune.
pub fn run(args: &Args) -> Result<Value> {
    let is_low_bit = matches!(args.mode, Mode::O1 | Mode::O2);
    anyhow::ensure!(is_low_bit || args.lora_rank.is_none(), "--lora-rank needs o1 or o2");
    let (files, varmap, device) = (ModelFiles::open(&args.model)?, nn::VarMap::new(), Device::Cpu);
    let mut description = files.json("config.json")?;
    let mut config = DecoderConfig::from_json(&description.to_string())?;
    let vb = match args.layers {
        None if args.lora_rank.is_some() => {
            let held = |_: &str, stored: WeightFormat| {
                if stored.is_quantized() { stored } else { WeightFormat::Q8_0 }
            };
            config
                .open_weights(&files.weights()?, &varmap)?
                .hold_as(held)
                .constants(DType::F32, &device)
        }
        None => files.pretrained(&varmap)?.variables(DType::F32, &device),
        Some(layers) => {
            description["vocab_size"] =
                json!(config.vocab_size() * layers / config.num_hidden_layers());
            description["num_hidden_layers"] = json!(layers);
            config = DecoderConfig::from_json(&description.to_string())?;
            nn::seeded_var_builder(&varmap, 0, DType::F32, &device)
        }
    };
    let recipe = match args.recipe {
        Some(recipe) => recipe,
        None if args.exact => Recipe::PerTensor,
        None => Recipe::fastest_on(&device)?,
    };
    // All of a long text would take the tokenizer more memory than the steps.
    let characters = 8 * (args.runs + 2) * args.batch * args.tokens;
    let text: String = text::read(&args.text)?.chars().take(characters).collect();
    let ids =
        files.tokenizer()?.encode(text, false).map_err(anyhow::Error::msg)?.get_ids().to_vec();
    let mut ids = ids.iter().map(|id| id % config.vocab_size() as u32).cycle();
    let mut batch = || -> Result<[Tensor; 2]> {
        let tokens = Tensor::from_iter(ids.by_ref().take(args.batch * (args.tokens + 1)), &device)?;
        let tokens = tokens.reshape((args.batch, args.tokens + 1))?;
        Ok([
            tokens.narrow(1, 0, args.tokens)?.contiguous()?,
            tokens.narrow(1, 1, args.tokens)?.contiguous()?,
        ])
    };
    let params = ParamsAdamW { lr: 1e-4, ..Default::default() };
    let seconds = if args.mode == Mode::Candle {
        let model = PlainLlama::new(&config, &description, vb)?;
        let mut optimizer = candle_nn::AdamW::new(varmap.all_vars(), params)?;
        median_seconds(args.runs, || {
            let [ids, targets] = batch()?;
            Ok(optimizer.backward_step(&model.loss(&ids, &targets)?)?)
        })?
    } else {
        let (model, adapters) = match args.lora_rank {
            None => (Decoder::new(&config, vb)?, None),
            Some(rank) => {
                let model = Decoder::new(&config, vb)?;
                let adapters =
                    Adapters::attach(&model, Lora::new(rank, 2.0 * rank as f64), |_| true)?;
                (model, Some(adapters))
            }
        };
        let model = model.with_recompute(args.recompute);
        let adamw = AdamW::from_varmap(&varmap, params)?;
        let level = if args.mode == Mode::O1 { OptLevel::O1 } else { OptLevel::O2 };
        let mut optimizer: AnyAdam = match args.mode {
            Mode::F32 => adamw.into(),
            _ => msamp::initialize_with(
                &varmap,
                adamw,
                Config::new(level).exact_gemm(args.exact).recipe(recipe),
            )?
            .1
            .into(),
        };
        let seconds = median_seconds(args.runs, || {
            let [ids, targets] = batch()?;
            Ok(optimizer.backward_step(&model.loss(&ids, &targets)?)?)
        })?;
        anyhow::ensure!(
            optimizer.skipped_steps() == 0,
            "a skipped step would make the timing too good"
        );
        if let Some(adapters) = adapters {
            adapters.save(tempfile::tempdir()?, None)?;
            return Ok(json!({ "seconds_per_step": seconds }));
        }
        seconds
    };
    Fp8Model::new(&varmap)
        .export_as(tempfile::tempdir()?.path().join("model.safetensors"), DType::F32)?;
    Ok(json!({ "seconds_per_step": seconds }))
}

#[derive(clap::Args)]
pub struct CheckArgs {
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    #[arg(long, default_value_t = 32)]
    tokens: usize,
    /// Check after `initialize` at O2
    #[arg(long)]
    fp8: bool,
}

/// Fails unless the check passes.
pub fn check(args: &CheckArgs) -> Result<Value> {
    let (files, varmap) = (ModelFiles::open(&args.model)?, nn::VarMap::new());
    let config = DecoderConfig::from_json(&files.json("config.json")?.to_string())?;
    let vb = files.pretrained(&varmap)?.variables(DType::F32, &Device::Cpu);
    let model = Decoder::new(&config, vb)?;
    let _optimizer =
        args.fp8.then(|| msamp::initialize(&varmap, None, OptLevel::O2)).transpose()?;
    let tokens = (0..=args.tokens).map(|at| ((at * at * 131 + 7) % config.vocab_size()) as u32);
    let tokens = Tensor::from_iter(tokens, &Device::Cpu)?.unsqueeze(0)?;
    let (ids, targets) = (tokens.narrow(1, 0, args.tokens)?, tokens.narrow(1, 1, args.tokens)?);
    let (start, mut losses) = (Instant::now(), 0);
    let report = msamp::check_gradients(&varmap, || {
        losses += 1;
        Ok(model.loss(&ids, &targets)?)
    })?;
    anyhow::ensure!(report.passed(), "{report}");
    let (seconds, right, unresolved) =
        (start.elapsed().as_secs_f64(), report.right.len(), report.unresolved.len());
    Ok(json!({ "seconds": seconds, "losses": losses, "right": right, "unresolved": unresolved }))
}
