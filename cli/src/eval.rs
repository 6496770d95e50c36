//! `msamp eval`: a model's loss on data.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::console::say;
use super::data::{DataFlags, Dataset, Encoder};
use super::device::open_device;
use super::finetune::Run;
use super::flags::{count, device};
use super::format::Format;
use super::model::{Model, ModelFlags};
use super::score::Score;

/// Prints a model's loss and perplexity, in f32, on data or on its own run's held-out set
#[derive(clap::Args)]
#[command(
    mut_arg("column", |flag| flag.requires("data")),
    mut_arg("chat_template", |flag| flag.requires("data")),
    mut_arg("skip_bad_records", |flag| flag.requires("data")),
    mut_arg("seq_len", |flag| flag.requires("data"))
)]
pub struct Args {
    #[command(flatten)]
    model: ModelFlags,
    /// Examples in a batch. It changes only the speed and the memory
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = count)]
    batch_size: usize,
    /// cpu, cuda or cuda:N
    #[arg(long, value_name = "DEVICE", default_value = "cpu", value_parser = device)]
    device: String,
    #[command(flatten)]
    reading: DataFlags,
}

impl Args {
    pub fn run(&self) -> Result<()> {
        let (model, device) = (self.model.open()?, open_device(&self.device)?);
        let data =
            if self.reading.data.is_empty() { self.held_out(&model)? } else { self.given(&model)? };
        model.check_weights()?;
        let Score { sum, tokens } =
            Score::of(&model.weights()?, &device, data.batches(self.batch_size))?;
        let loss = sum / tokens as f64;
        ensure!(loss.is_finite(), "the loss is {loss}: the model has weights that are not finite");
        say!("scored: {tokens} tokens of {} examples", data.len());
        say!("loss: {loss:.4}\nperplexity: {:.4}", loss.exp());
        Ok(())
    }

    fn given(&self, model: &Model) -> Result<Dataset> {
        let encoder = Encoder::new(model, &self.reading, Format::today())?;
        let loaded = encoder.load(&self.reading.data)?.reported("data", 1)?;
        encoder.require_flags_used(&[&loaded.report])?;
        Ok(loaded.examples)
    }

    fn held_out(&self, model: &Model) -> Result<Dataset> {
        let name = &self.model.name;
        let mut run = Run::that_made(Path::new(name))?
            .with_context(|| format!("{name} is not the output of a run: pass --data"))?;
        // The template that the run was given is now the model's own.
        run.settings
            .reading
            .chat_template
            .iter_mut()
            .for_each(|choice| *choice = "model".to_owned());
        let data = run.load_data(&Encoder::new(model, &run.settings.reading, run.format()?)?)?;
        let is_same = match run.held_out_fingerprint {
            Some(saved) => saved == data.held_out.fingerprint()?,
            None => run.data_fingerprint == data.training.fingerprint()?,
        };
        ensure!(is_same, "the data of the run in {name} have changed: pass --data");
        Ok(data.held_out)
    }
}
