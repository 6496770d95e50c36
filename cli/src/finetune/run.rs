//! What identifies a run, as `run.json` stores it.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use chrono::NaiveDate;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::args::{Decay, Settings};
use super::output::{BEST_SCORE, CHECKPOINT};
use crate::console::{quoted, say};
use crate::data::{Dataset, Encoder};
use crate::folder::{self, ADAPTER, MODEL};
use crate::format::{self, Format};

pub const RUN: &str = "run.json";

/// A run of format 1 names no format, and has only the settings and the two fields after them. It
/// keeps that format when it resumes, and with it its way of reading and splitting the data.
#[derive(Clone, Serialize, Deserialize)]
pub struct Run {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub format: Option<u64>,
    pub settings: Settings,
    pub data_fingerprint: u32,
    /// In a step, over all ranks. It stays the same when the run resumes on another number of them.
    pub micro_batches: usize,
    /// What a chat template is told of today.
    pub date: Option<NaiveDate>,
    /// Of a model from the Hub.
    pub commit: Option<String>,
    /// Of the config, and of the weights.
    pub model_fingerprints: Option<[u32; 2]>,
    pub held_out_fingerprint: Option<u32>,
    /// The steps behind the saved model, once there is one.
    pub finished_steps: Option<usize>,
}

pub struct Data {
    pub training: Dataset,
    pub held_out: Dataset,
    pub has_chats: bool,
    pub is_text: bool,
}

impl Run {
    pub fn saved_in(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(RUN);
        let Some(json) = folder::read_json::<Value>(&path)? else { return Ok(None) };
        let is_known = json["format"].as_u64().is_none_or(|format| format <= format::LATEST);
        ensure!(
            is_known,
            "{} is of format {}: it needs a later msamp",
            path.display(),
            json["format"]
        );
        let mut run: Self = serde_json::from_value(json)
            .with_context(|| format!("{} is damaged", path.display()))?;
        let sizes = [run.micro_batches, run.settings.batch_size, run.settings.reading.seq_len];
        let is_whole =
            run.format().is_ok() && sizes.iter().all(|size| (1..=1 << 24).contains(size));
        ensure!(is_whole, "{} is damaged", path.display());
        if [MODEL, ADAPTER].iter().any(|name| folder.join(name).exists()) {
            run.finished_steps.get_or_insert(run.settings.steps);
        }
        Ok(Some(run))
    }

    pub fn format(&self) -> Result<Format> {
        Format::of_run(self.format, self.date).context("the run is of no known format")
    }

    /// The run whose output, or whose best weights, `folder` holds.
    pub fn that_made(folder: &Path) -> Result<Option<Self>> {
        Self::saved_in(&if folder.join(BEST_SCORE).exists() {
            folder.join("..")
        } else {
            folder.to_owned()
        })
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        folder::write_json(&folder.join(RUN), self)
    }

    /// Reads and splits the data, and prints what they are.
    pub fn load_data(&self, encoder: &Encoder) -> Result<Data> {
        let Settings { reading, eval_data, batch_size, .. } = &self.settings;
        let needed = if eval_data.is_empty() { 2 } else { 1 };
        let mut all = encoder.load(&reading.data)?.reported("data", needed)?;
        let given = (!eval_data.is_empty())
            .then(|| encoder.load(eval_data)?.reported("held-out data", 1))
            .transpose()?;
        let reports: Vec<_> = [&all].into_iter().chain(&given).map(|own| &own.report).collect();
        encoder.require_flags_used(&reports)?;
        let held_out = match given {
            Some(given) => given.examples,
            None => self.format()?.hold_out(&mut all.examples, all.report.is_text(), *batch_size),
        };
        let (training, has_chats, is_text) =
            (all.examples, all.report.has_chats, all.report.is_text());
        say!(
            "split: {} examples ({} tokens) to train on, {} held out",
            training.len(),
            training.token_count(),
            held_out.len()
        );
        Ok(Data { training, held_out, has_chats, is_text })
    }

    /// Fails if resuming would train again from the start, over a finished model.
    pub fn require_checkpoint(&self, folder: &Path) -> Result<()> {
        if self.finished_steps.is_some() && !folder.join(CHECKPOINT).exists() {
            let flag = if folder.join(ADAPTER).exists() { "--adapter" } else { "--model" };
            bail!(
                "the run in {} is finished, and has no checkpoint to go on from, which --save-every \
                 would have kept. To train its result further, pass {flag} {} and another --output",
                folder.display(),
                quoted(folder)
            );
        }
        Ok(())
    }

    /// Fails unless this goes on with the run that was `saved`.
    pub fn require_same(&self, saved: &Self, folder: &Path) -> Result<()> {
        let (shown, steps) = (folder.display(), self.settings.steps);
        ensure!(
            self.data_fingerprint == saved.data_fingerprint,
            "the training data is not that of the run in {shown}"
        );
        if let (Some(now), Some(then)) = (self.model_fingerprints, saved.model_fingerprints) {
            for (index, part) in ["config", "weights"].into_iter().enumerate() {
                ensure!(
                    now[index] == then[index],
                    "the {part} of {} changed since the run in {shown} began",
                    self.settings.model
                );
            }
        }
        ensure!(
            saved.settings.eval_every.is_none()
                || self.held_out_fingerprint == saved.held_out_fingerprint,
            "the held-out data is not that by which the run in {shown} picks its best weights"
        );
        ensure!(
            self.settings.schedule == Decay::Constant || steps == saved.settings.steps,
            "the learning rate of the run in {shown} falls over {} steps, so it cannot have {steps}",
            saved.settings.steps
        );
        let finished = saved.finished_steps.unwrap_or(0);
        ensure!(
            steps >= finished,
            "the model in {shown} has had {finished} steps, past --steps {steps}"
        );
        Ok(())
    }
}
