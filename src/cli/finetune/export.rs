//! Writing a folder that transformers, or PEFT, loads.

use std::path::Path;

use crate::models::Decoder;
use crate::{Fp8Model, nn};
use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use serde_json::json;

use super::output::{self, ADAPTER, ADAPTER_CONFIG, MODEL};
use super::trainer::{Trainer, lora_alpha};
use crate::cli::hub::ModelFiles;

pub const COPIED_FILES: [&str; 5] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
];

/// Weights are saved in F32, because rounding to BF16 would erase most of a fine-tune's updates.
pub fn save(trainer: Trainer, files: &ModelFiles, folder: &Path) -> Result<()> {
    let Trainer { model, weights, optimizer, settings, ranks } = trainer;
    if settings.shard {
        weights.export_gathered(&optimizer, folder.join(MODEL), DType::F32)?;
    }
    drop(optimizer);
    if !ranks.leads() {
        return Ok(());
    }
    for name in COPIED_FILES {
        if let Some(source) = files.find(name)? {
            output::write(&folder.join(name), std::fs::read(source)?)?;
        }
    }
    let weights = match settings.lora_rank {
        None => weights,
        Some(_) if settings.merge => merged(model, files)?,
        Some(rank) => {
            let description = json!({
                "peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": settings.model,
                "r": rank, "lora_alpha": lora_alpha(rank), "lora_dropout": 0.0, "bias": "none", "target_modules": target_modules(&model),
            });
            output::write(
                &folder.join(ADAPTER_CONFIG),
                serde_json::to_string_pretty(&description)?,
            )?;
            return Ok(weights.export_as(folder.join(ADAPTER), DType::F32)?);
        }
    };
    let mut description = files.json("config.json")?;
    // transformers 4 reads the first name and 5 the second, and either would round on loading.
    for field in ["torch_dtype", "dtype"] {
        description[field] = json!("float32");
    }
    output::write(&folder.join("config.json"), serde_json::to_string_pretty(&description)?)?;
    if !settings.shard {
        weights.export_as(folder.join(MODEL), DType::F32)?;
    }
    // transformers prefers an adapter, left by this run before it was resumed with --merge.
    for stale in
        [ADAPTER_CONFIG, ADAPTER].map(|name| folder.join(name)).iter().filter(|path| path.exists())
    {
        std::fs::remove_file(stale)?;
    }
    Ok(())
}

/// The kinds of adapted layer, as PEFT names them: `q_proj` for `model.layers.0.self_attn.q_proj.weight`.
fn target_modules(model: &Decoder) -> Vec<String> {
    let mut modules = Vec::new();
    for (weight, _) in model.adapters() {
        let module = weight.rsplit('.').nth(1).map(str::to_owned);
        modules.extend(module.filter(|module| !modules.contains(module)));
    }
    modules
}

/// Adds the adapters to the original weights, not to their FP8 copies.
fn merged(model: Decoder, files: &ModelFiles) -> Result<Fp8Model> {
    let (adapters, config, varmap) = (model.adapters(), model.config().clone(), nn::VarMap::new());
    drop(model);
    let vb = nn::streaming_var_builder(&files.weights()?, Some(&varmap), DType::F32, &Device::Cpu)?;
    Decoder::new(&config, vb.clone())?;
    let weights = Fp8Model::new(&varmap);
    for (name, adapter) in adapters {
        let delta: Tensor = adapter.delta()?.to_device(&Device::Cpu)?.to_dtype(DType::F32)?;
        weights.set([(&name, (vb.get_unchecked(&name)? + delta)?)])?;
    }
    Ok(weights)
}
