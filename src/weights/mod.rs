//! A model's weights by name: loading them, adapting them, and writing them out.

pub(crate) mod adapters;
mod base;
pub(crate) mod export;
mod part;
mod pretrained;
mod quantize_for;

pub use adapters::{Adapters, Lora};
pub use base::Base;
pub(crate) use base::{HEAD_WEIGHT, Site, variables_of};
pub(crate) use part::Part;
pub use pretrained::{LoadReport, Pretrained};
pub use quantize_for::quantize_for;

use std::path::Path;

use serde::de::DeserializeOwned;

use crate::error::{Error, Result};

/// The text may start with a byte-order mark.
pub(crate) fn parse_json<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text.strip_prefix('\u{FEFF}').unwrap_or(text))
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = std::fs::read_to_string(path).map_err(Error::io(path))?;
    parse_json(&text).map_err(|error| Error::corrupt(path, error))
}
