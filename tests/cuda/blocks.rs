use msamp::models::{Decoder, DecoderConfig, Lora};
use msamp::nn::{AttentionBlock, GatedMlp, Positions, Projection};

use super::*;

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub tokens: usize,
    pub width: usize,
    pub head_dim: usize,
    pub dtype: DType,
    pub recipe: Recipe,
    /// Biases on the layers, and layer norms.
    pub has_biases: bool,
    pub has_adapters: bool,
    pub tracks_health: bool,
}

pub const USUAL: Case = Case {
    tokens: 21,
    width: 128,
    head_dim: 64,
    dtype: DType::BF16,
    recipe: Recipe::PerTensor,
    has_biases: false,
    has_adapters: false,
    tracks_health: false,
};

pub struct Layer {
    attention: AttentionBlock,
    mlp: GatedMlp,
    positions: Positions,
    varmap: VarMap,
    optimizer: AnyAdam,
    x: Var,
}

impl Layer {
    pub fn new(device: &Device, case: Case) -> Result<Self> {
        let (Case { width, head_dim, tokens, .. }, varmap) = (case, VarMap::new());
        let vb = nn::seeded_var_builder(&varmap, 0, case.dtype, device);
        let norm = |name: &str| -> Result<nn::LayerNorm> {
            Ok(match case.has_biases {
                true => nn::layer_norm(width, 1e-5, vb.pp(name))?,
                false => nn::rms_norm(width, 1e-5, vb.pp(name))?.into(),
            })
        };
        let linear = |name: &str, inputs, outputs| -> Result<Projection> {
            Ok(nn::linear_b(inputs, outputs, case.has_biases, vb.pp(name))?.into())
        };
        let (keys, inner) = (width / 2, width + width / 2);
        let [query, key] = [linear("query", width, width)?, linear("key", width, keys)?];
        let [value, output] = [linear("value", width, keys)?, linear("output", width, width)?];
        let [gate, up] = [linear("gate", width, inner)?, linear("up", width, inner)?];
        let attention = AttentionBlock::new(norm("first")?, query, key, value, output, head_dim)?;
        let mlp = GatedMlp::new(norm("second")?, gate, up, linear("down", inner, width)?)?;
        if case.has_adapters {
            msamp::Adapters::attach(
                &varmap,
                Lora::new(4, 8.0).also_train(["first", "second"]),
                |_| true,
            )?;
        }
        for (name, var) in
            varmap.data().lock().unwrap().iter().filter(|(name, _)| name.contains("lora_B"))
        {
            var.set(&(normal_on(device, case.dtype, name.len() as u64, var.dims())? * 0.1)?)?;
        }
        let config = Config::new(OptLevel::O2).recipe(case.recipe).exact_gemm(device.is_cpu());
        let mut optimizer: AnyAdam = initialize_with(&varmap, None, config)?.1.into();
        optimizer.configure(|options| options.track_health = case.tracks_health)?;
        let angles = normal(5, &[tokens, head_dim / 2]);
        let positions = Positions::new()
            .rotary(&angles.cos()?.to_device(device)?, &angles.sin()?.to_device(device)?)
            .lengths(&[tokens - 5, 5]);
        Ok(Self {
            attention,
            mlp,
            positions,
            varmap,
            optimizer,
            x: variable_on(device, case.dtype, 1, &[tokens, width])?,
        })
    }

    /// What the two blocks add to their input, its gradient, and those of all the variables that train.
    pub fn pass(&self) -> Result<Vec<Tensor>> {
        let y = self.mlp.forward(&self.attention.forward(&self.x, &self.positions)?)?;
        let grads = msamp::backward(&probe(&y, 2)?)?;
        let mut names: Vec<_> = self.varmap.data().lock().unwrap().keys().cloned().collect();
        names.retain(|name| !self.optimizer.frozen_names().contains(&name.as_str()));
        names.sort();
        let of =
            |name: &String| Ok(self.optimizer.gradient(name, &grads)?.unwrap().flatten_all()?);
        let all = names.iter().map(of).collect::<Result<Vec<_>>>()?;
        Ok([vec![(y - self.x.as_tensor())?, grads.get(&self.x).unwrap().clone()], all].concat())
    }
}

/// A last-bit difference changes some FP8 codes, and those change more of the next layer's. So the
/// limits are those of two independent roundings, which reach 0.04, 0.12 and 0.16 on the stand-in.
pub fn assert_agree(found: &[Tensor], expected: &[Tensor]) {
    assert_close(&found[0], &expected[0], 0.07);
    assert_close(&found[1], &expected[1], 0.16);
    assert_all_close(&found[2..], &expected[2..], 0.25);
}

#[test]
fn whole_blocks_agree_with_the_cpu() -> Result<()> {
    let small = Case { width: 32, head_dim: 8, ..USUAL };
    let cases = [
        USUAL,
        Case { dtype: DType::F32, has_biases: true, ..small },
        Case { recipe: Recipe::PerRow, ..small },
        Case { has_adapters: true, dtype: DType::F16, ..small },
        Case { tracks_health: true, ..small },
        Case { width: 20, head_dim: 2, has_biases: true, ..small },
    ];
    for case in cases {
        let (cpu, gpu) = on_both(|device| Layer::new(device, case)?.pass())?;
        assert_agree(&gpu, &cpu);
    }
    Ok(())
}

#[test]
fn norms_and_swiglu_are_cast_once_without_being_stored() -> Result<()> {
    let layer = Layer::new(&gpu(), USUAL)?;
    let Some(seen) = events(|| layer.pass().map(drop))? else { return Ok(()) };
    let counts = ["cast_norm", "cast_swiglu ", "cast_swiglu_gradients", "swiglu", "flash"];
    assert_eq!(counts.map(|kernel| count(&seen, &format!("launch {kernel}"))), [2, 1, 1, 0, 3]);
    // Seven weights, the output of attention, and the gradients of both blocks and of q, k and v.
    assert_eq!(count(&seen, "launch cast_whole_runs"), 13);
    Ok(())
}

#[test]
fn blocks_that_are_not_all_converted_compose_their_layers() -> Result<()> {
    let case = Case { width: 32, head_dim: 8, dtype: DType::F32, ..USUAL };
    let (cpu, gpu) = on_both(|device| {
        let layer = Layer::new(device, case)?;
        nn::full_precision(|| layer.pass())
    })?;
    assert_all_close(&gpu[..2], &cpu[..2], 1e-4);
    assert_all_close(&gpu[2..], &cpu[2..], 0.01);
    Ok(())
}

/// A Llama with a tied head, and a batch on the host.
fn decoder(device: &Device) -> Result<(Decoder, AnyAdam, [Tensor; 2])> {
    let config = DecoderConfig::from_json(
        r#"{"model_type": "llama", "vocab_size": 48, "hidden_size": 64, "intermediate_size": 32,
            "num_hidden_layers": 2, "num_attention_heads": 1, "tie_word_embeddings": true}"#,
    )?;
    let varmap = VarMap::new();
    let model = Decoder::new(&config, nn::seeded_var_builder(&varmap, 0, DType::BF16, device))?;
    let [ids, targets] =
        [0, 1].map(|first| Tensor::arange(first, first + 18i64, CPU)?.reshape((2, 9)));
    Ok((model, optimizer_at(&varmap, OptLevel::O2, rate(1e-2))?, [ids?, targets?]))
}

#[test]
fn a_decoder_trains_and_generates_as_on_the_cpu() -> Result<()> {
    let (cpu, gpu) = on_both(|device| {
        let (model, mut optimizer, [ids, targets]) = decoder(device)?;
        let before = scalar(&nn::no_grad(|| model.loss(&ids, &targets))?);
        for _ in 0..25 {
            optimizer.backward_step(&model.loss(&ids, &targets)?)?;
        }
        let fall = before - scalar(&nn::no_grad(|| model.loss(&ids, &targets))?);
        Ok((fall / before, model.generate(&[0, 1, 2], &msamp::models::Generation::new(4))?))
    })?;
    assert!(
        cpu.0 > 0.9 && (gpu.0 - cpu.0).abs() < 0.03,
        "the loss fell by {gpu:?}, against {cpu:?}"
    );
    assert_eq!((gpu.1, cpu.1), (vec![3, 4, 5, 6], vec![3, 4, 5, 6]));
    Ok(())
}

#[test]
fn head_norms_output_norms_and_adapters_with_dropout_have_the_cpus_gradients() -> Result<()> {
    // In FP8, the limit is that of `assert_agree`.
    let precisions = [(DType::F32, 1e-3), (DType::BF16, 0.25)];
    let families = ["qwen3", "gemma3_text"].into_iter();
    for (family, (dtype, limit)) in families.flat_map(|family| precisions.map(|own| (family, own)))
    {
        let config = DecoderConfig::from_json(&format!(
            r#"{{"model_type": "{family}", "vocab_size": 48, "hidden_size": 64, "intermediate_size": 32,
                "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1,
                "head_dim": 64, "sliding_window": 4, "tie_word_embeddings": true}}"#
        ))?;
        let (cpu, gpu) = on_both(|device| {
            let varmap = VarMap::new();
            let vb = nn::seeded_var_builder(&varmap, 0, dtype, device);
            let model = Decoder::new(&config, vb)?;
            msamp::Adapters::attach(
                &varmap,
                Lora::new(4, 8.0).dropout(0.25).also_train([
                    "q_norm",
                    "k_norm",
                    "input_layernorm",
                    "embed_tokens",
                ]),
                |_| true,
            )?;
            let up =
                entry(&varmap, "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight");
            up.set(&normal(1, up.dims()).to_dtype(dtype)?.to_device(device)?)?;
            let convert = || optimizer_at(&varmap, OptLevel::O2, rate(1e-2));
            let _optimizer = (dtype == DType::BF16).then(convert).transpose()?;
            let [ids, targets] =
                [0, 1].map(|first| Tensor::arange(first, first + 18i64, CPU)?.unsqueeze(0));
            nn::seed_dropout(1);
            let gradients = model.packed_loss(&ids?, &targets?, &[7, 11])?.backward()?;
            let gradient = |name| {
                let gain = entry(&varmap, &format!("model.layers.0.{name}.weight"));
                Ok(gradients.get(&gain).unwrap().to_device(CPU)?.to_dtype(DType::F32)?)
            };
            let names = ["self_attn.q_norm", "self_attn.k_norm", "input_layernorm"];
            names.into_iter().map(gradient).collect::<Result<Vec<_>>>()
        })?;
        assert_all_close(&gpu, &cpu, limit);
    }
    Ok(())
}

#[test]
fn a_step_uploads_only_pinned_memory_and_launches_nothing_for_a_carrier() -> Result<()> {
    let (model, mut optimizer, [ids, targets]) = decoder(&gpu())?;
    optimizer.backward_step(&model.loss(&ids, &targets)?)?;
    let stepped = events(|| Ok(optimizer.backward_step(&model.loss(&ids, &targets)?)?))?;
    let apart = events(|| Ok(optimizer.step(&msamp::backward(&model.loss(&ids, &targets)?)?)?))?;
    let plain = events(|| Ok(optimizer.step(&model.loss(&ids, &targets)?.backward()?)?))?;
    // A carrier has three F32.
    let carriers = |seen: &[String]| seen.iter().filter(|event| *event == "fill 12").count();
    for seen in [stepped, apart].into_iter().flatten() {
        assert_eq!(
            [count(&seen, "upload pageable"), count(&seen, "wait"), carriers(&seen)],
            [0, 1, 0]
        );
        assert_eq!(count(&seen, "candle badd_f32"), 0);
    }
    // candle's own backward adds each one to zeros.
    assert!(plain.is_none_or(|seen| carriers(&seen) > 0));
    Ok(())
}

#[test]
fn merging_two_passes_of_one_graph_is_still_refused() -> Result<()> {
    let (model, mut optimizer, [ids, targets]) = decoder(&gpu())?;
    let loss = model.loss(&ids, &targets)?;
    let mut grads = msamp::backward(&loss)?;
    grads.extend(msamp::backward(&loss)?)?;
    assert_fails!(optimizer.step_with_report(&grads), Error::AlteredGradients);
    Ok(())
}
