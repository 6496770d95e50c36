//! Where a command writes. Every output is resolved, locked, written aside, and only then swapped in.
//!
//! A swap renames, so it never writes through a link. It replaces no input, and no file of the user's.

mod contents;
mod file;
mod folder;

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail};
pub use contents::{Contents, is_of_model};
pub use file::NewFile;
pub use folder::Folder;
use same_file::Handle;

/// `path` with no link and no `..` left in it, whether it exists or not. It starts from the current
/// folder if it lies there.
pub fn resolve(path: &Path) -> Result<PathBuf> {
    let (mut resolved, cannot) = (PathBuf::new(), || format!("cannot resolve {}", path.display()));
    for part in std::path::absolute(path).with_context(cannot)?.components() {
        if part == Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(part);
            resolved = resolved.canonicalize().unwrap_or(resolved);
        }
    }
    Ok(match resolved.strip_prefix(Path::new(".").canonicalize().with_context(cannot)?) {
        Ok(within) if within.as_os_str().is_empty() => ".".into(),
        Ok(within) => within.to_owned(),
        Err(_) => resolved,
    })
}

/// Whether `path` names anything, even a link that leads nowhere.
fn is_taken(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Fails if one of `replaced` is the same file as one of `inputs`, under any name.
fn require_no_input(replaced: &[PathBuf], inputs: &[PathBuf]) -> Result<()> {
    // Opening a pipe could wait for ever.
    let open = |path: &PathBuf| path.is_file().then(|| Handle::from_path(path).ok()).flatten();
    let replaced: Vec<_> = replaced.iter().filter_map(|path| Some((path, open(path)?))).collect();
    for input in inputs.iter().filter(|_| !replaced.is_empty()).filter_map(open) {
        if let Some((path, _)) = replaced.iter().find(|(_, handle)| *handle == input) {
            bail!(
                "{} is an input, or a link to one, and would be replaced: the output must not be \
                 the model's own folder, nor take the place of a file that is read",
                path.display()
            );
        }
    }
    Ok(())
}
