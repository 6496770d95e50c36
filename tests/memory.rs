//! Live heap bytes, by a counting allocator. The tests take turns, because the count is the process's.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use candle_core::{DType, Device, Tensor, Var};
use msamp::models::{Decoder, DecoderConfig, Training};
use msamp::nn::attention::ScaledDotProduct;
use msamp::nn::{self, Module, Optimizer, VarMap};
use msamp::optim::{AdamW, AnyAdam};
use msamp::{Config, OptLevel, initialize, initialize_with};
use peak_alloc::PeakAlloc;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const CPU: &Device = &Device::Cpu;

fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    // Starts the threads, and whatever else is set up once.
    let (model, varmap) = stack(1, 512).unwrap();
    initialize(&varmap, None, OptLevel::O2)
        .unwrap()
        .1
        .backward_step(&loss(&model, 512).unwrap())
        .unwrap();
    turn
}

/// The result of `work`, the bytes that it left allocated, and its peak.
fn measure<R>(work: impl FnOnce() -> Result<R>) -> Result<(R, f64, f64)> {
    let before = HEAP.current_usage() as f64;
    HEAP.reset_peak_usage();
    let result = work()?;
    Ok((result, HEAP.current_usage() as f64 - before, HEAP.peak_usage() as f64 - before))
}

/// So that the number of scratch spaces depends neither on timing nor on the machine.
fn measure_on_one_thread<R: Send>(
    work: impl FnOnce() -> Result<R> + Send,
) -> Result<(R, f64, f64)> {
    rayon::ThreadPoolBuilder::new().num_threads(1).build()?.install(|| measure(work))
}

fn layers(count: usize, width: usize, vb: nn::VarBuilder) -> Result<Vec<nn::Linear>> {
    Ok((0..count)
        .map(|index| nn::linear_no_bias(width, width, vb.pp(index)))
        .collect::<Result<_, _>>()?)
}

fn stack(count: usize, width: usize) -> Result<(Vec<nn::Linear>, VarMap)> {
    let varmap = VarMap::new();
    Ok((layers(count, width, nn::seeded_var_builder(&varmap, 0, DType::F32, CPU))?, varmap))
}

fn loss(model: &[impl Module], width: usize) -> candle_core::Result<Tensor> {
    model
        .iter()
        .try_fold(Tensor::ones((4, width), DType::F32, CPU)?, |x, layer| layer.forward(&x)?.tanh())?
        .sqr()?
        .mean_all()
}

#[test]
fn a_weight_costs_what_its_level_promises() -> Result<()> {
    let _turn = alone();
    for (level, second_moment_8bit, is_plain, bytes) in [
        (OptLevel::O1, false, false, 11.0),
        (OptLevel::O2, false, false, 6.0),
        (OptLevel::O2, true, false, 5.0),
        (OptLevel::O2, false, true, 14.0),
    ] {
        let (_held, live, _) = measure(|| {
            let (model, varmap) = stack(6, 1024)?;
            let mut optimizer =
                initialize(&varmap, nn::AdamW::new_lr(varmap.all_vars(), 1e-3)?, level)?.1;
            optimizer.configure(|options| options.second_moment_8bit = second_moment_8bit)?;
            optimizer.backward_step(&loss(&model, 1024)?)?;
            let loss = loss(&model, 1024)?;
            let grads = if is_plain { loss.backward()? } else { msamp::backward(&loss)? };
            Ok((grads, model, varmap, optimizer))
        })?;
        let each = live / f64::from(6 << 20);
        assert!((bytes..bytes + 0.15).contains(&each), "{each} bytes a weight at {level}");
    }
    Ok(())
}

#[test]
fn each_lean_option_takes_its_bytes_off_the_peak_from_loading_on() -> Result<()> {
    let _turn = alone();
    // An ordinary step's peak has the graph's FP8 copies too.
    for (beta1, in_backward, bytes) in [(0.9, false, 5.0), (0.0, false, 4.0), (0.0, true, 2.0)] {
        let ((), _, peak) = measure_on_one_thread(|| {
            let (model, varmap) = nn::weights_in_f16(|| stack(48, 512))?;
            let adamw =
                AdamW::from_varmap(&varmap, nn::ParamsAdamW { beta1, ..Default::default() })?;
            let config = Config::new(OptLevel::O2).factored(true).step_in_backward(in_backward);
            let mut optimizer = initialize_with(&varmap, adamw, config)?.1;
            (0..2).try_for_each(|_| optimizer.backward_step(&loss(&model, 512)?))?;
            assert_eq!(optimizer.applied_steps(), 2);
            Ok(())
        })?;
        let each = peak / f64::from(48 << 18);
        assert!((bytes..bytes + 0.35).contains(&each), "{each} bytes a weight, and not {bytes}");
    }
    Ok(())
}

#[test]
fn the_estimate_is_near_a_decoders_peak() -> Result<()> {
    let _turn = alone();
    let config = DecoderConfig::from_json(
        r#"{"model_type": "llama", "vocab_size": 4096, "hidden_size": 256, "intermediate_size": 768,
            "num_hidden_layers": 12, "num_attention_heads": 4, "tie_word_embeddings": true}"#,
    )?;
    let ids = Tensor::arange(0u32, 33, CPU)?.unsqueeze(0)?;
    for (level, is_lean, recompute) in [
        (OptLevel::O0, false, false),
        (OptLevel::O2, false, false),
        (OptLevel::O2, true, false),
        (OptLevel::O2, true, true),
    ] {
        let mut training = Training::new(level, 32);
        (training.options.factored, training.options.step_in_backward) = (is_lean, is_lean);
        (training.weights_in_f16, training.recompute) = (is_lean, recompute);
        let train = || {
            let varmap = VarMap::new();
            let build =
                || Decoder::new(&config, nn::seeded_var_builder(&varmap, 0, DType::F32, CPU));
            let model = if is_lean { nn::weights_in_f16(build) } else { build() }?
                .with_recompute(recompute);
            let adamw = AdamW::from_varmap(&varmap, Default::default())?;
            let mut optimizer: AnyAdam = match level {
                OptLevel::O0 => adamw.into(),
                _ => initialize(&varmap, adamw, level)?.1.into(),
            };
            optimizer.configure(|options| *options = training.options.clone())?;
            (0..2).try_for_each(|_| {
                Ok(optimizer
                    .backward_step(&model.loss(&ids.narrow(1, 0, 32)?, &ids.narrow(1, 1, 32)?)?)?)
            })
        };
        // On a rayon worker, each dense gradient keeps a graph.
        let (.., peak) =
            if level == OptLevel::O0 { measure(train) } else { measure_on_one_thread(train) }?;
        let ratio = config.training_bytes(&training)? as f64 / peak;
        assert!((0.85..1.15).contains(&ratio), "{ratio} for {training:?}");
    }
    Ok(())
}

#[test]
fn a_narrow_heads_gradient_is_never_whole_in_f32() -> Result<()> {
    let _turn = alone();
    // Too many rows for one chunk, whose logits take 64 MiB at most.
    let (rows, classes, width) = (330, 1 << 16, 64);
    let run = |is_narrow: bool| -> Result<(Tensor, f64)> {
        let varmap = VarMap::new();
        let build =
            || nn::embedding(classes, width, nn::VarBuilder::from_varmap(&varmap, DType::F32, CPU));
        let table = if is_narrow { nn::weights_in_f16(build) } else { build() }?;
        let head = nn::Linear::new(table.embeddings().clone(), None);
        let config = Config::new(OptLevel::O2).allow_no_layers(true);
        let (handle, optimizer) = initialize_with(&varmap, None, config)?;
        let hidden = (Tensor::arange(0f32, (rows * width) as f32, CPU)?.sin()? / 8.0)?
            .reshape((rows, width))?;
        handle.set([("weight", &Tensor::zeros((classes, width), DType::F32, CPU)?)])?;
        let targets = Tensor::arange(0u32, rows as u32, CPU)?;
        let (grads, _, peak) = measure_on_one_thread(|| {
            Ok(msamp::backward(&nn::loss::linear_cross_entropy(&head, &hidden, &targets, None)?)?)
        })?;
        Ok((optimizer.gradient("weight", &grads)?.unwrap(), peak))
    };
    let ((narrow, narrow_peak), (wide, wide_peak)) = (run(true)?, run(false)?);
    assert!(
        narrow_peak < wide_peak - (classes * width) as f64,
        "{narrow_peak} against {wide_peak}"
    );
    let size = |x: Tensor| x.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
    assert!(size((narrow - &wide)?)? < 0.02 * size(wide)?);
    Ok(())
}

#[test]
fn live_bytes_stay_flat_over_steps_forwards_and_backwards() -> Result<()> {
    let _turn = alone();
    let (model, varmap) = stack(3, 64)?;
    let mut optimizer = initialize(&varmap, None, OptLevel::O2)?.1;
    let mut round = |kind: usize, count: usize| {
        (0..count).try_for_each(|_| match (kind, loss(&model, 64)?) {
            (0, loss) => Ok(optimizer.backward_step(&loss)?),
            (1, _) => Ok(()),
            (2, loss) => Ok(loss.backward().map(drop)?),
            (_, loss) => Ok(optimizer.accumulate(&loss.backward()?)?),
        })
    };
    for kind in 0..4 {
        round(kind, 50)?;
        let ((), growth, _) = measure(|| round(kind, 500))?;
        assert!(growth < 16_000.0, "loop {kind} grew by {growth} bytes");
    }
    Ok(())
}

#[test]
fn frozen_layers_cost_no_gradient_and_stream_in_at_one_byte_a_weight() -> Result<()> {
    let _turn = alone();
    const LAYER: f64 = 512.0 * 512.0;
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("base");
    stack(8, 512)?.1.save(&path)?;
    for kind in ["variable", "constant", "constant in FP8", "constant in Q4_K"] {
        let varmap = VarMap::new();
        let mut files = msamp::Pretrained::open(&[&path], &varmap)?;
        if kind == "constant in Q4_K" {
            files = files.hold_as(|_, _| msamp::WeightFormat::Q4K);
        }
        let read = || match kind {
            "variable" => files.variables(DType::F32, CPU),
            _ => files.constants(DType::F32, CPU),
        };
        let (model, live, peak) = measure(|| match kind {
            "constant in FP8" => nn::frozen_as_fp8(|| Ok(layers(8, 512, read())))?,
            _ => layers(8, 512, read()),
        })?;
        assert!(
            kind != "constant in FP8" || (live < 8.1 * LAYER && peak < 13.0 * LAYER),
            "{live} and {peak} bytes"
        );
        assert!(kind != "constant in Q4_K" || live < 4.8 * LAYER, "{live} bytes");
        msamp::Adapters::attach(&varmap, msamp::models::Lora::new(4, 4.0), |_| true)?;
        let optimizer = initialize(&varmap, None, OptLevel::O2)?.1;
        let loss = loss(&model, 512)?;
        let (grads, held, peak) = measure(|| Ok(msamp::backward(&loss)?))?;
        assert!(
            held < LAYER && peak < 8.0 * LAYER,
            "{kind}: backward holds {held} bytes, and {peak} at its peak"
        );
        assert!(optimizer.gradient("base_model.model.0.lora_B.weight", &grads)?.is_some());
    }
    Ok(())
}

#[test]
fn attention_memory_is_linear_in_the_tokens() -> Result<()> {
    let _turn = alone();
    let peak = |tokens: usize| {
        let qkv = Var::ones((1, 2, tokens, 16), DType::F32, CPU)?;
        measure_on_one_thread(|| {
            Ok(ScaledDotProduct::new().causal(true).forward(&qkv, &qkv, &qkv)?.backward()?)
        })
        .map(|measured| measured.2)
    };
    assert!(peak(1280)? < 11.0 * peak(128)?);
    Ok(())
}

#[test]
fn evaluation_and_recomputation_keep_no_activations() -> Result<()> {
    let _turn = alone();
    let (model, varmap) = stack(10, 128)?;
    let _optimizer = initialize(&varmap, None, OptLevel::O2)?;
    let x = Tensor::ones((512, 128), DType::F32, CPU)?;
    let forward =
        move |x: &Tensor| model.iter().try_fold(x.clone(), |x, layer| layer.forward(&x)?.tanh());
    let one_output = 4.0 * x.elem_count() as f64;
    assert!(measure(|| Ok(forward(&x)?))?.1 > 20.0 * one_output);
    assert!(measure(|| Ok(nn::no_grad(|| forward(&x))?))?.1 < 1.1 * one_output);
    assert!(measure(|| Ok(nn::recompute(&x, forward.clone())?))?.1 < 1.1 * one_output);
    Ok(())
}

#[test]
fn the_fused_head_never_holds_all_the_logits() -> Result<()> {
    let _turn = alone();
    let (rows, classes) = (2048, 32_768);
    let head = nn::Linear::new(Var::zeros((classes, 4), DType::F32, CPU)?.into_inner(), None);
    let (hidden, targets) =
        (Var::ones((rows, 4), DType::F32, CPU)?, Tensor::zeros(rows, DType::U32, CPU)?);
    let (_, _, peak) =
        measure(
            || Ok(nn::loss::linear_cross_entropy(&head, &hidden, &targets, None)?.backward()?),
        )?;
    assert!(peak < 0.35 * (4 * rows * classes) as f64, "{peak} bytes");
    Ok(())
}

#[test]
fn saving_and_loading_need_no_second_copy_of_the_model() -> Result<()> {
    let _turn = alone();
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("state");
    let trained = |level| -> Result<_> {
        let (model, varmap) = stack(24, 512)?;
        let (handle, mut optimizer) = initialize(&varmap, None, level)?;
        optimizer.backward_step(&loss(&model, 512)?)?;
        Ok((handle, optimizer))
    };
    let (saver, mut loader) = (trained(OptLevel::O1)?, trained(OptLevel::O2)?);
    let peaks = [
        measure(|| Ok(saver.0.save_checkpoint(&saver.1, &path)?))?.2,
        measure(|| Ok(loader.0.load_checkpoint(&mut loader.1, &path)?))?.2,
        measure(|| Ok(saver.0.export(&path)?))?.2,
        measure(|| Ok(loader.0.load(&path)?))?.2,
    ];
    assert!(
        peaks.iter().all(|&peak| peak < 0.35 * saver.0.report().weight_bytes as f64),
        "{peaks:?}"
    );
    Ok(())
}

#[test]
fn a_layer_that_is_applied_many_times_needs_no_more_than_in_f32() -> Result<()> {
    let _turn = alone();
    let peak = |fp8: bool| {
        measure(|| {
            let (model, varmap) = stack(1, 1024)?;
            let adamw = AdamW::from_varmap(&varmap, Default::default())?;
            let mut optimizer: AnyAdam =
                if fp8 { initialize(&varmap, adamw, OptLevel::O2)?.1.into() } else { adamw.into() };
            for _ in 0..2 {
                optimizer.backward_step(&loss(&vec![model[0].clone(); 64], 1024)?)?;
            }
            Ok(())
        })
    };
    let (fp8, f32) = (peak(true)?.2, peak(false)?.2);
    println!("{fp8} bytes against {f32}");
    assert!(fp8 <= f32, "{fp8} bytes against {f32}");
    Ok(())
}

#[test]
fn log_probs_and_the_divergence_never_hold_all_the_logits() -> Result<()> {
    const CLASSES: usize = 1 << 16;
    const ROWS: usize = 1024;
    let _turn = alone();
    for is_adapted in [false, true] {
        let varmap = VarMap::new();
        let head = nn::linear_no_bias(
            8,
            CLASSES,
            nn::seeded_var_builder(&varmap, 0, DType::F32, CPU).pp("head"),
        )?;
        let lora = msamp::models::Lora::new(2, 4.0);
        let _adapters =
            is_adapted.then(|| msamp::Adapters::attach(&varmap, lora, |_| true)).transpose()?;
        let (states, targets) =
            (Var::ones((ROWS, 8), DType::F32, CPU)?, Tensor::zeros(ROWS, DType::U32, CPU)?);
        let own = (&head, states.as_tensor());
        let (_, _, of_log_probs) = measure(|| {
            Ok(nn::loss::linear_log_probs(&head, &states, &targets, None)?.sum_all()?.backward()?)
        })?;
        let (_, _, of_divergence) = measure(|| {
            Ok(nn::loss::linear_kl_divergence(own, own, None, Default::default())?.backward()?)
        })?;
        let shares = [of_log_probs, of_divergence].map(|peak| peak / (4 * ROWS * CLASSES) as f64);
        assert!(shares.iter().all(|&share| share < 0.9), "{shares:?}");
    }
    Ok(())
}
