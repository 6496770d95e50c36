//! Writing a folder that transformers, or PEFT, loads.

use std::path::Path;

use anyhow::Result;
use candle_core::DType;

use super::inputs::Inputs;
use super::trainer::Trainer;
use crate::cli::adapter::{self, Adapter};
use crate::cli::folder::{self, ADAPTER, ADAPTER_CONFIG, MODEL};
use crate::cli::hub::ModelFiles;
use crate::cli::model::Model;
use crate::models::ExportFormat;

/// Every rank calls it. Weights are saved in F32, because rounding to BF16 would erase most of a
/// fine-tune's updates.
pub fn weights(trainer: &Trainer, inputs: &Inputs, folder: &Path) -> Result<()> {
    let (Trainer { weights, settings, ranks, .. }, source) = (trainer, &inputs.source);
    if ranks.leads() {
        let stop_tokens = source.stop_tokens(&inputs.encoder.vocabulary, inputs.template())?;
        let chosen = inputs
            .encoder
            .template
            .as_ref()
            .ok()
            .filter(|_| settings.reading.chat_template.is_some());
        source.save_text_files(folder, chosen, &stop_tokens)?;
        match settings.lora(source) {
            Some((lora, dropout)) => {
                adapter::describe(&lora, dropout, &source.base, &source.config, folder)?
            }
            None => source.config.write(folder, ExportFormat::F32)?,
        }
    }
    let path = folder.join(if settings.is_lora() { ADAPTER } else { MODEL });
    if settings.shard {
        weights.export_gathered(&trainer.optimizer, path, DType::F32)?;
    } else if ranks.leads() {
        weights.export_as(path, DType::F32)?;
    }
    Ok(())
}

/// Replaces the adapter in `folder` by its sum with the original weights, not with their FP8 copies.
pub fn merge(base: &ModelFiles, folder: &Path) -> Result<()> {
    let adapter = Adapter::open(ModelFiles::open(&folder.to_string_lossy())?)?;
    let model = Model::new(base.clone(), Some(adapter))?;
    model.config.export(&model.merged()?, folder, ExportFormat::F32)?;
    folder::remove(folder, [ADAPTER_CONFIG, ADAPTER])
}
