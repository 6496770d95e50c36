//! Llama in which some blocks, by default every fourth, rotate nothing.

use serde_json::{Value, json};

use super::{Biases, Design, Family, flag, one_for_each, optional, size, sliding_window, windows};
use crate::Result;

pub(super) const FAMILY: Family =
    Family { model_type: "smollm3", architecture: "SmolLM3ForCausalLM", defaults, design };

fn defaults() -> Value {
    json!({
        "num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": true,
        "max_position_embeddings": 32_768,
    })
}

fn design(json: &Value, layers: usize) -> Result<Design> {
    let interval = size(json, "no_rope_layer_interval", Some(4))?;
    // Despite its name, the list has a one for each block that does rotate.
    let rotates: Vec<bool> = match optional::<Vec<u8>>(json, "no_rope_layers")? {
        Some(listed) => {
            one_for_each(listed, "no_rope_layers", layers)?.iter().map(|&own| own != 0).collect()
        }
        None => (1..=layers).map(|number| number % interval != 0).collect(),
    };
    let window = if flag(json, "use_sliding_window")? { sliding_window(json)? } else { None };
    let mut design = Design::usual(json, windows(json, layers, window, |index| !rotates[index])?)?;
    design.biases = Biases { mlp: flag(json, "mlp_bias")?, ..Biases::of_attention(json)? };
    for (layer, rotates) in design.layers.iter_mut().zip(rotates) {
        layer.rope = rotates.then_some(0);
    }
    Ok(design)
}
