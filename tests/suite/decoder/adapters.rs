use super::*;

#[test]
fn over_variables_or_constants_only_the_adapters_train_and_they_save_for_peft() -> Result<()> {
    let (ids, folder) = (text(6)?, tempfile::tempdir()?);
    let from_candle = || -> Result<_> {
        let config = DecoderConfig::from_json(&changed_config("llama3", json!({}))?)?;
        let tensors = trainable("llama3")?
            .1
            .data()
            .lock()
            .unwrap()
            .iter()
            .map(|(name, var)| (name.clone(), var.detach()))
            .collect();
        Ok(Decoder::new(&config, nn::VarBuilder::from_tensors(tensors, DType::F32, CPU))?)
    };
    let mut results = Vec::new();
    for model in [constant("llama3")?, trainable("llama3")?.0, from_candle()?] {
        let original = values(&model.logits(&ids)?);
        let adapters = Adapters::attach(&model, Lora::new(2, 4.0), |name| name.contains("layers"))?;
        assert_fails!(Adapters::attach(&model, Lora::new(2, 4.0), |_| true), Error::AlreadyAdapted);
        assert_eq!(values(&model.logits(&ids)?), original);
        let name = "base_model.model.model.layers.1.mlp.down_proj.lora_A.weight";
        assert_eq!(
            (entry(adapters.varmap(), name).dims(), adapters.adapted().count()),
            (&[2, 24][..], 2 * 7)
        );
        train(&model, &mut optimizer_at(adapters.varmap(), OptLevel::O0, rate(0.02))?, 3)?;
        assert_eq!(values(&nn::without_adapters(|| model.logits(&ids))?), original);

        adapters.save(&folder, None)?;
        let reloaded = constant("llama3")?;
        Adapters::load(&reloaded, &folder)?;
        results.push(values(&model.logits(&ids)?));
        assert!(distance(&values(&reloaded.logits(&ids)?), results.last().unwrap()) < 1e-5);
        assert!(distance(results.last().unwrap(), &original) > 1e-2);
    }
    assert!(results.iter().all(|logits| distance(logits, &results[0]) < 1e-4));
    let config: Value =
        serde_json::from_slice(&fs::read(folder.path().join("adapter_config.json"))?)?;
    assert_eq!(
        (&config["task_type"], &config["target_modules"][0]),
        (&json!("CAUSAL_LM"), &json!("down_proj"))
    );
    Ok(())
}

#[test]
fn every_export_of_an_fp8_base_has_the_original_weights_and_the_training() -> Result<()> {
    let (ids, folder, varmap) = (text(6)?, tempfile::tempdir()?, VarMap::new());
    let (files, exact) = (Pretrained::open(&[tiny("llama3")], &varmap)?, constant("llama3")?);
    let model =
        nn::frozen_as_fp8(|| Decoder::new(exact.config(), files.constants(DType::F32, CPU)))?;
    let exported = || anyhow::Ok(Decoder::load(&folder, None, DType::F32, CPU)?.logits(&ids)?);
    model.export(&folder, ExportFormat::F32)?;
    assert_eq!(values(&exported()?), values(&exact.logits(&ids)?));

    let adapters = Adapters::attach(&varmap, Lora::new(4, 8.0), |_| true)?;
    let (handle, optimizer) =
        initialize(&varmap, nn::AdamW::new_lr(varmap.all_vars(), 0.02)?, OptLevel::O2)?;
    train(&model, &mut optimizer.into(), 10)?;
    adapters.save(&folder, None)?;
    Adapters::load(&exact, &folder)?;
    let path = folder.path().join("model.safetensors");
    let writers: [&dyn Fn() -> msamp::Result<()>; 4] = [
        &|| model.export(&folder, ExportFormat::F32),
        &|| files.export(&path),
        &|| handle.export(&path),
        &|| adapters.export_merged(&path),
    ];
    for write in writers {
        fs::remove_file(&path)?;
        write()?;
        assert_close(&exported()?, &exact.logits(&ids)?, 1e-5);
    }
    Ok(())
}

#[test]
fn every_kind_trains_at_o2_in_f32_and_bf16_and_a_cache_follows_it() -> Result<()> {
    let lora = || Lora::new(2, 4.0).targets(["q_proj"]);
    let kinds = [
        lora().targets(["embed_tokens", "lm_head"]),
        lora().targets(["embed_tokens", "up_proj"]).dora(true).dropout(0.1),
        lora().also_train(["embed_tokens", "norm"]),
        lora().also_train(["lm_head"]),
        lora().trainable_tokens(text(13)?.get(0)?.to_vec1()?),
    ];
    for (lora, dtype) in kinds.iter().flat_map(|lora| [(lora, DType::F32), (lora, DType::BF16)]) {
        let model = nn::frozen_as_fp8(|| Decoder::load(tiny("qwen3"), None, dtype, CPU))?
            .with_recompute(true);
        let before = scalar(&text_loss(&model)?);
        let adapters = Adapters::attach(&model, lora.clone(), |_| true)?;
        let mut optimizer = optimizer_at(adapters.varmap(), OptLevel::O2, rate(0.03))?;
        let (ids, mut cache) = (text(4)?, Cache::new());
        model.next_logits(&ids, &mut cache)?;
        nn::seed_dropout(0);
        train(&model, &mut optimizer, 12)?;
        assert!(scalar(&text_loss(&model)?) < before - 0.3, "{lora:?} in {dtype:?}");
        assert_eq!(scalar(&nn::without_adapters(|| text_loss(&model))?), before);
        let anew = model.next_logits(&Tensor::cat(&[&ids, &ids], 1)?, &mut Cache::new())?;
        assert_eq!(values(&model.next_logits(&ids, &mut cache)?), values(&anew));
    }
    Ok(())
}

#[test]
fn adapters_learn_over_a_frozen_fp8_base_with_or_without_recomputation() -> Result<()> {
    let exact = scalar(&text_loss(&constant("llama")?)?);
    let mut trained = Vec::new();
    for recompute in [false, true] {
        let model = nn::frozen_as_fp8(|| constant("llama"))?.with_recompute(recompute);
        let varmap = adapt(&model, Lora::new(4, 8.0))?;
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
fn only_the_targets_get_adapters() -> Result<()> {
    let (model, lora) = (constant("qwen3")?, Lora::new(2, 4.0));
    for targets in [&["q_proj", "proj"][..], &[]] {
        assert_fails!(
            model.config().check_lora(&lora.clone().targets(targets.to_vec())),
            Error::NoMatch { .. }
        );
    }
    let adapters =
        Adapters::attach(&model, lora.targets(["v_proj", "layers.1.mlp.up_proj"]), |_| true)?;
    let expected = ["0.self_attn.v_proj", "1.mlp.up_proj", "1.self_attn.v_proj"];
    assert!(adapters.adapted().eq(expected.map(|path| format!("model.layers.{path}.weight"))));
    Ok(())
}

#[test]
fn dropout_has_the_gradients_of_composed_layers_and_is_off_without_a_graph() -> Result<()> {
    let build = |drop_p, dtype| -> Result<(Decoder, VarMap)> {
        let model = Decoder::load(tiny("qwen3"), None, dtype, CPU)?;
        let varmap = adapt(&model, Lora::new(2, 4.0).dropout(drop_p))?;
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

#[test]
fn an_fp8_base_that_has_no_files_is_not_exported() -> Result<()> {
    let config = DecoderConfig::from_json(&changed_config("llama", json!({}))?)?;
    let tensors = candle_core::safetensors::load(tiny("llama").join("model.safetensors"), CPU)?;
    let vb = nn::VarBuilder::from_tensors(tensors, DType::F32, CPU);
    let model = nn::frozen_as_fp8(|| Decoder::new(&config, vb))?;
    assert_fails!(model.export(tempfile::tempdir()?, ExportFormat::F32), Error::OnlyInFp8 { .. });
    Ok(())
}

#[test]
fn of_two_models_from_the_same_files_the_adapted_one_is_exported() -> Result<()> {
    let (ids, folder) = (text(6)?, tempfile::tempdir()?);
    let config = DecoderConfig::from_json(&changed_config("llama", json!({}))?)?;
    let files = Pretrained::open(&[tiny("llama")], &VarMap::new())?;
    let build = || Decoder::new(&config, files.constants(DType::F32, CPU));
    let (_reference, policy) = (build()?, build()?);
    let adapters = Adapters::attach(&policy, Lora::new(2, 4.0).also_train(["norm"]), |_| true)?;
    let params = nn::ParamsAdamW { lr: 0.02, ..Default::default() };
    train(&policy, &mut msamp::optim::AdamW::from_varmap(adapters.varmap(), params)?.into(), 3)?;
    config.save(&folder, ExportFormat::F32)?;
    files.export(folder.path().join("model.safetensors"))?;
    let exported = Decoder::load(&folder, None, DType::F32, CPU)?;
    assert_close(&exported.logits(&ids)?, &policy.logits(&ids)?, 1e-5);
    Ok(())
}

#[test]
fn modules_that_train_whole_are_named_as_in_peft() -> Result<()> {
    let (folder, lora) = (tempfile::tempdir()?, Lora::new(2, 4.0).targets(["up_proj"]));
    let config_path = folder.path().join("adapter_config.json");
    let whole = |adapters: &Adapters| -> Vec<String> {
        let names = snapshot(adapters.varmap()).into_keys();
        names.filter(|name| !name.contains("lora_")).collect()
    };
    let attach = |lora: Lora| anyhow::Ok(Adapters::attach(&constant("llama")?, lora, |_| true));
    let only_the_last = attach(lora.clone().also_train(["norm"]))??;
    assert_eq!(whole(&only_the_last), ["base_model.model.model.norm.weight"]);
    assert_fails!(attach(lora.clone().also_train(["head"]))?, Error::NoMatch { .. });
    assert_fails!(attach(lora.clone().also_train(["mlp"]))?, Error::ConflictingSettings { .. });

    let nested = attach(lora.clone().also_train(["layers.0.self_attn", "q_proj"]))??;
    nested.save(&folder, None)?;
    let config: serde_json::Value = serde_json::from_slice(&fs::read(&config_path)?)?;
    assert_eq!(
        config["modules_to_save"],
        json!(["model.layers.0.self_attn", "model.layers.1.self_attn.q_proj"])
    );

    // The release let `norm` take in every name with that ending.
    let all = attach(lora.also_train(["norm", "input_layernorm", "post_attention_layernorm"]))??;
    all.save(&folder, None)?;
    let mut config: serde_json::Value = serde_json::from_slice(&fs::read(&config_path)?)?;
    config["modules_to_save"] = json!(["norm"]);
    fs::write(&config_path, config.to_string())?;
    assert_eq!(whole(&attach(Lora::open(&folder)?)??), whole(&all));
    Ok(())
}

#[test]
fn a_16_bit_module_that_trains_whole_is_exported_from_its_f32_copy() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    let model = Decoder::load(tiny("llama"), None, DType::BF16, CPU)?;
    let adapters = Adapters::attach(&model, Lora::new(2, 4.0).also_train(["norm"]), |_| true)?;
    let adamw = nn::AdamW::new_lr(adapters.varmap().all_vars(), 1e-4)?;
    let config = Config::new(OptLevel::O2).f32_master(true);
    let (handle, optimizer) = initialize_with(adapters.varmap(), adamw, config)?;
    let mut optimizer = optimizer.into();
    train(&model, &mut optimizer, 2)?;
    assert_fails!(adapters.export_merged(&path), Error::Mismatch { .. });

    handle.export_gathered(&optimizer, &path, DType::F32)?;
    let gain = &candle_core::safetensors::load(&path, CPU)?["model.norm.weight"];
    let rounded = &snapshot(adapters.varmap())["base_model.model.model.norm.weight"];
    assert!(values(gain) != *rounded && values(&gain.to_dtype(DType::BF16)?) == *rounded);
    Ok(())
}
