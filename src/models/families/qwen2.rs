//! Llama with biases on the queries, keys and values, and perhaps a window in the later blocks.

use serde_json::{Value, json};

use super::{Biases, Design, Family, flag, optional, sliding_window, windows};
use crate::Result;

pub(super) const FAMILY: Family =
    Family { model_type: "qwen2", architecture: "Qwen2ForCausalLM", defaults, design };

pub(super) fn defaults() -> Value {
    json!({ "num_key_value_heads": 32, "sliding_window": 4096, "max_position_embeddings": 32_768 })
}

pub(super) fn design(json: &Value, layers: usize) -> Result<Design> {
    let window = if flag(json, "use_sliding_window")? { sliding_window(json)? } else { None };
    let first_sliding = optional(json, "max_window_layers")?.unwrap_or(28);
    Ok(Design {
        biases: Biases { qkv: true, ..Biases::default() },
        ..Design::usual(json, windows(json, layers, window, |index| index >= first_sliding)?)?
    })
}
