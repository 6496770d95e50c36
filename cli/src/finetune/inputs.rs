//! What a run reads, all checked before the weights load.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use chrono::{Datelike, NaiveDate};
use clap::ArgMatches;

use super::args::{Args, Settings, is_given};
use super::ranks::Ranks;
use super::run::{Data, RUN, Run};
use super::{memory, output};
use crate::adapter::Adapter;
use crate::chat::ChatTemplate;
use crate::console::{self, counted, note, percent, say};
use crate::data::Encoder;
use crate::hub::ModelFiles;
use crate::model::Model;

pub struct Inputs {
    pub folder: PathBuf,
    pub run: Run,
    pub resumes: bool,
    pub source: Model,
    pub encoder: Encoder,
    pub data: Data,
}

/// An adapter names the model, unless `--model` does, or a saved run.
fn open_model(run: &mut Run, is_model_named: bool) -> Result<Model> {
    let settings = &mut run.settings;
    let adapter = settings
        .adapters
        .adapter
        .as_deref()
        .map(|name| Adapter::open(ModelFiles::open(name)?))
        .transpose()?;
    if let Some(adapter) = adapter.as_ref().filter(|_| !is_model_named) {
        let (name, revision) = adapter.base()?;
        settings.model = name.to_owned();
        settings.revision = settings.revision.take().or(revision.map(str::to_owned));
        crate::flags::settle_name(&mut settings.model)?;
    }
    let base = ModelFiles::open_at(
        &settings.model,
        run.commit.as_deref().or(settings.revision.as_deref()),
    )?;
    run.commit = base.commit().map(str::to_owned);
    let model = Model::new(base, adapter)?;
    settings.lora(&model).map_or(Ok(()), |lora| model.config.check_lora(&lora))?;
    Ok(model)
}

fn new_run(settings: Settings, date: NaiveDate, ranks: usize) -> Run {
    Run {
        format: Some(crate::format::LATEST),
        micro_batches: settings.grad_accum * ranks,
        settings,
        data_fingerprint: 0,
        date: Some(date),
        commit: None,
        model_fingerprints: None,
        held_out_fingerprint: None,
        finished_steps: None,
    }
}

impl Inputs {
    pub fn read(args: &Args, matches: &ArgMatches, ranks: &Ranks) -> Result<Self> {
        if !ranks.leads() {
            console::silence();
        }
        let day = ranks.of_leader(crate::today().num_days_from_ce().into())?;
        let date =
            NaiveDate::from_num_days_from_ce_opt(day as i32).context("the date is invalid")?;
        ranks.leader_first(|| Self::read_alone(args, matches, date, ranks.count()))
    }

    fn read_alone(
        args: &Args,
        matches: &ArgMatches,
        date: NaiveDate,
        ranks: usize,
    ) -> Result<Self> {
        let (folder, settings, trains) =
            (args.output.clone(), args.settings.clone().settled()?, args.preview.is_none());
        let no_run = || format!("there is no run to resume: {} has no {RUN}", folder.display());
        let saved =
            args.resume.then(|| Run::saved_in(&folder)?.with_context(no_run)).transpose()?;
        let mut run = match &saved {
            Some(saved) => Run {
                settings: settings.resuming(&saved.settings, matches, ranks)?,
                ..saved.clone()
            },
            None => new_run(settings, date, ranks),
        };
        run.settings.validate(ranks)?;
        let source = open_model(&mut run, saved.is_some() || is_given(matches, "model"))?;
        match &saved {
            _ if !trains => {}
            Some(saved) => saved.require_checkpoint(&folder)?,
            None => output::check_free(&folder, &run.settings, args.overwrite)?,
        }

        let encoder = Encoder::new(&source, &run.settings.reading, run.format()?)?;
        let data = run.load_data(&encoder)?;
        plan_steps(&mut run, data.training.len())?;
        let mut inputs = Self { folder, run, resumes: saved.is_some(), source, encoder, data };
        inputs.warn();
        if trains {
            // Before the weights are even fetched.
            memory::check(&inputs, ranks, args.max_memory)?;
            inputs.identify()?;
            saved.map_or(Ok(()), |saved| inputs.run.require_same(&saved, &inputs.folder))?;
        }
        Ok(inputs)
    }

    fn identify(&mut self) -> Result<()> {
        if !self.run.format()?.allows_spare_tensors() {
            self.source.check_weights()?;
        }
        self.run.model_fingerprints = Some(self.source.fingerprints()?);
        self.run.data_fingerprint = self.data.training.fingerprint()?;
        self.run.held_out_fingerprint = Some(self.data.held_out.fingerprint()?);
        Ok(())
    }

    /// The template that the model is taught, if it is taught chats.
    pub fn template(&self) -> Option<&ChatTemplate> {
        self.encoder.template.as_ref().ok().filter(|_| self.data.has_chats)
    }

    fn warn(&self) {
        let vocabulary = &self.encoder.vocabulary;
        let ends = match self.template() {
            Some(template) => !matches!(template.turn_end(vocabulary), Ok(None)),
            None => self.data.is_text || vocabulary.end_of_text.is_some(),
        };
        if !ends {
            note!("warning: no special token ends an answer, so the model will not learn to stop");
        }
        let (longest, context) =
            (self.data.training.longest(), self.source.config.max_position_embeddings());
        if longest > context {
            note!("warning: an example has {longest} tokens, and the model was made for {context}");
        }
    }
}

/// Turns `--epochs` into steps, and says how much of the data they see.
fn plan_steps(run: &mut Run, examples: usize) -> Result<()> {
    let (per_step, settings) = (run.micro_batches * run.settings.batch_size, &mut run.settings);
    if let Some(epochs) = settings.epochs {
        settings.steps = (epochs * examples as f64 / per_step as f64).ceil() as usize;
    }
    let seen = settings.steps.checked_mul(per_step).filter(|&seen| seen < usize::MAX);
    let seen = seen.context("there are more steps than can be counted")?;
    ensure!(per_step <= 1 << 24, "a step of {per_step} examples is more than 16777216");
    let plan = format!("{} of {}", counted(settings.steps, "step"), counted(per_step, "example"));
    if seen < examples {
        let epoch = examples.div_ceil(per_step);
        say!(
            "run: {plan}, which see {} of the data; --epochs 1 would take {epoch}",
            percent(seen, examples)
        );
    } else {
        say!("run: {plan}, which see all of the data, {:.1} times", seen as f64 / examples as f64);
    }
    settings.schedule().map(drop)
}
