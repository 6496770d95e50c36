//! A model in llama.cpp's file, whose architectures fix much that a config leaves open.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::quantized::gguf_file::{self, Value};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Device, Tensor};

use crate::cli::model::Model;
use crate::models::DecoderConfig;
use crate::models::export::finite;
use crate::models::layout::{FINAL_NORM, HEAD, TABLE};
use crate::models::rope::{Rope, Scaling};

pub type Metadata = Vec<(String, Value)>;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Precision {
    #[default]
    F16,
    #[value(name = "q8_0")]
    Q8_0,
}

pub fn is_one(path: &Path) -> bool {
    let mut magic = [0; 4];
    File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && &magic == b"GGUF"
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
            other => bail!("GGUF cannot hold a {other} model"),
        };
        let (design, context) = (&config.design, config.max_position_embeddings());
        for (layer, number) in design.layers.iter().zip(1..) {
            if architecture == Self::Gemma3 {
                let is_usual = layer.window.is_some() == (number % 6 != 0);
                ensure!(
                    is_usual,
                    "GGUF cannot hold `layer_types` other than five sliding blocks to a full one"
                );
            } else {
                ensure!(
                    layer.window.is_none_or(|own| own >= context),
                    "GGUF cannot hold this model's `sliding_window`"
                );
            }
            let rotates = architecture != Self::SmolLm3 || number % 4 != 0;
            ensure!(
                layer.rope.is_some() == rotates,
                "GGUF cannot hold `no_rope_layers` other than every fourth"
            );
        }
        let has_bias = config.projections().iter().any(|own| own.has_bias);
        ensure!(
            !has_bias || matches!(architecture, Self::Llama | Self::Qwen2),
            "GGUF cannot hold this model's `attention_bias` or `mlp_bias`"
        );
        let is_held = |(index, rope): (usize, &Rope)| match rope.scaling {
            Scaling::None => true,
            Scaling::Linear { .. } => index == 0,
            Scaling::Llama3 { .. } => architecture == Self::Llama,
        };
        ensure!(
            design.ropes.iter().enumerate().all(is_held),
            "GGUF cannot hold this model's `rope_scaling`"
        );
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
fn stored(name: &str, tensor: &Tensor, precision: Precision) -> Result<QTensor> {
    if tensor.rank() == 1 {
        return Ok(QTensor::quantize(tensor, GgmlDType::F32)?);
    }
    // A block of Q8_0 has its scale in F16.
    let (dtype, range) = match precision {
        Precision::F16 => (GgmlDType::F16, 65504.0),
        Precision::Q8_0 => (GgmlDType::Q8_0, 65504.0 * 127.0),
    };
    let [low, high] = [tensor.min_all()?, tensor.max_all()?].map(|own| own.to_scalar::<f32>());
    ensure!(
        high?.max(-low?) <= range,
        "GGUF cannot hold `{name}`: it has values too large for {dtype:?}"
    );
    Ok(QTensor::quantize(tensor, dtype)?)
}

/// `tokens` describes the tokenizer. Nothing is written unless the file can hold all of the model.
pub fn write(model: &Model, tokens: Metadata, precision: Precision, path: &Path) -> Result<()> {
    let (config, architecture) = (&model.config, Architecture::of(&model.config)?);
    let is_odd = |dims: &[usize]| {
        precision == Precision::Q8_0 && dims.len() == 2 && !dims[1].is_multiple_of(32)
    };
    if let Some(odd) = config.tensors().iter().find(|own| is_odd(&own.dims)) {
        bail!(
            "Q8_0 cannot hold `{}`, whose rows of {} are no multiple of 32: use --gguf-type f16",
            odd.name,
            odd.dims[1]
        );
    }
    model.check_weights()?;
    let (source, mut tensors) = (model.merged()?, Vec::new());
    for own in config.tensors().into_iter().map(|own| own.name) {
        let name = renamed(config, &own).with_context(|| format!("GGUF cannot hold `{own}`"))?;
        let tensor = architecture.arranged(config, &name, finite(&source, &own)?)?;
        tensors.push((name, stored(&own, &tensor, precision)?));
    }
    if let rope @ Rope { scaling: Scaling::Llama3 { .. }, .. } = config.design.ropes[0] {
        let [plain, scaled] = [Rope { scaling: Scaling::None, ..rope }, rope]
            .map(|own| own.frequencies(config.head_dim()));
        let divisors = Tensor::from_iter(
            plain.iter().zip(scaled).map(|(plain, scaled)| plain / scaled),
            &Device::Cpu,
        )?;
        tensors
            .push(("rope_freqs.weight".to_owned(), QTensor::quantize(&divisors, GgmlDType::F32)?));
    }

    let title = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let general = [
        ("general.architecture", Value::String(architecture.name().to_owned())),
        ("general.name", Value::String(title)),
        ("general.file_type", Value::U32(if precision == Precision::F16 { 1 } else { 7 })),
        ("general.quantization_version", Value::U32(2)),
    ];
    let general = general.map(|(key, value)| (key.to_owned(), value));
    let metadata: Metadata =
        general.into_iter().chain(architecture.metadata(config)).chain(tokens).collect();
    let metadata: Vec<_> = metadata.iter().map(|(key, value)| (key.as_str(), value)).collect();
    let tensors: Vec<_> = tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
    let save = || {
        std::fs::create_dir_all(path.parent().unwrap_or(path))?;
        crate::file::replace(path, |file| {
            let mut out = BufWriter::new(file);
            gguf_file::write(&mut out, &metadata, &tensors).map_err(std::io::Error::other)?;
            out.flush()
        })
    };
    save().with_context(|| format!("cannot write {}", path.display()))
}
