use msamp::Adapters;
use msamp::models::{Decoder, ExportFormat, Lora};
use serde_json::{Value, json};

use super::{Reference, data, layer, tensors_in};
use crate::support::*;

fn config_in(folder: &std::path::Path) -> Result<Value> {
    Ok(serde_json::from_slice(&std::fs::read(folder.join("adapter_config.json"))?)?)
}

/// Fills every B, which starts at zero.
fn stir(varmap: &VarMap) -> Result<()> {
    for (seed, name) in
        snapshot(varmap).keys().enumerate().filter(|(_, name)| name.contains("lora_B"))
    {
        let var = entry(varmap, name);
        var.set(&(normal(seed as u64, var.dims()) * 0.1)?.to_dtype(var.dtype())?)?;
    }
    Ok(())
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
    assert_fails!(optimizer.unfreeze(layer("a.")), Error::InvalidArgument { .. });
    let reference = scalar(&model.loss(0)?);
    nn::seed_dropout(0);
    model.train(&mut optimizer, 0..40)?;
    assert!(scalar(&model.loss(0)?) < 0.6 * reference);
    assert_eq!(scalar(&nn::without_adapters(|| model.loss(0))?), reference);
    assert!(!nn::without_adapters(|| model.loss(0))?.track_op());

    adapters.remove();
    assert_eq!((snapshot(&varmap), scalar(&model.loss(0)?)), (base, reference));
    assert_fails!(adapters.save(tempfile::tempdir()?, None), Error::InvalidArgument { .. });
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
    assert_fails!(weights.export(folder.path().join("base")), Error::InvalidArgument { .. });
    adapters.save(&folder, None)?;
    adapters.export_merged(folder.path().join("merged"))?;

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
fn whole_blocks_use_them_as_they_do_their_own() -> Result<()> {
    let (path, ids) = (data().join("../models/llama"), Tensor::new(&[[1u32, 5, 9, 2, 7, 3]], CPU)?);
    let (base, own_map, lora) =
        (VarMap::new(), VarMap::new(), Lora::new(2, 4.0).targets(["q_proj", "down_proj"]));
    let attached = Decoder::load(&path, Some(&base), DType::F32, CPU)?;
    let targets = ids.roll(-1, 1)?;
    let plain = scalar(&attached.loss(&ids, &targets)?);
    Adapters::attach(&base, lora.clone(), |_| true)?;
    let own = Decoder::load(&path, None, DType::F32, CPU)?.with_lora(lora, seeded(&own_map, 0))?;
    stir(&own_map)?;
    Fp8Model::new(&base)
        .set(snapshot(&own_map).keys().map(|name| (name, entry(&own_map, name).detach())))?;
    let folder = tempfile::tempdir()?;
    let [first, second] =
        [(&attached, &base), (&own, &own_map)].map(|(model, varmap)| -> Result<_> {
            assert_eq!(scalar(&nn::without_adapters(|| model.loss(&ids, &targets))?), plain);
            let grads = model.loss(&ids, &targets)?.backward()?;
            let gradients: Vec<_> = snapshot(&own_map)
                .keys()
                .map(|name| values(grads.get(&entry(varmap, name)).unwrap()))
                .collect();
            model.export(&folder, ExportFormat::F32)?;
            Ok((gradients, std::fs::read(folder.path().join("model.safetensors"))?))
        });
    assert!(first? == second?);
    Ok(())
}

#[test]
fn bad_requests_are_refused_and_change_nothing() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let (before, lora) = (snapshot(&varmap), || Lora::new(2, 4.0));
    assert_fails!(Adapters::attach(&varmap, lora(), layer("z.")), Error::InvalidArgument { expected, .. } if expected.contains("a.weight"));
    for bad in [
        Lora::new(0, 1.0),
        Lora::new(2, f64::NAN),
        lora().dropout(1.0),
        lora().targets(["a", "z"]),
        lora().also_train(["z"]),
    ] {
        assert_fails!(Adapters::attach(&varmap, bad, |_| true), Error::InvalidArgument { .. });
    }
    assert_eq!(snapshot(&varmap), before);

    let mut too_early = optimizer_at(&varmap, OptLevel::O2, rate(0.01))?;
    Adapters::attach(&varmap, lora(), layer("b."))?;
    assert_fails!(Adapters::attach(&varmap, lora(), layer("a.")), Error::InvalidArgument { .. });
    assert_fails!(too_early.backward_step(&model.loss(0)?), Error::InvalidArgument { .. });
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
    assert_fails!(load_with("use_dora", json!(true)), Error::ModelConfig { .. });
    assert_fails!(load_with("lora_dropout", json!("0.1")), Error::ModelConfig { .. });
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
    assert_fails!(optimizer.backward_step(&model.loss(0)?), Error::InvalidArgument { .. });
    Ok(())
}
