//! LoRA adapters in PEFT's files.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};

use super::folder::{self, ADAPTER, ADAPTER_CONFIG};
use super::hub::ModelFiles;
use crate::file::TensorFile;
use crate::models::layout::block_path;
use crate::models::lora::PEFT_ROOT;
use crate::models::{DecoderConfig, Lora};
use crate::nn::{self, VarBuilder};

/// Settings with which PEFT computes something other than `W + scale * B A`.
const UNSUPPORTED: [&str; 12] = [
    "use_dora",
    "use_qalora",
    "fan_in_fan_out",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "layer_replication",
    "trainable_token_indices",
    "target_parameters",
    "alora_invocation_tokens",
    "arrow_config",
];

pub struct Adapter {
    pub files: ModelFiles,
    pub weights: PathBuf,
    pub lora: Lora,
    pub dropout: f32,
    json: Value,
}

fn is_set(value: &Value) -> bool {
    ![Value::Null, json!(false), json!([]), json!({})].contains(value)
}

/// The path of every projection, with its input and output widths.
fn projections(config: &DecoderConfig) -> impl Iterator<Item = (String, usize, usize)> {
    (0..config.num_hidden_layers()).flat_map(|index| {
        config
            .projections()
            .map(|own| (format!("{}.{}", block_path(index), own.name), own.inputs, own.outputs))
    })
}

fn tensor_names(path: &str) -> [String; 2] {
    ["A", "B"].map(|half| format!("{PEFT_ROOT}.{path}.lora_{half}.weight"))
}

impl Adapter {
    pub fn open(files: ModelFiles) -> Result<Self> {
        let json = files.json(ADAPTER_CONFIG)?;
        let refuse = |field: &str| {
            bail!("{}: an adapter with `{field}` of {} is not supported", files.name, json[field])
        };
        let start = json["init_lora_weights"].as_str().unwrap_or_default();
        let checks = [
            ("peft_type", json["peft_type"] != "LORA"),
            ("bias", is_set(&json["bias"]) && json["bias"] != "none"),
            // The other ways to start an adapter also change the base.
            ("init_lora_weights", !matches!(start, "" | "gaussian" | "eva" | "orthogonal")),
        ];
        let mut all =
            checks.into_iter().chain(UNSUPPORTED.map(|field| (field, is_set(&json[field]))));
        if let Some((field, _)) = all.find(|(_, is_refused)| *is_refused) {
            return refuse(field);
        }
        let Some(rank) = json["r"].as_u64() else { return refuse("r") };
        let Some(alpha) = json["lora_alpha"].as_f64() else { return refuse("lora_alpha") };
        // Rank-stabilised LoRA divides by the rank's root.
        let alpha = if is_set(&json["use_rslora"]) { alpha * (rank as f64).sqrt() } else { alpha };
        let dropout = json["lora_dropout"].as_f64().unwrap_or(0.0) as f32;
        Ok(Self {
            weights: files.get(ADAPTER)?,
            lora: Lora::new(rank as usize, alpha),
            dropout,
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
    let alpha =
        if lora.alpha.fract() == 0.0 { json!(lora.alpha as i64) } else { json!(lora.alpha) };
    let description = json!({
        "peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none",
        "base_model_name_or_path": base.name, "revision": base.commit(),
        "r": lora.rank, "lora_alpha": alpha, "lora_dropout": dropout.to_string().parse::<f64>()?,
        "target_modules": targets,
    });
    folder::write_json(&folder.join(ADAPTER_CONFIG), &description)
}
