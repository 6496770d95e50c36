//! Fine-tunes a BERT encoder as a text classifier, in f32 and at O2, and prints both accuracies.

mod bert;
mod labelled;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use bert::Bert;
use candle_core::{DType, Device, Tensor};
use clap::Parser;
use msamp::OptLevel;
use msamp::nn::{self, Module, Optimizer};
use msamp::optim::{AdamW, AnyAdam, ParamGroup, ParamsAdamW};
use msamp_cli::hub::ModelFiles;
use msamp_cli::input::{self, text::Text};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

/// Requests to a help desk in four topics, written and labelled by a language model.
const BUILT_IN: &str = include_str!("requests.tsv");
const BATCH: usize = 8;
const MAX_TOKENS: usize = 128;

/// Fine-tunes a BERT encoder as a classifier, in f32 and at O2.
#[derive(Parser)]
struct Args {
    /// A Hugging Face Hub id, or a folder
    #[arg(
        long,
        value_name = "ID_OR_DIR",
        default_value = "sentence-transformers/all-MiniLM-L6-v2"
    )]
    model: String,
    /// CSV, TSV, JSON or Parquet records with `text` and `label`; every fourth of a label is held out [default: a built-in set]
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    #[arg(long, default_value_t = 3)]
    epochs: usize,
    /// The encoder's learning rate; the new head's is 30 times this
    #[arg(long, default_value_t = 1e-4)]
    lr: f64,
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

struct Example {
    ids: Vec<u32>,
    class: u32,
}

struct Task {
    files: ModelFiles,
    config: bert::Config,
    classes: usize,
    training: Vec<Example>,
    held_out: Vec<Example>,
}

impl Task {
    fn load(args: &Args) -> Result<Self> {
        let records = match &args.data {
            None => labelled::parse(input::recognize(
                Text::new(BUILT_IN.as_bytes()),
                "tsv",
                labelled::TABLE,
            )?)?,
            Some(path) => labelled::parse(input::open(path, labelled::TABLE)?)
                .map_err(|error| anyhow!("{}:{error}", path.display()))?,
        };
        let mut by_label: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        records
            .iter()
            .for_each(|record| by_label.entry(&record.label).or_default().push(&record.text));
        ensure!(by_label.len() >= 2, "the data need at least two labels");

        let files = ModelFiles::open(&args.model)?;
        let json = files.json("config.json")?;
        ensure!(
            json["model_type"] == "bert",
            "the architecture {} is not supported: use a BERT model",
            json["model_type"]
        );
        let config: bert::Config =
            serde_json::from_value(json).context("config.json is invalid")?;
        let (tokenizer, limit) =
            (files.tokenizer()?, MAX_TOKENS.min(config.max_position_embeddings));
        let (mut training, mut held_out, mut cut) = (Vec::new(), Vec::new(), 0);
        for (class, (label, texts)) in (0..).zip(&by_label) {
            ensure!(
                texts.len() >= 4,
                "the label `{label}` has {} example(s), and 4 are needed",
                texts.len()
            );
            for (index, text) in texts.iter().enumerate() {
                let mut ids = tokenizer
                    .encode(*text, true)
                    .map_err(|error| anyhow!(error))?
                    .get_ids()
                    .to_vec();
                cut += usize::from(ids.len() > limit);
                ids.truncate(limit);
                if index % 4 == 3 { &mut held_out } else { &mut training }
                    .push(Example { ids, class });
            }
        }
        println!(
            "{} labels; {} examples to train on, {} held out; {cut} cut at {limit} tokens",
            by_label.len(),
            training.len(),
            held_out.len()
        );
        Ok(Self { files, config, classes: by_label.len(), training, held_out })
    }

    /// The held-out accuracy and loss after training.
    fn run(&self, args: &Args, level: OptLevel) -> Result<(f64, f64)> {
        let (varmap, device) = (nn::VarMap::new(), Device::Cpu);
        let encoder = Bert::new(
            &self.config,
            self.files.pretrained(&varmap)?.variables(DType::F32, &device),
        )?;
        let new = nn::seeded_var_builder(&varmap, args.seed, DType::F32, &device);
        let head = nn::linear(self.config.hidden_size, self.classes, new.pp("classifier"))?;
        let mut adamw =
            AdamW::from_varmap(&varmap, ParamsAdamW { lr: args.lr, ..Default::default() })?;
        adamw.set_group(
            ParamGroup::matching(|name| name.starts_with("classifier.")).lr_ratio(30.0),
        )?;
        adamw.configure(|options| (options.strict, options.seed) = (true, args.seed))?;
        let mut optimizer: AnyAdam = match level {
            OptLevel::O0 => adamw.into(),
            _ => msamp::initialize(&varmap, adamw, level)?.1.into(),
        };
        let logits = |batch: &[&Example], train: bool| -> Result<(Tensor, Tensor)> {
            let (ids, mask, classes) = padded(batch)?;
            Ok((head.forward(&encoder.pooled(&ids, &mask, train)?)?, classes))
        };

        nn::seed_dropout(args.seed);
        let (mut order, mut generator) =
            (Vec::from_iter(&self.training), ChaCha8Rng::seed_from_u64(args.seed));
        for _ in 0..args.epochs {
            order.shuffle(&mut generator);
            for batch in order.chunks(BATCH) {
                let (logits, classes) = logits(batch, true)?;
                optimizer.backward_step(&nn::loss::cross_entropy(&logits, &classes)?)?;
            }
        }
        let (mut right, mut loss) = (0.0, 0.0);
        for batch in Vec::from_iter(&self.held_out).chunks(BATCH) {
            let (logits, classes) = nn::no_grad(|| logits(batch, false))?;
            right += logits
                .argmax(1)?
                .eq(&classes)?
                .to_dtype(DType::F64)?
                .sum_all()?
                .to_scalar::<f64>()?;
            loss += f64::from(nn::loss::cross_entropy(&logits, &classes)?.to_scalar::<f32>()?)
                * batch.len() as f64;
        }
        Ok((right / self.held_out.len() as f64, loss / self.held_out.len() as f64))
    }
}

/// The ids, the mask and the classes of a batch.
fn padded(batch: &[&Example]) -> Result<(Tensor, Tensor, Tensor)> {
    let width = batch.iter().map(|example| example.ids.len()).max().unwrap_or(0);
    let cells = || batch.iter().flat_map(|example| (0..width).map(|index| example.ids.get(index)));
    let (shape, device) = ((batch.len(), width), &Device::Cpu);
    Ok((
        Tensor::from_vec(cells().map(|id| id.copied().unwrap_or(0)).collect(), shape, device)?,
        Tensor::from_vec(cells().map(|id| f32::from(id.is_some())).collect(), shape, device)?,
        Tensor::from_iter(batch.iter().map(|example| example.class), device)?,
    ))
}

fn run(args: &Args) -> Result<()> {
    let task = Task::load(args)?;
    for (name, level) in [("f32", OptLevel::O0), ("O2", OptLevel::O2)] {
        let (accuracy, loss) = task.run(args, level)?;
        println!("{name}: held-out accuracy {:.1}%, loss {loss:.4}", 100.0 * accuracy);
    }
    Ok(())
}

fn main() -> ExitCode {
    let failed = run(&Args::parse()).inspect_err(|error| eprintln!("error: {error:#}")).is_err();
    ExitCode::from(u8::from(failed))
}
