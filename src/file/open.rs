//! A file of weights that stays open, and is read where its header says.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::SystemTime;

use crate::error::{Error, Result};
use crate::sync::lock;

pub(crate) struct OpenFile {
    pub path: PathBuf,
    pub(super) file: Mutex<File>,
    pub(super) size: u64,
    modified: Option<SystemTime>,
}

impl OpenFile {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(Error::io(path))?;
        let metadata = file.metadata().map_err(Error::io(path))?;
        Ok(Self {
            path: path.to_owned(),
            file: Mutex::new(file),
            size: metadata.len(),
            modified: metadata.modified().ok(),
        })
    }

    /// Fails if something has written into the file since it was opened. Replacing it does no harm.
    pub fn require_unchanged(&self) -> Result<()> {
        let now = lock(&self.file).metadata().map_err(Error::io(&self.path))?;
        if now.modified().ok() == self.modified {
            return Ok(());
        }
        Err(Error::FileChanged { path: self.path.clone() })
    }

    pub(super) fn read_at(&self, position: u64, out: &mut [u8]) -> Result<()> {
        let mut file = lock(&self.file);
        file.seek(SeekFrom::Start(position))
            .and_then(|_| file.read_exact(out))
            .map_err(Error::io(&self.path))
    }
}
