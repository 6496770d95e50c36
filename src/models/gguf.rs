//! A model in llama.cpp's file, whose architectures fix much that a config leaves open.

use std::io::{BufWriter, Write};
use std::path::Path;

use candle_core::Tensor;
use candle_core::quantized::gguf_file::{self, Value};
use candle_core::quantized::{GgmlDType, QTensor};

use super::layout::{FINAL_NORM, HEAD, TABLE};
use super::rope::{Rope, Scaling};
use super::{DecoderConfig, DecoderWeights, fields};
use crate::backend::HOST;
use crate::file::write_atomically;
use crate::{Error, Result};

type Metadata = Vec<(String, Value)>;

/// How [`DecoderWeights::export_gguf`] stores the matrices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GgufType {
    /// Two bytes a weight.
    #[default]
    F16,
    /// One byte a weight, with a scale for each 32.
    Q8_0,
}

/// Fails with `what` unless the format can hold it.
fn require(is_held: bool, what: &str) -> Result<()> {
    if is_held { Ok(()) } else { Err(fields::refusal(format!("GGUF cannot hold {what}"))) }
}

#[derive(Clone, Copy, PartialEq)]
enum Architecture {
    Llama,
    Qwen2,
    Qwen3,
    SmolLm3,
    Gemma3,
}

impl Architecture {
    /// Fails where llama.cpp would compute something else than the config says.
    fn of(config: &DecoderConfig) -> Result<Self> {
        let architecture = match config.json["model_type"].as_str().unwrap_or_default() {
            "llama" | "mistral" => Self::Llama,
            "qwen2" => Self::Qwen2,
            "qwen3" => Self::Qwen3,
            "smollm3" => Self::SmolLm3,
            "gemma3_text" => Self::Gemma3,
            other => return Err(fields::refusal(format!("GGUF cannot hold a {other} model"))),
        };
        let (design, context) = (&config.design, config.max_position_embeddings());
        for (layer, number) in design.layers.iter().zip(1..) {
            if architecture == Self::Gemma3 {
                let is_usual = layer.window.is_some() == (number % 6 != 0);
                require(is_usual, "`layer_types` other than five sliding blocks to a full one")?;
            } else {
                require(
                    layer.window.is_none_or(|own| own >= context),
                    "this model's `sliding_window`",
                )?;
            }
            let rotates = architecture != Self::SmolLm3 || number % 4 != 0;
            require(layer.rope.is_some() == rotates, "`no_rope_layers` other than every fourth")?;
        }
        let has_bias = config.projections().iter().any(|own| own.has_bias);
        require(
            !has_bias || matches!(architecture, Self::Llama | Self::Qwen2),
            "this model's `attention_bias` or `mlp_bias`",
        )?;
        let is_held = |(index, rope): (usize, &Rope)| match rope.scaling {
            Scaling::None => true,
            Scaling::Linear { .. } => index == 0,
            Scaling::Llama3 { .. } => architecture == Self::Llama,
        };
        require(design.ropes.iter().enumerate().all(is_held), "this model's `rope_scaling`")?;
        Ok(architecture)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Llama => "llama",
            Self::Qwen2 => "qwen2",
            Self::Qwen3 => "qwen3",
            Self::SmolLm3 => "smollm3",
            Self::Gemma3 => "gemma3",
        }
    }

    fn metadata(self, config: &DecoderConfig) -> Metadata {
        let size = |value: usize| Value::U32(value.min(i32::MAX as usize) as u32);
        let ropes = &config.design.ropes;
        let mut all = vec![
            ("vocab_size", size(config.vocab_size())),
            ("context_length", size(config.max_position_embeddings())),
            ("embedding_length", size(config.hidden_size())),
            ("feed_forward_length", size(config.intermediate_size())),
            ("block_count", size(config.num_hidden_layers())),
            ("attention.head_count", size(config.num_attention_heads())),
            ("attention.head_count_kv", size(config.num_key_value_heads())),
            ("attention.key_length", size(config.head_dim())),
            ("attention.value_length", size(config.head_dim())),
            ("attention.layer_norm_rms_epsilon", Value::F32(config.rms_norm_eps as f32)),
            ("rope.dimension_count", size(config.head_dim())),
            ("rope.freq_base", Value::F32(ropes[0].theta as f32)),
        ];
        if let Scaling::Linear { factor } = ropes[0].scaling {
            all.push(("rope.scaling.type", Value::String("linear".to_owned())));
            all.push(("rope.scaling.factor", Value::F32(factor as f32)));
        }
        if let (Some(local), Some(window)) = (ropes.get(1), config.design.layers[0].window) {
            all.push(("rope.freq_base_swa", Value::F32(local.theta as f32)));
            all.push(("attention.sliding_window", size(window)));
        }
        all.into_iter().map(|(key, value)| (format!("{}.{key}", self.name()), value)).collect()
    }

    /// `tensor`, as llama.cpp needs the one that it calls `name`.
    fn arranged(self, config: &DecoderConfig, name: &str, mut tensor: Tensor) -> Result<Tensor> {
        let (kind, head_dim) = (name.rsplit('.').nth(1).unwrap_or_default(), config.head_dim());
        if config.design.offset_gains && kind.ends_with("norm") {
            tensor = (tensor + 1.0)?;
        }
        if let Some(scale) = config.design.attention_scale.filter(|_| kind == "attn_q_norm") {
            // llama.cpp has a scale of its own, and another for the size with 62 blocks.
            let is_largest = config.num_hidden_layers() == 62;
            let width = if is_largest {
                config.hidden_size() / config.num_attention_heads()
            } else {
                head_dim
            };
            tensor = (tensor * (scale * (width as f64).sqrt()))?;
        }
        if matches!(self, Self::Llama | Self::SmolLm3) && matches!(kind, "attn_q" | "attn_k") {
            // These rotate neighbouring pairs of a head, where transformers pairs its two halves.
            let halves = tensor.reshape((tensor.dim(0)? / head_dim, 2, head_dim / 2, ()))?;
            tensor = halves.transpose(1, 2)?.reshape(tensor.shape())?;
        }
        Ok(tensor)
    }
}

/// llama.cpp's name for a tensor of transformers.
fn renamed(config: &DecoderConfig, name: &str) -> Option<String> {
    let (path, kind) = name.rsplit_once('.')?;
    let Some((block, layer)) =
        path.strip_prefix("model.layers.").and_then(|own| own.split_once('.'))
    else {
        let ends = [(TABLE, "token_embd"), (FINAL_NORM, "output_norm"), (HEAD, "output")];
        return Some(format!("{}.{kind}", ends.iter().find(|own| own.0 == path)?.1));
    };
    let norms = config.norms();
    let groups = [
        (Some(norms.inputs), ["attn_norm", "ffn_norm"]),
        (norms.outputs, ["post_attention_norm", "post_ffw_norm"]),
        (norms.heads, ["attn_q_norm", "attn_k_norm"]),
    ];
    let projections =
        ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"];
    let mut pairs =
        (groups.into_iter().flat_map(|(ours, theirs)| ours.into_iter().flatten().zip(theirs)))
            .chain(config.projections().map(|own| own.name).into_iter().zip(projections));
    Some(format!("blk.{block}.{}.{kind}", pairs.find(|own| own.0 == layer)?.1))
}

/// Vectors stay in F32, as llama.cpp needs.
fn stored(name: &str, tensor: &Tensor, matrices: GgufType) -> Result<QTensor> {
    if tensor.rank() == 1 {
        return Ok(QTensor::quantize(tensor, GgmlDType::F32)?);
    }
    // A block of Q8_0 has its scale in F16.
    let (dtype, range) = match matrices {
        GgufType::F16 => (GgmlDType::F16, 65504.0),
        GgufType::Q8_0 => (GgmlDType::Q8_0, 65504.0 * 127.0),
    };
    let [low, high] = [tensor.min_all()?, tensor.max_all()?].map(|end| end.to_scalar::<f32>());
    if high?.max(-low?) > range {
        return Err(Error::mismatch(
            name,
            format_args!("has values too large for {dtype:?} in GGUF"),
        ));
    }
    Ok(QTensor::quantize(tensor, dtype)?)
}

impl DecoderConfig {
    /// Checks, without the weights, that a GGUF file with such `matrices` can hold this model.
    ///
    /// # Errors
    /// [`Error::ModelConfig`] names a setting that llama.cpp fixes otherwise for the family, and
    /// [`Error::Mismatch`] a matrix whose rows the type cannot divide.
    pub fn check_gguf(&self, matrices: GgufType) -> Result<()> {
        Architecture::of(self)?;
        let is_odd = |dims: &[usize]| {
            matrices == GgufType::Q8_0 && dims.len() == 2 && !dims[1].is_multiple_of(32)
        };
        self.tensors().iter().find(|tensor| is_odd(&tensor.dims)).map_or(Ok(()), |odd| {
            let reason =
                format!("has rows of {}, but Q8_0 needs a multiple of 32: use F16", odd.dims[1]);
            Err(Error::mismatch(&odd.name, reason))
        })
    }
}

impl DecoderWeights {
    /// Writes one file for llama.cpp, atomically. It is put together in memory.
    ///
    /// `metadata` is what the weights do not tell, above all llama.cpp's `tokenizer.*` keys.
    ///
    /// # Errors
    /// Those of [`DecoderConfig::check_gguf`], and a value that the type cannot hold.
    pub fn export_gguf(
        &self,
        path: impl AsRef<Path>,
        matrices: GgufType,
        metadata: Vec<(String, Value)>,
    ) -> Result<()> {
        let (merged, mut tensors) = (self.merged(), Vec::new());
        let (config, architecture) = (&merged.config, Architecture::of(&merged.config)?);
        config.check_gguf(matrices)?;
        for ours in config.tensors().into_iter().map(|tensor| tensor.name) {
            let name = renamed(config, &ours)
                .ok_or_else(|| Error::mismatch(&ours, "has no name in GGUF"))?;
            let tensor = architecture.arranged(config, &name, merged.finite_in_f32(&ours)?)?;
            tensors.push((name, stored(&ours, &tensor, matrices)?));
        }
        if let rope @ Rope { scaling: Scaling::Llama3 { .. }, .. } = config.design.ropes[0] {
            let [plain, scaled] = [Rope { scaling: Scaling::None, ..rope }, rope]
                .map(|rope| rope.frequencies(config.head_dim()));
            let divisors = Tensor::from_iter(
                plain.iter().zip(scaled).map(|(plain, scaled)| plain / scaled),
                &HOST,
            )?;
            tensors.push((
                "rope_freqs.weight".to_owned(),
                QTensor::quantize(&divisors, GgmlDType::F32)?,
            ));
        }

        let general = [
            ("general.architecture", Value::String(architecture.name().to_owned())),
            ("general.file_type", Value::U32(if matrices == GgufType::F16 { 1 } else { 7 })),
            ("general.quantization_version", Value::U32(2)),
        ];
        let general = general.map(|(key, value)| (key.to_owned(), value));
        let metadata: Metadata =
            general.into_iter().chain(architecture.metadata(config)).chain(metadata).collect();
        let metadata: Vec<_> = metadata.iter().map(|(key, value)| (key.as_str(), value)).collect();
        let tensors: Vec<_> =
            tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
        write_atomically(path, |file| {
            let mut out = BufWriter::new(file);
            gguf_file::write(&mut out, &metadata, &tensors).map_err(std::io::Error::other)?;
            out.flush()
        })
    }
}
