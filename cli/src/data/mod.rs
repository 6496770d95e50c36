//! From users' files to batches of tokens.

mod batch;
mod columns;
mod encode;
mod format_1;
mod format_2;
mod layout;
mod load;
mod order;
mod pairs;
mod pieces;
mod preferences;
mod prompts;
mod report;
mod selection;
mod store;
#[cfg(test)]
mod tests;
mod tokenized;

use std::path::PathBuf;

use anyhow::Result;
pub use batch::{Batch, Sequence};
pub use encode::Encoder;
pub use order::Order;
pub use prompts::Details;
pub use report::preview;
pub use selection::{Commits, Selection};
use serde::{Deserialize, Deserializer, Serialize};
pub use store::{Dataset, Kind, Question};

use super::chat::NO_TEMPLATE;
use super::flags::{self, count};
use super::hub::ModelFiles;

/// Marks a token that is context only: predicting it adds nothing to the loss.
const UNSCORED: u32 = 1 << 31;

/// What the records are read for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Answers to learn, or else pairs of a chosen and a rejected one.
    Answers,
    /// Answers that are each good or bad.
    Labels,
    /// Answers on which a teacher is followed.
    Teaching,
    /// Prompts, which the model answers itself.
    Prompts,
    /// The same, each with the answer that is expected.
    Questions,
    /// The same, each with all the fields of its record.
    Records,
}

impl Purpose {
    pub fn wants_prompts(self) -> bool {
        matches!(self, Self::Prompts | Self::Questions | Self::Records)
    }
}

#[derive(clap::Args, Clone, Serialize, Deserialize)]
#[command(next_help_heading = "Data")]
pub struct DataFlags {
    /// Files or folders of plain text, or of records in JSON, CSV, TSV or Parquet, with or without gzip. Or a data set on the Hub, as owner/name
    #[arg(long, value_name = "PATH_OR_ID", num_args = 1..)]
    #[serde(deserialize_with = "paths")]
    pub data: Vec<PathBuf>,
    /// The subset of a data set on the Hub [default: its default one]
    #[arg(long, value_name = "NAME")]
    pub subset: Option<String>,
    /// Its split [default: train, or test for eval]
    #[arg(long, value_name = "NAME")]
    pub split: Option<String>,
    /// Its branch, tag or commit
    #[arg(long, value_name = "REVISION")]
    pub data_revision: Option<String>,
    /// Read NAME from the records' KEY, as in prompt=question. An empty KEY passes NAME over
    #[arg(long, value_name = "NAME=KEY", value_parser = columns::mapping)]
    #[serde(default)]
    pub column: Vec<String>,
    /// chatml, plain, model, a Jinja file, or another model. With none, prompts are learned bare [default: the model's]
    #[arg(long, value_name = "TEMPLATE")]
    pub chat_template: Option<String>,
    /// Count bad records and go on, instead of stopping at the first
    #[arg(long)]
    #[serde(default)]
    pub skip_bad_records: bool,
    /// Cut records after N tokens, and plain text into windows of N [default: the model's context, and windows of 128]
    #[arg(long, value_name = "N", value_parser = count)]
    pub seq_len: Option<usize>,
}

fn is_built_in(template: &str) -> bool {
    matches!(template, "chatml" | "plain" | "model" | NO_TEMPLATE)
}

impl DataFlags {
    /// The files that `--chat-template` may read.
    pub fn template_files(&self) -> Vec<PathBuf> {
        let Some(name) = self.chat_template.as_ref().filter(|name| !is_built_in(name)) else {
            return Vec::new();
        };
        let of_model =
            std::path::Path::new(name).is_dir().then(|| ModelFiles::open(name).ok()).flatten();
        of_model.map_or(vec![name.into()], |model| model.on_disk())
    }

    /// Makes the paths independent of the current folder.
    pub fn settle(&mut self) -> Result<()> {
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
