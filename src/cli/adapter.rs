//! LoRA adapters in PEFT's files.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};

use super::folder::{self, ADAPTER, ADAPTER_CONFIG};
use super::hub::ModelFiles;
use crate::adapters::peft::{self, tensor_names};
use crate::file::TensorFile;
use crate::models::layout::block_path;
use crate::models::{DecoderConfig, Lora};
use crate::nn::{self, VarBuilder};

pub struct Adapter {
    pub files: ModelFiles,
    pub weights: PathBuf,
    pub lora: Lora,
    pub dropout: f32,
    json: Value,
}

/// The path of every projection, with its input and output widths.
fn projections(config: &DecoderConfig) -> impl Iterator<Item = (String, usize, usize)> {
    (0..config.num_hidden_layers()).flat_map(|index| {
        config
            .projections()
            .map(|own| (format!("{}.{}", block_path(index), own.name), own.inputs, own.outputs))
    })
}

impl Adapter {
    pub fn open(files: ModelFiles) -> Result<Self> {
        let json = files.json(ADAPTER_CONFIG)?;
        let lora = peft::settings(&json).and_then(|lora| {
            if lora.also_trained.is_empty() {
                Ok(lora)
            } else {
                Err(peft::refusal(&json, "modules_to_save"))
            }
        });
        let lora = lora.map_err(|error| anyhow!("{}: {error}", files.name))?;
        Ok(Self {
            weights: files.get(ADAPTER)?,
            dropout: lora.drop_p,
            lora: lora.dropout(0.0),
            files,
            json,
        })
    }

    /// The model that it was trained on, and that model's revision.
    pub fn base(&self) -> Result<(&str, Option<&str>)> {
        let name = self.json["base_model_name_or_path"].as_str();
        let name =
            name.with_context(|| format!("the adapter {} names no base model", self.files.name))?;
        Ok((name, self.json["revision"].as_str().filter(|_| !Path::new(name).is_dir())))
    }

    /// Takes the targets from the tensors that there are, each of which must have its place.
    pub fn fit(&mut self, config: &DecoderConfig) -> Result<()> {
        let file = TensorFile::open(&self.weights)?;
        let (mut unplaced, mut targets) = (BTreeSet::from_iter(file.names()), Vec::new());
        for (path, inputs, outputs) in projections(config) {
            let names = tensor_names(&path);
            if names.iter().any(|name| unplaced.contains(name)) {
                for (name, dims) in
                    names.iter().zip([[self.lora.rank, inputs], [outputs, self.lora.rank]])
                {
                    let fits = file.check_assignable(name, (&dims, DType::F32));
                    fits.with_context(|| {
                        format!("the adapter {} is not for this model", self.files.name)
                    })?;
                    unplaced.remove(name);
                }
                targets.push(path);
            }
        }
        if let Some(name) = unplaced.first() {
            bail!(
                "the adapter {} has `{name}`, which adapts no projection of the model's blocks",
                self.files.name
            );
        }
        ensure!(!targets.is_empty(), "the adapter {} has no tensors", self.files.name);
        self.lora = self.lora.clone().targets(targets);
        Ok(self.lora.validate(config)?)
    }

    pub fn builder(&self, dtype: DType, device: &Device) -> Result<VarBuilder<'static>> {
        Ok(nn::streaming_var_builder(&[&self.weights], None, dtype, device)?)
    }

    /// What it adds to the tensor `name`, from a [`Self::builder`].
    pub fn delta(&self, vb: &VarBuilder, name: &str) -> crate::Result<Option<Tensor>> {
        let Some(path) = name.strip_suffix(".weight").filter(|path| self.lora.adapts(path)) else {
            return Ok(None);
        };
        let [down, up] = tensor_names(path).map(|name| vb.get_unchecked(&name));
        Ok(Some((up?.matmul(&down?)? * (self.lora.alpha / self.lora.rank as f64))?))
    }
}

/// Writes the `adapter_config.json` of `lora` over `base`.
pub fn describe(
    lora: &Lora,
    dropout: f32,
    base: &ModelFiles,
    config: &DecoderConfig,
    folder: &Path,
) -> Result<()> {
    let mut targets = Vec::new();
    for kind in config.projections().map(|own| own.name) {
        let all = projections(config).map(|own| own.0).filter(|path| path.ends_with(kind));
        let adapted: Vec<_> = all.filter(|path| lora.adapts(path)).collect();
        if adapted.len() == config.num_hidden_layers() {
            targets.extend(kind.rsplit('.').next().map(str::to_owned));
        } else {
            targets.extend(adapted);
        }
    }
    let mut description = peft::config(&lora.clone().dropout(dropout), &targets, Some(&base.name));
    (description["task_type"], description["revision"]) =
        (json!("CAUSAL_LM"), json!(base.commit()));
    folder::write_json(&folder.join(ADAPTER_CONFIG), &description)
}
