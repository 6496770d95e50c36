//! Finding a model's files, in a folder or on the Hugging Face Hub.

mod download;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use download::Repository;
use serde_json::Value;
use tokenizers::Tokenizer;

use crate::cli::text;

pub struct ModelFiles {
    pub name: String,
    /// `None` for a folder.
    repo: Option<Repository>,
}

impl ModelFiles {
    pub fn open(name: &str) -> Result<Self> {
        if Path::new(name).is_dir() {
            return Ok(Self { name: name.to_owned(), repo: None });
        }
        let is_part = |part: &str| {
            part.starts_with(char::is_alphanumeric)
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let is_id = name.split('/').count() <= 2
            && name.split('/').all(is_part)
            && !Path::new(name).exists();
        ensure!(
            is_id,
            "the model `{name}` is neither a folder nor a Hub id such as HuggingFaceTB/SmolLM2-135M-Instruct"
        );
        Ok(Self { name: name.to_owned(), repo: Some(Repository::open(name)?) })
    }

    /// `None` if the model has no such file.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        match &self.repo {
            Some(repo) => repo.get(file),
            None => Ok(Some(Path::new(&self.name).join(file)).filter(|path| path.is_file())),
        }
    }

    pub fn get(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.with_context(|| format!("the model {} has no {file}", self.name))
    }

    pub fn json(&self, file: &str) -> Result<Value> {
        let path = self.get(file)?;
        serde_json::from_str(&text::read(&path)?)
            .with_context(|| format!("{} is not valid JSON", path.display()))
    }

    /// One safetensors file, or the shards that the index lists.
    pub fn weights(&self) -> Result<Vec<PathBuf>> {
        const INDEX: &str = "model.safetensors.index.json";
        const SINGLE: &str = "model.safetensors";
        if self.find(SINGLE)?.is_some() || self.find(INDEX)?.is_none() {
            return Ok(vec![self.get(SINGLE)?]);
        }
        let index = self.json(INDEX)?;
        let Some(map) = index["weight_map"].as_object() else { bail!("{INDEX} has no weight_map") };
        let shards: BTreeSet<_> = map.values().filter_map(Value::as_str).collect();
        let get = |shard: &str| {
            ensure!(
                Path::new(shard).file_name().is_some_and(|name| name == shard),
                "{INDEX} names a path: {shard}"
            );
            self.get(shard)
        };
        shards.into_iter().map(get).collect()
    }

    /// The tokenizer, without the padding and truncation that its file may ask for.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let path = self.get("tokenizer.json")?;
        let mut tokenizer =
            Tokenizer::from_file(&path).map_err(|error| anyhow!("{}: {error}", path.display()))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        Ok(tokenizer)
    }
}
