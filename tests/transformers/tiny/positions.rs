//! `forward_all` against the same model's `forward`, for decoders with and without a PyTorch twin.

use anyhow::{Context, Result, ensure};
use candle_core::{DType, IndexOp, Tensor};
use candle_transformers::models::t5::T5ForConditionalGeneration;
use msamp::nn::{self, VarBuilder, VarMap};
use serde_json::Value;

use crate::decoders::{self, Logits, parse};
use crate::fixture::{CPU, Case, noise};

/// mpt and yi are missing, as their configs cannot be made small from outside.
const DECODERS: &str = "based bigcode chatglm codegeex4_9b deepseek2 falcon gemma gemma2 gemma3 \
    gemma4 glm4 glm4_new granite granitemoehybrid helium lfm2 llama mistral mixformer mixtral olmo \
    olmo2 phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe recurrent_gemma smollm3 stable_lm starcoder2 \
    voxtral_llama";

/// The fields under `all`, and over them those under the module's name.
pub fn config_of(module: &str) -> Result<Value> {
    let configs: Value = serde_json::from_str(include_str!("decoders.json"))?;
    let mut config = configs["all"].clone();
    for (field, value) in configs[module].as_object().into_iter().flatten() {
        config[field] = value.clone();
    }
    Ok(config)
}

pub fn assert_close(found: &Tensor, expected: &Tensor) -> Result<()> {
    let norm = |x: &Tensor| x.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
    let error = norm(&(found - expected)?)? / norm(expected)?;
    ensure!(error < 1e-4, "off by {error}");
    Ok(())
}

/// Many models start some variables at zero, which would hide what follows them.
pub fn fill_with_noise(varmap: &VarMap) -> Result<()> {
    for (name, variable) in varmap.data().lock().unwrap().iter() {
        let is_gain = variable.rank() == 1 && name.ends_with("weight");
        let centre = if is_gain || name.ends_with("running_var") { 1.0 } else { 0.0 };
        variable.set(&noise(name, variable.dims())?.affine(0.25, centre)?)?;
    }
    Ok(())
}

fn check(module: &str) -> Result<()> {
    let (config, varmap) = (config_of(module)?, VarMap::new());
    let build =
        || decoders::build(module, &config, VarBuilder::from_varmap(&varmap, DType::F32, CPU));
    let mut decoder = build()?;
    fill_with_noise(&varmap)?;
    let ids = Tensor::new(&[[3u32, 7, 1, 9, 4], [5, 5, 20, 2, 11]], CPU)?;

    let all = decoder(Logits::All, &ids)?;
    ensure!(all.dims() == [2, 5, 24], "the logits are {:?}", all.dims());
    let mut last_of = |row: usize, tokens: usize, used: bool| -> Result<()> {
        let prefix = ids.i((row..=row, ..tokens))?.contiguous()?;
        let last =
            if used { decoder(Logits::Last, &prefix) } else { build()?(Logits::Last, &prefix) };
        assert_close(&all.i((row, tokens - 1))?, &last?.flatten_all()?)
    };
    last_of(0, 2, false).context("the first row's second token")?;
    last_of(1, 5, false).context("the second row's last token")?;
    last_of(1, 3, true).context("`forward` after `forward_all`")?;
    assert_close(&decoder(Logits::All, &ids)?, &all).context("`forward_all` after `forward`")?;

    let grads = msamp::backward(&all.sqr()?.mean_all()?)?;
    for (name, variable) in varmap.data().lock().unwrap().iter() {
        ensure!(grads.get(variable).is_some(), "`{name}` has no gradient");
    }
    Ok(())
}

#[test]
fn each_position_is_what_forward_gives_for_its_prefix() {
    let failure = |module| check(module).err().map(|error| format!("{module}: {error:#}"));
    let failures: Vec<_> = DECODERS.split_whitespace().filter_map(failure).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn t5_generates_from_its_cache_what_it_trains_on() -> Result<()> {
    let case = Case::named("t5")?;
    let vb = VarBuilder::from_varmap(&case.weights()?, DType::F32, CPU);
    let mut model = T5ForConditionalGeneration::load(vb, &parse(&case.config)?)?;
    let (ids, answer) = (case.input("input_ids")?, case.input("decoder_input_ids")?);
    nn::no_grad(|| {
        let all = model.forward_all(&ids, None, &answer)?;
        let encoded = model.encode(&ids)?;
        for position in 0..answer.dim(1)? {
            let next = model.decode(&answer.narrow(1, position, 1)?.contiguous()?, &encoded)?;
            assert_close(&next, &all.i((.., position))?)?;
        }
        assert_close(&model.forward_all(&ids, None, &answer)?, &all)
    })
}
