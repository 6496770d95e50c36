//! Writing a model as a folder that transformers or vLLM loads.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;

use candle_core::{DType, Tensor};
use safetensors::Dtype;
use serde_json::{Value, json};

use super::layout::{FINAL_NORM, HEAD, Stored, TABLE};
use super::{Decoder, DecoderConfig};
use crate::backend::{HOST, tensors};
use crate::file::{self, Entry, NewFile, Sink};
use crate::fp8::Recipe;
use crate::nn::scaled::{Fp8Format, ScaledTensor};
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

/// Gives a tensor by its name, on the host.
pub(crate) type Source<'a> = &'a dyn Fn(&str) -> Result<Tensor>;

impl Decoder {
    /// Writes `model.safetensors` and `config.json` into `folder`, a tensor at a time.
    ///
    /// The weights are the masters, with any adapters merged in. A layer from
    /// [`frozen_as_fp8`](crate::nn::frozen_as_fp8) has only its FP8 values to give. A tensor that the
    /// format cannot hold is [`Error::Mismatch`] with its name, and no file is replaced.
    pub fn export(&self, folder: impl AsRef<Path>, format: ExportFormat) -> Result<()> {
        let mut layers = HashMap::new();
        let mut others = HashMap::from([
            (format!("{TABLE}.weight"), self.embedding.embeddings()),
            (format!("{FINAL_NORM}.weight"), self.norm.layer.weight()),
        ]);
        for block in &self.blocks {
            others.extend(block.gains.iter().map(|(name, gain)| (name.clone(), gain)));
            for (path, projection) in block.projections() {
                layers.insert(format!("{path}.weight"), projection);
                others.extend(projection.base().bias().map(|bias| (format!("{path}.bias"), bias)));
            }
        }
        let source = |name: &str| {
            let tensor = match (layers.get(name), others.get(name)) {
                (Some(layer), _) => match layer.adapter() {
                    Ok(adapter) => (layer.base().master()? + adapter.delta()?)?,
                    Err(plain) => plain.master()?,
                },
                (_, Some(tensor)) => tensor.detach(),
                _ => self.head.master()?,
            };
            Ok(tensor.to_device(&HOST)?)
        };
        self.config().export(&source, folder.as_ref(), format)
    }
}

impl DecoderConfig {
    pub(crate) fn export(&self, source: Source, folder: &Path, format: ExportFormat) -> Result<()> {
        let mut entries = Vec::new();
        for stored in self.tensors() {
            match format {
                ExportFormat::Fp8 if stored.is_projection => {
                    entries.extend(quantized(source, stored))
                }
                ExportFormat::F32 => entries.push(rounded(source, stored, DType::F32)),
                _ => entries.push(rounded(source, stored, DType::BF16)),
            }
        }
        std::fs::create_dir_all(folder).map_err(Error::io(folder))?;
        NewFile::of_weights(entries).write_atomically(&folder.join("model.safetensors"))?;
        self.write(folder, format)
    }

    /// Writes the `config.json` of weights in `format`.
    pub(crate) fn write(&self, folder: &Path, format: ExportFormat) -> Result<()> {
        let mut json = Value::clone(&self.json);
        // transformers 4 reads the first name and 5 the second, and either would round on loading.
        for field in ["torch_dtype", "dtype"] {
            json[field] = json!(if format == ExportFormat::F32 { "float32" } else { "bfloat16" });
        }
        if format == ExportFormat::Fp8 {
            json["quantization_config"] = quantization_config();
        }
        let path = folder.join("config.json");
        file::replace(&path, |mut out| write!(out, "{json:#}")).map_err(Error::io(&path))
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

/// The tensor `name`, unless it has a value that no use of a model survives.
pub(crate) fn finite(source: Source, name: &str) -> Result<Tensor> {
    let tensor = source(name)?;
    for chunk in tensors::chunks(&tensor)? {
        if !chunk?.to_dtype(DType::F32)?.to_vec1::<f32>()?.iter().all(|value| value.is_finite()) {
            return Err(Error::mismatch(name, "has values that are not finite"));
        }
    }
    Ok(tensor)
}

fn rounded(source: Source<'_>, Stored { name, dims, .. }: Stored, dtype: DType) -> Entry<'_> {
    let own = name.clone();
    let produce =
        move |sink: Sink| (Entry::tensor(own.clone(), &finite(source, &own)?, dtype).produce)(sink);
    Entry { name, dtype: dtype.into(), dims, produce: Box::new(produce), is_shard: false }
}

/// A matrix's codes, and its rows' scales. The file has them far apart, so each casts it anew.
fn quantized(source: Source<'_>, Stored { name, dims, .. }: Stored) -> [Entry<'_>; 2] {
    let part = |suffix: &str, dtype, dims, of: fn(&ScaledTensor) -> Result<Tensor>| {
        let own = name.clone();
        let produce = move |sink: Sink| {
            let cast = ScaledTensor::cast(&finite(source, &own)?, Fp8Format::E4M3, Recipe::PerRow)?;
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
