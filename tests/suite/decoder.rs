//! `msamp::models`, on the tiny random models of `scripts/transformers_reference.py`.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use msamp::models::{Cache, Decoder, DecoderConfig, Generation, IGNORE_INDEX, Lora};
use serde_json::{Value, json};

use crate::support::*;
use crate::warnings::assert_warns;

/// A tied head; biases, shards and scaled rope; Qwen2's biases.
const MODELS: [&str; 3] = ["llama", "llama3", "qwen2"];
const VOCAB_SIZE: u32 = 320;

fn tiny(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/models").join(name)
}

fn constant(name: &str) -> msamp::Result<Decoder> {
    Decoder::load(tiny(name), None, DType::F32, CPU)
}

fn trainable(name: &str) -> Result<(Decoder, VarMap)> {
    let varmap = VarMap::new();
    Ok((Decoder::load(tiny(name), Some(&varmap), DType::F32, CPU)?, varmap))
}

fn config_with(changes: Value) -> Result<String> {
    let mut config: Value = serde_json::from_slice(&fs::read(tiny("qwen2").join("config.json"))?)?;
    for (field, value) in changes.as_object().unwrap() {
        config[field] = value.clone();
    }
    Ok(config.to_string())
}

/// Two rows of ids.
fn text(length: u32) -> Result<Tensor> {
    let ids = (0..2 * length).map(|at| (at * at * 131 + 7) % VOCAB_SIZE);
    Ok(Tensor::from_iter(ids, CPU)?.reshape((2, ()))?)
}

fn text_loss(model: &Decoder) -> Result<Tensor> {
    let text = text(13)?;
    Ok(model.loss(&text.narrow(1, 0, 12)?, &text.narrow(1, 1, 12)?)?)
}

fn train(model: &Decoder, optimizer: &mut AnyAdam, steps: usize) -> Result<()> {
    optimizer.configure(|options| options.strict = true)?;
    for _ in 0..steps {
        optimizer.backward_step(&text_loss(model)?)?;
    }
    Ok(())
}

struct Reference {
    folder: PathBuf,
    model: Decoder,
    tensors: HashMap<String, Tensor>,
}

/// The tiny models, or else the folder `REFERENCE_MODEL` with the script's `REFERENCE_FILE`.
fn references() -> Result<Vec<Reference>> {
    let open = |folder: PathBuf, file: PathBuf| {
        let tensors = candle_core::safetensors::load(file.with_extension("safetensors"), CPU)?;
        Ok(Reference { model: Decoder::load(&folder, None, DType::F32, CPU)?, folder, tensors })
    };
    match (std::env::var("REFERENCE_MODEL"), std::env::var("REFERENCE_FILE")) {
        (Ok(folder), Ok(file)) => Ok(vec![open(folder.into(), file.into())?]),
        _ => MODELS.iter().map(|name| open(tiny(name), tiny(name).join("reference"))).collect(),
    }
}

#[test]
fn every_positions_logits_are_those_of_transformers() -> Result<()> {
    for Reference { folder, model, tensors } in references()? {
        let (found, expected) = (model.logits(&tensors["ids"])?, &tensors["logits"]);
        let worst = scalar(&(&found - expected)?.abs()?.max_all()?);
        println!("{}: the largest difference of a logit is {worst:e}", folder.display());
        assert_close(&found, expected, 2e-5);
    }
    Ok(())
}

#[test]
fn the_masked_loss_is_that_of_transformers() -> Result<()> {
    for Reference { model, tensors, .. } in references()? {
        let length = tensors["ids"].dim(1)? - 1;
        let ids = tensors["ids"].narrow(1, 0, length)?;
        let targets = tensors["labels"].narrow(1, 1, length)?;
        assert!(values(&targets).contains(&(IGNORE_INDEX as f64)));
        assert_close(&model.loss(&ids, &targets)?, &tensors["loss"], 1e-5);
    }
    Ok(())
}

#[test]
fn greedy_tokens_are_those_of_transformers() -> Result<()> {
    for Reference { model, tensors, .. } in references()? {
        let tokens = |name: &str| tensors[name].to_dtype(DType::U32)?.to_vec1::<u32>();
        let (prompt, expected) = (tokens("prompt")?, tokens("generated")?);
        let generation = Generation::new(expected.len());
        assert_eq!(model.generate(&prompt, &generation)?, expected);

        let stop = expected[expected.len() / 2];
        let before_stop = expected.split(|&token| token == stop).next().unwrap();
        assert_eq!(model.generate(&prompt, &generation.stop_tokens([stop]))?, before_stop);
        assert!(model.generate(&prompt, &Generation::new(0))?.is_empty());
    }
    Ok(())
}

#[test]
fn cached_chunks_of_any_length_give_the_uncached_logits() -> Result<()> {
    // F64 takes the composed attention. The long chunks cross the fused kernel's tiles.
    for (name, dtype) in [("llama", DType::F32), ("llama3", DType::F32), ("qwen2", DType::F64)] {
        let model = Decoder::load(tiny(name), Some(&VarMap::new()), dtype, CPU)?;
        let (ids, mut cache, mut seen) = (text(300)?, Cache::new(), 0);
        let expected = model.logits(&ids)?;
        for length in [5, 1, 3, 140, 1, 150] {
            let found = model.next_logits(&ids.narrow(1, seen, length)?, &mut cache)?;
            seen += length;
            assert_close(&found, &expected.get_on_dim(1, seen - 1)?, 1e-5);
            assert!(!found.track_op());
        }
    }
    Ok(())
}

#[test]
fn a_refused_call_and_a_clone_leave_the_cache_as_it_was() -> Result<()> {
    let (model, ids, mut cache) = (constant("llama")?, text(6)?, Cache::new());
    let (start, rest) = (ids.narrow(1, 0, 4)?, ids.narrow(1, 4, 2)?);
    model.next_logits(&start, &mut cache)?;
    let expected = model.next_logits(&rest, &mut cache.clone())?;

    assert_fails!(constant("llama")?.next_logits(&rest, &mut cache), Error::Mismatch { .. });
    assert_fails!(model.next_logits(&rest.narrow(0, 0, 1)?, &mut cache), Error::Mismatch { .. });
    let outside = Tensor::new(&[[1], [VOCAB_SIZE]], CPU)?;
    assert_fails!(model.next_logits(&outside, &mut cache), Error::InvalidArgument { .. });
    assert_eq!(values(&model.next_logits(&rest, &mut cache)?), values(&expected));

    let adapted = model.with_lora(Lora::new(2, 4.0), seeded(&VarMap::new(), 0))?;
    assert_fails!(adapted.next_logits(&rest, &mut cache), Error::Mismatch { .. });
    Ok(())
}

#[test]
fn the_loss_and_the_logits_give_the_same_right_gradients() -> Result<()> {
    let (model, varmap) = trainable("qwen2")?;
    let (ids, targets) = (text(9)?.narrow(1, 0, 8)?, text(9)?.narrow(1, 1, 8)?);
    let report = msamp::check_gradients(&varmap, || Ok(model.loss(&ids, &targets)?))?;
    assert!(report.passed(), "{report}");

    let fused = model.loss(&ids, &targets)?.backward()?;
    let logits = model.logits(&ids)?.flatten_to(1)?;
    let composed = nn::loss::cross_entropy(&logits, &targets.flatten_all()?)?.backward()?;
    for var in varmap.all_vars() {
        assert_close(composed.get(&var).unwrap(), fused.get(&var).unwrap(), 1e-4);
    }
    Ok(())
}

#[test]
fn recomputation_keeps_a_smaller_graph_and_gives_the_same_gradients() -> Result<()> {
    let (model, varmap) = trainable("llama3")?;
    let plain = text_loss(&model)?;
    let recomputed = text_loss(&model.with_recompute(true))?;
    assert!(recomputed.sorted_nodes().len() < plain.sorted_nodes().len());
    let (plain, recomputed) = (plain.backward()?, recomputed.backward()?);
    for var in varmap.all_vars() {
        assert_eq!(values(recomputed.get(&var).unwrap()), values(plain.get(&var).unwrap()));
    }
    Ok(())
}

#[test]
fn a_model_learns_a_text_from_scratch_at_every_level_and_recites_it() -> Result<()> {
    let config = DecoderConfig::from_json(&config_with(json!({ "hidden_size": 32 }))?)?;
    for level in PRECISIONS {
        let varmap = VarMap::new();
        let model = Decoder::new(&config, seeded(&varmap, 0))?;
        train(&model, &mut optimizer_at(&varmap, level, rate(0.01))?, 80)?;
        let row = text(13)?.get(1)?.to_vec1::<u32>()?;
        assert_eq!(model.generate(&row[..3], &Generation::new(10))?, row[3..], "{level}");
    }
    Ok(())
}

#[test]
fn a_bf16_model_trains_and_generates_after_initialize() -> Result<()> {
    for name in MODELS {
        let varmap = VarMap::new();
        let model = Decoder::load(tiny(name), Some(&varmap), DType::BF16, CPU)?;
        let mut optimizer = optimizer_at(&varmap, OptLevel::O2, rate(0.02))?;
        let before = text_loss(&model)?.detach();
        assert_close(&before, &text_loss(&constant(name)?)?, 0.03);
        train(&model, &mut optimizer, 10)?;
        assert!(scalar(&text_loss(&model)?) < scalar(&before) - 1.0, "{name}");
        assert_eq!(model.generate(&[1, 2], &Generation::new(3))?.len(), 3);
    }
    Ok(())
}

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
    for lora in [Lora::new(0, 1.0), Lora::new(usize::MAX, 1.0), Lora::new(2, f64::NAN)] {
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
fn ids_may_have_any_integer_dtype() -> Result<()> {
    // candle would look up zeros for the largest U8.
    let (model, ids) = (constant("llama")?, Tensor::new(&[[3u32, 255, 0]], CPU)?);
    for dtype in [DType::U8, DType::I16, DType::I32, DType::I64] {
        assert_eq!(values(&model.logits(&ids.to_dtype(dtype)?)?), values(&model.logits(&ids)?));
    }
    Ok(())
}

#[test]
fn bad_ids_and_targets_are_refused() -> Result<()> {
    let (model, good) = (constant("llama")?, Tensor::new(&[[1u32, 2]], CPU)?);
    let cases = [
        Tensor::zeros((1, 0), DType::U32, CPU)?,
        Tensor::zeros((0, 2), DType::U32, CPU)?,
        good.squeeze(0)?,
        good.unsqueeze(0)?,
        good.to_dtype(DType::F32)?,
        Tensor::new(&[[1, VOCAB_SIZE]], CPU)?,
        Tensor::new(&[[1, u32::MAX]], CPU)?,
        Tensor::new(&[[1i64, -1]], CPU)?,
        Tensor::new(&[[1i64, 1 << 32]], CPU)?,
    ];
    for bad in &cases {
        assert_fails!(model.logits(bad), Error::InvalidArgument { .. });
        assert_fails!(model.next_logits(bad, &mut Cache::new()), Error::InvalidArgument { .. });
        assert_fails!(model.loss(bad, &good), Error::InvalidArgument { .. });
        assert_fails!(model.loss(&good, bad), Error::InvalidArgument { .. });
    }
    let generation = Generation::new(2);
    assert_fails!(model.generate(&[], &generation), Error::InvalidArgument { .. });
    assert_fails!(model.generate(&[VOCAB_SIZE], &generation), Error::InvalidArgument { .. });
    let unreachable_stop = generation.stop_tokens([VOCAB_SIZE]);
    assert_fails!(model.generate(&[1], &unreachable_stop), Error::InvalidArgument { .. });
    Ok(())
}

#[test]
fn unshifted_targets_draw_one_warning() -> Result<()> {
    assert_warns(&["equal its ids"], || {
        let (model, ids) = (constant("llama")?, Tensor::new(&[[4u32, 5, 6, 7]], CPU)?);
        let labels = Tensor::new(&[[IGNORE_INDEX, 5, 6, 7]], CPU)?;
        model.loss(&ids, &labels)?;
        model.loss(&ids, &labels)?;
        Ok(())
    })
}

#[test]
fn shifted_targets_draw_none_even_on_a_run_of_one_token() -> Result<()> {
    assert_warns(&[], || {
        let (model, run) = (constant("llama")?, Tensor::new(&[[5u32; 4]], CPU)?);
        text_loss(&model)?;
        model.loss(&run, &run)?;
        let unscored = Tensor::new(&[[IGNORE_INDEX; 4]], CPU)?;
        assert_eq!(scalar(&model.loss(&run, &unscored)?), 0.0);
        Ok(())
    })
}

#[test]
fn a_config_may_have_a_byte_order_mark_and_leave_out_what_has_a_default() -> Result<()> {
    let text = config_with(json!({ "num_key_value_heads": null, "tie_word_embeddings": null }))?;
    let config = DecoderConfig::from_json(&format!("\u{FEFF}{text}"))?;
    assert_eq!((config.num_key_value_heads(), config.head_dim()), (4, 4));
    assert!(!config.tie_word_embeddings());
    Ok(())
}

#[test]
fn an_unsupported_config_is_refused_by_name() -> Result<()> {
    let cases = [
        (json!({ "architectures": ["GPT2LMHeadModel"] }), "GPT2LMHeadModel"),
        (json!({ "hidden_act": "gelu" }), "hidden_act"),
        (json!({ "rope_scaling": { "type": "yarn" } }), "yarn"),
        (json!({ "rope_scaling": { "type": "linear" } }), "factor"),
        (json!({ "rope_scaling": { "type": "linear", "factor": 0 } }), "rope_scaling"),
        (json!({ "rope_scaling": "linear" }), "rope_scaling"),
        (json!({ "rope_parameters": { "full_attention": { "rope_theta": 9 } } }), "full_attention"),
        (json!({ "use_sliding_window": true }), "use_sliding_window"),
        (json!({ "layer_types": ["sliding_attention"] }), "sliding_attention"),
        (json!({ "attention_dropout": 0.1 }), "attention_dropout"),
        (json!({ "rms_norm_eps": -1 }), "rms_norm_eps"),
        (json!({ "num_attention_heads": 0 }), "num_attention_heads"),
        (json!({ "num_key_value_heads": 3 }), "num_key_value_heads"),
        (json!({ "head_dim": 5 }), "head_dim"),
        (json!({ "hidden_size": null }), "hidden_size"),
        (json!({ "vocab_size": -1 }), "vocab_size"),
        (json!({ "vocab_size": u64::MAX }), "vocab_size"),
        (json!({ "vocab_size": 1 << 24, "hidden_size": 1 << 20 }), "weights"),
    ];
    for (changes, named) in cases {
        let config = DecoderConfig::from_json(&config_with(changes)?);
        assert_fails!(config, Error::ModelConfig { reason } if reason.contains(named));
    }
    for text in ["", "{", "[]", "null"] {
        assert_fails!(DecoderConfig::from_json(text), Error::ModelConfig { .. });
    }
    Ok(())
}

#[test]
fn a_bad_folder_is_refused_and_adds_no_variable() -> Result<()> {
    let (folder, varmap) = (tempfile::tempdir()?, VarMap::new());
    let load = || Decoder::load(folder.path(), Some(&varmap), DType::F32, CPU);
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text);
    assert_fails!(load(), Error::Io { path, .. } if path.ends_with("config.json"));
    write("config.json", &config_with(json!({ "num_hidden_layers": 3 }))?)?;
    assert_fails!(load(), Error::Io { path, .. } if path.ends_with("model.safetensors"));

    for index in ["{", "{}", r#"{"weight_map": {"a": "../b"}}"#, r#"{"weight_map": {"a": 1}}"#] {
        write("model.safetensors.index.json", index)?;
        assert_fails!(load(), Error::CorruptFile { .. });
    }
    write("model.safetensors.index.json", r#"{"weight_map": {"a": "shard"}}"#)?;
    assert_fails!(load(), Error::Io { path, .. } if path.ends_with("shard"));

    fs::copy(tiny("qwen2").join("model.safetensors"), folder.path().join("model.safetensors"))?;
    assert_fails!(load(), Error::Mismatch { name, .. } if name.starts_with("model.layers.2"));
    write("config.json", &config_with(json!({ "intermediate_size": 32 }))?)?;
    assert_fails!(load(), Error::Mismatch { name, .. } if name.contains("gate_proj"));
    let integers = Decoder::load(tiny("qwen2"), Some(&varmap), DType::U32, CPU);
    assert_fails!(integers, Error::InvalidArgument { .. });
    assert!(varmap.all_vars().is_empty());
    Ok(())
}

#[test]
fn weights_that_the_config_has_no_place_for_draw_a_warning() -> Result<()> {
    assert_warns(&["hold lm_head.weight, for", "hold model.layers.1."], || {
        let folder = tempfile::tempdir()?;
        let mut weights =
            candle_core::safetensors::load(tiny("qwen2").join("model.safetensors"), CPU)?;
        let load = |weights: &HashMap<String, Tensor>, changes| -> Result<_> {
            candle_core::safetensors::save(weights, folder.path().join("model.safetensors"))?;
            fs::write(folder.path().join("config.json"), config_with(changes)?)?;
            Ok(Decoder::load(folder.path(), None, DType::F32, CPU).map(drop)?)
        };
        load(&weights, json!({ "tie_word_embeddings": true }))?;
        load(&weights, json!({ "num_hidden_layers": 1 }))?;
        weights.insert("lm_head.weight".into(), weights["model.embed_tokens.weight"].clone());
        weights.insert("model.layers.0.self_attn.rotary_emb.inv_freq".into(), normal(0, &[2]));
        load(&weights, json!({ "tie_word_embeddings": true }))
    })
}

#[test]
fn a_second_model_is_not_loaded_over_the_variables_of_the_first() -> Result<()> {
    let (_model, varmap) = trainable("llama")?;
    let before = snapshot(&varmap);
    let second = Decoder::load(tiny("qwen2"), Some(&varmap), DType::F32, CPU);
    assert_fails!(second, Error::Mismatch { .. });
    assert!(snapshot(&varmap) == before);
    Ok(())
}
