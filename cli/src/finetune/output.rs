//! The folder of a run. One that replaces another works beside it, in `next-run`, until it is whole.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::args::Args;
use crate::console::quoted;
use crate::destination::{Contents, Folder};
use crate::folder::{self, BEST, BEST_SCORE, CHECKPOINT, NEXT_RUN, RUN};

/// What `best.json` holds.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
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

/// The folder of a run that is to replace the one in `output`, if there is any.
fn next_of(output: &Path) -> Option<PathBuf> {
    Some(output.join(NEXT_RUN)).filter(|next| Folder::is_inner(next))
}

/// Where the latest run of `output` has its files.
pub fn home_of(output: &Path) -> PathBuf {
    next_of(output).filter(|next| next.join(RUN).exists()).unwrap_or(output.to_owned())
}

fn is_result(name: &str) -> bool {
    !name.contains('/') && folder::is_weights(name)
}

/// Fails if a run in `output` would destroy something. It gives whether there is one to replace.
pub fn require_free(
    output: &Path,
    inputs: &[PathBuf],
    Args { overwrite, resume, .. }: &Args,
) -> Result<bool> {
    let (old, next) = (Contents::of_run(output)?, output.join(NEXT_RUN));
    let unfinished = next_of(output).map(|next| Contents::of_run(&next)).transpose()?;
    let all = || [&old].into_iter().chain(&unfinished);
    all().try_for_each(|contents| contents.require_replaceable(inputs))?;
    let Some(file) = all().find_map(Contents::first) else { return Ok(false) };
    if !resume {
        ensure!(
            *overwrite,
            "{} already exists: pass --resume to continue that run, --overwrite to replace it, or another --output",
            file.display()
        );
        Folder::require_room_for_inner(&next)?;
        ensure!(
            !unfinished.iter().flat_map(|contents| &contents.ours).any(|name| is_result(name)),
            "{} has a trained model that is not yet in its place: finish it with --resume, or remove that folder",
            next.display()
        );
    }
    Ok(true)
}

/// The folders that this process has to itself.
pub struct Output {
    target: Folder,
    next: Option<Folder>,
}

impl Output {
    /// Checks again under the lock, since another run may have come first.
    pub fn for_new_run(output: &Path, inputs: &[PathBuf], args: &Args) -> Result<Self> {
        let target = Folder::lock(output, Contents::of_run)?;
        let replaces = require_free(output, inputs, args)?;
        let next = replaces
            .then(|| Folder::lock_inner(&output.join(NEXT_RUN), Contents::of_run))
            .transpose()?;
        Ok(Self { target, next })
    }

    /// It ends any swap that a kill has cut short.
    pub fn of_saved_run(output: &Path) -> Result<Self> {
        let has_files = |folder: &Path| folder.join(RUN).exists() || Folder::is_in_swap(folder);
        if !has_files(output) && !next_of(output).is_some_and(|next| has_files(&next)) {
            bail!("there is no run to resume: {} has no {RUN}", output.display());
        }
        let target = Folder::lock(output, Contents::of_run)?;
        let next = next_of(output).map(|next| Folder::lock(&next, Contents::of_run)).transpose()?;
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
            "output: the run works in {next}, and replaces what {target} holds once it is whole. To give it up, remove its folder"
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
        let is_of_use = |name: &String| name == CHECKPOINT || is_result(name);
        let has_learned =
            Best::saved_in(&next.path).is_ok_and(|best| best.is_some_and(|best| best.step > 0));
        let is_empty = next.contents().is_ok_and(|contents| !contents.ours.iter().any(is_of_use));
        if is_empty && !has_learned && !Folder::is_in_swap(&next.path) {
            let _ = next.discard();
        }
    }
}
