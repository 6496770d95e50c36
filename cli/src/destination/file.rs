//! An output that is one file.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempPath;

use super::{is_taken, require_no_input, resolve};

pub struct NewFile {
    pub path: PathBuf,
    overwrite: bool,
}

impl NewFile {
    /// Fails if the file would replace one of `inputs`, or, unless `overwrite`, anything.
    pub fn claim(given: &Path, overwrite: bool, inputs: &[PathBuf]) -> Result<Self> {
        let name = given.file_name().filter(|_| !given.to_string_lossy().ends_with('/'));
        let not_a_file = || format!("{} is a folder: name a file", given.display());
        // A link is replaced, and not what it leads to.
        let folder = resolve(&Path::new(".").join(given).with_file_name(""))?;
        let path = folder.strip_prefix(".").unwrap_or(&folder).join(name.with_context(not_a_file)?);
        ensure!(!path.is_dir(), not_a_file());
        ensure!(path.is_file() || !path.exists(), "{} is not an ordinary file", path.display());
        require_no_input(std::slice::from_ref(&path), inputs)?;
        let file = Self { path, overwrite };
        file.require_free()?;
        Ok(file)
    }

    fn require_free(&self) -> Result<()> {
        ensure!(
            self.overwrite || !is_taken(&self.path),
            "{} already exists: pass --overwrite to replace it, or choose another name",
            self.path.display()
        );
        Ok(())
    }

    /// Has `write` make a file at the path that it is given, and then swaps that in.
    pub fn publish(&self, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let cannot_write = || format!("cannot write {}", self.path.display());
        let folder = Path::new(".").join(&self.path).with_file_name("");
        std::fs::create_dir_all(&folder).with_context(cannot_write)?;
        let stage = tempfile::Builder::new().prefix(".msamp-").tempdir_in(folder);
        let stage = stage.with_context(cannot_write)?;
        let staged = stage.path().join(self.path.file_name().unwrap_or_default());
        write(&staged)?;
        self.require_free()?;
        let staged = TempPath::try_from_path(staged)?;
        if self.overwrite {
            staged.persist(&self.path)
        } else {
            staged.persist_noclobber(&self.path)
        }
        .with_context(cannot_write)
    }
}
