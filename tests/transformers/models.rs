//! Trains tiny models from candle-transformers, whose code we did not write.
//! `tests/transformers/run.sh` builds this in a project of its own, made with `msamp-vendor`.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_transformers::models::{bert, gemma, llama, mistral, qwen2, qwen3, t5, vit};
use msamp::nn::{self, Optimizer, VarBuilder, VarMap};
use msamp::{Config, OptLevel};
use serde_json::json;

const CPU: &Device = &Device::Cpu;

fn noise(name: &str, dims: &[usize]) -> Result<Tensor> {
    let vb = nn::seeded_var_builder(&VarMap::new(), 1, DType::F32, CPU);
    Ok(vb.get_with_hints(dims, name, nn::Init::Randn { mean: 0.0, stdev: 1.0 })?.detach())
}

fn dot(a: &Tensor, b: &Tensor) -> Result<f64> {
    Ok((a * b)?.to_dtype(DType::F64)?.sum_all()?.to_scalar()?)
}

/// One config for all the text models: each takes the fields that it knows.
fn config<T: serde::de::DeserializeOwned>(tied: bool) -> Result<T> {
    Ok(serde_json::from_value(json!({
        "vocab_size": 24, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
        "num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 1e-5, "layer_norm_eps": 1e-5, "rope_theta": 100.0,
        "max_position_embeddings": 16, "tie_word_embeddings": tied, "sliding_window": 16, "max_window_layers": 2,
        "use_sliding_window": false, "hidden_act": "gelu", "attention_bias": false, "hidden_dropout_prob": 0.0,
        "type_vocab_size": 2, "initializer_range": 0.02, "pad_token_id": 0, "eos_token_id": 1, "d_model": 32, "d_kv": 8,
        "d_ff": 48, "num_layers": 2, "num_heads": 4, "relative_attention_num_buckets": 8, "dropout_rate": 0.0,
        "layer_norm_epsilon": 1e-5, "initializer_factor": 1.0, "is_encoder_decoder": true, "use_cache": false,
        "feed_forward_proj": "gated-gelu", "image_size": 8, "patch_size": 4, "num_channels": 3, "qkv_bias": true,
    }))?)
}

fn ids() -> candle_core::Result<Tensor> {
    Tensor::new(&[[3u32, 7, 1, 9, 4], [5, 5, 20, 2, 11]], CPU)
}

/// How a model departs from the usual.
#[derive(Clone, Copy, PartialEq)]
enum Quirk {
    None,
    /// Gemma's norms multiply by one plus their weight.
    GainsStartAtZero,
    /// T5 has a Linear type of its own, so only the optimizer's state becomes low-bit.
    OwnLinear,
}

fn check<M>(
    quirk: Quirk,
    build: impl FnOnce(VarBuilder) -> Result<M>,
    forward: impl Fn(&mut M) -> candle_core::Result<Tensor>,
) -> Result<()> {
    let varmap = VarMap::new();
    let mut model = build(nn::seeded_var_builder(&varmap, 0, DType::F32, CPU))?;
    let variables: std::collections::BTreeMap<_, _> =
        varmap.data().lock().unwrap().clone().into_iter().collect();
    // These models expect a checkpoint, and start some variables at zero or too large.
    for (name, var) in &variables {
        let is_gain =
            var.rank() == 1 && name.ends_with("weight") && quirk != Quirk::GainsStartAtZero;
        var.set(&noise(name, var.dims())?.affine(0.1, if is_gain { 1.0 } else { 0.0 })?)?;
    }
    let mut loss = || -> Result<Tensor> {
        let output = forward(&mut model)?;
        Ok(nn::loss::mse(&output, &noise("target", output.dims())?)?)
    };

    let exact = msamp::backward(&loss()?)?;
    let gradient = |name: &str| {
        exact.get(&variables[name]).unwrap_or_else(|| panic!("`{name}` has no gradient")).detach()
    };
    let total = variables
        .keys()
        .map(|name| dot(&gradient(name), &gradient(name)))
        .sum::<Result<f64>>()?
        .sqrt();
    let mut measured = 0;
    for (name, var) in &variables {
        // Along the gradient itself, where the slope is largest against f32's noise.
        let (start, slope) = (var.detach().copy()?, dot(&gradient(name), &gradient(name))?.sqrt());
        if slope > 0.02 * total {
            let mut at = |step: f64| -> Result<f64> {
                var.set(&(&start + (gradient(name) * (step / slope))?)?)?;
                Ok(nn::no_grad(&mut loss)?.to_scalar::<f32>()?.into())
            };
            let difference = (at(0.005)? - at(-0.005)?) / 0.01;
            assert!(
                (difference / slope - 1.0).abs() < 0.02,
                "`{name}`: {difference} by finite differences, against {slope}"
            );
            var.set(&start)?;
            measured += 1;
        }
    }
    assert!(measured >= 10, "only {measured} variables were measured");

    let config = Config::new(OptLevel::O2).allow_no_layers(quirk == Quirk::OwnLinear);
    let (handle, mut optimizer) =
        msamp::initialize_with(&varmap, nn::AdamW::new_lr(varmap.all_vars(), 3e-3)?, config)?;
    assert!(
        (handle.report().converted.len() >= 12) == (quirk != Quirk::OwnLinear)
            && handle.report().warnings.is_empty(),
        "{}",
        handle.report()
    );
    optimizer.configure(|options| options.strict = true)?;
    let (before, mut squared_error) = (loss()?, 0.0);
    let grads = msamp::backward(&before)?;
    for name in variables.keys() {
        let error = (optimizer.gradient(name, &grads)?.unwrap() - gradient(name))?;
        squared_error += dot(&error, &error)?;
    }
    assert!(
        squared_error.sqrt() < 0.2 * total,
        "the FP8 gradient is off by {}",
        squared_error.sqrt() / total
    );
    (0..15).try_for_each(|_| anyhow::Ok(optimizer.backward_step(&loss()?)?))?;
    let (before, after) = (before.to_scalar::<f32>()?, loss()?.to_scalar::<f32>()?);
    assert!(after < 0.8 * before, "the loss went from {before} to {after}");
    println!(
        "{} variables, {} layers in FP8, {measured} by finite differences",
        variables.len(),
        handle.report().converted.len()
    );
    Ok(())
}

#[test]
fn llama() -> Result<()> {
    for tied in [false, true] {
        let config = config::<llama::LlamaConfig>(tied)?.into_config(false);
        check(
            Quirk::None,
            |vb| Ok(llama::Llama::load(vb, &config)?),
            |model| {
                model.forward(&ids()?, 0, &mut llama::Cache::new(false, DType::F32, &config, CPU)?)
            },
        )?;
    }
    Ok(())
}

macro_rules! decoders {
    ($($test:ident: $quirk:ident, $build:expr;)+) => {$(
        #[test]
        fn $test() -> Result<()> {
            check(Quirk::$quirk, $build, |model| {
                model.clear_kv_cache();
                model.forward(&ids()?, 0)
            })
        }
    )+};
}

decoders! {
    qwen2: None, |vb| Ok(qwen2::ModelForCausalLM::new(&config(true)?, vb)?);
    qwen3: None, |vb| Ok(qwen3::ModelForCausalLM::new(&config(false)?, vb)?);
    mistral: None, |vb| Ok(mistral::Model::new(&config(false)?, vb)?);
    gemma: GainsStartAtZero, |vb| Ok(gemma::Model::new(false, &config(true)?, vb)?);
}

#[test]
fn bert() -> Result<()> {
    let mask = Tensor::new(&[[1u32, 1, 1, 1, 1], [1, 1, 1, 0, 0]], CPU)?;
    check(
        Quirk::None,
        |vb| Ok(bert::BertModel::load(vb, &config(false)?)?),
        |model| model.forward(&ids()?, &mask, Some(&mask)),
    )
}

#[test]
fn t5() -> Result<()> {
    check(
        Quirk::OwnLinear,
        |vb| Ok(t5::T5ForConditionalGeneration::load(vb, &config(true)?)?),
        |model| model.forward(&ids()?, &ids()?.narrow(1, 1, 3)?.contiguous()?),
    )
}

#[test]
fn vit() -> Result<()> {
    let images = noise("images", &[2, 3, 8, 8])?;
    check(
        Quirk::None,
        |vb| Ok(vit::Model::new(&config(false)?, 5, vb)?),
        |model| model.forward(&images),
    )
}
