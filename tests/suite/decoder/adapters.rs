use super::*;

#[test]
fn adapters_start_at_the_base_have_pefts_names_and_are_all_that_changes() -> Result<()> {
    let (ids, varmap) = (text(6)?, VarMap::new());
    let model = constant("llama3")?.with_lora(Lora::new(2, 4.0), seeded(&varmap, 0))?;
    assert_eq!(values(&model.logits(&ids)?), values(&constant("llama3")?.logits(&ids)?));
    let name = "base_model.model.model.layers.1.mlp.down_proj.lora_A.weight";
    assert_eq!(entry(&varmap, name).dims(), [2, 24]);

    let before = snapshot(&varmap);
    train(&model, &mut optimizer_at(&varmap, OptLevel::O0, rate(0.02))?, 3)?;
    assert_eq!((before.len(), model.adapters().len()), (2 * 7 * 2, 2 * 7));
    assert!(snapshot(&varmap).iter().all(|(name, after)| *after != before[name]));

    // The untouched files and the deltas make up the whole of the trained model.
    let (merged, weights) = trainable("llama3")?;
    for (name, adapter) in model.adapters() {
        let weight = entry(&weights, &name);
        weight.set(&(weight.as_tensor() + adapter.delta()?)?)?;
    }
    assert_close(&merged.logits(&ids)?, &model.logits(&ids)?, 1e-5);

    let folder = tempfile::tempdir()?;
    let file = folder.path().join("adapter_model.safetensors");
    Fp8Model::new(&varmap).export(&file)?;
    let saved = nn::streaming_var_builder(&[file], None, DType::F32, CPU)?;
    let reloaded = constant("llama3")?.with_lora(Lora::new(2, 4.0), saved)?;
    assert_eq!(values(&reloaded.logits(&ids)?), values(&model.logits(&ids)?));
    Ok(())
}

#[test]
fn adapters_learn_over_a_frozen_fp8_base_with_or_without_recomputation() -> Result<()> {
    let exact = scalar(&text_loss(&constant("llama")?)?);
    let mut trained = Vec::new();
    for recompute in [false, true] {
        let varmap = VarMap::new();
        let model = nn::frozen_as_fp8(|| constant("llama"))?
            .with_recompute(recompute)
            .with_lora(Lora::new(4, 8.0), seeded(&varmap, 0))?;
        let before = scalar(&text_loss(&model)?);
        assert!(before != exact && (before / exact - 1.0).abs() < 0.03);
        train(&model, &mut optimizer_at(&varmap, OptLevel::O2, rate(0.02))?, 20)?;
        assert!(scalar(&text_loss(&model)?) < before - 1.0);
        trained.push(snapshot(&varmap));
    }
    assert!(trained[0] == trained[1]);
    Ok(())
}

#[test]
fn bad_adapters_are_refused_before_any_variable_is_made() -> Result<()> {
    let varmap = VarMap::new();
    let vb = seeded(&varmap, 0);
    for lora in [
        Lora::new(0, 1.0),
        Lora::new(usize::MAX, 1.0),
        Lora::new(2, f64::NAN),
        Lora::new(2, 1.0).dropout(1.0),
        Lora::new(2, 1.0).targets(["q_proj", "proj"]),
        Lora::new(2, 1.0).targets([""; 0]),
    ] {
        assert_fails!(
            constant("llama")?.with_lora(lora, vb.clone()),
            Error::InvalidArgument { .. }
        );
    }
    let lora = Lora::new(2, 4.0);
    let other_dtype = constant("llama")?.with_lora(lora.clone(), vb.to_dtype(DType::F16));
    assert_fails!(other_dtype, Error::InvalidArgument { .. });
    let adapted = constant("llama")?.with_lora(lora.clone(), seeded(&VarMap::new(), 0))?;
    assert_fails!(adapted.with_lora(lora, vb), Error::InvalidArgument { .. });
    assert!(varmap.all_vars().is_empty());
    Ok(())
}

#[test]
fn only_the_targets_get_adapters() -> Result<()> {
    let lora = Lora::new(2, 4.0).targets(["v_proj", "layers.1.mlp.up_proj"]);
    let model = constant("qwen3")?.with_lora(lora, seeded(&VarMap::new(), 0))?;
    let names: Vec<_> = model.adapters().into_iter().map(|(name, _)| name).collect();
    let expected = ["0.self_attn.v_proj", "1.self_attn.v_proj", "1.mlp.up_proj"];
    assert_eq!(names, expected.map(|path| format!("model.layers.{path}.weight")));
    Ok(())
}

#[test]
fn dropout_has_the_gradients_of_composed_layers_and_is_off_without_a_graph() -> Result<()> {
    let build = |drop_p, dtype| -> Result<(Decoder, VarMap)> {
        let (varmap, lora) = (VarMap::new(), Lora::new(2, 4.0).dropout(drop_p));
        let base = Decoder::load(tiny("qwen3"), None, dtype, CPU)?;
        let model = base.with_lora(lora, seeded(&varmap, 0).to_dtype(dtype))?;
        for var in varmap.all_vars() {
            var.set(&(normal(1, var.dims()) * 0.2)?.to_dtype(dtype)?)?;
        }
        Ok((model, varmap))
    };
    let seeded_loss = |model: &Decoder| {
        nn::seed_dropout(7);
        text_loss(model)
    };
    let ((whole, narrow), (composed, wide)) = (build(0.3, DType::F32)?, build(0.3, DType::F64)?);
    let undropped = values(&text_loss(&build(0.0, DType::F32)?.0)?);
    assert_eq!(values(&nn::no_grad(|| text_loss(&whole))?), undropped);
    let found = seeded_loss(&whole.with_recompute(true))?;
    assert!((scalar(&found) - undropped[0]).abs() > 1e-3);

    let (found, expected) = (found.backward()?, seeded_loss(&composed)?.backward()?);
    for name in snapshot(&narrow).keys() {
        let expected = expected.get(&entry(&wide, name)).unwrap().to_dtype(DType::F32)?;
        assert_close(found.get(&entry(&narrow, name)).unwrap(), &expected, 1e-4);
    }
    Ok(())
}
