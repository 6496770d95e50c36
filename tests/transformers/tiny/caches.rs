//! `forward` from its cache against `forward_all`, which the other tests compare with PyTorch.

use anyhow::{Context, Result, ensure};
use candle_core::{DType, IndexOp, Module, Tensor};
use candle_transformers::models::mistral;
use msamp::nn::{self, VarBuilder, VarMap};
use serde_json::{Value, json};

use crate::decoders::{self, Logits, parse};
use crate::fixture::{CPU, Case};
use crate::models::module_of;
use crate::positions::{assert_close, config_of, fill_with_noise};

fn ids() -> Result<Tensor> {
    Ok(Tensor::new(&[[3u32, 7, 1, 9, 4, 12, 8, 15, 2, 21, 6, 17]], CPU)?)
}

/// Feeds the tokens in `pieces`. Each piece must give what its whole prefix does without a cache.
fn check(module: &str, config: &Value, varmap: &VarMap, pieces: &[usize]) -> Result<()> {
    let build =
        || decoders::build(module, config, VarBuilder::from_varmap(varmap, DType::F32, CPU));
    let (mut cached, mut whole, ids) = (build()?, build()?, ids()?);
    let mut seen = 0;
    for &piece in pieces {
        let found = cached(Logits::After(seen), &ids.narrow(1, seen, piece)?)?;
        seen += piece;
        let expected = whole(Logits::All, &ids.narrow(1, 0, seen)?)?.i((0, seen - 1))?;
        assert_close(&found.flatten_all()?, &expected)
            .with_context(|| format!("at {seen} tokens"))?;
    }
    Ok(())
}

/// The windows hold 3 or 4 tokens, and LongRoPE changes its table after 6.
#[test]
fn single_tokens_and_longer_pieces_pass_the_window_and_the_short_table() -> Result<()> {
    let names = "gemma2/window gemma3/listed mistral mixtral phi3/long_rope phi3/window qwen2/window \
        qwen2_moe/window qwen3/window qwen3_moe/window smollm3/window starcoder2";
    for name in names.split_whitespace() {
        let case = Case::named(name)?;
        nn::no_grad(|| check(module_of(name), &case.config, &case.weights()?, &[2, 3, 1, 1, 5]))
            .context(name)?;
    }
    Ok(())
}

/// These have no PyTorch twin here. In one layer of attention, a window of 3 is exactly the tokens
/// that can change the logits.
#[test]
fn the_last_token_sees_just_its_window() -> Result<()> {
    let sliding = json!({ "num_heads": 4, "window_size": 4 });
    for (module, fields) in [
        (
            "based",
            json!({ "n_layer": 1, "alt_mixer_layers": [], "alt_mixer_2_layers": [0], "alt_mixer_2": sliding }),
        ),
        ("gemma4", json!({ "sliding_window": 3 })),
        ("recurrent_gemma", json!({ "attention_window_size": 3, "block_types": ["attention"] })),
    ] {
        let (mut config, varmap) = (config_of(module)?, VarMap::new());
        config["num_hidden_layers"] = 1.into();
        for (field, value) in fields.as_object().into_iter().flatten() {
            config[field] = value.clone();
        }
        let vb = VarBuilder::from_varmap(&varmap, DType::F32, CPU);
        let mut decoder = decoders::build(module, &config, vb)?;
        fill_with_noise(&varmap)?;
        let mut last_of = |ids: [u32; 4]| -> Result<Vec<f32>> {
            Ok(decoder(Logits::All, &Tensor::new(&[ids], CPU)?)?.i((0, 3))?.to_vec1()?)
        };
        ensure!(last_of([3, 7, 1, 9])? == last_of([5, 7, 1, 9])?, "{module} sees four tokens");
        ensure!(last_of([3, 7, 1, 9])? != last_of([3, 5, 1, 9])?, "{module} sees two tokens");
        nn::no_grad(|| check(module, &config, &varmap, &[2, 3, 1, 1, 5])).context(module)?;
    }
    Ok(())
}

/// That is how Pixtral gives its prompt.
#[test]
fn mistral_is_causal_from_embeddings_without_a_mask() -> Result<()> {
    let case = Case::named("mistral")?;
    let vb = VarBuilder::from_varmap(&case.weights()?, DType::F32, CPU);
    let (mut model, ids) = (mistral::Model::new(&parse(&case.config)?, vb)?, ids()?.i((.., ..4))?);
    let expected = model.forward_all(&ids)?.i((.., 3..))?;
    let embedded = model.embed_tokens().forward(&ids)?;
    assert_close(&model.forward_embeds(&embedded, None, 0)?, &expected)
}

/// F16 holds no odd position above 2048. A shift of all positions changes nothing but the rounding.
#[test]
fn a_model_in_16_bits_tells_late_positions_apart() -> Result<()> {
    const LATE: usize = 8000;
    for name in ["gemma", "olmo2", "phi3", "qwen2"] {
        let mut case = Case::named(name)?;
        case.config["max_position_embeddings"] = 8192.into();
        let weights = case.weights()?.data().lock().unwrap().clone();
        let weights = weights.into_iter().map(|(name, var)| (name, var.detach())).collect();
        let vb = VarBuilder::from_tensors(weights, DType::F16, CPU);
        let logits_from = |start: usize| -> Result<Tensor> {
            let (mut decoder, ids) = (decoders::build(name, &case.config, vb.clone())?, ids()?);
            decoder(Logits::After(start), &ids.i((.., 0..1))?)?;
            Ok(decoder(Logits::After(start + 1), &ids.i((.., 1..2))?)?.to_dtype(DType::F32)?)
        };
        let (early, late) = (logits_from(0)?, logits_from(LATE)?);
        let error = ((&late - &early)?.norm()? / early.norm()?)?.to_scalar::<f32>()?;
        ensure!(error < 1e-2, "{name} is off by {error}");
    }
    Ok(())
}
