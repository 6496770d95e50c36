//! Int8 blocks, which keep eight bits for backward and run a long input in chunks.

use msamp::WeightFormat;

use super::*;

/// Wide enough for a frozen weight to be stored as codes.
fn model(name: &str, varmap: &VarMap) -> Result<Decoder> {
    let sizes = json!({ "hidden_size": 64, "intermediate_size": 128 });
    Ok(Decoder::new(&DecoderConfig::from_json(&changed_config(name, sizes)?)?, seeded(varmap, 0))?)
}

fn loss(model: &Decoder, rows: u32) -> Result<Tensor> {
    let ids = text(rows * 26 / 2)?.reshape(((), 26))?;
    Ok(model.loss(&ids.narrow(1, 0, 25)?, &ids.narrow(1, 1, 25)?)?)
}

fn int8() -> Config<'static> {
    Config::new(OptLevel::O2).recipe(Recipe::Int8)
}

/// 4 rows are one chunk, and 86 are three of unequal lengths.
#[test]
fn every_gradient_is_close_to_f32s_in_one_chunk_or_several() -> Result<()> {
    for (name, rows) in [("llama3", 4), ("llama3", 86), ("gemma3", 86)] {
        let varmap = VarMap::new();
        let model = model(name, &varmap)?;
        let optimizer = initialize_with(&varmap, None, int8())?.1;
        let gradients = |grads: &candle_core::backprop::GradStore| -> Result<Vec<_>> {
            let of = |name: String| Ok((optimizer.gradient(&name, grads)?.unwrap(), name));
            snapshot(&varmap)
                .into_keys()
                .filter(|name| !name.ends_with("k_proj.bias"))
                .map(of)
                .collect()
        };
        let expected = gradients(&msamp::backward(&nn::full_precision(|| loss(&model, rows))?)?)?;
        let found = gradients(&msamp::backward(&loss(&model, rows)?)?)?;
        let replayed = gradients(&msamp::backward(&loss(&model.with_recompute(true), rows)?)?)?;
        for (((found, name), (expected, _)), (replayed, _)) in
            found.iter().zip(&expected).zip(&replayed)
        {
            let error = distance(&values(found), &values(expected));
            assert!((1e-4..0.2).contains(&error), "{error} for {name}, with {rows} rows");
            assert_close(replayed, found, 1e-6);
        }
    }
    Ok(())
}

#[test]
fn chunks_give_the_same_step_in_backward_as_after_it() -> Result<()> {
    let [after, during] = [false, true].map(|in_backward| -> Result<_> {
        let varmap = VarMap::new();
        let model = model("llama", &varmap)?;
        let mut optimizer = initialize_with(&varmap, None, int8().step_in_backward(in_backward))?.1;
        optimizer.backward_step(&loss(&model, 44)?)?;
        assert_eq!(optimizer.applied_steps(), 1);
        Ok(values(&entry(&varmap, "model.layers.0.mlp.up_proj.weight")))
    });
    assert!(after? == during?);
    Ok(())
}

#[test]
fn a_base_in_q8_0_is_closer_to_f32_than_one_in_fp8_and_trains() -> Result<()> {
    let (folder, ids) = (tempfile::tempdir()?, text(20)?);
    // Its head is not tied, so that is frozen too.
    let exact = model("llama3", &VarMap::new())?;
    exact.export(&folder, ExportFormat::F32)?;
    let fp8 = nn::frozen_as_fp8(|| Decoder::load(&folder, None, DType::F32, CPU))?;
    let files = exact.config().open_weights(&[&folder], &VarMap::new())?;
    let files = files.hold_as(|_, _| WeightFormat::Q8_0);
    let model = Decoder::new(exact.config(), files.constants(DType::F32, CPU))?;
    let error = |model: &Decoder| -> Result<f64> {
        let logits = model.next_logits(&ids, &mut Cache::new())?;
        Ok(distance(&values(&logits), &values(&exact.logits(&ids)?.get_on_dim(1, 19)?)))
    };
    assert!((1e-3..0.5 * error(&fp8)?).contains(&error(&model)?));

    let varmap = adapt(&model, Lora::new(4, 8.0))?;
    let adamw = nn::AdamW::new_lr(varmap.all_vars(), 0.01)?;
    let (mut optimizer, before) =
        (initialize_with(&varmap, adamw, self::int8())?.1, scalar(&loss(&model, 44)?));
    for _ in 0..10 {
        optimizer.backward_step(&loss(&model, 44)?)?;
    }
    assert!(scalar(&loss(&model, 44)?) < 0.9 * before);
    Ok(())
}

#[test]
fn the_gradient_of_a_16_bit_bias_is_summed_over_the_chunks_in_f32() -> Result<()> {
    const ROWS: usize = 100 * 1024;
    let varmap = VarMap::new();
    let vb = nn::seeded_var_builder(&varmap, 0, DType::BF16, CPU);
    let [up, down] = ["up", "down"].map(|name| nn::linear(16, 16, vb.pp(name)).unwrap());
    let mlp = nn::Mlp::new(nn::rms_norm(16, 1e-5, vb.pp("norm"))?, up, down, nn::Activation::Relu)?;
    let optimizer = initialize_with(&varmap, None, int8())?.1;
    let y = mlp.forward(&normal(1, &[ROWS, 16]).to_dtype(DType::BF16)?)?;
    // Each chunk gives 1,080, which a sum of 16 bits would round the same way many times.
    let grads = msamp::backward(&(y.to_dtype(DType::F32)?.sum_all()? * (135.0 / 128.0))?)?;
    assert_near(&optimizer.gradient("down.bias", &grads)?.unwrap(), &[108_000.0; 16], 256.0);
    Ok(())
}
