//! The program's own value in a checkpoint.

use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};

/// It fails now on a value that a load would refuse.
pub(crate) fn encode<T: Serialize + DeserializeOwned>(data: &T) -> Result<String> {
    let checked = |text: String| serde_json::from_str::<T>(&text).map(|_| text);
    serde_json::to_string(data)
        .and_then(checked)
        .map_err(|error| Error::UnstorableData { reason: error.to_string() })
}

pub(crate) fn decode<T: DeserializeOwned>(text: Option<&str>, path: &Path) -> Result<T> {
    let mismatch = |reason: String| Error::mismatch(path.display(), reason);
    let text = text.ok_or_else(|| {
        mismatch("was saved without a value of your own: use `load_checkpoint`".to_owned())
    })?;
    serde_json::from_str(text)
        .map_err(|error| mismatch(format!("holds a value of another type ({error})")))
}
