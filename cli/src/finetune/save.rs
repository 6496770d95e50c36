//! Writing a folder that transformers, or PEFT, loads.

use std::path::Path;

use anyhow::Result;
use candle_core::DType;

use super::inputs::Inputs;
use super::trainer::Trainer;
use crate::adapter;
use crate::folder::{self, ADAPTER, ADAPTER_CONFIG, MODEL};
use msamp::models::{DecoderWeights, ExportFormat};

/// Every rank calls it. Weights are saved in F32, because rounding to BF16 would erase most of a
/// fine-tune's updates.
pub fn weights(trainer: &Trainer, inputs: &Inputs, folder: &Path) -> Result<()> {
    let (Trainer { model, weights, adapters, settings, ranks, .. }, source) =
        (trainer, &inputs.source);
    if ranks.leads() {
        let stop_tokens = source.stop_tokens(&inputs.encoder.vocabulary, inputs.template())?;
        let chosen = inputs
            .encoder
            .template
            .as_ref()
            .ok()
            .filter(|_| settings.reading.chat_template.is_some());
        source.save_text_files(folder, chosen, &stop_tokens)?;
        match adapters {
            Some(adapters) => adapter::save(adapters, &source.base, folder)?,
            None if settings.shard => source.config.save(folder, ExportFormat::F32)?,
            None => model.export(folder, ExportFormat::F32)?,
        }
    }
    if settings.shard {
        weights.export_gathered(&trainer.optimizer, folder.join(MODEL), DType::F32)?;
    }
    Ok(())
}

/// Replaces the adapter in `folder` by the model that has it merged in.
pub fn merge(weights: &DecoderWeights, folder: &Path) -> Result<()> {
    weights.export(folder, ExportFormat::F32)?;
    folder::remove(folder, [ADAPTER_CONFIG, ADAPTER])
}
