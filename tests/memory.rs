//! Live heap bytes, by a counting allocator. The tests take turns, because the count is the process's.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use candle_core::{DType, Device, Tensor, Var};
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
    for (level, second_moment_8bit, bytes) in
        [(OptLevel::O1, false, 11.0), (OptLevel::O2, false, 6.0), (OptLevel::O2, true, 5.0)]
    {
        let (_held, live, _) = measure(|| {
            let (model, varmap) = stack(6, 1024)?;
            let mut optimizer =
                initialize(&varmap, nn::AdamW::new_lr(varmap.all_vars(), 1e-3)?, level)?.1;
            optimizer.configure(|options| options.second_moment_8bit = second_moment_8bit)?;
            optimizer.backward_step(&loss(&model, 1024)?)?;
            Ok((loss(&model, 1024)?.backward()?, model, varmap, optimizer))
        })?;
        let each = live / f64::from(6 << 20);
        assert!((bytes..bytes + 0.15).contains(&each), "{each} bytes a weight at {level}");
    }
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
    for kind in ["frozen by the option", "constant", "constant in FP8"] {
        let varmap = VarMap::new();
        let read = || {
            nn::streaming_var_builder(
                &[&path],
                (kind == "frozen by the option").then_some(&varmap),
                DType::F32,
                CPU,
            )
        };
        let (base, live, peak) = measure(|| match kind {
            "constant in FP8" => nn::frozen_as_fp8(|| Ok(layers(8, 512, read()?)))?,
            _ => layers(8, 512, read()?),
        })?;
        assert!(
            kind != "constant in FP8" || (live < 8.1 * LAYER && peak < 13.0 * LAYER),
            "{live} and {peak} bytes"
        );
        let vb = nn::seeded_var_builder(&varmap, 0, DType::F32, CPU);
        let model = base
            .into_iter()
            .enumerate()
            .map(|(index, base)| nn::LoraLinear::new(base, 4, 4.0, vb.pp(index)))
            .collect::<Result<Vec<_>, _>>()?;
        let config = Config::new(OptLevel::O2).freeze(|name| !name.contains("lora"));
        let optimizer = initialize_with(&varmap, None, config)?.1;
        let loss = loss(&model, 512)?;
        let (grads, held, peak) = measure(|| Ok(loss.backward()?))?;
        assert!(
            held < LAYER && peak < 8.0 * LAYER,
            "{kind}: backward holds {held} bytes, and {peak} at its peak"
        );
        assert!(optimizer.gradient("0.lora_B.weight", &grads)?.is_some());
    }
    Ok(())
}

#[test]
fn attention_memory_is_linear_in_the_tokens() -> Result<()> {
    let _turn = alone();
    let peak = |tokens: usize| {
        let qkv = Var::ones((1, 2, tokens, 16), DType::F32, CPU)?;
        measure(|| {
            Ok(ScaledDotProduct::new().causal(true).forward(&qkv, &qkv, &qkv)?.backward()?)
        })
        .map(|measured| measured.2)
    };
    // On one thread, so that the number of scratch spaces does not depend on timing.
    let (short, long) =
        rayon::ThreadPoolBuilder::new().num_threads(1).build()?.install(|| (peak(128), peak(1280)));
    assert!(long? < 11.0 * short?);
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
