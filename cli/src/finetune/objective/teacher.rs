//! The model that a student is taught by.

use anyhow::{Context, Result, ensure};
use candle_core::Device;
use msamp::models::Decoder;
use msamp::{Adapters, Recipe, nn};

use crate::finetune::args::Settings;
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

/// As constants, in the format of its files. It multiplies in int8 if the student does, and otherwise rounds nothing.
pub fn load(teacher: &Model, settings: &Settings, device: &Device) -> Result<Decoder> {
    let dtype = settings.dtype()?;
    let is_rounded = teacher.adapter.as_ref().is_some_and(|adapter| adapter.target.is_some());
    if settings.f32 || settings.recipe()? != Recipe::Int8 || is_rounded {
        return teacher.load(dtype, device);
    }
    let files = teacher.pretrained(&nn::VarMap::new())?.hold_as(|_, stored| stored);
    let build = || Decoder::new(&teacher.config, files.constants(dtype, device));
    let model = nn::frozen_as_fp8_with(Recipe::Int8, build)?;
    if let Some(adapter) = &teacher.adapter {
        Adapters::attach(&model, adapter.lora.clone(), |_| true)?;
    }
    Ok(model)
}
