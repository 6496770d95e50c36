//! Writing a model as a folder that transformers or vLLM loads.

use std::io::Write;
use std::path::Path;

use candle_core::{DType, Tensor};
use safetensors::Dtype;
use serde_json::{Value, json};

use super::families::Family;
use super::layout::{HEAD, Stored};
use super::weights::Merged;
use super::{Decoder, DecoderConfig, DecoderWeights};
use crate::backend::tensors;
use crate::file::{Entry, Sink, write_atomically};
use crate::fp8::Recipe;
use crate::nn::scaled::{Fp8Format, ScaledTensor};
use crate::weights::export;
use crate::{Error, Result};

/// How [`Decoder::export`] stores the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ExportFormat {
    /// Loses nothing.
    F32,
    /// Half the size. The rounding can erase the smallest changes of a fine-tune.
    Bf16,
    /// The compressed-tensors layout, which vLLM serves in FP8: the blocks' linear layers in E4M3 with
    /// a scale for each row, and the rest in BF16.
    Fp8,
}

impl Decoder {
    /// [`DecoderWeights::export`] of this model's weights.
    pub fn export(&self, folder: impl AsRef<Path>, format: ExportFormat) -> Result<()> {
        self.weights().export(folder, format)
    }
}

impl DecoderWeights {
    /// Writes `model.safetensors` and `config.json` into `folder`, a tensor at a time.
    ///
    /// A tensor that the format cannot hold is [`Error::Mismatch`] with its name, and no file is replaced.
    pub fn export(&self, folder: impl AsRef<Path>, format: ExportFormat) -> Result<()> {
        let (folder, merged, mut entries) = (folder.as_ref(), &self.merged(), Vec::new());
        let dtype = if format == ExportFormat::F32 { DType::F32 } else { DType::BF16 };
        for stored in merged.config.tensors() {
            if format == ExportFormat::Fp8 && stored.is_projection {
                entries.extend(quantized(merged, stored));
            } else {
                let Stored { name, dims, .. } = stored;
                entries.push(Entry::read_later(name.clone(), dims, dtype, move || {
                    merged.finite(&name)
                }));
            }
        }
        std::fs::create_dir_all(folder).map_err(Error::io(folder))?;
        export::write(entries, &folder.join("model.safetensors"))?;
        merged.config.save(folder, format)
    }
}

impl DecoderConfig {
    /// Writes the `config.json` for weights in `format` into `folder`. An export does so itself, so this is for
    /// the weights of [`Fp8Model::export_gathered`](crate::Fp8Model::export_gathered).
    pub fn save(&self, folder: impl AsRef<Path>, format: ExportFormat) -> Result<()> {
        let mut json = Value::clone(&self.json);
        // transformers 4 reads the first name and 5 the second, and either would round on loading.
        for field in ["torch_dtype", "dtype"] {
            json[field] = json!(if format == ExportFormat::F32 { "float32" } else { "bfloat16" });
        }
        json["architectures"] = json!([Family::of(&self.json)?.architecture]);
        if format == ExportFormat::Fp8 {
            json["quantization_config"] = quantization_config();
        }
        write_atomically(folder.as_ref().join("config.json"), |mut file| write!(file, "{json:#}"))
    }
}

fn quantization_config() -> Value {
    let scheme = |strategy: &str, dynamic: bool| json!({ "type": "float", "num_bits": 8, "symmetric": true, "strategy": strategy, "dynamic": dynamic });
    json!({
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "ignore": [HEAD],
        "config_groups": { "group_0": {
            "targets": ["Linear"],
            "weights": scheme("channel", false),
            "input_activations": scheme("token", true),
        } },
    })
}

/// A matrix's codes, and its rows' scales. The file has them far apart, so each casts it anew.
fn quantized(merged: &Merged, Stored { name, dims, .. }: Stored) -> [Entry<'_>; 2] {
    let part = |suffix: &str, dtype, dims, of: fn(&ScaledTensor) -> Result<Tensor>| {
        let own = name.clone();
        let produce = move |sink: Sink| {
            let cast =
                ScaledTensor::cast(&merged.finite_in_f32(&own)?, Fp8Format::E4M3, Recipe::PerRow)?;
            tensors::with_bytes(&of(&cast)?, sink)?
        };
        Entry {
            name: format!("{name}{suffix}"),
            dtype,
            dims,
            produce: Box::new(produce),
            is_shard: false,
        }
    };
    // Readers divide by a scale, and any suits a row of zeros.
    let scales = |cast: &ScaledTensor| {
        let scales = cast.scale()?;
        Ok(scales.eq(0.0)?.where_cond(&scales.ones_like()?, &scales)?)
    };
    [
        part("_scale", Dtype::F32, vec![dims[0], 1], scales),
        part("", Dtype::F8_E4M3, dims, ScaledTensor::codes),
    ]
}
