//! The `config.json` of the Llama and Qwen2 families.

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

#[derive(Clone, Debug)]
pub struct Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub norm_eps: f64,
    pub tied_head: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    /// The rotary angle per position, for each pair of a head.
    pub frequencies: Vec<f32>,
}

fn optional<T: DeserializeOwned>(json: &Value, field: &str) -> Result<Option<T>> {
    serde_json::from_value(json[field].clone())
        .with_context(|| format!("config.json: `{field}` is invalid"))
}

fn required<T: DeserializeOwned>(json: &Value, field: &str) -> Result<T> {
    optional(json, field)?.with_context(|| format!("config.json lacks `{field}`"))
}

fn size(json: &Value, field: &str, default: Option<usize>) -> Result<usize> {
    let size = optional(json, field)?.or(default).map_or_else(|| required(json, field), Ok)?;
    ensure!((1..=1 << 24).contains(&size), "config.json: `{field}` is {size}, which no model has");
    Ok(size)
}

impl Config {
    pub fn parse(json: &Value) -> Result<Self> {
        let qwen = is_qwen(json)?;
        refuse_unsupported(json)?;
        let (hidden_size, heads) =
            (size(json, "hidden_size", None)?, size(json, "num_attention_heads", None)?);
        let kv_heads = size(json, "num_key_value_heads", Some(heads))?;
        let head_dim = size(json, "head_dim", Some(hidden_size / heads))?;
        ensure!(
            heads % kv_heads == 0,
            "config.json: `num_key_value_heads` must divide `num_attention_heads`"
        );
        ensure!(head_dim % 2 == 0, "config.json: `head_dim` must be even");
        let flag = |field: &str| anyhow::Ok(optional(json, field)?.unwrap_or(false));
        Ok(Self {
            vocab_size: size(json, "vocab_size", None)?,
            hidden_size,
            intermediate_size: size(json, "intermediate_size", None)?,
            layers: size(json, "num_hidden_layers", None)?,
            heads,
            kv_heads,
            head_dim,
            norm_eps: optional(json, "rms_norm_eps")?.unwrap_or(1e-6),
            tied_head: flag("tie_word_embeddings")?,
            qkv_bias: qwen || flag("attention_bias")?,
            output_bias: !qwen && flag("attention_bias")?,
            mlp_bias: !qwen && flag("mlp_bias")?,
            frequencies: frequencies(json, head_dim)?,
        })
    }

    /// The name, input width and output width of each of a block's projections.
    pub fn projections(&self) -> [(&'static str, usize, usize); 7] {
        let (hidden, inner) = (self.hidden_size, self.intermediate_size);
        let (queries, keys) = (self.heads * self.head_dim, self.kv_heads * self.head_dim);
        [
            ("self_attn.q_proj", hidden, queries),
            ("self_attn.k_proj", hidden, keys),
            ("self_attn.v_proj", hidden, keys),
            ("self_attn.o_proj", queries, hidden),
            ("mlp.gate_proj", hidden, inner),
            ("mlp.up_proj", hidden, inner),
            ("mlp.down_proj", inner, hidden),
        ]
    }
}

fn is_qwen(json: &Value) -> Result<bool> {
    let model_type: String = required(json, "model_type")?;
    let architectures: Vec<String> = optional(json, "architectures")?.unwrap_or_default();
    match (model_type.as_str(), architectures.first().map(String::as_str)) {
        ("llama", None | Some("LlamaForCausalLM")) => Ok(false),
        ("qwen2", None | Some("Qwen2ForCausalLM")) => Ok(true),
        (_, architecture) => {
            let name = architecture.unwrap_or(&model_type);
            bail!(
                "the architecture {name} is not supported: use a LlamaForCausalLM or Qwen2ForCausalLM model"
            )
        }
    }
}

/// The fields that would change what the model computes, with the one value that is implemented.
fn refuse_unsupported(json: &Value) -> Result<()> {
    let supported = [
        ("hidden_act", json!("silu")),
        ("attention_dropout", json!(0)),
        ("partial_rotary_factor", json!(1)),
        ("rope_interleaved", json!(false)),
        ("use_sliding_window", json!(false)),
        ("use_mrope", json!(false)),
        ("is_causal", json!(true)),
        ("dual_chunk_attention_config", Value::Null),
        ("quantization_config", Value::Null),
        ("auto_map", Value::Null),
    ];
    for (field, only) in supported {
        let found = &json[field];
        let same = found.is_null()
            || *found == only
            || (found.is_number() && found.as_f64() == only.as_f64());
        ensure!(same, "config.json: `{field}` is {found}, and only {only} is supported");
    }
    let layer_types: Vec<String> = optional(json, "layer_types")?.unwrap_or_default();
    match layer_types.iter().find(|kind| *kind != "full_attention") {
        Some(kind) => {
            bail!("config.json: `layer_types` has {kind}, and only full_attention is supported")
        }
        None => Ok(()),
    }
}

fn frequencies(json: &Value, head_dim: usize) -> Result<Vec<f32>> {
    // transformers 5 renamed the field, and moved `rope_theta` into it.
    let field = if json["rope_scaling"].is_null() { "rope_parameters" } else { "rope_scaling" };
    let rope = &json[field];
    refuse_unsupported(rope)?;
    let theta: f64 =
        optional(rope, "rope_theta")?.or(optional(json, "rope_theta")?).unwrap_or(10_000.0);
    let kind: Option<String> = optional(rope, "rope_type")?.or(optional(rope, "type")?);
    let scaled = |frequency: f64| match kind.as_deref() {
        None | Some("default") => Ok(frequency),
        Some("linear") => Ok(frequency / required::<f64>(rope, "factor")?),
        Some("llama3") => {
            let [factor, low, high, context] = [
                "factor",
                "low_freq_factor",
                "high_freq_factor",
                "original_max_position_embeddings",
            ]
            .map(|field| required::<f64>(rope, field));
            // Waves that turn often within the original context keep their speed; slow ones stretch.
            let (turns, low) = (context? * frequency / std::f64::consts::TAU, low?);
            let kept = ((turns - low) / (high? - low)).clamp(0.0, 1.0);
            Ok(frequency * (kept + (1.0 - kept) / factor?))
        }
        Some(other) => {
            bail!("config.json: `{field}` of type {other} is not supported, only linear and llama3")
        }
    };
    let pairs = (0..head_dim / 2)
        .map(|pair| Ok(scaled(theta.powf(-2.0 * pair as f64 / head_dim as f64))? as f32));
    let frequencies = pairs.collect::<Result<Vec<_>>>()?;
    ensure!(
        frequencies.iter().all(|x| x.is_finite()),
        "config.json: `rope_theta` or `{field}` is invalid"
    );
    Ok(frequencies)
}
