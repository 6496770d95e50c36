//! PEFT's files: their names, and `adapter_config.json`.

use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::models::Lora;
use crate::models::lora::PEFT_ROOT;

pub(crate) const WEIGHTS: &str = "adapter_model.safetensors";
pub(crate) const CONFIG: &str = "adapter_config.json";

/// Settings with which PEFT computes something other than `W + scale * B A`.
const UNSUPPORTED: [&str; 13] = [
    "use_dora",
    "use_qalora",
    "fan_in_fan_out",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "trainable_token_indices",
    "target_parameters",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "use_bdlora",
];

fn is_set(value: &Value) -> bool {
    ![Value::Null, json!(false), json!([]), json!({})].contains(value)
}

/// Those of the adapter on the layer at `path`.
pub(crate) fn tensor_names(path: &str) -> [String; 2] {
    ["A", "B"].map(|half| format!("{PEFT_ROOT}.{path}.lora_{half}.weight"))
}

pub(crate) fn refusal(json: &Value, field: &str) -> Error {
    Error::ModelConfig {
        reason: format!("an adapter with `{field}` of {} is not supported", json[field]),
    }
}

/// The settings of a config, without its targets: the tensors say those.
pub(crate) fn settings(json: &Value) -> Result<Lora> {
    let start = json["init_lora_weights"].as_str().unwrap_or_default();
    let checks = [
        ("peft_type", json["peft_type"] != "LORA"),
        ("bias", is_set(&json["bias"]) && json["bias"] != "none"),
        // The other ways to start an adapter also change the base.
        ("init_lora_weights", !matches!(start, "" | "gaussian" | "eva" | "orthogonal")),
    ];
    let mut all = checks.into_iter().chain(UNSUPPORTED.map(|field| (field, is_set(&json[field]))));
    if let Some((field, _)) = all.find(|(_, is_refused)| *is_refused) {
        return Err(refusal(json, field));
    }
    let rank = json["r"].as_u64().ok_or_else(|| refusal(json, "r"))?;
    let alpha = json["lora_alpha"].as_f64().ok_or_else(|| refusal(json, "lora_alpha"))?;
    // Rank-stabilised LoRA divides by the rank's root.
    let alpha = if is_set(&json["use_rslora"]) { alpha * (rank as f64).sqrt() } else { alpha };
    let drop_p: Option<f32> = optional(json, "lora_dropout")?;
    let modules: Option<Vec<String>> = optional(json, "modules_to_save")?;
    Ok(Lora::new(rank as usize, alpha)
        .dropout(drop_p.unwrap_or(0.0))
        .also_train(modules.unwrap_or_default()))
}

fn optional<T: serde::de::DeserializeOwned>(json: &Value, field: &str) -> Result<Option<T>> {
    serde_json::from_value(json[field].clone()).map_err(|_| refusal(json, field))
}

/// The config of `lora` on the modules `targets`.
pub(crate) fn config(lora: &Lora, targets: &[String], base_model: Option<&str>) -> Value {
    let alpha =
        if lora.alpha.fract() == 0.0 { json!(lora.alpha as i64) } else { json!(lora.alpha) };
    // Widening it would write 0.1 as 0.10000000149011612.
    let dropout = lora.drop_p.to_string().parse::<f64>().unwrap_or_default();
    let mut config = json!({
        "peft_type": "LORA", "bias": "none", "base_model_name_or_path": base_model,
        "r": lora.rank, "lora_alpha": alpha, "lora_dropout": dropout, "target_modules": targets,
    });
    if !lora.also_trained.is_empty() {
        config["modules_to_save"] = json!(lora.also_trained);
    }
    config
}

/// Whether the variable `name` is in the saved module `module`. PEFT compares only the ends of paths, so
/// `classifier` takes in `pre_classifier`.
pub(super) fn is_in_module(name: &str, module: &str) -> bool {
    !module.is_empty() && name.match_indices('.').any(|(at, _)| name[..at].ends_with(module))
}
