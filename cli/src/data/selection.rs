//! From what `--data` names to the files that are read, and those that are passed over.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::{Encoder, format_2};
use crate::console::{one_line, say};
use crate::folder;
use crate::hub::{self, Choice, DataSet};
use crate::input::names::{self, Split};
use crate::input::{self, Contents};

const MOST_NAMED_AS_READ: usize = 100;

/// The commit of each data set on the Hub.
pub type Commits = BTreeMap<String, String>;

/// With no files, the built-in text.
#[derive(Default)]
pub struct Selection {
    /// What was named.
    sources: Vec<String>,
    /// Each file's path, and the name that it is shown by.
    files: Vec<(PathBuf, String)>,
    /// The names of the other files, by the reason.
    passed_over: BTreeMap<&'static str, Vec<String>>,
    is_held_out_too: bool,
    pub has_hub: bool,
}

impl Selection {
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().map(|(path, _)| path)
    }

    pub fn name(&self) -> String {
        one_line(&match &self.sources[..] {
            [] => "the built-in text".to_owned(),
            [only] => only.clone(),
            [first, rest @ ..] => format!("{first} and {} more", rest.len()),
        })
    }

    pub(super) fn print(&self, label: &str) {
        say!("{label}: {}", self.name());
        let names: Vec<_> = self.files.iter().map(|(_, name)| name.as_str()).collect();
        if self.sources.len() > 1 || names != self.sources {
            let (named, rest) = names.split_at(names.len().min(MOST_NAMED_AS_READ));
            let more =
                if rest.is_empty() { String::new() } else { format!(", and {} more", rest.len()) };
            say!("  read: {}{more}", one_line(&named.join(", ")));
        }
        if self.is_held_out_too {
            say!("  these are the held-out data too, so that loss says nothing of new data");
        }
        for (reason, names) in &self.passed_over {
            say!("  passed over, as {reason}: {}", one_line(&names.join(", ")));
        }
    }

    /// Passes over the files that `is_out`, unless that is all of them. It says whether it was.
    fn pass_over(&mut self, reason: &'static str, is_out: impl Fn(&Path, &str) -> bool) -> bool {
        let (out, kept): (Vec<_>, Vec<_>) = std::mem::take(&mut self.files)
            .into_iter()
            .partition(|(path, name)| is_out(path, name));
        if kept.is_empty() {
            self.files = out;
            return !self.files.is_empty();
        }
        self.files = kept;
        out.into_iter()
            .for_each(|(_, name)| self.passed_over.entry(reason).or_default().push(name));
        false
    }

    fn pass_over_held_out(&mut self, held_out: &[PathBuf]) -> bool {
        let held_out: Vec<_> =
            held_out.iter().filter_map(|path| path.canonicalize().ok()).collect();
        let is_held_out = |path: &Path, _: &str| {
            path.canonicalize()
                .is_ok_and(|path| held_out.iter().any(|other| path.starts_with(other)))
        };
        self.pass_over("held-out data", is_held_out)
    }

    fn add(&mut self, other: Self) {
        self.files.extend(other.files);
        for (reason, names) in other.passed_over {
            self.passed_over.entry(reason).or_default().extend(names);
        }
    }

    /// All under `folder`, in the order of their names, which start from `root`.
    fn walk(&mut self, root: &Path, folder: &Path, depth: usize) -> Result<()> {
        ensure!(depth < 16, "{} is more than 16 folders deep", folder.display());
        let is_output = folder::holds_model_or_run(folder);
        for path in input::listed(folder)? {
            let name = path.strip_prefix(root).unwrap_or(&path).display().to_string();
            let reason = if names::is_litter(&path) {
                "hidden, or a backup"
            } else if folder::holds_model_or_run(&path)
                || is_output && folder::is_output_file(&name)
            {
                "a model or a run"
            } else if path.is_dir() {
                self.walk(root, &path, depth + 1)?;
                continue;
            } else if names::describes_data(&path) {
                "a description of the data"
            } else {
                self.files.push((path, name));
                continue;
            };
            self.passed_over.entry(reason).or_default().push(name);
        }
        Ok(())
    }
}

impl Encoder {
    /// The files of `paths` that are not among `held_out`. Data sets on the Hub are read at their `commits`,
    /// which gain those of new ones.
    pub fn select(
        &self,
        paths: &[PathBuf],
        held_out: &[PathBuf],
        choice: &Choice,
        commits: &mut Commits,
    ) -> Result<Selection> {
        let mut selection = Selection::default();
        for path in paths {
            let mut source = path.display().to_string();
            if commits.contains_key(&source) || hub::is_data_set(path) {
                // The flags speak of the data set of `--data`, if there are two.
                let data = &self.flags.data;
                let is_other = !data.contains(path) && data.iter().any(|own| hub::is_data_set(own));
                let revision = commits.get(&source).or(self
                    .flags
                    .data_revision
                    .as_ref()
                    .filter(|_| !is_other));
                let data_set = DataSet::open(&source, revision.map(String::as_str))?;
                commits.insert(source, data_set.commit().to_owned());
                let subset = choice.subset.filter(|name| !is_other || data_set.has_subset(name));
                let files;
                (source, files) = data_set.fetch(&Choice { subset, ..*choice })?;
                selection.files.extend(files.into_iter().map(|(name, path)| (path, name)));
                selection.has_hub = true;
            } else if !path.is_dir() {
                selection.files.push((path.clone(), source.clone()));
            } else if self.format.reads_strictly() {
                selection.add(self.in_folder(path, held_out, choice.is_for_training())?);
            } else {
                let named = |file: PathBuf| {
                    (file.clone(), file.strip_prefix(path).unwrap_or(&file).display().to_string())
                };
                selection.files.extend(format_2::files_in(path)?.into_iter().map(named));
            }
            selection.sources.push(source);
        }
        selection.is_held_out_too =
            self.format.reads_strictly() && selection.pass_over_held_out(held_out);
        Ok(selection)
    }

    fn in_folder(
        &self,
        folder: &Path,
        held_out: &[PathBuf],
        is_for_training: bool,
    ) -> Result<Selection> {
        let mut found = Selection::default();
        found.walk(folder, folder, 0)?;
        ensure!(!found.files.is_empty(), "{} has no data files", folder.display());
        let is_records = |path: &Path| {
            let may_be = names::holds_prose(path) || names::extension(path).is_empty();
            names::holds_records(path)
                || may_be && matches!(self.open(path), Ok(Contents::Records { .. }))
        };
        found.pass_over_held_out(held_out);
        found.pass_over("not records", |path, _| !is_records(path));
        // Beside mostly prose, a script is stray. In a folder of code, the prose is data too.
        if 2 * found.paths().filter(|path| names::holds_prose(path)).count() >= found.files.len() {
            found.pass_over("not a text file", |path, _| !names::is_data_file(path));
        }
        let is_other_split = |_: &Path, name: &str| {
            Split::of(Path::new(name))
                .is_some_and(|split| (split == Split::Train) != is_for_training)
        };
        let reason = if is_for_training {
            "a test split, which --eval-data can name"
        } else {
            "a training split"
        };
        found.pass_over(reason, is_other_split);
        Ok(found)
    }
}
