//! Replacing a file so that its path always holds either the old contents or all the new.

use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use same_file::Handle;

use crate::error::{Error, Result};

/// How long a save waits for another one to the same path.
const PATIENCE: Duration = Duration::from_secs(3);

/// New contents on their way, in `<path>.partial`. That name is fixed, so a killed save leaves no pile
/// of large files behind, and locked, so two saves cannot mix. Dropping this removes it.
pub(super) struct Replacement {
    pub file: File,
    target: PathBuf,
    partial: PathBuf,
    /// Of the file that is replaced.
    old: Option<fs::Metadata>,
    is_published: bool,
}

impl Replacement {
    pub fn begin(path: &Path) -> io::Result<Self> {
        let target = behind_links(path)?;
        let old = fs::metadata(&target).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return Err(io::Error::new(ErrorKind::InvalidInput, "it is not a regular file"));
        }
        let (file, partial) = claim_partial(&target)?;
        let replacement = Self { file, target, partial, old, is_published: false };
        #[cfg(unix)]
        if let Some(old) = &replacement.old {
            use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
            // Only root may give a file away, and some file systems have no owners or modes.
            let _ = fchown(&replacement.file, None, Some(old.gid()));
            let _ = fchown(&replacement.file, Some(old.uid()), None);
            // The contents are never more exposed than the old ones, and a later save can reuse the file.
            let _ =
                replacement.file.set_permissions(fs::Permissions::from_mode(old.mode() | 0o600));
        }
        replacement.file.set_len(0)?;
        Ok(replacement)
    }

    pub fn publish(mut self) -> io::Result<()> {
        self.file.sync_all()?;
        fs::rename(&self.partial, &self.target)?;
        self.is_published = true;
        if let Some(old) = &self.old {
            let _ = self.file.set_permissions(old.permissions());
        }
        // The rename itself is durable once its folder is. Only Unix can open a folder.
        if cfg!(unix) {
            let folder = self.target.parent().filter(|parent| !parent.as_os_str().is_empty());
            File::open(folder.unwrap_or(Path::new(".")))?.sync_all()?;
        }
        Ok(())
    }
}

/// Writes a file as msamp writes its own, so that a kill or a full disk leaves the old contents in place.
///
/// `write` fills `<path>.partial`, which is then synced and renamed. Symbolic links are followed, an old
/// file's mode is kept, and missing folders are made.
///
/// ```
/// # let folder = tempfile::tempdir().unwrap();
/// use std::io::Write;
/// msamp::write_atomically(folder.path().join("notes.txt"), |mut file| write!(file, "epoch 3"))?;
/// # Ok::<(), msamp::Error>(())
/// ```
pub fn write_atomically(
    path: impl AsRef<Path>,
    write: impl FnOnce(&File) -> io::Result<()>,
) -> Result<()> {
    let path = path.as_ref();
    let replace = || {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let replacement = Replacement::begin(path)?;
        write(&replacement.file)?;
        replacement.publish()
    };
    replace().map_err(Error::io(path))
}

impl Drop for Replacement {
    fn drop(&mut self) {
        if !self.is_published {
            let _ = fs::remove_file(&self.partial);
        }
    }
}

/// Where symbolic links lead. Unlike `canonicalize`, it follows one to a file that is yet to be.
fn behind_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..40 {
        let Ok(next) = fs::read_link(&path) else { return Ok(path) };
        path = path.parent().unwrap_or(Path::new("")).join(next);
    }
    Err(io::Error::new(ErrorKind::InvalidInput, "its symbolic links form a loop"))
}

fn claim_partial(target: &Path) -> io::Result<(File, PathBuf)> {
    let (partial, start) = (target.with_added_extension("partial"), Instant::now());
    while start.elapsed() < PATIENCE {
        let file = File::options().write(true).create(true).truncate(false).open(&partial)?;
        match file.try_lock() {
            Ok(()) => {
                // Since it was opened, its last holder may have published this very file.
                let own = Handle::from_file(file.try_clone()?)?;
                if Handle::from_path(&partial).is_ok_and(|named| named == own) {
                    return Ok((file, partial));
                }
            }
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(1)),
            // On a file system without locks, only a name of its own keeps a save apart.
            Err(TryLockError::Error(_)) => {
                let _ = fs::remove_file(&partial);
                let own =
                    partial.with_added_extension(format!("{:x}", RandomState::new().hash_one(())));
                return Ok((File::create_new(&own)?, own));
            }
        }
    }
    Err(io::Error::new(ErrorKind::ResourceBusy, "another save is writing it"))
}
