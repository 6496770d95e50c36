//! What an output folder holds already, and which of it is the program's to replace.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::{is_taken, require_no_input};
use crate::folder::{self, ADAPTER, BEST, BEST_SCORE, RUN, RUN_FILES, TOOL_TEMPLATE};

/// The hidden folder for what is staged, and for the list of the program's files.
pub(super) const STATE: &str = ".msamp";
pub(super) const LIST: &str = "files.json";

/// Copies of what `tokenizer.json` holds. A model does without them, and a user may have files of these names.
const SPARE: [&str; 2] = ["vocab.json", "merges.txt"];

/// The files of a folder that have the names of a model's, or of a run's. Names start from the folder.
pub struct Contents {
    folder: PathBuf,
    /// Those that the program has listed as its own, or else, with no list, those of a model or a run.
    pub ours: BTreeSet<String>,
    foreign: BTreeSet<String>,
}

fn model_names(folder: &Path, prefix: &str) -> Vec<String> {
    let names =
        folder::model_files().map(str::to_owned).chain(folder::shards(&folder.join(prefix)));
    names.map(|name| format!("{prefix}{name}")).collect()
}

impl Contents {
    /// For a folder that is to hold a model.
    pub fn of_model(folder: &Path) -> Result<Self> {
        Self::among(folder, model_names(folder, ""))
    }

    /// For one that is to hold a run.
    pub fn of_run(folder: &Path) -> Result<Self> {
        let others =
            RUN_FILES.map(str::to_owned).into_iter().chain([format!("{BEST}/{BEST_SCORE}")]);
        let models = [model_names(folder, ""), model_names(folder, &format!("{BEST}/"))].concat();
        Self::among(folder, others.chain(models).collect())
    }

    fn among(folder: &Path, names: Vec<String>) -> Result<Self> {
        let shown = folder.display();
        ensure!(folder.is_dir() || !is_taken(folder), "--output {shown} is not a folder");
        let parents = names.iter().flat_map(|name| Path::new(name).ancestors().skip(1));
        let parents = parents.filter(|parent| !parent.as_os_str().is_empty());
        for inner in parents.chain([Path::new(STATE)]).map(|parent| folder.join(parent)) {
            ensure!(
                inner.symlink_metadata().ok().is_none_or(|found| found.is_dir()),
                "{} is a link or a file, where the output needs a folder of its own: move it, or \
                 choose another --output",
                inner.display()
            );
        }
        let listed: Option<BTreeSet<String>> = folder::read_json(&folder.join(STATE).join(LIST))?;
        let is_run = folder::read_json::<serde_json::Value>(&folder.join(RUN))
            .is_ok_and(|run| run.is_some_and(|run| run["data_fingerprint"].is_u64()));
        let present: Vec<_> =
            names.into_iter().filter(|name| is_taken(&folder.join(name))).collect();
        let is_weights = |name: &&String| is_of_model(name) && folder::is_weights(name);
        let (adapter, whole): (Vec<_>, Vec<_>) =
            present.iter().filter(is_weights).partition(|name| *name == ADAPTER);
        let is_ours = |name: &String| {
            let is_own = match &listed {
                Some(listed) => {
                    listed.contains(name) || is_run && RUN_FILES.contains(&name.as_str())
                }
                None if is_spare(name) => false,
                // A run saves an adapter or a model, and never both.
                None if is_run => adapter.is_empty() || !whole.contains(&name),
                None => is_of_model(name) && adapter.len() + whole.len() > 0,
            };
            is_own && !folder.join(name).symlink_metadata().is_ok_and(|found| found.is_dir())
        };
        let (ours, foreign) = present.iter().cloned().partition(is_ours);
        Ok(Self { folder: folder.to_owned(), ours, foreign })
    }

    /// Fails if new files here would replace one of `inputs`, or a file of the user's.
    pub fn require_replaceable(&self, inputs: &[PathBuf]) -> Result<()> {
        let in_the_way = || self.foreign.iter().filter(|name| !is_spare(name));
        let replaced = self.ours.iter().chain(in_the_way()).map(|name| self.folder.join(name));
        require_no_input(&Vec::from_iter(replaced), inputs)?;
        if let Some(name) = in_the_way().next() {
            bail!(
                "{} is no part of a model or a run that was saved there, and the output needs its \
                 name: move it, or choose another --output",
                self.folder.join(name).display()
            );
        }
        Ok(())
    }

    /// One of the program's files here, if there is any.
    pub fn first(&self) -> Option<PathBuf> {
        self.ours.first().map(|name| self.folder.join(name))
    }

    /// Whether a new file of this name must give way to the user's.
    pub(super) fn keeps(&self, name: &str) -> bool {
        is_spare(name) && self.foreign.contains(name)
    }
}

fn is_spare(name: &str) -> bool {
    name.rsplit('/').next().is_some_and(|file| SPARE.contains(&file))
}

/// Whether it is a file of the model at the top of the folder.
pub fn is_of_model(name: &str) -> bool {
    name == TOOL_TEMPLATE || !name.contains('/') && !RUN_FILES.contains(&name)
}
