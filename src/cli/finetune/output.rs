//! The output folder: whose run it holds, and the run's metrics.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::args::Settings;
use super::export::COPIED_FILES;

const RUN: &str = "run.json";
const METRICS: &str = "metrics.jsonl";
pub const CHECKPOINT: &str = "checkpoint.safetensors";
pub const MODEL: &str = "model.safetensors";
pub const ADAPTER: &str = "adapter_model.safetensors";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const PLOT: &str = "loss.svg";

/// What identifies a run.
#[derive(Serialize, Deserialize)]
pub struct Run {
    pub settings: Settings,
    pub data_fingerprint: u32,
    /// In a step, over all ranks. It stays the same when the run resumes on another number of them.
    pub micro_batches: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Metrics {
    pub step: usize,
    /// `None` where the value is not finite, which JSON cannot say.
    pub loss: Option<f64>,
    pub grad_norm: Option<f64>,
    pub lr: f64,
    pub skipped: bool,
    pub tokens: usize,
}

/// The files of a run. The checkpoint is first, so that clearing never leaves it without the rest.
fn own_files(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let names = [CHECKPOINT, MODEL, ADAPTER, ADAPTER_CONFIG, PLOT, METRICS, "config.json", RUN];
    names.into_iter().chain(COPIED_FILES).map(|name| folder.join(name)).filter(|path| path.exists())
}

pub fn saved_run(folder: &Path) -> Result<Option<Run>> {
    let path = folder.join(RUN);
    let read = || {
        serde_json::from_str(&crate::cli::text::read(&path)?)
            .with_context(|| format!("{} is damaged", path.display()))
    };
    path.exists().then(read).transpose()
}

/// Fails if starting a new run in `folder` would destroy something.
pub fn check_free(folder: &Path, settings: &Settings, overwrite: bool) -> Result<()> {
    ensure!(folder.is_dir() || !folder.exists(), "--output {} is not a folder", folder.display());
    let is_model =
        fs::canonicalize(folder).is_ok_and(|folder| folder == Path::new(&settings.model));
    ensure!(!is_model, "--output is the model's own folder: choose another");
    match own_files(folder).next() {
        Some(file) if !overwrite => {
            bail!(
                "{} already exists: pass --resume to continue that run, --overwrite to replace it, or another --output",
                file.display()
            )
        }
        _ => Ok(()),
    }
}

/// Writes a small file so that it is whole or absent.
pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let partial = path.with_added_extension("partial");
    let written = File::create(&partial)
        .and_then(|mut file| file.write_all(contents.as_ref()).and_then(|()| file.sync_all()));
    written
        .and_then(|()| fs::rename(&partial, path))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// A folder that this process has to itself.
pub struct Output {
    pub history: Vec<Metrics>,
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
            own_files(folder).try_for_each(fs::remove_file).with_context(cannot_write)?;
        }
        write(&folder.join(RUN), serde_json::to_string_pretty(run)?)?;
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
        Ok(Self { history, metrics, _lock: lock })
    }

    pub fn record(&mut self, metrics: Metrics) -> Result<()> {
        let line = serde_json::to_string(&metrics)? + "\n";
        self.history.push(metrics);
        self.metrics.write_all(line.as_bytes()).with_context(|| format!("cannot write {METRICS}"))
    }
}
