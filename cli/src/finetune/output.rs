//! The output folder: whose run it holds, and the run's metrics.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::args::Settings;
use super::run::{RUN, Run};
use crate::folder::{self, is_same};

const METRICS: &str = "metrics.jsonl";
pub const CHECKPOINT: &str = "checkpoint.safetensors";
pub const PLOT: &str = "loss.svg";
/// The folder of the weights with the lowest held-out loss, and the file in it that says which they are.
pub const BEST: &str = "best";
pub const BEST_SCORE: &str = "best.json";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Best {
    pub step: usize,
    pub held_out_loss: f64,
}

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

/// The files of a run. The checkpoint is first, so that clearing never leaves it without the rest.
fn own_files() -> impl Iterator<Item = &'static str> {
    [CHECKPOINT].into_iter().chain(folder::model_files()).chain([PLOT, METRICS, RUN])
}

fn best_files() -> impl Iterator<Item = &'static str> {
    [BEST_SCORE].into_iter().chain(folder::model_files())
}

/// Fails if starting a new run in `folder` would destroy something.
pub fn check_free(folder: &Path, settings: &Settings, overwrite: bool) -> Result<()> {
    ensure!(folder.is_dir() || !folder.exists(), "--output {} is not a folder", folder.display());
    let best = folder.join(BEST);
    let is_source = |source: &String| is_same(source, folder) || is_same(source, &best);
    ensure!(
        !is_source(&settings.model) && !settings.adapters.adapter.iter().any(is_source),
        "--output is the model's own folder: choose another"
    );
    let mut all =
        own_files().map(|name| folder.join(name)).chain(best_files().map(|name| best.join(name)));
    match all.find(|path| path.exists()) {
        Some(file) if !overwrite => bail!(
            "{} already exists: pass --resume to continue that run, --overwrite to replace it, or another --output",
            file.display()
        ),
        _ => Ok(()),
    }
}

/// A folder that this process has to itself.
pub struct Output {
    pub history: Vec<Metrics>,
    pub best: Option<Best>,
    metrics: File,
    _lock: File,
}

impl Output {
    /// Keeps the metrics of the first `steps_done` steps, or clears the folder for a new run.
    pub fn open(folder: &Path, run: &Run, steps_done: Option<usize>) -> Result<Self> {
        let cannot_write = || format!("cannot write to {}", folder.display());
        fs::create_dir_all(folder).with_context(cannot_write)?;
        let lock = File::create(folder.join(".lock")).with_context(cannot_write)?;
        ensure!(
            !matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock)),
            "another run is writing to {}",
            folder.display()
        );
        if steps_done.is_none() {
            folder::remove(folder, own_files())?;
            folder::remove_shards(folder)?;
            folder::remove(&folder.join(BEST), best_files())?;
            // It stays if it has files of the user's.
            let _ = fs::remove_dir(folder.join(BEST));
        }
        run.save(folder)?;
        let mut metrics =
            File::options().read(true).append(true).create(true).open(folder.join(METRICS))?;
        let mut text = String::new();
        metrics.read_to_string(&mut text)?;
        let lines = text
            .split_inclusive('\n')
            .take(steps_done.unwrap_or(0))
            .filter(|line| line.ends_with('\n'));
        let kept = lines.map_while(|line| {
            Some((serde_json::from_str::<Metrics>(line).ok()?, line.len() as u64))
        });
        let (history, lengths): (Vec<_>, Vec<_>) = kept.unzip();
        metrics.set_len(lengths.iter().sum())?;
        let best = folder::read_json(&folder.join(BEST).join(BEST_SCORE))?;
        Ok(Self { history, best, metrics, _lock: lock })
    }

    pub fn record(&mut self, metrics: Metrics) -> Result<()> {
        let line = serde_json::to_string(&metrics)? + "\n";
        self.history.push(metrics);
        self.metrics.write_all(line.as_bytes()).with_context(|| format!("cannot write {METRICS}"))
    }
}
