//! Qwen2 with a norm on each head of the queries and keys, in place of their biases.

use serde_json::{Value, json};

use super::{Biases, Design, Family, qwen2};
use crate::Result;

pub(super) const FAMILY: Family =
    Family { model_type: "qwen3", architecture: "Qwen3ForCausalLM", defaults, design };

fn defaults() -> Value {
    let mut defaults = qwen2::defaults();
    defaults["head_dim"] = json!(128);
    defaults
}

fn design(json: &Value, layers: usize) -> Result<Design> {
    Ok(Design {
        biases: Biases::of_attention(json)?,
        head_norms: true,
        ..qwen2::design(json, layers)?
    })
}
