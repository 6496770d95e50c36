//! The model that a student is taught by.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use candle_core::Device;
use msamp::models::{Decoder, GgufType};
use msamp::{Adapters, Recipe, WeightFormat, nn};

use crate::finetune::args::Settings;
use crate::finetune::base;
use crate::finetune::run::Run;
use crate::model::Model;
use crate::vocabulary::Vocabulary;

/// Opens that of `--teacher`, if there is one. It fails unless each of the student's ids means the same to it.
pub fn open_teacher(
    run: &mut Run,
    student: &Model,
    vocabulary: &Vocabulary,
) -> Result<Option<Model>> {
    let Some(name) = run.settings.objective.teacher.clone() else { return Ok(None) };
    let teacher = Model::open(&name, run.teacher_commit.as_deref(), None).context("--teacher")?;
    run.teacher_commit = teacher
        .adapter
        .as_ref()
        .map_or(&teacher.base, |own| &own.files)
        .commit()
        .map(str::to_owned);
    let refusal = format!("the teacher {name} has another vocabulary than the student");
    let (own, other) = (teacher.config.vocab_size(), student.config.vocab_size());
    ensure!(own == other, "{refusal}: it predicts {own} tokens, and the student {other}");
    let tokenizer = teacher.vocabulary().context("--teacher")?.tokenizer;
    for id in 0..own as u32 {
        let (Some(token), taught) =
            (vocabulary.tokenizer.id_to_token(id), tokenizer.id_to_token(id))
        else {
            continue;
        };
        ensure!(
            taught.as_ref() == Some(&token),
            "{refusal}: token {id} is {} there, and {token:?} to the student",
            taught.map_or("missing".to_owned(), |text| format!("{text:?}"))
        );
    }
    Ok(Some(teacher))
}

/// Whether the teacher multiplies in int8, as the student does. Otherwise it rounds nothing.
fn is_int8(teacher: &Model, settings: &Settings) -> Result<bool> {
    let has_target = teacher.adapter.as_ref().is_some_and(|adapter| adapter.target.is_some());
    Ok(!settings.f32 && settings.recipe()? == Recipe::Int8 && !has_target)
}

/// How its matrices are held. Q8_0 halves their memory, and rounds less than an int8 product does.
pub fn formats(teacher: &Model, settings: &Settings) -> Result<BTreeMap<String, WeightFormat>> {
    if !is_int8(teacher, settings)? || teacher.is_quantized() {
        return Ok(base::stored_formats(teacher));
    }
    Ok(teacher.config.gguf_formats(GgufType::Q8_0))
}

/// As constants.
pub fn load(teacher: &Model, settings: &Settings, device: &Device) -> Result<Decoder> {
    let (dtype, formats) = (settings.dtype()?, formats(teacher, settings)?);
    if !is_int8(teacher, settings)? {
        return teacher.load(dtype, device);
    }
    let files = teacher.pretrained(&nn::VarMap::new())?;
    let files = files.hold_as(move |name, stored| formats.get(name).copied().unwrap_or(stored));
    let build = || Decoder::new(&teacher.config, files.constants(dtype, device));
    let model = nn::frozen_as_fp8_with(Recipe::Int8, build)?;
    if let Some(adapter) = &teacher.adapter {
        Adapters::attach(&model, adapter.lora.clone(), |_| true)?;
    }
    Ok(model)
}
