use crate::support::*;

#[test]
fn a_small_model_converges_like_its_f32_twin() -> Result<()> {
    let noise = |batch: u64| normal(batch + 5000, &[24, 8]) * 0.3;
    let final_loss = |level: OptLevel, steps: u64| -> Result<f64> {
        let (model, varmap) = Mlp::seeded(0)?;
        let mut optimizer = optimizer_at(&varmap, level, rate(0.01))?;
        optimizer.configure(|options| options.schedule = Some(Schedule::cosine(10, 400)))?;
        let loss = |batch: u64| {
            let x = normal(batch, &[24, 16]);
            nn::loss::mse(&model.forward(&x)?, &(x.narrow(1, 0, 8)?.tanh()? + noise(batch)?)?)
        };
        (0..steps).try_for_each(|batch| optimizer.backward_step(&loss(batch)?))?;
        (1000..1040).map(|batch| Ok(scalar(&loss(batch)?) / 40.0)).sum()
    };
    let twin = final_loss(OptLevel::O0, 400)?;
    assert!(final_loss(OptLevel::O0, 100)? > 1.05 * twin, "a shorter run must fail the comparison");
    for level in LEVELS {
        assert!(final_loss(level, 400)? < 1.03 * twin, "{level}");
    }
    Ok(())
}

#[test]
fn training_gives_the_same_bits_on_any_number_of_threads() -> Result<()> {
    let run = |threads: usize| {
        rayon::ThreadPoolBuilder::new().num_threads(threads).build()?.install(|| {
            let varmap = VarMap::new();
            let (layer, norm) = (
                nn::linear(300, 400, seeded(&varmap, 0))?,
                nn::rms_norm(400, 1e-5, seeded(&varmap, 0).pp("norm"))?,
            );
            let mut optimizer = optimizer_at(&varmap, OptLevel::O2, rate(0.01))?;
            optimizer.configure(|options| options.max_grad_norm = Some(0.1))?;
            for step in 0..3 {
                let logits = norm.forward(&layer.forward(&normal(step, &[200, 300]))?)?;
                optimizer.backward_step(&nn::loss::cross_entropy(
                    &logits,
                    &Tensor::arange(0u32, 200, CPU)?,
                )?)?;
            }
            state_tensors(&optimizer)
        })
    };
    assert!(run(1)? == run(4)?);
    Ok(())
}

#[test]
fn evaluation_mode_does_not_leak_into_other_rayon_tasks() -> Result<()> {
    use rayon::prelude::*;
    let varmap = VarMap::new();
    let (layer, x) = (nn::linear(200, 300, seeded(&varmap, 0))?, normal(0, &[100, 200]));
    let _optimizer = optimizer_at(&varmap, OptLevel::O2, rate(0.01))?;
    let task =
        |_| nn::no_grad(|| layer.forward(&x)).and_then(|_| layer.forward(&x)).unwrap().track_op();
    let pool = rayon::ThreadPoolBuilder::new().num_threads(6).build()?;
    assert!(pool.install(|| (0..300).into_par_iter().with_max_len(1).all(task)));
    Ok(())
}
