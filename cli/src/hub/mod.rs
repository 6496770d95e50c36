//! Finding a model's files, in a folder or on the Hugging Face Hub.

mod client;
mod download;

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use download::Repository;
use msamp::Pretrained;
use msamp::nn::VarMap;
use serde_json::Value;
use tokenizers::Tokenizer;

use super::folder::{MODEL, SHARD_INDEX};
use super::text;

#[derive(Clone)]
pub struct ModelFiles {
    pub name: String,
    /// `None` for a folder.
    repo: Option<Arc<Repository>>,
}

/// Whether `name` is parts between slashes, none of which leads out of a folder.
fn is_plain_path(name: &str) -> bool {
    name.split('/').all(|part| {
        part.starts_with(char::is_alphanumeric)
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    })
}

/// Gives `take` all of a file, a part at a time.
pub(super) fn read_through(path: &Path, mut take: impl FnMut(&[u8])) -> std::io::Result<()> {
    let mut reader = BufReader::with_capacity(1 << 20, std::fs::File::open(path)?);
    while !reader.fill_buf()?.is_empty() {
        take(reader.buffer());
        reader.consume(reader.buffer().len());
    }
    Ok(())
}

impl ModelFiles {
    pub fn open(name: &str) -> Result<Self> {
        Self::open_at(name, None)
    }

    pub(super) fn open_at(name: &str, revision: Option<&str>) -> Result<Self> {
        if Path::new(name).is_dir() {
            ensure!(revision.is_none(), "--revision is for a Hub id, and {name} is a folder");
            return Ok(Self { name: name.to_owned(), repo: None });
        }
        ensure!(
            name.split('/').count() <= 2 && is_plain_path(name) && !Path::new(name).exists(),
            "the model `{name}` is neither a folder nor a Hub id such as HuggingFaceTB/SmolLM2-135M-Instruct"
        );
        let revision = revision.unwrap_or("main");
        ensure!(is_plain_path(revision), "`{revision}` is not a branch, a tag or a commit");
        let repo = Repository::open(name, revision)
            .with_context(|| format!("`{name}` is not a folder, so it is taken as a Hub id"))?;
        Ok(Self { name: name.to_owned(), repo: Some(Arc::new(repo)) })
    }

    /// `None` for a folder.
    pub(super) fn commit(&self) -> Option<&str> {
        self.repo.as_ref().map(|repo| repo.commit.as_str())
    }

    /// `None` if the model has no such file.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        match &self.repo {
            Some(repo) => repo.get(file),
            None => Ok(Some(Path::new(&self.name).join(file)).filter(|path| path.is_file())),
        }
    }

    pub fn get(&self, file: &str) -> Result<PathBuf> {
        let found = self.find(file)?;
        let is_offline = self.repo.as_ref().is_some_and(|repo| repo.is_offline());
        let place = if is_offline { " in the cache, and the Hub is offline" } else { "" };
        found.with_context(|| format!("the model {} has no {file}{place}", self.name))
    }

    /// An empty object if the model has no such file.
    pub(super) fn settings(&self, file: &str) -> Result<Value> {
        let json =
            if self.find(file)?.is_some() { self.json(file)? } else { serde_json::json!({}) };
        ensure!(json.is_object(), "the {file} of {} is not a JSON object", self.name);
        Ok(json)
    }

    pub fn json(&self, file: &str) -> Result<Value> {
        let path = self.get(file)?;
        serde_json::from_str(&text::read(&path)?)
            .with_context(|| format!("{} is not valid JSON", path.display()))
    }

    /// One safetensors file, or the shards that the index lists.
    pub fn weights(&self) -> Result<Vec<PathBuf>> {
        if self.find(MODEL)?.is_some() || self.find(SHARD_INDEX)?.is_none() {
            return Ok(vec![self.get(MODEL)?]);
        }
        let shards = Pretrained::shards(self.get(SHARD_INDEX)?)?;
        shards
            .iter()
            .map(|shard| self.get(&shard.file_name().unwrap_or_default().to_string_lossy()))
            .collect()
    }

    /// The weights, whose variables will go into `varmap`.
    pub fn pretrained(&self, varmap: &VarMap) -> Result<Pretrained> {
        Ok(Pretrained::open(&self.weights()?, varmap)?)
    }

    /// The tokenizer, without the padding and truncation that its file may ask for.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let path = self.get("tokenizer.json")?;
        let mut tokenizer = Tokenizer::from_bytes(text::read(&path)?)
            .map_err(|error| anyhow!("{}: {error}", path.display()))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        Ok(tokenizer)
    }
}
