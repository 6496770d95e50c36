//! Reading a folder as transformers saves it.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use candle_core::{DType, Device};

use super::layout::{HEAD, TABLE};
use super::{Decoder, DecoderConfig, fields};
use crate::backend::tensors;
use crate::error::list;
use crate::file::WeightFiles;
use crate::nn::{self, VarMap};
use crate::sync::lock;
use crate::{Error, Result};

impl Decoder {
    /// Reads `config.json`, and `model.safetensors` or else the shards that
    /// `model.safetensors.index.json` lists, one tensor at a time.
    ///
    /// With a `varmap` the weights become its variables; without one they are constants. The map
    /// must not hold their names already, and a call that fails adds nothing to it. Tensors that the
    /// config has no place for are [`Error::ModelConfig`].
    pub fn load(
        folder: impl AsRef<Path>,
        varmap: Option<&VarMap>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let folder = folder.as_ref();
        let config = DecoderConfig::from_json(&read(&folder.join("config.json"))?)?;
        let loaded = VarMap::new();
        let files = weight_files(folder)?;
        config.require_all_used(&WeightFiles::open(&files)?, &folder.display().to_string())?;
        let vb = nn::streaming_var_builder(&files, varmap.map(|_| &loaded), dtype, device)?;
        let model = Self::new(&config, vb)?;
        if let Some(varmap) = varmap {
            move_variables(&loaded, varmap)?;
        }
        Ok(model)
    }
}

fn read(path: &Path) -> Result<String> {
    std::fs::read_to_string(path).map_err(Error::io(path))
}

fn weight_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let single = folder.join("model.safetensors");
    let index = folder.join("model.safetensors.index.json");
    if single.exists() || !index.exists() {
        return Ok(vec![single]);
    }
    let json = fields::parse(&read(&index)?).map_err(|error| Error::corrupt(&index, error))?;
    let Some(weight_map) = json["weight_map"].as_object() else {
        return Err(Error::corrupt(&index, "it has no `weight_map`"));
    };
    let mut shards = BTreeSet::new();
    for shard in weight_map.values() {
        match shard.as_str() {
            // A path could lead out of the folder.
            Some(name) if Path::new(name).file_name() == Some(name.as_ref()) => {
                shards.insert(folder.join(name));
            }
            _ => return Err(Error::corrupt(&index, format!("{shard} is not a file's name"))),
        }
    }
    Ok(shards.into_iter().collect())
}

impl DecoderConfig {
    /// Fails if the files of the model `model_name` hold a tensor that the config has no place for: it then
    /// describes another model.
    pub(crate) fn require_all_used(&self, files: &WeightFiles, model_name: &str) -> Result<()> {
        let used: HashSet<_> = self.tensors().into_iter().map(|tensor| tensor.name).collect();
        let [head, table] = [HEAD, TABLE].map(|path| format!("{path}.weight"));
        let mut unused = Vec::new();
        for name in files.names().filter(|name| !used.contains(name)) {
            // Some writers store the rotary frequencies, or a tied head twice.
            let is_redundant = name.ends_with("rotary_emb.inv_freq")
                || (name == head && checksum(files, &head)? == checksum(files, &table)?);
            if !is_redundant {
                unused.push(name);
            }
        }
        match &unused[..] {
            [] => Ok(()),
            [only] if *only == head => Err(fields::refusal(format!(
                "the config.json of {model_name} ties the head to the embeddings, but `{head}` differs \
                 from them: set `tie_word_embeddings` to false"
            ))),
            _ => Err(fields::refusal(format!(
                "the weights of {model_name} include {}, for which config.json has no place",
                list(&unused)
            ))),
        }
    }
}

fn checksum(files: &WeightFiles, name: &str) -> Result<u32> {
    tensors::with_bytes(&files.holding(name)?.stored(name)?, crc32fast::hash)
}

fn move_variables(from: &VarMap, to: &VarMap) -> Result<()> {
    let mut from = lock(from.data());
    let mut to = lock(to.data());
    if let Some(name) = from.keys().filter(|name| to.contains_key(*name)).min() {
        return Err(Error::mismatch(name, "the VarMap holds it already: give each model its own"));
    }
    to.extend(from.drain());
    Ok(())
}
