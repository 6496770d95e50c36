//! What the low-bit formats could lose over a run: each is kept, or reported.

use crate::support::*;
use crate::warnings::assert_warns;

/// The mean distance that the weights of `[rows, 256]` move, from zero, under `gradient(step)`.
fn mean_fall(
    (level, rows): (OptLevel, usize),
    steps: u64,
    change: impl FnOnce(&mut Options),
    gradient: impl Fn(u64) -> Tensor,
) -> Result<f64> {
    let varmap = map_of(&[("w", &Tensor::zeros((rows, 256), DType::F32, CPU)?)]);
    let (w, mut optimizer) = (entry(&varmap, "w"), optimizer_at(&varmap, level, rate(1e-4))?);
    optimizer.configure(change)?;
    (0..steps).try_for_each(|step| optimizer.step(&store(&[(&w, &gradient(step))])))?;
    Ok(-scalar(&w.mean_all()?))
}

#[test]
fn amsgrads_maximum_does_not_creep_on_rounding_noise() -> Result<()> {
    let gradients: Vec<_> =
        (0..20_000).map(|step| normal(step, &[1, 256]) + 0.3).collect::<Result<_, _>>()?;
    let fall = |level, second_moment_8bit| {
        let change =
            |own: &mut Options| (own.amsgrad, own.second_moment_8bit) = (true, second_moment_8bit);
        mean_fall((level, 1), 20_000, change, |step| gradients[step as usize].clone())
    };
    let expected = fall(OptLevel::O0, false)?;
    for second_moment_8bit in [false, true] {
        let share = fall(OptLevel::O2, second_moment_8bit)? / expected;
        assert!((share - 1.0).abs() < 0.02, "{share} with 8 bits at {second_moment_8bit}");
    }
    Ok(())
}

/// A layer of weights at 0.1, whose gradient is 1 and whose updates are far below an F16 step.
struct Creeping {
    layer: nn::Linear,
    varmap: VarMap,
    optimizer: AnyAdam,
}

impl Creeping {
    fn new(weight: &Tensor, level: OptLevel) -> Result<Self> {
        let varmap = map_of(&[("weight", weight)]);
        let layer = nn::Linear::new(entry(&varmap, "weight").into_inner(), None);
        Ok(Self { layer, optimizer: optimizer_at(&varmap, level, rate(1e-6))?, varmap })
    }

    fn train(&mut self, steps: usize) -> Result<()> {
        let weight = self.layer.weight();
        let x = Tensor::ones((1, weight.dim(1)?), weight.dtype(), CPU)?;
        (0..steps).try_for_each(|_| {
            Ok(self.optimizer.backward_step(&self.layer.forward(&x)?.sum_all()?)?)
        })
    }

    fn rebuild_optimizer(&mut self) -> Result<()> {
        self.optimizer = DsAdam::from_varmap(&self.varmap, rate(1e-6))?.into();
        Ok(())
    }

    /// 2,000 steps take each weight 33 F16 steps on average, with a deviation of 6.
    fn assert_all_moved(&self) {
        assert_near(&self.layer.weight(), &[0.098], 1.6e-3);
    }
}

#[test]
fn rounding_noise_does_not_repeat_under_a_rebuilt_optimizer() -> Result<()> {
    for (level, dtype, side) in [
        (OptLevel::O2, DType::F32, 32),
        (OptLevel::O1, DType::F32, 2),
        (OptLevel::O0, DType::F16, 2),
    ] {
        let mut run =
            Creeping::new(&Tensor::full(0.1f32, (side, side), CPU)?.to_dtype(dtype)?, level)?;
        for _ in 0..400 {
            run.train(5)?;
            run.rebuild_optimizer()?;
        }
        run.assert_all_moved();
    }
    Ok(())
}

#[test]
fn rounding_noise_does_not_repeat_in_a_model_rebuilt_from_its_weights() -> Result<()> {
    let mut run = Creeping::new(&Tensor::full(0.1f32, (32, 32), CPU)?, OptLevel::O2)?;
    for _ in 0..400 {
        run = Creeping::new(&run.layer.weight().detach(), OptLevel::O2)?;
        run.train(5)?;
    }
    run.assert_all_moved();
    Ok(())
}

#[test]
fn a_run_that_rebuilds_its_optimizer_resumes_exactly() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (path, start) = (folder.path().join("state"), Tensor::full(0.1f32, (32, 32), CPU)?);
    for steps_before_saving in [0, 2] {
        let (mut run, mut resumed) =
            (Creeping::new(&start, OptLevel::O2)?, Creeping::new(&start, OptLevel::O2)?);
        run.train(5)?;
        run.rebuild_optimizer()?;
        run.train(steps_before_saving)?;
        run.optimizer.save_checkpoint(&path)?;
        resumed.optimizer.load_checkpoint(&path)?;
        for run in [&mut run, &mut resumed] {
            run.rebuild_optimizer()?;
            run.train(5)?;
        }
        assert!(state_bytes(&run.optimizer)? == state_bytes(&resumed.optimizer)?);
    }
    Ok(())
}

/// The counts of each of 30 steps on gradients of 1, but for the first column.
fn floored_counts(
    dtype: DType,
    width: usize,
    second_moment_8bit: bool,
    first_column: fn(u64) -> f32,
) -> Result<Vec<u64>> {
    let varmap = map_of(&[("weight", &Tensor::zeros((4, width), dtype, CPU)?)]);
    let weight = entry(&varmap, "weight");
    // An F32 layer is converted, and takes the step that is tuned for that.
    let layer = (dtype == DType::F32).then(|| nn::Linear::new(weight.as_tensor().clone(), None));
    let mut optimizer = optimizer_at(&varmap, OptLevel::O2, rate(1e-3))?;
    optimizer.configure(|options| options.second_moment_8bit = second_moment_8bit)?;
    let count = |step| {
        let row = Tensor::from_iter(
            (0..width).map(|col| if col == 0 { first_column(step) } else { 1.0 }),
            CPU,
        )?;
        let used = layer.as_ref().map_or(weight.as_tensor().clone(), nn::Linear::weight);
        optimizer.backward_step(&used.broadcast_mul(&row.to_dtype(dtype)?)?.sum_all()?)?;
        Ok(optimizer.last_report().unwrap().limited.iter().map(|own| own.floored).sum())
    };
    (0..30).map(count).collect()
}

#[test]
fn weights_that_the_second_moments_floor_holds_back_are_counted_and_then_freed() -> Result<()> {
    for (dtype, width) in [(DType::F32, 256), (DType::F32, 100), (DType::F64, 256)] {
        let neighbours = 4 * (width as u64 - 1);
        let outlier = floored_counts(dtype, width, false, |_| 1e5)?;
        assert!(outlier[0] == neighbours && outlier[1..] == [0; 29], "{outlier:?}");
        let spike = floored_counts(dtype, width, false, |step| if step == 5 { 1e7 } else { 1.0 })?;
        assert_eq!(spike[..6], [0, 0, 0, 0, 0, neighbours]);
        assert_eq!(floored_counts(dtype, width, true, |_| 1e4)?, [0; 30]);
        assert_eq!(floored_counts(dtype, width, false, |_| 1e4)?, [0; 30]);
        assert_eq!(floored_counts(dtype, width, false, |_| 0.0)?, [0; 30]);
    }
    assert_eq!(floored_counts(DType::F64, 256, true, |_| 1e6)?[0], 4 * 255);
    Ok(())
}

#[test]
fn a_faint_column_is_freed_at_the_tenth_step_and_chance_widens_nothing() -> Result<()> {
    let faint = floored_counts(DType::F64, 256, false, |_| 1e-5)?;
    assert!(faint[..10] == [4; 10] && faint[10..] == [0; 20], "{faint:?}");

    let varmap = map_of(&[("weight", &normal(0, &[1024, 256]))]);
    let (weight, mut optimizer) =
        (entry(&varmap, "weight"), optimizer_at(&varmap, OptLevel::O2, rate(1e-3))?);
    (0..30)
        .try_for_each(|step| optimizer.step(&store(&[(&weight, &normal(step, &[1024, 256]))])))?;
    assert_eq!(optimizer.state_bytes(), 1024 * (3 * 256 + 2 * 4));
    Ok(())
}

#[test]
fn a_weight_at_the_end_of_f16s_range_is_counted_and_the_next_step_refused() -> Result<()> {
    let start = Tensor::from_iter((0..64).map(|at| if at < 3 { -65000f32 } else { 0.0 }), CPU)?;
    let mut run = Creeping::new(&start.reshape((2, 32))?, OptLevel::O2)?;
    run.optimizer.set_learning_rate(200.0);
    for expected in [None, None, Some(3)] {
        run.train(1)?;
        let limited = &run.optimizer.last_report().unwrap().limited;
        assert_eq!(limited.first().map(|own| own.saturated), expected);
    }
    let error = run.train(1).unwrap_err().downcast::<candle_core::Error>()?;
    assert_fails!(Err::<(), _>(error), Error::WeightOverflow { names } if names == ["weight"]);
    Ok(())
}

#[test]
fn weights_too_small_for_f16_are_left_as_they_are_or_refused() -> Result<()> {
    assert_warns(&["cannot hold weight"], || {
        let tiny = (normal(0, &[32, 32]) * 1e-8)?;
        let varmap = map_of(&[("weight", &tiny)]);
        let layer = nn::Linear::new(entry(&varmap, "weight").into_inner(), None);
        let handle = initialize(&varmap, None, OptLevel::O2)?.0;
        assert_eq!(
            handle.report().left,
            [("weight".to_owned(), msamp::LeftReason::TooSmallForF16)]
        );
        assert_close(&layer.weight(), &tiny, 0.0);

        let (_model, varmap) = Mlp::seeded(0)?;
        let handle = initialize(&varmap, None, OptLevel::O2)?.0;
        handle.set([("b.weight", (&tiny * 1e4)?), ("b.weight", tiny.zeros_like()?)])?;
        assert_fails!(handle.set([("b.weight", tiny)]), Error::Mismatch { .. });
        Ok(())
    })
}

#[test]
fn weights_loaded_after_initialize_train_alike_whatever_they_replaced() -> Result<()> {
    let run = |seed: u64| -> Result<Snapshot> {
        let mut run = Creeping::new(&normal(seed, &[32, 32]), OptLevel::O2)?;
        entry(&run.varmap, "weight")
            .set(&Tensor::full(0.1f32, (32, 32), CPU)?.to_dtype(DType::F16)?)?;
        run.train(20)?;
        Ok(snapshot(&run.varmap))
    };
    assert!(run(0)? == run(1)?);
    Ok(())
}
