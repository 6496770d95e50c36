//! Weights that candle computes at load time either follow their variables or refuse to train.

use std::collections::HashMap;

use anyhow::Result;
use candle_core::{DType, Tensor, safetensors};
use candle_transformers::models::rwkv_v7::{Config, Model, State};
use msamp::nn::{Optimizer, SGD, VarMap};
use msamp::{Error, Pretrained};
use serde_json::json;

use crate::decoders::parse;
use crate::fixture::{CPU, noise};
use crate::positions::fill_with_noise;

/// The loss of an RWKV-7 on two tokens.
fn rwkv(version: &str, varmap: &VarMap) -> Result<impl Fn() -> candle_core::Result<Tensor>> {
    let config: Config = parse(&json!({
        "version": version, "vocab_size": 4, "hidden_size": 8, "num_hidden_layers": 1, "head_size": 4,
    }))?;
    // The model reads its ranks off these.
    let mut file = HashMap::new();
    for name in ["w1", "a1", "v1", "g1"] {
        file.insert(format!("blocks.0.att.{name}"), noise(name, &[8, 2])?);
    }
    let path = format!("rwkv-{version}.safetensors");
    safetensors::save(&file, &path)?;
    let vb = Pretrained::open(&[path], varmap)?.allow_new(|_| true).variables(DType::F32, CPU);
    Model::new(&config, vb.clone())?;
    fill_with_noise(varmap)?;

    let (model, direction) = (Model::new(&config, vb)?, noise("direction", &[4])?);
    Ok(move || {
        let mut state = State::new(&config, CPU)?;
        let mut logits = |id: u32| model.forward(&Tensor::new(&[[id]], CPU)?, &mut state, &[id]);
        logits(1)?;
        (logits(2)? * &direction)?.sum_all()
    })
}

#[test]
fn rwkv7_multiplies_by_its_current_weights() -> Result<()> {
    let varmap = VarMap::new();
    let loss = rwkv("V7", &varmap)?;
    let transposed = ["head.weight", "key.weight", "value.weight", "output.weight"];
    varmap
        .data()
        .lock()
        .unwrap()
        .retain(|name, _| transposed.iter().any(|end| name.ends_with(end)));
    msamp::check_gradients(&varmap, loss)?.assert_passed();
    Ok(())
}

#[test]
fn rwkv7a_refuses_to_train_its_merged_table() -> Result<()> {
    let varmap = VarMap::new();
    let loss = rwkv("V7a", &varmap)?;
    let mut optimizer = SGD::new(varmap.all_vars(), 0.1)?;
    optimizer.backward_step(&loss()?)?;
    let error = Error::from(optimizer.backward_step(&loss()?).unwrap_err());
    assert!(matches!(error, Error::DerivedWeight { .. }), "{error}");
    Ok(())
}
