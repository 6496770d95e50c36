//! `msamp export`: a model, or an adapter merged into its base, in the format of another tool.

mod ollama;
mod vocabulary;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use candle_core::quantized::gguf_file::Value;
use clap::ValueEnum;
use msamp::models::{ExportFormat, GgufType};

use super::answering::Rules;
use super::chat::ChatTemplate;
use super::console::{quoted, say};
use super::destination::{self, Contents, Folder, NewFile};
use super::folder::{BEST_SCORE, MODEL, NEXT_RUN, RUN};
use super::model::{Model, ModelFlags};
use super::vocabulary::Vocabulary;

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
        let vocabulary = model.vocabulary()?;
        // A template that does not parse here may still suit the reader, so it is only copied.
        let template =
            ChatTemplate::open(None, &model, &vocabulary, crate::format::Format::today()).ok();
        let format = match self.format {
            Format::F32 => ExportFormat::F32,
            Format::Bf16 => ExportFormat::Bf16,
            Format::Fp8 => ExportFormat::Fp8,
            Format::Gguf => return self.write_gguf(&model, &vocabulary, template.as_ref()),
        };
        let stop_tokens = model.stop_tokens(&vocabulary, template.as_ref())?;
        let output = destination::resolve(&self.output)?;
        self.require_free(&output, &Contents::of_model(&output)?, &model)?;
        model.check_weights()?;
        let folder = Folder::lock(&output, Contents::of_model)?;
        self.require_free(&output, &folder.contents()?, &model)?;
        folder.publish_model(|stage| {
            model.weights()?.export(stage, format)?;
            model.save_text_files(stage, &vocabulary, None, &stop_tokens)
        })?;
        let reader = if self.format == Format::Fp8 { "vllm serve" } else { "msamp generate" };
        report(&output, &output.join(MODEL), reader)
    }

    fn require_free(&self, output: &Path, contents: &Contents, model: &Model) -> Result<()> {
        let shown = output.display();
        contents.require_replaceable(&model.inputs())?;
        let holds_run = [RUN, BEST_SCORE, NEXT_RUN].iter().any(|name| output.join(name).exists());
        ensure!(!holds_run, "--output {shown} holds a run: choose another");
        if contents.first().is_some() && !self.overwrite {
            bail!(
                "{shown} already holds a model: pass --overwrite to replace it, or another --output"
            );
        }
        Ok(())
    }

    fn write_gguf(
        &self,
        model: &Model,
        vocabulary: &Vocabulary,
        template: Option<&ChatTemplate>,
    ) -> Result<()> {
        let matrices =
            if self.gguf_type == Some(Matrices::Q8_0) { GgufType::Q8_0 } else { GgufType::F16 };
        model.config.check_gguf(matrices)?;
        let rules = Rules::of(model, vocabulary, template)?;
        let turn_end = template.and_then(|template| template.turn_end(vocabulary).ok().flatten());
        let mut metadata = vocabulary::metadata(model, vocabulary, turn_end, &rules.stop_tokens)?;
        // llama.cpp changes how it reads a file by words in this name, so it is not the user's.
        metadata.push(("general.name".to_owned(), Value::String("Fine-tuned model".to_owned())));
        let file = NewFile::claim(&self.output, self.overwrite, &model.inputs())?;
        let is_other =
            file.path.is_file() && file.path.metadata()?.len() > 0 && !is_gguf(&file.path);
        ensure!(
            !is_other,
            "--output {} exists, and is not a GGUF file: choose another",
            file.path.display()
        );
        model.check_weights()?;
        file.publish(|path| Ok(model.weights()?.export_gguf(path, matrices, metadata)?))?;
        report(&file.path, &file.path, "llama-cli -m")?;
        ollama::write_modelfile(&file.path, model, vocabulary, template, &rules, self.overwrite)
    }
}

fn report(output: &Path, weights: &Path, reader: &str) -> Result<()> {
    say!("saved to {} ({:.0} MB)", output.display(), weights.metadata()?.len() as f64 / 1e6);
    say!("try it: {reader} {}", quoted(output));
    Ok(())
}

fn is_gguf(path: &Path) -> bool {
    let mut magic = [0; 4];
    File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && &magic == b"GGUF"
}
