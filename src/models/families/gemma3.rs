//! Gemma 3's text model. Most of its blocks have a window, and a rope of their own.

use serde_json::{Value, json};

use super::{
    Biases, Design, Family, Layer, Rope, only, refusal, required, size, sliding_window, windows,
};
use crate::Result;
use crate::models::rope::parameters;

pub(super) const FAMILY: Family =
    Family { model_type: "gemma3_text", architecture: "Gemma3ForCausalLM", defaults, design };

fn defaults() -> Value {
    json!({
        "vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window": 4096,
        "rope_theta": 1e6, "rope_local_base_freq": 1e4, "max_position_embeddings": 131_072,
    })
}

fn design(json: &Value, layers: usize) -> Result<Design> {
    let supported = [
        ("hidden_activation", json!("gelu_pytorch_tanh")),
        ("attn_logit_softcapping", Value::Null),
        ("final_logit_softcapping", Value::Null),
        ("use_bidirectional_attention", json!(false)),
    ];
    only(json, &supported)?;
    let scalar: f64 = required(json, "query_pre_attn_scalar")?;
    if scalar <= 0.0 {
        return Err(refusal("config.json: `query_pre_attn_scalar` must be positive"));
    }
    let pattern = size(json, "sliding_window_pattern", Some(6))?;
    let windows = windows(json, layers, sliding_window(json)?, |index| (index + 1) % pattern != 0)?;
    let layer = |window: Option<usize>| Layer { window, rope: Some(window.is_some().into()) };
    Ok(Design {
        biases: Biases::of_attention(json)?,
        head_norms: true,
        output_norms: true,
        offset_gains: true,
        is_gelu: true,
        scales_embeddings: true,
        attention_scale: Some(scalar.powf(-0.5)),
        ropes: ropes(json)?,
        layers: windows.into_iter().map(layer).collect(),
    })
}

/// That of the blocks without a window, and that of the others.
fn ropes(json: &Value) -> Result<Vec<Rope>> {
    const FIELD: &str = "rope_parameters";
    if parameters(json, FIELD)?.keys().any(|kind| !kind.ends_with("_attention")) {
        return Err(refusal(format!(
            "config.json: `{FIELD}` must have full_attention and sliding_attention apart"
        )));
    }
    let mut full = parameters(&json[FIELD], "full_attention")?;
    full.extend(parameters(json, "rope_scaling")?);
    let sliding = parameters(&json[FIELD], "sliding_attention")?;
    Ok(vec![
        Rope::read(full, FIELD, required(json, "rope_theta")?)?,
        Rope::read(sliding, FIELD, required(json, "rope_local_base_freq")?)?,
    ])
}
