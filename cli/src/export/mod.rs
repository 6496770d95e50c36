//! `msamp export`: a model, or an adapter merged into its base, in the format of another tool.

mod vocabulary;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;

use super::chat::ChatTemplate;
use super::console::{quoted, say};
use super::finetune::Run;
use super::folder::{self, ADAPTER, ADAPTER_CONFIG, MODEL};
use super::model::{Model, ModelFlags};
use candle_core::quantized::gguf_file::Value;
use msamp::models::{ExportFormat, GgufType};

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

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Matrices {
    F16,
    #[value(name = "q8_0")]
    Q8_0,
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
    gguf_type: Option<Matrices>,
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
        let template =
            ChatTemplate::open(None, files, &vocabulary, crate::format::Format::today()).ok();
        let stop_tokens = model.stop_tokens(&vocabulary, template.as_ref())?;
        let format = match self.format {
            Format::F32 => ExportFormat::F32,
            Format::Bf16 => ExportFormat::Bf16,
            Format::Fp8 => ExportFormat::Fp8,
            Format::Gguf => {
                let turn_end = template.and_then(|own| own.turn_end(&vocabulary).ok().flatten());
                let metadata = vocabulary::metadata(&model, &vocabulary, turn_end, &stop_tokens)?;
                self.write_gguf(&model, metadata)?;
                return self.report(&self.output, "llama-cli -m");
            }
        };
        model.check_weights()?;
        model.weights()?.export(&self.output, format)?;
        model.save_text_files(&self.output, None, &stop_tokens)?;
        // transformers would prefer an adapter that was left there.
        folder::remove(&self.output, [ADAPTER_CONFIG, ADAPTER])?;
        folder::remove_shards(&self.output)?;
        let reader = if self.format == Format::Fp8 { "vllm serve" } else { "msamp generate" };
        self.report(&self.output.join(MODEL), reader)
    }

    fn write_gguf(&self, model: &Model, mut metadata: vocabulary::Metadata) -> Result<()> {
        let matrices =
            if self.gguf_type == Some(Matrices::Q8_0) { GgufType::Q8_0 } else { GgufType::F16 };
        model.config.check_gguf(matrices)?;
        model.check_weights()?;
        let title = self.output.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        metadata.push(("general.name".to_owned(), Value::String(title)));
        Ok(model.weights()?.export_gguf(&self.output, matrices, metadata)?)
    }

    fn check_free(&self, model: &Model) -> Result<()> {
        let (output, shown) = (&self.output, self.output.display());
        let is_taken = if self.format == Format::Gguf {
            ensure!(
                !output.is_dir(),
                "--output {shown} is a folder: name a file, such as model.gguf"
            );
            let is_other = output.is_file() && output.metadata()?.len() > 0 && !is_gguf(output);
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

fn is_gguf(path: &Path) -> bool {
    let mut magic = [0; 4];
    File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && &magic == b"GGUF"
}
