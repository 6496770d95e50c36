//! What a file's name says of its contents.

use std::path::Path;

#[derive(Clone, Copy, PartialEq)]
pub enum Split {
    Train,
    Validation,
    Test,
}

impl Split {
    /// By the words of the path, the file's own name first. `within` starts from the data's folder.
    pub fn of(within: &Path) -> Option<Self> {
        within.iter().rev().find_map(|part| {
            let part = part.to_string_lossy().to_lowercase();
            let part = part.replace("held-out", "heldout").replace("held_out", "heldout");
            let has = |names: &[&str]| {
                part.split(|c: char| !c.is_alphabetic()).any(|word| names.contains(&word))
            };
            let words: [(Self, &[&str]); 3] = [
                (Self::Train, &["train", "training"]),
                (Self::Validation, &["validation", "valid", "val", "dev", "heldout", "holdout"]),
                (Self::Test, &["test", "testing", "eval", "evaluation"]),
            ];
            words.into_iter().find(|(_, names)| has(names)).map(|(split, _)| split)
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Train => "train",
            Self::Validation => "validation",
            Self::Test => "test",
        }
    }
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// In lower case, and from under any `.gz`.
pub fn extension(path: &Path) -> String {
    let name = name(path);
    let name = name.strip_suffix(".gz").unwrap_or(&name);
    name.rsplit_once('.').map_or("", |(_, extension)| extension).to_owned()
}

pub fn holds_records(path: &Path) -> bool {
    matches!(&*extension(path), "json" | "jsonl" | "ndjson" | "csv" | "tsv" | "parquet")
}

pub fn holds_prose(path: &Path) -> bool {
    matches!(&*extension(path), "txt" | "text" | "md" | "rst")
}

pub fn is_data_file(path: &Path) -> bool {
    holds_records(path) || holds_prose(path)
}

/// Whether it tells about the data, as a README does. Records about licences are data.
pub fn describes_data(path: &Path) -> bool {
    let name = name(path);
    let stem = name.split('.').next().unwrap_or_default();
    matches!(stem, "dataset_info" | "dataset_infos" | "dataset_dict")
        || matches!(stem, "readme" | "license" | "licence" | "copying") && !holds_records(path)
}

/// Whether it is hidden, or what a desktop or an editor leaves in a folder.
pub fn is_litter(path: &Path) -> bool {
    let name = name(path);
    name.starts_with('.')
        || name.starts_with("~$")
        || name.ends_with('~')
        || matches!(&*name, "__macosx" | "__pycache__" | "thumbs.db" | "desktop.ini")
        || matches!(&*extension(path), "bak" | "old" | "orig" | "swp" | "tmp" | "partial")
}
