//! What tells the families apart. A new one is a file here, and an entry in `FAMILIES`.

mod gemma3;
mod llama;
mod mistral;
mod qwen2;
mod qwen3;
mod smollm3;

use serde_json::{Value, json};

use super::fields::{flag, only, optional, refusal, required, size};
use super::rope::Rope;
use crate::Result;

const FAMILIES: [Family; 6] =
    [llama::FAMILY, mistral::FAMILY, qwen2::FAMILY, qwen3::FAMILY, smollm3::FAMILY, gemma3::FAMILY];

pub(super) struct Family {
    model_type: &'static str,
    pub architecture: &'static str,
    /// What transformers assumes for a field that is left out. A null one stays null.
    pub defaults: fn() -> Value,
    /// Is given the config with those defaults, and the number of blocks.
    pub design: fn(&Value, usize) -> Result<Design>,
}

impl Family {
    pub fn of(json: &Value) -> Result<Self> {
        let model_type: String = required(json, "model_type")?;
        let architectures: Vec<String> = optional(json, "architectures")?.unwrap_or_default();
        let named = architectures.first();
        // PyTorch's FSDP puts its own name before that of the class.
        let class = named.map(|name| name.strip_prefix("FSDP").unwrap_or(name));
        let is_it = |family: &Self| {
            family.model_type == model_type && class.is_none_or(|name| name == family.architecture)
        };
        FAMILIES.into_iter().find(is_it).ok_or_else(|| {
            refusal(format!(
                "the architecture {} is not supported: use one of {}",
                named.unwrap_or(&model_type),
                FAMILIES.map(|family| family.architecture).join(", ")
            ))
        })
    }
}

/// What a model computes, beyond its sizes. The default is Llama's choice in each.
#[derive(Clone, Debug, Default)]
pub(crate) struct Design {
    pub biases: Biases,
    /// Whether each head of the queries and keys has an RMS norm.
    pub head_norms: bool,
    /// Whether the attention and the MLP have a norm after them too.
    pub output_norms: bool,
    /// Whether a norm's gain is one plus its weight.
    pub offset_gains: bool,
    pub is_gelu: bool,
    /// Whether embeddings are multiplied by the root of their width.
    pub scales_embeddings: bool,
    /// In place of one over the root of a head's width.
    pub attention_scale: Option<f64>,
    pub ropes: Vec<Rope>,
    /// One for each block.
    pub layers: Vec<Layer>,
}

/// Which projections have a bias.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Biases {
    pub qkv: bool,
    pub output: bool,
    pub mlp: bool,
}

impl Biases {
    fn of_attention(json: &Value) -> Result<Self> {
        let attention = flag(json, "attention_bias")?;
        Ok(Self { qkv: attention, output: attention, mlp: false })
    }
}

/// How one block's attention places its tokens.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layer {
    /// The tokens that one sees, itself among them.
    pub window: Option<usize>,
    /// An index into [`Design::ropes`].
    pub rope: Option<usize>,
}

impl Design {
    /// SiLU and one rope, under each block's window.
    fn usual(json: &Value, windows: Vec<Option<usize>>) -> Result<Self> {
        only(json, &[("hidden_act", json!("silu"))])?;
        let layers = windows.into_iter().map(|window| Layer { window, rope: Some(0) }).collect();
        Ok(Self { ropes: vec![Rope::shared(json)?], layers, ..Self::default() })
    }
}

fn sliding_window(json: &Value) -> Result<Option<usize>> {
    (!json["sliding_window"].is_null()).then(|| size(json, "sliding_window", None)).transpose()
}

/// Each block's window: as `layer_types` says, or else `window` wherever the block `slides`.
fn windows(
    json: &Value,
    count: usize,
    window: Option<usize>,
    slides: impl Fn(usize) -> bool,
) -> Result<Vec<Option<usize>>> {
    let Some(kinds) = optional::<Vec<String>>(json, "layer_types")? else {
        return Ok((0..count).map(|index| window.filter(|_| slides(index))).collect());
    };
    let of_kind = |kind: &String| match kind.as_str() {
        "full_attention" => Ok(None),
        "sliding_attention" if window.is_some() => Ok(window),
        "sliding_attention" => Err(refusal(
            "config.json: `layer_types` has sliding_attention, but there is no window to use",
        )),
        _ => Err(refusal(format!("config.json: `layer_types` has {kind}, which is not supported"))),
    };
    one_for_each(kinds.iter().map(of_kind).collect::<Result<_>>()?, "layer_types", count)
}

/// The first `count` entries of a `field` that lists the blocks.
fn one_for_each<T>(mut entries: Vec<T>, field: &str, count: usize) -> Result<Vec<T>> {
    if entries.len() < count {
        return Err(refusal(format!(
            "config.json: `{field}` has {} entries, for {count} layers",
            entries.len()
        )));
    }
    entries.truncate(count);
    Ok(entries)
}
