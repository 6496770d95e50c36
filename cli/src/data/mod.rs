//! From users' files to batches of tokens.

mod encode;
mod format_1;
mod layout;
mod load;
mod order;
mod pieces;
mod report;
mod store;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use anyhow::Result;
pub use encode::Encoder;
pub use order::Shuffle;
pub use report::preview;
use serde::{Deserialize, Deserializer, Serialize};
pub use store::{Batch, Dataset};

use super::flags::{self, count};

/// Marks a token that is context only: predicting it adds nothing to the loss.
const UNSCORED: u32 = 1 << 31;

#[derive(clap::Args, Clone, Serialize, Deserialize)]
#[command(next_help_heading = "Data")]
pub struct DataFlags {
    /// Files or folders of plain text, or of records in JSON, CSV, TSV or Parquet, with or without gzip
    #[arg(long, value_name = "PATH", num_args = 1..)]
    #[serde(deserialize_with = "paths")]
    pub data: Vec<PathBuf>,
    /// Read NAME from the records' KEY, as in prompt=question. An empty KEY passes NAME over
    #[arg(long, value_name = "NAME=KEY", value_parser = layout::mapping)]
    #[serde(default)]
    pub column: Vec<String>,
    /// chatml, plain, model, a Jinja file, or another model. It makes chats of prompts and completions too [default: the model's, for chats]
    #[arg(long, value_name = "TEMPLATE")]
    pub chat_template: Option<String>,
    /// Count bad records and go on, instead of stopping at the first
    #[arg(long)]
    #[serde(default)]
    pub skip_bad_records: bool,
    /// Tokens in an example; longer records are cut
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = count)]
    pub seq_len: usize,
}

impl DataFlags {
    /// Makes the paths independent of the current folder.
    pub fn settle(&mut self) -> Result<()> {
        let is_built_in =
            |name: &&mut String| matches!(name.as_str(), "chatml" | "plain" | "model");
        if let Some(name) = self.chat_template.as_mut().filter(|name| !is_built_in(name)) {
            flags::settle_name(name)?;
        }
        flags::settle_paths(&mut self.data)
    }
}

/// A run of format 1 has one path, or none.
pub fn paths<'de, D: Deserializer<'de>>(saved: D) -> Result<Vec<PathBuf>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Saved {
        Many(Vec<PathBuf>),
        One(Option<PathBuf>),
    }
    Ok(match Saved::deserialize(saved)? {
        Saved::Many(paths) => paths,
        Saved::One(path) => path.into_iter().collect(),
    })
}
