//! Finding a model's files, in a folder or on the Hugging Face Hub, and those of a data set there.

mod client;
mod data_set;
mod download;
mod environment;

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
pub(crate) use data_set::{Choice, DataSet, is_id as is_data_set};
use download::{Kind, Repository};
use msamp::Pretrained;
use msamp::nn::VarMap;
use serde_json::Value;
use tokenizers::Tokenizer;

use super::folder::{MODEL, SHARD_INDEX, TOKENIZER, TOOL_TEMPLATE};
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
        let repo = Repository::open(Kind::Model, name, revision)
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
        match &self.repo {
            Some(repo) => repo.require(file),
            None => {
                self.find(file)?.with_context(|| format!("the model {} has no {file}", self.name))
            }
        }
    }

    /// Its files on the disk so far, which no output may replace.
    pub(super) fn on_disk(&self) -> Vec<PathBuf> {
        let folder = self.repo.as_ref().map_or(self.name.clone().into(), |repo| repo.snapshot());
        let entries = folder.read_dir().into_iter().flatten().flatten();
        let is_of_model = |name: &str| {
            name.ends_with(".safetensors")
                || super::folder::model_files().any(|known| known == name)
        };
        let files = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_of_model));
        files.map(|entry| entry.path()).chain([folder.join(TOOL_TEMPLATE)]).collect()
    }

    /// An empty object if the model has no such file.
    pub(super) fn settings(&self, file: &str) -> Result<Value> {
        let json =
            if self.find(file)?.is_some() { self.json(file)? } else { serde_json::json!({}) };
        ensure!(json.is_object(), "the {file} of {} is not a JSON object", self.name);
        Ok(json)
    }

    /// Fetches those files of the tokenizer, the chat template and the generation config that there are.
    pub fn fetch_text_files(&self) -> Result<()> {
        crate::folder::TEXT_FILES.into_iter().try_for_each(|name| self.find(name).map(drop))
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
        let path = self.get(TOKENIZER)?;
        let mut tokenizer = Tokenizer::from_bytes(text::read(&path)?)
            .map_err(|error| anyhow!("{}: {error}", path.display()))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        Ok(tokenizer)
    }
}
