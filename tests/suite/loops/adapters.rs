use serde_json::{Value, json};

use super::{Reference, data, layer, tensors_in};
use crate::support::*;

fn config_in(folder: &std::path::Path) -> Result<Value> {
    Ok(serde_json::from_slice(&std::fs::read(folder.join("adapter_config.json"))?)?)
}

#[test]
fn pefts_adapter_loads_trains_and_merges_as_in_peft() -> Result<()> {
    for (level, tolerance) in [(OptLevel::O0, 1e-4), (OptLevel::O2, 0.2)] {
        let run = Reference::new()?;
        let mut adapters = Adapters::load(&run.varmap, data())?;
        assert_close(&run.output()?, &run.results["adapted_output"], 1e-6);
        let mut optimizer =
            optimizer_at(&run.varmap, level, ParamsFusedAdam { weight_decay: 0.01, ..rate(0.01) })?;
        optimizer.configure(|options| options.strict = true)?;
        (0..5).try_for_each(|_| anyhow::Ok(optimizer.backward_step(&run.loss()?)?))?;
        assert!(run.error("merged") > 0.9);
        adapters.merge()?;
        assert!(run.error("merged") < tolerance, "{} at {level}", run.error("merged"));
        assert_eq!(run.varmap.all_vars().len(), 6);
    }
    Ok(())
}

#[test]
fn what_is_saved_is_what_peft_wrote() -> Result<()> {
    let (run, folder) = (Reference::new()?, tempfile::tempdir()?);
    Adapters::load(&run.varmap, data())?.save(&folder, Some("a \"base\""))?;
    let [ours, theirs] = [folder.path(), &data()].map(|folder| {
        let tensors = tensors_in(folder.join("adapter_model.safetensors"));
        tensors.iter().map(|(name, own)| (name.clone(), values(own))).collect::<Snapshot>()
    });
    assert_eq!(ours, theirs);
    let (ours, theirs) = (config_in(folder.path())?, config_in(&data())?);
    for field in ["peft_type", "r", "lora_alpha", "lora_dropout", "bias", "modules_to_save"] {
        assert_eq!(ours[field], theirs[field]);
    }
    assert_eq!(
        [&ours["target_modules"], &ours["base_model_name_or_path"]],
        [&json!(["a", "b"]), &json!("a \"base\"")]
    );
    Ok(())
}

#[test]
fn only_the_adapters_train_and_they_switch_off_and_come_off() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let (base, plain) = (snapshot(&varmap), scalar(&model.loss(0)?));
    let mut adapters =
        Adapters::attach(&varmap, Lora::new(4, 8.0).dropout(0.1), |name| name != "a.weight")?;
    assert!(adapters.adapted().eq(["b.weight", "c.weight"]));
    assert_eq!(scalar(&model.loss(0)?), plain);
    let (handle, mut optimizer) =
        initialize(&varmap, nn::AdamW::new_lr(varmap.all_vars(), 0.02)?, OptLevel::O2)?;
    assert_eq!(
        (handle.report().converted.len(), handle.report().trained_values),
        (7, 4 * (64 + 40))
    );
    assert_fails!(optimizer.unfreeze(layer("a.")), Error::FrozenUnderAdapters { .. });
    let reference = scalar(&model.loss(0)?);
    nn::seed_dropout(0);
    model.train(&mut optimizer, 0..40)?;
    assert!(scalar(&model.loss(0)?) < 0.6 * reference);
    assert_eq!(scalar(&nn::without_adapters(|| model.loss(0))?), reference);
    assert!(!nn::without_adapters(|| model.loss(0))?.track_op());

    adapters.remove();
    assert_eq!((snapshot(&varmap), scalar(&model.loss(0)?)), (base, reference));
    assert_fails!(adapters.save(tempfile::tempdir()?, None), Error::NoAdapters);
    let mut whole = LbAdamW::from_varmap(&varmap, Default::default())?;
    whole.configure(|options| options.strict = true)?;
    model.train(&mut whole, 0..1)
}

#[test]
fn a_base_held_only_in_fp8_is_merged_from_its_file() -> Result<()> {
    let (varmap, folder) = (VarMap::new(), tempfile::tempdir()?);
    let weights = Reference::files(&varmap)?.allow_new(layer("c."));
    let model = nn::frozen_as_fp8(|| Ok(Mlp::new(weights.constants(DType::F32, CPU)).unwrap()))?;
    assert_eq!(varmap.all_vars().len(), 2);
    let mut adapters = Adapters::attach(&weights, Lora::new(4, 8.0).also_train(["c"]), |_| true)?;
    let mut optimizer = optimizer_at(&varmap, OptLevel::O2, rate(0.01))?;
    let before = scalar(&model.loss(0)?);
    model.train(&mut optimizer, 0..30)?;
    assert!(scalar(&model.loss(0)?) < 0.3 * before);
    assert_fails!(adapters.merge(), Error::Mismatch { .. });
    adapters.save(&folder, None)?;
    adapters.export_merged(folder.path().join("merged"))?;
    weights.export(folder.path().join("by the files"))?;
    Fp8Model::new(&varmap).export(folder.path().join("by the VarMap"))?;
    let bytes = |name| std::fs::read(folder.path().join(name)).unwrap();
    assert!(bytes("merged") == bytes("by the files") && bytes("merged") == bytes("by the VarMap"));
    drop((model, adapters));
    assert_fails!(
        weights.export(folder.path().join("without its training")),
        Error::Mismatch { .. }
    );

    let exact = Reference::new()?;
    Adapters::load(&exact.varmap, &folder)?.merge()?;
    let merged = tensors_in(folder.path().join("merged"));
    assert_eq!(
        merged.iter().map(|(name, own)| (name.clone(), values(own))).collect::<Snapshot>(),
        snapshot(&exact.varmap)
    );
    Ok(())
}

#[test]
fn they_reach_weight_recompute_and_the_fused_loss() -> Result<()> {
    let varmap = VarMap::new();
    let head = nn::linear_no_bias(16, 12, seeded(&varmap, 0).pp("head"))?;
    Adapters::attach(&varmap, Lora::new(2, 4.0), |_| true)?;
    stir(&varmap)?;
    let (x, target) = (variable(1, &[5, 16]), Tensor::new(&[0u32, 3, 11, 2, 2], CPU)?);
    let down = entry(&varmap, "base_model.model.head.lora_A.weight");
    let recomputed = || {
        let head = head.clone();
        nn::recompute(&x, move |x| head.forward(x))
    };
    let gradient = |loss: Tensor, of: &Var| anyhow::Ok(loss.backward()?.get(of).unwrap().detach());
    let entropy = |logits: Tensor| nn::loss::cross_entropy(&logits, &target);
    let expected = gradient(entropy(head.forward(&x)?)?, &down)?;
    for loss in [
        entropy(x.matmul(&head.weight().t()?)?)?,
        entropy(recomputed()?)?,
        nn::loss::linear_cross_entropy(&head, &x, &target, None)?,
    ] {
        assert_close(&gradient(loss, &down)?, &expected, 1e-5);
    }
    let [plain, again] = nn::without_adapters(|| [head.forward(&x), recomputed()]);
    assert_close(&gradient(entropy(again?)?, &x)?, &gradient(entropy(plain?)?, &x)?, 1e-6);
    Ok(())
}

#[test]
fn bad_requests_are_refused_and_change_nothing() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let (before, lora) = (snapshot(&varmap), || Lora::new(2, 4.0));
    assert_fails!(Adapters::attach(&varmap, lora(), layer("z.")), Error::NoMatch { names, .. } if names == ["a.weight", "b.weight", "c.weight"]);
    let attach = |lora| Adapters::attach(&varmap, lora, |_| true);
    for bad in [
        Lora::new(0, 1.0),
        Lora::new(2, f64::NAN),
        lora().dropout(1.0),
        lora().rank_pattern([("a", 0)]),
        lora().alpha_pattern([("(", 1.0)]),
    ] {
        assert_fails!(attach(bad), Error::InvalidArgument { .. });
    }
    for bad in [
        lora().targets(["a", "z"]),
        lora().also_train(["z"]),
        lora().rank_pattern([("z", 1)]),
        lora().trainable_tokens([0]),
    ] {
        assert_fails!(attach(bad), Error::NoMatch { .. });
    }
    let on_a = || lora().targets(["a"]);
    assert_fails!(
        attach(on_a().trainable_tokens_of("c", [8])),
        Error::IndexOutOfRange { index: 8, count: 8, .. }
    );
    assert_fails!(attach(on_a().trainable_tokens_of("c", [1, 1])), Error::InvalidArgument { .. });
    assert_fails!(attach(on_a().trainable_tokens_of("a", [1])), Error::ConflictingSettings { .. });
    assert_fails!(attach(Lora::open(data())?.seed(1)), Error::ConflictingSettings { .. });
    assert_fails!(Adapters::attach(&VarMap::new(), lora(), |_| true), Error::NoLayersToAdapt);
    assert_eq!(snapshot(&varmap), before);

    let mut too_early = optimizer_at(&varmap, OptLevel::O2, rate(0.01))?;
    Adapters::attach(&varmap, lora(), layer("b."))?;
    assert_fails!(Adapters::attach(&varmap, lora(), layer("a.")), Error::AlreadyAdapted);
    assert_fails!(too_early.backward_step(&model.loss(0)?), Error::AdaptersNotInOptimizer);
    model.train(&mut optimizer_at(&varmap, OptLevel::O2, rate(0.01))?, 0..1)?;

    let weights = Reference::files(&VarMap::new())?.allow_new(layer("c."));
    let vb = weights.variables(DType::F32, CPU);
    let _layers = (nn::linear(32, 32, vb.pp("b"))?, nn::linear(32, 3, vb.pp("c"))?);
    assert_fails!(Adapters::attach(&weights, lora(), layer("b.")), Error::Mismatch { name, .. } if name == "c.bias");
    assert_fails!(Adapters::load(&weights, data()), Error::Mismatch { .. });
    Ok(())
}

#[test]
fn a_config_is_read_as_saved_on_windows_and_other_variants_are_refused() -> Result<()> {
    let (run, folder) = (Reference::new()?, tempfile::tempdir()?);
    std::fs::copy(
        data().join("adapter_model.safetensors"),
        folder.path().join("adapter_model.safetensors"),
    )?;
    let load_with = |field: &str, value: Value| {
        let mut config = config_in(&data()).unwrap();
        config[field] = value;
        let text = format!("\u{FEFF}{config:#}").replace('\n', "\r\n");
        std::fs::write(folder.path().join("adapter_config.json"), text).unwrap();
        Adapters::load(&run.varmap, &folder)
    };
    let before = snapshot(&run.varmap);
    assert_fails!(load_with("lora_bias", json!(true)), Error::UnsupportedAdapter { field, .. } if field == "lora_bias");
    assert_fails!(load_with("use_dora", json!(true)), Error::Mismatch { .. });
    assert_fails!(load_with("lora_dropout", json!("0.1")), Error::CorruptFile { .. });
    assert_fails!(load_with("r", json!(8)), Error::Mismatch { .. });
    assert_fails!(load_with("modules_to_save", Value::Null), Error::Mismatch { .. });
    assert_eq!(snapshot(&run.varmap), before);
    load_with("modules_to_save", json!(["c", "classifier", "score"]))?;
    assert_close(&run.output()?, &run.results["adapted_output"], 1e-6);
    Ok(())
}

#[test]
fn a_head_that_reads_the_table_again_is_not_adapted() -> Result<()> {
    let weights = Reference::files(&VarMap::new())?;
    let vb = weights.constants(DType::F32, CPU);
    let _tied = (nn::embedding(32, 16, vb.pp("a"))?, nn::linear_no_bias(16, 32, vb.pp("a"))?);
    let _other = nn::linear(32, 32, vb.pp("b"))?;
    assert!(Adapters::attach(&weights, Lora::new(2, 4.0), |_| true)?.adapted().eq(["b.weight"]));
    Ok(())
}

#[test]
fn an_optimizer_of_merged_adapters_is_refused_for_the_next_ones() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let mut first = Adapters::attach(&varmap, Lora::new(2, 4.0), |_| true)?;
    let mut optimizer = optimizer_at(&varmap, OptLevel::O2, rate(0.01))?;
    first.merge()?;
    Adapters::attach(&varmap, Lora::new(2, 4.0), |_| true)?;
    assert_fails!(optimizer.backward_step(&model.loss(0)?), Error::AdaptersNotInOptimizer);
    Ok(())
}

#[test]
fn a_new_head_must_train_whichever_way_the_model_is_given() -> Result<()> {
    for is_from_the_files_builder in [true, false] {
        let varmap = VarMap::new();
        let weights = Reference::files(&varmap)?.allow_new(layer("new."));
        let vb = weights.variables(DType::F32, CPU);
        let of_head = if is_from_the_files_builder { vb.clone() } else { seeded(&varmap, 0) };
        let _layers =
            (nn::linear(32, 32, vb.pp("b"))?, nn::linear_no_bias(32, 3, of_head.pp("new"))?);
        let lora = || Lora::new(2, 4.0).targets(["b"]);
        assert_fails!(Adapters::attach(&weights, lora(), |_| true), Error::Mismatch { name, .. } if name == "new.weight");
        drop((weights, vb, of_head));
        assert_fails!(Adapters::attach(&varmap, lora(), |_| true), Error::Mismatch { name, .. } if name == "new.weight");
        Adapters::attach(&varmap, lora().also_train(["new"]), |_| true)?;
    }
    Ok(())
}

#[test]
fn a_checkpoint_is_refused_under_another_alpha() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("run");
    let start = |alpha| -> Result<_> {
        let (model, varmap) = Mlp::seeded(0)?;
        Adapters::attach(&varmap, Lora::new(4, alpha), |_| true)?;
        Ok((model, optimizer_at(&varmap, OptLevel::O2, rate(0.01))?))
    };
    let (model, mut optimizer) = start(8.0)?;
    model.train(&mut optimizer, 0..3)?;
    optimizer.save_checkpoint(&path)?;
    let (_other, mut optimizer) = start(32.0)?;
    assert_fails!(optimizer.load_checkpoint(&path), Error::Mismatch { name, .. } if name.contains("lora_A"));
    assert_fails!(Pretrained::open(&[&path], &VarMap::new()), Error::Mismatch { .. });
    let (same, mut optimizer) = start(8.0)?;
    optimizer.load_checkpoint(&path)?;
    assert_eq!(scalar(&same.loss(0)?), scalar(&model.loss(0)?));
    Ok(())
}

/// The release wrote it after three steps of `a` and `b` of `Mlp::seeded(0)` in `LoraLinear`s, with all else training too.
#[test]
fn a_released_checkpoint_whose_adapters_lack_pefts_prefix_loads() -> Result<()> {
    let path = data().join("../checkpoint-v1-lora.safetensors");
    let (model, varmap) = Mlp::seeded(1)?;
    Adapters::attach(&varmap, Lora::new(2, 4.0).targets(["a", "b"]), |_| true)?;
    let (handle, mut optimizer) = initialize(&varmap, None, OptLevel::O2)?;
    handle.load_checkpoint(&mut optimizer, &path)?;
    let (saved, loaded) = (tensors_in(&path), state_tensors(&optimizer)?);
    assert_eq!((optimizer.applied_steps(), loaded.len()), (3, saved.len() - 1));
    for (key, found) in loaded {
        assert_eq!(found, values(&saved[&key.replace("base_model.model.", "")]), "{key}");
    }
    model.train(&mut optimizer, 3..4)
}

#[test]
fn a_file_with_adapters_loads_as_weights_only_under_the_same_adapters() -> Result<()> {
    let (released, folder) =
        (data().join("../checkpoint-v1-lora.safetensors"), tempfile::tempdir()?);
    let adapted = |alpha| {
        let (model, varmap) = Mlp::seeded(1)?;
        Adapters::attach(&varmap, Lora::new(2, alpha).targets(["a", "b"]), |_| true)?;
        anyhow::Ok((model, varmap))
    };
    assert_fails!(Fp8Model::new(&Mlp::seeded(1)?.1).load(&released), Error::Mismatch { .. });
    let (_model, varmap) = adapted(4.0)?;
    Fp8Model::new(&varmap).load(&released)?;
    let weights: std::collections::HashMap<_, _> = (tensors_in(&released).into_iter())
        .filter_map(|(key, tensor)| Some((key.strip_prefix("weight/")?.to_owned(), tensor)))
        .collect();
    let loaded = snapshot(&varmap);
    assert_eq!(loaded["base_model.model.a.lora_B.weight"], values(&weights["a.lora_B.weight"]));

    let path = folder.path().join("file");
    candle_core::safetensors::save(&weights, &path)?;
    let (_same, same) = adapted(4.0)?;
    Fp8Model::new(&same).load(&path)?;
    assert_eq!(snapshot(&same), loaded);

    let (handle, optimizer) = initialize(&varmap, None, OptLevel::O2)?;
    handle.save_checkpoint(&optimizer, &path)?;
    let (_other, other) = adapted(2.0)?;
    assert_fails!(Fp8Model::new(&other).load(&path), Error::Mismatch { .. });
    Ok(())
}
