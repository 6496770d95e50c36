//! The files of a folder as runs of format 2 chose them, which those runs need in order to resume.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::folder::{METRICS, RUN};
use crate::input;

const NOT_DATA: [&str; 7] =
    [".", "readme.", "license.", "dataset_info", "__macosx", "thumbs.db", "desktop.ini"];

pub(super) fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    collect(folder, 0, &mut found)?;
    ensure!(!found.is_empty(), "{} has no data files", folder.display());
    Ok(found)
}

fn collect(folder: &Path, depth: usize, found: &mut Vec<PathBuf>) -> Result<()> {
    ensure!(depth < 16, "{} is more than 16 folders deep", folder.display());
    for path in input::listed(folder)? {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase() + ".";
        let is_output = path.join(RUN).exists() && path.join(METRICS).exists();
        if is_output || NOT_DATA.iter().any(|start| name.starts_with(start)) {
            continue;
        }
        if path.is_dir() { collect(&path, depth + 1, found)? } else { found.push(path) }
    }
    Ok(())
}
