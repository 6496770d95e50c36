//! Llama without biases, and with one sliding window for all blocks.

use serde_json::{Value, json};

use super::{Design, Family, refusal, sliding_window, windows};
use crate::Result;

pub(super) const FAMILY: Family = Family {
    model_type: "mistral",
    architecture: "MistralForCausalLM",
    defaults: || json!({ "num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131_072 }),
    design,
};

fn design(json: &Value, layers: usize) -> Result<Design> {
    let window = sliding_window(json)?;
    let windows = windows(json, layers, window, |_| true)?;
    // transformers loads a model whose blocks differ as another architecture.
    if windows.iter().any(|&own| own != window) {
        return Err(refusal("config.json: a Mistral model's `layer_types` must all slide"));
    }
    Design::usual(json, windows)
}
