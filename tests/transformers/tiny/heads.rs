//! BERT's tied head, from a weights file to an export.

use std::collections::HashMap;

use anyhow::Result;
use candle_core::{DType, Tensor, safetensors};
use candle_transformers::models::bert::BertForMaskedLM;
use msamp::nn::{AdamW, Optimizer, VarMap};
use msamp::{OptLevel, Pretrained};

use crate::decoders::parse;
use crate::fixture::{CPU, Case};

const TABLE: &str = "bert.embeddings.word_embeddings.weight";
const BIAS: &str = "cls.predictions.bias";

/// Older files hold the tied tensors twice. What transformers reads of the export must be trained.
#[test]
fn a_file_with_copies_exports_the_trained_head() -> Result<()> {
    let case = Case::named("bert/masked")?;
    let weights = case.weights()?.data().lock().unwrap().clone();
    let mut file: HashMap<_, _> =
        weights.into_iter().map(|(name, var)| (name, var.detach())).collect();
    file.insert("cls.predictions.decoder.weight".into(), file[TABLE].clone());
    file.insert("cls.predictions.decoder.bias".into(), file[BIAS].clone());
    safetensors::save(&file, "bert.safetensors")?;

    let varmap = VarMap::new();
    let weights = Pretrained::open(&["bert.safetensors"], &varmap)?;
    let model = BertForMaskedLM::load(weights.variables(DType::F32, CPU), &parse(&case.config)?)?;
    let adam = AdamW::new_lr(varmap.all_vars(), 1e-2)?;
    let (_handle, mut optimizer) = msamp::initialize(&varmap, adam, OptLevel::O2)?;
    let logits = model.forward(&case.input("input_ids")?, &case.input("token_type_ids")?, None)?;
    optimizer.backward_step(&case.loss_of(&logits)?)?;
    weights.export("trained-bert.safetensors")?;

    let export = safetensors::load("trained-bert.safetensors", CPU)?;
    let values = |tensor: &Tensor| tensor.flatten_all()?.to_vec1::<f32>();
    assert_eq!(export.len(), file.len());
    assert_ne!(values(&export[TABLE])?, values(&file[TABLE])?);
    assert_eq!(values(&export["cls.predictions.decoder.weight"])?, values(&export[TABLE])?);
    assert_ne!(values(&export["cls.predictions.decoder.bias"])?, values(&file[BIAS])?);
    Ok(())
}

/// The config of a head that was trained apart from the table may not say so.
#[test]
fn a_stored_head_that_differs_from_the_table_stays_untied() -> Result<()> {
    let case = Case::named("bert/untied")?;
    case.weights()?.save("untied-bert.safetensors")?;
    let mut silent = case.config.clone();
    silent.as_object_mut().unwrap().remove("tie_word_embeddings").unwrap();
    let logits = |config| -> Result<Vec<f32>> {
        let weights = Pretrained::open(&["untied-bert.safetensors"], &VarMap::new())?;
        let model = BertForMaskedLM::load(weights.variables(DType::F32, CPU), &parse(config)?)?;
        let [ids, types] = [case.input("input_ids")?, case.input("token_type_ids")?];
        Ok(model.forward(&ids, &types, None)?.flatten_all()?.to_vec1()?)
    };
    assert_eq!(logits(&silent)?, logits(&case.config)?);
    Ok(())
}
