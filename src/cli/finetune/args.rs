//! The command line, and the part of it that a resumed run must keep.

use std::path::PathBuf;

use crate::{OptLevel, Recipe};
use anyhow::{Result, bail, ensure};
use clap::parser::ValueSource;
use clap::{ArgMatches, Parser};
use serde::{Deserialize, Serialize};

use crate::cli::device::{SM_80, SM_89, capability};

/// Fine-tunes a Llama or Qwen2 model in FP8, and writes a folder that transformers loads.
#[derive(Parser)]
#[command(name = "finetune", version, allow_negative_numbers = true)]
pub struct Args {
    /// The folder for the model, metrics, plot and checkpoint
    #[arg(long, value_name = "DIR", default_value = "finetune-output")]
    pub output: PathBuf,
    /// Continue the run in --output. Flags that are not given keep their values
    #[arg(long)]
    pub resume: bool,
    /// Replace the run in --output
    #[arg(long, conflicts_with = "resume")]
    pub overwrite: bool,
    #[command(flatten)]
    pub settings: Settings,
}

#[derive(clap::Args, Clone, Serialize, Deserialize)]
pub struct Settings {
    /// A Hugging Face Hub id, or a folder
    #[arg(long, value_name = "ID_OR_DIR", default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    pub model: String,
    /// Plain text, or JSON records with `text`, `prompt` and `completion`, or `messages` [default: a built-in text]
    #[arg(long, value_name = "FILE")]
    pub data: Option<PathBuf>,
    /// The held-out data [default: the last tenth of --data, at most 8 batches]
    #[arg(long, value_name = "FILE")]
    pub eval_data: Option<PathBuf>,
    /// O1 or O2
    #[arg(long, value_name = "LEVEL", default_value = "O2", value_parser = level)]
    pub opt_level: String,
    /// per-tensor, per-row (FP8 scales that tie no token to another) or int8 (closest to f32; CPU only)
    #[arg(long, value_name = "RECIPE", default_value_t = default_recipe(), value_parser = recipe)]
    #[serde(default = "default_recipe")]
    pub recipe: String,
    /// Train in full precision, without `initialize`
    #[arg(long, conflicts_with_all = ["opt_level", "recipe", "second_moment_8bit", "exact_gemm", "fast_accumulation", "dtype", "shard"])]
    pub f32: bool,
    /// Store Adam's second moment in one byte (O2 only)
    #[arg(long)]
    pub second_moment_8bit: bool,
    /// Sum the FP8 products in true f32, instead of on the faster path
    #[arg(long, conflicts_with = "lora_rank")]
    pub exact_gemm: bool,
    /// Leave the forward's whole sums in FP8 tensor cores: faster, and less exact (GPUs from sm_89)
    #[arg(long, conflicts_with_all = ["exact_gemm", "lora_rank"])]
    #[serde(default)]
    pub fast_accumulation: bool,
    /// cpu, cuda or cuda:N
    #[arg(long, value_name = "DEVICE", default_value = "cpu", value_parser = device)]
    pub device: String,
    /// The dtype of the activations, norms and embeddings: f32 or bf16 [default: bf16 on a GPU from sm_80, else f32]
    #[arg(long, value_name = "DTYPE", value_parser = dtype)]
    pub dtype: Option<String>,
    /// Under mpirun, divide the master weights and the optimizer's state among the ranks
    #[arg(long, conflicts_with = "lora_rank")]
    pub shard: bool,
    /// Optimizer steps
    #[arg(long, value_name = "N", default_value_t = 20)]
    pub steps: usize,
    /// Examples in a micro-batch
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = count)]
    pub batch_size: usize,
    /// Tokens in an example; longer records are cut
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = count)]
    pub seq_len: usize,
    /// Micro-batches in a step
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count)]
    pub grad_accum: usize,
    /// The learning rate [default: 5e-5, or 5e-4 with --lora-rank]
    #[arg(long, value_parser = non_negative)]
    pub lr: Option<f64>,
    /// Steps over which the learning rate rises from zero
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub warmup: u64,
    /// Decoupled weight decay, except on norms and biases
    #[arg(long, value_name = "DECAY", default_value_t = 0.0, value_parser = non_negative)]
    pub weight_decay: f64,
    /// The largest gradient norm; 0 for no clipping
    #[arg(long, value_name = "NORM", default_value_t = 1.0, value_parser = non_negative)]
    pub clip: f64,
    /// Seeds the order of the data, the adapters and the rounding
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Train adapters of this rank over a frozen FP8 base, and save them for PEFT
    #[arg(long, value_name = "N", value_parser = count)]
    pub lora_rank: Option<usize>,
    /// Save the adapters merged into the base model instead
    #[arg(long)]
    pub merge: bool,
    /// Run each block again in backward: slower, and much less memory
    #[arg(long)]
    pub recompute: bool,
    /// Save a checkpoint every N steps and at the end. Ctrl-C always saves one
    #[arg(long, value_name = "N", value_parser = count)]
    pub save_every: Option<usize>,
    /// Tokens in the sample generated before and after training; 0 for none
    #[arg(long, value_name = "N", default_value_t = 24)]
    pub sample_tokens: usize,
}

fn level(text: &str) -> Result<String> {
    match text.parse()? {
        OptLevel::O0 => bail!("O0 does not use FP8: pass --f32 for full precision"),
        level => Ok(level.to_string()),
    }
}

/// Also that of a saved run that names none.
fn default_recipe() -> String {
    Recipe::PerTensor.to_string()
}

fn recipe(text: &str) -> Result<String> {
    Ok(text.parse::<Recipe>()?.to_string())
}

fn device(text: &str) -> Result<String> {
    let text = text.to_lowercase();
    let numbered = text.strip_prefix("cuda:").is_some_and(|ordinal| ordinal.parse::<u8>().is_ok());
    ensure!(numbered || text == "cpu" || text == "cuda", "it must be cpu, cuda or cuda:N");
    Ok(text)
}

fn dtype(text: &str) -> Result<String> {
    match text.to_lowercase().as_str() {
        known @ ("f32" | "bf16") => Ok(known.to_owned()),
        "f16" => bail!("small gradients vanish in f16: use bf16"),
        _ => bail!("it must be f32 or bf16"),
    }
}

fn count(text: &str) -> Result<usize> {
    match text.parse()? {
        count @ 1..=0x100_0000 => Ok(count),
        _ => bail!("it must be from 1 to 16777216"),
    }
}

fn non_negative(text: &str) -> Result<f64> {
    match text.parse()? {
        value @ 0.0..=1e30 => Ok(value),
        _ => bail!("it must be a finite number, 0 or more"),
    }
}

impl Settings {
    /// Fills in the defaults that depend on other flags, and makes paths independent of the
    /// current folder, for a later `--resume`.
    pub fn settled(mut self) -> Result<Self> {
        self.lr = self.lr.or(Some(if self.lora_rank.is_some() { 5e-4 } else { 5e-5 }));
        if self.dtype.is_none() {
            let is_bf16 = !self.f32 && capability(&self.device)? >= SM_80;
            self.dtype = Some(if is_bf16 { "bf16" } else { "f32" }.to_owned());
        }
        if std::path::Path::new(&self.model).is_dir() {
            self.model = std::fs::canonicalize(&self.model)?.to_string_lossy().into_owned();
        }
        for path in [&mut self.data, &mut self.eval_data].into_iter().flatten() {
            *path = std::path::absolute(&path)?;
        }
        Ok(self)
    }

    pub fn validate(&self, ranks: usize) -> Result<()> {
        if self.shard && (self.f32 || self.lora_rank.is_some()) {
            bail!("--shard is for a full fine-tune in FP8");
        }
        if self.shard && ranks == 1 {
            bail!(
                "--shard needs several ranks: build with `--features mpi`, and start with mpirun"
            );
        }
        if self.merge && self.lora_rank.is_none() {
            bail!("--merge needs --lora-rank");
        }
        if self.second_moment_8bit && self.opt_level != "O2" {
            bail!("--second-moment-8bit needs --opt-level O2");
        }
        Ok(())
    }

    /// `saved`, with the flags given on this command line where changing them keeps the run the same.
    /// The data may move, because its tokens are compared.
    pub fn resuming(&self, saved: &Self, given: &ArgMatches, ranks: usize) -> Result<Self> {
        const FREE: [&str; 9] = [
            "steps",
            "data",
            "eval_data",
            "merge",
            "recompute",
            "save_every",
            "sample_tokens",
            "device",
            "shard",
        ];
        let (now, mut merged) = (serde_json::to_value(self)?, serde_json::to_value(saved)?);
        for (field, value) in now.as_object().into_iter().flatten() {
            if given.value_source(field) == Some(ValueSource::CommandLine)
                && *value != merged[field]
            {
                if !FREE.contains(&field.as_str()) {
                    bail!(
                        "the run to resume has --{} {}, not {value}",
                        field.replace('_', "-"),
                        merged[field]
                    );
                }
                merged[field] = value.clone();
            }
        }
        let merged: Self = serde_json::from_value(merged)?;
        Ok(Self {
            shard: self.shard || (merged.shard && ranks > 1),
            fast_accumulation: self.fast_accumulation
                || (merged.fast_accumulation && capability(&merged.device)? >= SM_89),
            ..merged
        })
    }
}
