//! Small networks, badly scaled data and 16-bit models, at the default settings.

use super::*;

fn network(
    sizes: &[usize],
    varmap: &VarMap,
    seed: u64,
) -> Result<impl Fn(&Tensor) -> Fallible<Tensor> + use<>> {
    let layer = |(index, pair): (usize, &[usize])| {
        nn::linear(pair[0], pair[1], seeded(varmap, seed).pp(index))
    };
    let layers = sizes.windows(2).enumerate().map(layer).collect::<Fallible<Vec<_>>>()?;
    Ok(move |x: &Tensor| {
        let (last, inner) = layers.split_last().unwrap();
        last.forward(&inner.iter().try_fold(x.clone(), |x, layer| layer.forward(&x)?.tanh())?)
    })
}

#[test]
fn narrow_layers_beside_wide_ones_fit_a_sine_as_excluded_ones_do() -> Result<()> {
    let x = (Tensor::arange(0f32, 128.0, CPU)?.affine(6.0 / 127.0, -3.0))?.unsqueeze(1)?;
    let test_error = |seed, excludes: bool| -> Result<f64> {
        let varmap = VarMap::new();
        let model = network(&[1, 64, 64, 1], &varmap, seed)?;
        let mut config = Config::new(OptLevel::O2);
        if excludes {
            config = config.exclude(|name| !name.starts_with("1."));
        }
        let adamw = nn::AdamW::new_lr(varmap.all_vars(), 1e-2)?;
        let (handle, mut optimizer) = initialize_with(&varmap, adamw, config)?;
        if !excludes {
            assert_eq!(handle.report().converted.len(), 3);
            assert_eq!(handle.report().unrounded, ["0.weight", "2.weight"]);
            assert!(handle.report().to_string().contains("unrounded: 0.weight, 2.weight"));
        }
        optimizer.configure(|options| options.schedule = Some(Schedule::cosine(0, 2500)))?;
        (0..2500)
            .try_for_each(|_| optimizer.backward_step(&nn::loss::mse(&model(&x)?, &x.sin()?)?))?;
        let unseen = (x.narrow(0, 0, 127)? + 0.02)?;
        Ok(scalar(&nn::loss::mse(&model(&unseen)?, &unseen.sin()?)?))
    };
    let mean =
        |excludes| (0..2).map(|seed| Ok(test_error(seed, excludes)? / 2.0)).sum::<Result<f64>>();
    let (default, excluded) = (mean(false)?, mean(true)?);
    println!("{default:e} against {excluded:e}");
    assert!(default < 3e-4 && default < 1.5 * excluded, "{default:e} against {excluded:e}");
    Ok(())
}

#[test]
fn a_lone_narrow_layer_still_multiplies_in_fp8() -> Result<()> {
    let varmap = VarMap::new();
    let (layer, x) = (nn::linear_no_bias(4, 4, seeded(&varmap, 0))?, normal(0, &[3, 4]));
    assert!(initialize(&varmap, None, OptLevel::O2)?.0.report().unrounded.is_empty());
    let e4m3 = |x: &Tensor| quantized(x, 448.0, 3, -6);
    assert_close(&layer.forward(&x)?, &e4m3(&x)?.matmul(&e4m3(&layer.weight())?.t()?)?, 1e-3);
    Ok(())
}

#[test]
fn a_feature_in_other_units_trains_at_o2_as_at_o1_and_resumes() -> Result<()> {
    let units = Tensor::from_iter((0..8).map(|at| if at == 0 { 1e5f32 } else { 1.0 }), CPU)?;
    let run = |level| -> Result<_> {
        let varmap = VarMap::new();
        let layer = nn::linear(8, 16, seeded(&varmap, 0).pp("raw"))?;
        let mixer = nn::linear(16, 16, seeded(&varmap, 0).pp("mixer"))?;
        let (handle, mut optimizer) =
            initialize(&varmap, nn::AdamW::new_lr(varmap.all_vars(), 0.01)?, level)?;
        optimizer.configure(|options| options.schedule = Some(Schedule::cosine(0, 400)))?;
        // The large feature has no weight to begin with, and the target does not depend on it.
        let keep = (0..8).map(|at| f32::from(at > 0));
        handle
            .set([("raw.weight", layer.weight().broadcast_mul(&Tensor::from_iter(keep, CPU)?)?)])?;
        let loss = move |batch| {
            let x = normal(batch, &[64, 8]);
            let y = layer.forward(&x.broadcast_mul(&units)?)?;
            let target = x.narrow(1, 1, 7)?.matmul(&normal(77, &[7, 16]))?;
            // Only the gradient sees the large feature's units, so that the rate suits every weight.
            let rest = x.narrow(1, 1, 7)?.matmul(&layer.weight().detach().narrow(1, 1, 7)?.t()?)?;
            nn::loss::mse(&mixer.forward(&((&y - y.detach())? + rest)?)?, &target)
        };
        Ok((loss, optimizer, handle))
    };
    let mut errors = Vec::new();
    for level in LEVELS {
        let (loss, mut optimizer, _) = run.clone()(level)?;
        (0..400).try_for_each(|batch| optimizer.backward_step(&loss(batch)?))?;
        errors.push(scalar(&loss(999)?));
        if level == OptLevel::O2 {
            let (folder, (_, mut resumed, _)) = (tempfile::tempdir()?, run.clone()(level)?);
            optimizer.save_checkpoint(folder.path().join("state"))?;
            resumed.load_checkpoint(folder.path().join("state"))?;
            assert!(state_bytes(&resumed)? == state_bytes(&optimizer)?);
            // Only the layer that reads the features has F32 moments.
            assert_eq!(optimizer.state_bytes(), 8 * (8 * 16 + 2 * 16) + 3 * 16 * 16 + 2 * 4 * 16);
        }
    }
    println!("{errors:?}");
    assert!(errors[0] < 0.2 && errors[1] < 1.5 * errors[0], "{errors:?}");
    Ok(())
}

#[test]
fn a_plain_linear_rounds_its_weight_anew_as_one_in_a_block_does() -> Result<()> {
    let varmap = VarMap::new();
    let layer = nn::linear_no_bias(32, 32, seeded(&varmap, 0))?;
    let (_optimizer, weight) = (start(&varmap, 1e-5)?, entry(&varmap, "weight"));
    let (original, identity) = (weight.to_dtype(DType::F32)?, Tensor::eye(32, DType::F32, CPU)?);
    let (mut sum, mut first_error) = (original.zeros_like()?, None);
    for change in 0..64 {
        let corner = Tensor::full(1e-4 * change as f32, (1, 1), CPU)?;
        weight.set(&original.slice_assign(&[0..1, 0..1], &corner)?.to_dtype(DType::F16)?)?;
        let rounded = layer.forward(&identity)?.t()?;
        assert_close(&layer.forward(&identity)?.t()?, &rounded, 0.0);
        let error = (rounded - weight.to_dtype(DType::F32)?)?;
        first_error.get_or_insert(scalar(&error.norm()?));
        sum = (sum + error)?;
    }
    // Under one scale, the mean would have the error of each.
    assert!(scalar(&sum.norm()?) / 64.0 < 0.25 * first_error.unwrap());
    Ok(())
}

fn bf16_model() -> Result<(Mlp, VarMap)> {
    let varmap = VarMap::new();
    Ok((Mlp::new(nn::seeded_var_builder(&varmap, 0, DType::BF16, CPU))?, varmap))
}

fn file_values(path: &std::path::Path) -> Result<Snapshot> {
    let tensors = candle_core::safetensors::load(path, CPU)?;
    Ok(tensors.into_iter().map(|(name, tensor)| (name, values(&tensor))).collect())
}

#[test]
fn the_plain_exports_of_a_bf16_model_lose_no_training() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [base, path] = ["base", "trained"].map(|name| folder.path().join(name));
    bf16_model()?.1.save(&base)?;
    let varmap = VarMap::new();
    let weights = msamp::Pretrained::open(&[&base], &varmap)?;
    let model = Mlp::new(weights.variables(DType::BF16, CPU))?;
    let (handle, mut optimizer) =
        initialize(&varmap, nn::AdamW::new_lr(varmap.all_vars(), 1e-5)?, OptLevel::O2)?;
    model.train(&mut optimizer, 0..5)?;
    handle.export(&path)?;
    assert!(file_values(&path)? == snapshot(&varmap) && snapshot(&varmap) != file_values(&base)?);
    weights.export(&path)?;
    assert!(file_values(&path)? == snapshot(&varmap));
    handle.export_as(&path, DType::BF16)?;
    assert!(file_values(&path)? != snapshot(&varmap));
    Ok(())
}

#[test]
fn training_that_is_in_an_f32_copy_is_exported_through_the_optimizer() -> Result<()> {
    let ((model, varmap), folder) = (bf16_model()?, tempfile::tempdir()?);
    let (path, adamw) = (folder.path().join("model"), nn::AdamW::new_lr(varmap.all_vars(), 1e-5)?);
    let (handle, mut optimizer) =
        initialize_with(&varmap, adamw, Config::new(OptLevel::O2).f32_master(true))?;
    model.train(&mut optimizer, 0..5)?;
    assert_fails!(handle.export(&path), Error::Mismatch { reason, .. } if reason.contains("export_gathered"));
    handle.export_gathered(&optimizer, &path, DType::F32)?;
    assert!(file_values(&path)?["b.weight"] == state_tensors(&optimizer)?["master/b.weight"]);
    Ok(())
}

#[test]
fn adapters_are_not_rounded_away_into_a_bf16_base() -> Result<()> {
    let ((model, varmap), folder) = (bf16_model()?, tempfile::tempdir()?);
    let mut adapters =
        msamp::Adapters::attach(&varmap, msamp::models::Lora::new(2, 4.0), |name| {
            name == "b.weight"
        })?;
    let (mut optimizer, path) = (start(&varmap, 1e-5)?, folder.path().join("merged"));
    model.train(&mut optimizer, 0..5)?;
    assert_fails!(adapters.merge(), Error::Mismatch { reason, .. } if reason.contains("export_merged"));
    adapters.export_merged(&path)?;
    let of = |half: &str| {
        entry(&varmap, &format!("base_model.model.b.lora_{half}.weight")).to_dtype(DType::F64)
    };
    let merged = Tensor::new(file_values(&path)?["b.weight"].clone(), CPU)?.reshape((32, 32))?;
    let change = (merged - entry(&varmap, "b.weight").to_dtype(DType::F64)?)?;
    assert_close(&change, &(of("B")?.matmul(&of("A")?)? * 2.0)?, 2e-3);
    Ok(())
}
