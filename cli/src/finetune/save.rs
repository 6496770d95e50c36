//! Writing a folder that transformers, or PEFT, loads.

use std::path::Path;

use anyhow::Result;
use candle_core::DType;
use msamp::models::ExportFormat;

use super::inputs::Inputs;
use super::output::Output;
use super::run::Run;
use super::trainer::Trainer;
use crate::adapter::{self, Adapter};
use crate::folder::{ADAPTER, ADAPTER_CONFIG, MODEL};
use crate::hub::ModelFiles;
use crate::model::Model;

/// Every rank calls it. Weights are saved in F32, because rounding to BF16 would erase most of a
/// fine-tune's updates.
pub fn weights(trainer: &Trainer, inputs: &Inputs, folder: &Path) -> Result<()> {
    let Trainer { model, weights, adapters, settings, ranks, .. } = trainer;
    let (source, vocabulary) = (&inputs.source, &inputs.encoder.vocabulary);
    if ranks.leads() {
        let stop_tokens = source.stop_tokens(vocabulary, inputs.template())?;
        source.save_text_files(
            folder,
            vocabulary,
            inputs.template_to_save()?.as_ref(),
            &stop_tokens,
        )?;
        match adapters {
            Some(adapters) => adapter::save(adapters, &source.base, settings.quantize_for, folder)?,
            None if settings.shard => source.config.save(folder, ExportFormat::F32)?,
            None => model.export(folder, ExportFormat::F32)?,
        }
    }
    if settings.shard {
        weights.export_gathered(&trainer.optimizer, folder.join(MODEL), DType::F32)?;
    }
    Ok(())
}

/// The model that `run` has saved in `folder`.
pub fn reopened(run: &Run, folder: &Path) -> Result<Model> {
    let files = ModelFiles::open(&folder.to_string_lossy())?;
    if !folder.join(ADAPTER).exists() {
        return Model::new(files, None);
    }
    Model::new(run.open_base()?, Some(Adapter::open(files)?))
}

/// Whether `run` has saved its weights in `output`, and has still to merge them or to put them in place.
pub fn is_pending(run: &Run, output: &Output) -> bool {
    let awaits_merge = run.settings.adapters.merge && output.home().path.join(ADAPTER).exists();
    run.finished_steps.is_some() && (awaits_merge || output.is_aside())
}

/// What is left once the weights are saved. It reads only the files, so `--resume` can do it too.
pub fn complete(run: &Run, output: &mut Output) -> Result<()> {
    let home = output.home();
    if run.settings.adapters.merge && home.path.join(ADAPTER).exists() {
        let model = reopened(run, &home.path)?;
        model.require_adapters_own_base("the run's --model")?;
        home.publish(
            |name| [ADAPTER, ADAPTER_CONFIG].contains(&name),
            |stage| {
                model
                    .weights()?
                    .export(stage, ExportFormat::F32)
                    .map_err(Into::into)
                    .and_then(|()| run.save(stage))
            },
        )?;
    }
    output.settle()
}
