//! A model on disk, with any adapter over it, all checked before a weight is read.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device};
use serde_json::{Value, json};

use super::adapter::Adapter;
use super::chat::ChatTemplate;
use super::folder::{self, ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, TEXT_FILES};
use super::hub::{ModelFiles, read_through};
use super::vocabulary::{Vocabulary, token_ids};
use msamp::Adapters;
use msamp::models::{Decoder, DecoderConfig, DecoderWeights};
use msamp::nn::VarMap;

#[derive(clap::Args)]
pub struct ModelFlags {
    /// A model or an adapter: a folder, such as finetune's output, or a Hugging Face Hub id
    #[arg(value_name = "MODEL")]
    pub name: String,
    /// A branch, a tag or a commit of a Hub id
    #[arg(long)]
    revision: Option<String>,
    /// An adapter's base model, in place of the one that it names
    #[arg(long, value_name = "ID_OR_DIR")]
    base: Option<String>,
}

impl ModelFlags {
    pub fn open(&self) -> Result<Model> {
        let files = ModelFiles::open_at(&self.name, self.revision.as_deref())?;
        if !is_adapter(&files)? {
            ensure!(
                self.base.is_none(),
                "--base is for an adapter, and {} is a whole model",
                self.name
            );
            return Model::new(files, None);
        }
        let adapter = Adapter::open(files)?;
        let (name, revision) =
            self.base.as_deref().map_or_else(|| adapter.base(), |name| Ok((name, None)))?;
        let base = ModelFiles::open_at(name, revision)
            .context("cannot open the adapter's base: name it with --base")?;
        Model::new(base, Some(adapter))
    }
}

/// As in transformers, an adapter in a folder comes before a model. The Hub is not asked about
/// an id that has a config.
fn is_adapter(files: &ModelFiles) -> Result<bool> {
    Ok((files.commit().is_none() || files.find(CONFIG)?.is_none())
        && files.find(ADAPTER_CONFIG)?.is_some())
}

pub struct Model {
    pub base: ModelFiles,
    pub config: DecoderConfig,
    pub adapter: Option<Adapter>,
    /// The adapter's, if it has a tokenizer, or else the base's.
    text_files: ModelFiles,
}

impl Model {
    pub fn new(base: ModelFiles, adapter: Option<Adapter>) -> Result<Self> {
        if base.find(CONFIG)?.is_none() && is_adapter(&base)? {
            bail!(
                "{} is an adapter, and not a base model: finetune goes on from it with --adapter",
                base.name
            );
        }
        let config = DecoderConfig::from_json(&base.json(CONFIG)?.to_string())?;
        let mut text_files = base.clone();
        if let Some(adapter) = &adapter {
            let fits = config.check_lora(&adapter.lora);
            fits.with_context(|| {
                format!("the adapter {} is not for this model", adapter.files.name)
            })?;
            if adapter.files.find("tokenizer.json")?.is_some() {
                text_files = adapter.files.clone();
            }
        }
        // Fetched now, so that saving cannot fail for want of a network.
        TEXT_FILES.into_iter().try_for_each(|name| text_files.find(name).map(drop))?;
        Ok(Self { base, config, adapter, text_files })
    }

    pub fn text_files(&self) -> &ModelFiles {
        &self.text_files
    }

    pub fn vocabulary(&self) -> Result<Vocabulary> {
        Vocabulary::new(&self.text_files, self.config.json())
    }

    /// Fetches the weights, and fails if they are not all and only what the config describes.
    pub fn check_weights(&self) -> Result<()> {
        self.config
            .check_weights(&self.base.pretrained(&VarMap::new())?)
            .with_context(|| self.base.name.clone())
    }

    /// Tells a resumed run whether it has the same config, and the same weights.
    pub fn fingerprints(&self) -> Result<[u32; 2]> {
        let mut config = Value::clone(self.config.json());
        for incidental in ["transformers_version", "_name_or_path"] {
            config[incidental].take();
        }
        config.sort_all_objects();
        let mut weights = crc32fast::Hasher::new();
        let adapter: Option<PathBuf> = self.adapter.as_ref().map(|own| own.weights.clone());
        for path in self.base.weights()?.into_iter().chain(adapter) {
            read_through(&path, |bytes| weights.update(bytes))?;
        }
        Ok([crc32fast::hash(config.to_string().as_bytes()), weights.finalize()])
    }

    /// The weights with the adapter, which stay in their files.
    pub fn weights(&self) -> Result<DecoderWeights> {
        let weights = DecoderWeights::new(&self.config, &self.base.pretrained(&VarMap::new())?)?;
        if let Some(adapter) = &self.adapter {
            Adapters::attach(&weights, adapter.lora.clone(), |_| true)?;
        }
        Ok(weights)
    }

    /// As constants, with the adapter.
    pub fn load(&self, dtype: DType, device: &Device) -> Result<Decoder> {
        // A merged adapter costs no time, but 16 bits would round its change away.
        let Some(adapter) = self.adapter.as_ref().filter(|_| dtype != DType::F32) else {
            return Ok(self.weights()?.to_decoder(dtype, device)?);
        };
        let model = Decoder::new(
            &self.config,
            self.base.pretrained(&VarMap::new())?.constants(dtype, device),
        )?;
        Adapters::attach(&model, adapter.lora.clone(), |_| true)?;
        Ok(model)
    }

    /// The model's generation config, or else what its config says of generation.
    pub fn generation_config(&self) -> Result<Value> {
        for files in [&self.text_files, &self.base] {
            if files.find(GENERATION_CONFIG)?.is_some() {
                return files.settings(GENERATION_CONFIG);
            }
        }
        let own = ["bos_token_id", "eos_token_id", "pad_token_id"]
            .map(|name| (name, self.config.json()[name].clone()));
        Ok(own.into_iter().filter(|(_, id)| !id.is_null()).collect())
    }

    /// The generation config's, then the end of a text, and those of a turn.
    pub fn stop_tokens(
        &self,
        vocabulary: &Vocabulary,
        template: Option<&ChatTemplate>,
    ) -> Result<Vec<u32>> {
        let mut tokens = token_ids(&self.generation_config()?["eos_token_id"]);
        let turn_end = template.and_then(|own| own.turn_end(vocabulary).ok().flatten());
        let inner_end = template.and_then(|own| Some(own.inner_end.as_ref()?.0));
        for token in [vocabulary.end_of_text, turn_end, inner_end].into_iter().flatten() {
            if !tokens.contains(&token) {
                tokens.push(token);
            }
        }
        // A tokenizer may have more tokens than its model, which then never gives them.
        tokens.retain(|&token| (token as usize) < self.config.vocab_size());
        Ok(tokens)
    }

    /// Copies the tokenizer's files, with `template` in place of the model's, and with a generation
    /// config that lists `stop_tokens`.
    pub fn save_text_files(
        &self,
        folder: &Path,
        template: Option<&ChatTemplate>,
        stop_tokens: &[u32],
    ) -> Result<()> {
        for name in TEXT_FILES {
            match self.text_files.find(name)? {
                Some(source) => folder::write(&folder.join(name), std::fs::read(source)?)?,
                None => folder::remove(folder, [name])?,
            }
        }
        template.map_or(Ok(()), |own| own.sources.save(&self.text_files, folder))?;
        let mut generation = self.generation_config()?;
        if token_ids(&generation["eos_token_id"]) != stop_tokens {
            generation["eos_token_id"] = json!(stop_tokens);
            // Or transformers could make it anew from config.json.
            generation["_from_model_config"] = json!(false);
        }
        folder::write_json(&folder.join(GENERATION_CONFIG), &generation)
    }
}
