//! The folder of a run. One that replaces another works beside it, in `next-run`, until it is whole.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::console::quoted;
use crate::destination::{Contents, Folder};
use crate::folder::{self, BEST, BEST_SCORE, CHECKPOINT, NEXT_RUN, RUN};

/// What `best.json` holds.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Best {
    pub step: usize,
    pub held_out_loss: f64,
}

impl Best {
    pub fn saved_in(home: &Path) -> Result<Option<Self>> {
        folder::read_json(&home.join(BEST).join(BEST_SCORE))
    }

    pub fn save(self, home: &Path) -> Result<()> {
        folder::write_json(&home.join(BEST).join(BEST_SCORE), &self)
    }
}

/// Where the latest run of `output` has its files.
pub fn home_of(output: &Path) -> PathBuf {
    Some(output.join(NEXT_RUN)).filter(|next| next.join(RUN).exists()).unwrap_or(output.to_owned())
}

/// Fails if a run in `output` would destroy something. It gives whether there is one to replace.
pub fn require_free(output: &Path, inputs: &[PathBuf], may_replace: bool) -> Result<bool> {
    let (old, next) = (Contents::of_run(output)?, output.join(NEXT_RUN));
    old.require_replaceable(inputs)?;
    let unfinished = next_contents(&next)?;
    unfinished.require_replaceable(inputs)?;
    match old.first().or(unfinished.first()) {
        Some(file) if !may_replace => bail!(
            "{} already exists: pass --resume to continue that run, --overwrite to replace it, or another --output",
            file.display()
        ),
        found => Ok(found.is_some()),
    }
}

fn next_contents(next: &Path) -> Result<Contents> {
    anyhow::ensure!(
        !next.is_symlink(),
        "{} is a link, where a run needs a folder of its own: move it",
        next.display()
    );
    Contents::of_run(next)
}

/// The folders that this process has to itself.
pub struct Output {
    target: Folder,
    next: Option<Folder>,
}

impl Output {
    /// Checks again under the lock, since another run may have come first.
    pub fn for_new_run(output: &Path, inputs: &[PathBuf], overwrite: bool) -> Result<Self> {
        let target = Folder::lock(output, Contents::of_run)?;
        let replaces = require_free(output, inputs, overwrite)?;
        let next =
            replaces.then(|| Folder::lock(&output.join(NEXT_RUN), next_contents)).transpose()?;
        Ok(Self { target, next })
    }

    /// It ends any swap that a kill has cut short.
    pub fn of_saved_run(output: &Path) -> Result<Self> {
        let has_files = |folder: &Path| folder.join(RUN).exists() || Folder::is_in_swap(folder);
        let next = output.join(NEXT_RUN);
        if !has_files(output) && !has_files(&next) {
            bail!("there is no run to resume: {} has no {RUN}", output.display());
        }
        let target = Folder::lock(output, Contents::of_run)?;
        let next = next.exists().then(|| Folder::lock(&next, next_contents)).transpose()?;
        let mut output = Self { target, next };
        if let Some(left_over) = output.next.take_if(|next| !next.path.join(RUN).exists()) {
            left_over.discard()?;
        }
        Ok(output)
    }

    /// Where the run's files are written.
    pub fn home(&self) -> &Folder {
        self.next.as_ref().unwrap_or(&self.target)
    }

    /// What to tell the user of a run that is not yet in its place.
    pub fn notice(&self) -> Option<String> {
        let (next, target) = (quoted(&self.next.as_ref()?.path), quoted(&self.target.path));
        Some(format!(
            "output: the run works in {next}, and replaces what {target} holds once it is whole"
        ))
    }

    pub fn is_aside(&self) -> bool {
        self.next.is_some()
    }

    /// Puts a run that is whole in the place of the one that it replaces.
    pub fn settle(&mut self) -> Result<()> {
        self.next.take().map_or(Ok(()), |next| self.target.take_over(&next))
    }
}

/// A failed run that has nothing to go on from must not hide the old one from `--resume`.
impl Drop for Output {
    fn drop(&mut self) {
        let Some(next) = &self.next else { return };
        let is_of_use =
            |name: &String| name == CHECKPOINT || !name.contains('/') && folder::is_weights(name);
        let has_learned =
            Best::saved_in(&next.path).is_ok_and(|best| best.is_some_and(|best| best.step > 0));
        let is_empty = next.contents().is_ok_and(|contents| !contents.ours.iter().any(is_of_use));
        if is_empty && !has_learned && !Folder::is_in_swap(&next.path) {
            let _ = next.discard();
        }
    }
}
