use serde_json::{Value, json};

use super::{Biases, Design, Family, flag, only, windows};
use crate::Result;

pub(super) const FAMILY: Family = Family {
    model_type: "llama",
    architecture: "LlamaForCausalLM",
    defaults: || json!({ "max_position_embeddings": 2048 }),
    design,
};

fn design(json: &Value, layers: usize) -> Result<Design> {
    only(json, &[("use_sliding_window", json!(false))])?;
    Ok(Design {
        biases: Biases { mlp: flag(json, "mlp_bias")?, ..Biases::of_attention(json)? },
        ..Design::usual(json, windows(json, layers, None, |_| false)?)?
    })
}
