//! From a path to the safetensors files that it stands for.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::error::{Error, Result};
use crate::weights::read_json;

pub(super) fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    if path.is_dir() {
        let (single, index) =
            (path.join("model.safetensors"), path.join("model.safetensors.index.json"));
        return if single.exists() || !index.exists() { Ok(vec![single]) } else { shards(&index) };
    }
    if path.extension().is_some_and(|extension| extension == "json") {
        shards(path)
    } else {
        Ok(vec![path.to_owned()])
    }
}

pub(super) fn shards(index: &Path) -> Result<Vec<PathBuf>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, PathBuf>,
    }
    let names: BTreeSet<_> = read_json::<Index>(index)?.weight_map.into_values().collect();
    let beside_index = |name: PathBuf| {
        // A path could lead out of the folder.
        if name.file_name() != Some(name.as_os_str()) {
            return Err(Error::corrupt(index, format_args!("{name:?} is not a file's name")));
        }
        Ok(index.with_file_name(name))
    };
    names.into_iter().map(beside_index).collect()
}
