//! What a run reads, all checked before the weights load.

use std::path::Path;

use crate::models::DecoderConfig;
use anyhow::{Result, ensure};
use clap::ArgMatches;

use super::args::{Args, Settings};
use super::export;
use super::output::{self, Run};
use super::ranks::{Ranks, say};
use crate::cli::data::{Dataset, Encoder};
use crate::cli::hub::ModelFiles;

const HELD_OUT_BATCHES: usize = 8;

pub struct Inputs {
    pub run: Run,
    pub resumes: bool,
    pub files: ModelFiles,
    pub config: DecoderConfig,
    pub encoder: Encoder,
    pub training: Dataset,
    pub held_out: Dataset,
}

fn load_data(
    settings: &Settings,
    encoder: &Encoder,
    config: &DecoderConfig,
    ranks: &Ranks,
) -> Result<[Dataset; 2]> {
    let seq_len = settings.seq_len;
    let load = |path: Option<&Path>, needed: usize| {
        let data = Dataset::load(path, encoder, seq_len)?;
        let name = path.map_or("the built-in text".into(), |path| path.to_string_lossy());
        if data.cut > 0 || data.dropped > 0 {
            say!(
                ranks,
                "{name}: {} records cut at --seq-len {seq_len}; {} left out, with no answer before the cut",
                data.cut,
                data.dropped
            );
        }
        let found = data.len();
        ensure!(
            found >= needed,
            "{name} is too little data: it gives {found} example(s) at --seq-len {seq_len}, and {needed} are needed"
        );
        data.check_vocabulary(config.vocab_size()).map(|()| data)
    };
    let mut training =
        load(settings.data.as_deref(), if settings.eval_data.is_some() { 1 } else { 2 })?;
    let held_out = match &settings.eval_data {
        Some(path) => load(Some(path), 1)?,
        None => training
            .split_off(training.len().div_ceil(10).min(HELD_OUT_BATCHES * settings.batch_size)),
    };
    say!(
        ranks,
        "data: {} examples ({} tokens) to train on, {} held out",
        training.len(),
        training.token_count(),
        held_out.len()
    );
    Ok([training, held_out])
}

impl Inputs {
    pub fn read(args: &Args, matches: &ArgMatches, ranks: &Ranks) -> Result<Self> {
        let saved = if args.resume { output::saved_run(&args.output)? } else { None };
        let mut settings = args.settings.clone().settled()?;
        match &saved {
            Some(saved) => settings = settings.resuming(&saved.settings, matches, ranks.count())?,
            None => output::check_free(&args.output, &settings, args.overwrite)?,
        }
        settings.validate(ranks.count())?;

        let files = ModelFiles::open(&settings.model)?;
        let config = DecoderConfig::from_json(&files.json("config.json")?.to_string())?;
        // Fetched now, by one rank, and so that saving cannot fail for want of a network.
        files.weights()?;
        export::COPIED_FILES.into_iter().try_for_each(|name| files.find(name).map(drop))?;
        let encoder = Encoder::new(&files)?;
        let [training, held_out] = load_data(&settings, &encoder, &config, ranks)?;
        let micro_batches =
            saved.as_ref().map_or(settings.grad_accum * ranks.count(), |saved| saved.micro_batches);
        let run = Run { settings, data_fingerprint: training.fingerprint(), micro_batches };
        let same_data =
            saved.as_ref().is_none_or(|saved| saved.data_fingerprint == run.data_fingerprint);
        ensure!(same_data, "the training data is not that of the run in {}", args.output.display());
        Ok(Self { run, resumes: saved.is_some(), files, config, encoder, training, held_out })
    }
}
