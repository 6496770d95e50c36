//! The record of each step: a line of JSON, and the same numbers for TensorBoard.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::tensorboard;
use crate::folder::{self, EVENTS, METRICS};
use crate::plot;

const HELD_OUT_TAG: &str = "eval/loss";

#[derive(Serialize, Deserialize)]
pub struct Metrics {
    pub step: usize,
    /// `None` where the value is not finite, which JSON cannot say.
    pub loss: Option<f64>,
    pub grad_norm: Option<f64>,
    pub lr: f64,
    pub skipped: bool,
    /// Of a step that `--step-in-backward` cut short: the layers that it had updated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub updated_layers: Option<usize>,
    pub tokens: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_out_loss: Option<f64>,
}

impl Metrics {
    /// Under the tags of transformers' `Trainer`.
    fn event(&self) -> Vec<u8> {
        let scalars = [
            ("train/loss", self.loss),
            ("train/grad_norm", self.grad_norm),
            ("train/learning_rate", Some(self.lr)),
            (HELD_OUT_TAG, self.held_out_loss),
        ];
        tensorboard::scalars(
            self.step,
            scalars.into_iter().filter_map(|(tag, value)| Some((tag, value?))),
        )
    }
}

/// The steps so far.
pub struct History {
    loss_before: f64,
    steps: Vec<Metrics>,
}

impl History {
    /// The first `done` steps that `home` has a record of. A killed run may have recorded later ones.
    pub fn read(home: &Path, done: usize, loss_before: f64) -> Self {
        let text = std::fs::read_to_string(home.join(METRICS)).unwrap_or_default();
        let steps = text.lines().take(done).map_while(|line| serde_json::from_str(line).ok());
        Self { loss_before, steps: steps.collect() }
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        let mut events =
            [tensorboard::header(), tensorboard::scalars(0, [(HELD_OUT_TAG, self.loss_before)])]
                .concat();
        events.extend(self.steps.iter().flat_map(Metrics::event));
        folder::write(&folder.join(EVENTS), events)?;
        folder::write(
            &folder.join(METRICS),
            self.steps.iter().map(line).collect::<Result<String>>()?,
        )
    }
}

fn line(metrics: &Metrics) -> Result<String> {
    Ok(serde_json::to_string(metrics)? + "\n")
}

/// Adds to the files that a [`History`] has saved.
pub struct Log {
    history: History,
    metrics: File,
    events: File,
}

impl Log {
    pub fn open(home: &Path, history: History) -> Result<Self> {
        let open = |name: &str| File::options().append(true).open(home.join(name));
        Ok(Self { history, metrics: open(METRICS)?, events: open(EVENTS)? })
    }

    pub fn record(&mut self, metrics: Metrics) -> Result<()> {
        self.metrics
            .write_all(line(&metrics)?.as_bytes())
            .with_context(|| format!("cannot write {METRICS}"))?;
        self.events
            .write_all(&metrics.event())
            .with_context(|| format!("cannot write {EVENTS}"))?;
        self.history.steps.push(metrics);
        Ok(())
    }

    /// Records the held-out loss after `done` steps, and gives the plot of the run.
    pub fn finish(mut self, done: usize, loss_after: f64) -> Result<String> {
        let History { loss_before, steps } = &self.history;
        if steps.last().is_some_and(|last| last.held_out_loss.is_none()) {
            self.events.write_all(&tensorboard::scalars(done, [(HELD_OUT_TAG, loss_after)]))?;
        }
        let training =
            steps.iter().filter_map(|metrics| Some((metrics.step as f64, metrics.loss?)));
        let earlier = steps.iter().filter(|metrics| metrics.step < done);
        let between =
            earlier.filter_map(|metrics| Some((metrics.step as f64, metrics.held_out_loss?)));
        let held_out =
            [(0.0, *loss_before)].into_iter().chain(between).chain([(done as f64, loss_after)]);
        let curves = [
            ("training".to_owned(), training.collect()),
            ("held-out".to_owned(), held_out.collect()),
        ];
        plot::loss_curves("Fine-tuning loss", &curves)
    }
}
