//! Finding a model's files, in a folder or on the Hugging Face Hub.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hf_hub::api::sync::{ApiBuilder, ApiError, ApiRepo};
use serde_json::Value;
use tokenizers::Tokenizer;

use crate::text;

pub struct ModelFiles {
    pub name: String,
    /// `None` for a folder.
    repo: Option<ApiRepo>,
}

impl ModelFiles {
    /// The Hub client honours `HF_HOME`, `HF_ENDPOINT` and a saved login.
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
        let mut builder = ApiBuilder::from_env();
        if let Ok(token) = std::env::var("HF_TOKEN") {
            builder = builder.with_token(Some(token));
        }
        Ok(Self { name: name.to_owned(), repo: Some(builder.build()?.model(name.to_owned())) })
    }

    pub fn get(&self, file: &str) -> Result<PathBuf> {
        let name = &self.name;
        let Some(repo) = &self.repo else {
            let path = Path::new(name).join(file);
            ensure!(path.is_file(), "the model folder {name} has no {file}");
            return Ok(path);
        };
        repo.get(file).map_err(|error| match &error {
            ApiError::RequestError(request) => match **request {
                ureq::Error::Status(status @ (401 | 403 | 404), _) => {
                    anyhow!("the Hub gives no {file} for {name} (HTTP {status}): check the id, and set HF_TOKEN if it is gated")
                }
                _ => anyhow!("cannot download {file} of {name}; check the network, or pass a folder as --model: {request}"),
            },
            _ => anyhow!("cannot download {file} of {name}: {error}"),
        })
    }

    pub fn json(&self, file: &str) -> Result<Value> {
        let path = self.get(file)?;
        serde_json::from_str(&text::read(&path)?)
            .with_context(|| format!("{} is not valid JSON", path.display()))
    }

    /// One safetensors file, or the shards that the index lists.
    pub fn weights(&self) -> Result<Vec<PathBuf>> {
        const INDEX: &str = "model.safetensors.index.json";
        let single = self.get("model.safetensors");
        if single.is_ok() || self.get(INDEX).is_err() {
            return Ok(vec![single?]);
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
