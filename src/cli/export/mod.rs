//! `msamp export`: a model, or an adapter merged into its base, in the format of another tool.

mod gguf;
mod vocabulary;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;

use super::chat::ChatTemplate;
use super::console::{quoted, say};
use super::finetune::Run;
use super::folder::{self, ADAPTER, ADAPTER_CONFIG, MODEL};
use super::model::{Model, ModelFlags};
use crate::models::ExportFormat;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    /// A folder for transformers, which loses nothing
    F32,
    /// A folder for transformers, of half the size
    Bf16,
    /// A compressed-tensors folder, for vLLM
    Fp8,
    /// One file, for llama.cpp
    Gguf,
}

/// Writes a model, or an adapter merged into its base, for transformers, vLLM or llama.cpp
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelFlags,
    /// What to write
    #[arg(long, ignore_case = true)]
    format: Format,
    /// The new folder, or the file for gguf
    #[arg(long, value_name = "PATH")]
    output: PathBuf,
    /// How a GGUF file stores the matrices [default: f16]
    #[arg(long, value_name = "TYPE", ignore_case = true)]
    gguf_type: Option<gguf::Precision>,
    /// Replace the model at --output
    #[arg(long)]
    overwrite: bool,
}

impl Args {
    pub fn run(&self) -> Result<()> {
        ensure!(
            self.gguf_type.is_none() || self.format == Format::Gguf,
            "--gguf-type needs --format gguf"
        );
        let model = self.model.open()?;
        self.check_free(&model)?;
        let (vocabulary, files) = (model.vocabulary()?, model.text_files());
        // A template that does not parse here may still suit the reader, so it is only copied.
        let template = ChatTemplate::open(None, files, &vocabulary, Some(super::today())).ok();
        let stop_tokens = model.stop_tokens(&vocabulary, template.as_ref())?;
        let format = match self.format {
            Format::F32 => ExportFormat::F32,
            Format::Bf16 => ExportFormat::Bf16,
            Format::Fp8 => ExportFormat::Fp8,
            Format::Gguf => {
                let turn_end = template.and_then(|own| own.turn_end(&vocabulary).ok().flatten());
                let tokens = vocabulary::metadata(&model, &vocabulary, turn_end, &stop_tokens)?;
                gguf::write(&model, tokens, self.gguf_type.unwrap_or_default(), &self.output)?;
                return self.report(&self.output, "llama-cli -m");
            }
        };
        model.check_weights()?;
        model.config.export(&model.merged()?, &self.output, format)?;
        model.save_text_files(&self.output, None, &stop_tokens)?;
        // transformers would prefer an adapter that was left there.
        folder::remove(&self.output, [ADAPTER_CONFIG, ADAPTER])?;
        folder::remove_shards(&self.output)?;
        let reader = if self.format == Format::Fp8 { "vllm serve" } else { "msamp generate" };
        self.report(&self.output.join(MODEL), reader)
    }

    fn check_free(&self, model: &Model) -> Result<()> {
        let (output, shown) = (&self.output, self.output.display());
        let is_taken = if self.format == Format::Gguf {
            ensure!(
                !output.is_dir(),
                "--output {shown} is a folder: name a file, such as model.gguf"
            );
            let is_other =
                output.is_file() && output.metadata()?.len() > 0 && !gguf::is_one(output);
            ensure!(!is_other, "--output {shown} exists, and is not a GGUF file: choose another");
            output.exists()
        } else {
            ensure!(output.is_dir() || !output.exists(), "--output {shown} is not a folder");
            let sources = [&self.model.name, &model.base.name];
            ensure!(
                !sources.iter().any(|own| folder::is_same(own, output)),
                "--output is the model's own folder: choose another"
            );
            ensure!(
                Run::that_made(output)?.is_none(),
                "--output {shown} holds a run: choose another"
            );
            folder::model_files().any(|name| output.join(name).exists())
        };
        if is_taken && !self.overwrite {
            bail!(
                "{shown} already holds a model: pass --overwrite to replace it, or another --output"
            );
        }
        Ok(())
    }

    fn report(&self, weights: &Path, reader: &str) -> Result<()> {
        say!(
            "saved to {} ({:.0} MB)",
            self.output.display(),
            weights.metadata()?.len() as f64 / 1e6
        );
        say!("try it: {reader} {}", quoted(&self.output));
        Ok(())
    }
}
