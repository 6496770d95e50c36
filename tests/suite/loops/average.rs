use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::support::*;

#[test]
fn it_moves_at_a_decay_that_f16_would_lose() -> Result<()> {
    let varmap = VarMap::new();
    let layer = nn::linear_no_bias(300, 250, seeded(&varmap, 0))?;
    let mut optimizer = optimizer_at(&varmap, OptLevel::O2, rate(1e-4))?;
    optimizer.configure(|options| options.average_decay = Some(0.999))?;
    let (mut first, mut expected) = (Vec::new(), Vec::<f64>::new());
    for step in 0..20 {
        optimizer.backward_step(&layer.forward(&normal(1, &[4, 300]))?.sum_all()?)?;
        let now = values(&entry(&varmap, "weight"));
        if step == 0 {
            (first, expected) = (now.clone(), now.clone());
        }
        expected
            .iter_mut()
            .zip(now)
            .for_each(|(average, now)| *average += 0.001 * (now - *average));
    }
    let moved =
        |end: &[f64]| end.iter().zip(&first).map(|(end, first)| end - first).collect::<Vec<_>>();
    assert!(
        distance(&moved(&state_tensors(&optimizer)?["average/weight"]), &moved(&expected)) < 0.01
    );
    Ok(())
}

#[test]
fn swapping_it_in_leaves_no_trace_even_after_a_panic() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let mut optimizer = optimizer_at(&varmap, OptLevel::O2, rate(0.02))?;
    optimizer.configure(|options| options.average_decay = Some(0.9))?;
    assert_fails!(optimizer.with_average(|| ()), Error::NoAverage);
    model.train(&mut optimizer, 0..5)?;
    let (before, loss) = (state_bytes(&optimizer)?, scalar(&model.loss(0)?));
    assert!((scalar(&optimizer.with_average(|| model.loss(0))??) / loss - 1.0).abs() > 0.01);
    assert!(
        catch_unwind(AssertUnwindSafe(|| optimizer.with_average(|| panic!("in the evaluation"))))
            .is_err()
    );
    assert!(state_bytes(&optimizer)? == before);
    assert_eq!(scalar(&model.loss(0)?), loss);
    Ok(())
}

#[test]
fn it_follows_applied_steps_and_its_option() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let mut optimizer = optimizer_at(&varmap, OptLevel::O2, rate(0.02))?;
    for decay in [1.0, -0.1, f64::NAN] {
        assert_fails!(
            optimizer.configure(|options| options.average_decay = Some(decay)),
            Error::InvalidArgument { .. }
        );
    }
    model.train(&mut optimizer, 0..1)?;
    let (folder, plain_bytes) = (tempfile::tempdir()?, optimizer.state_bytes());
    optimizer.save_checkpoint(folder.path().join("plain"))?;
    optimizer.configure(|options| {
        (options.average_decay, options.step_in_backward) = (Some(0.5), true)
    })?;
    model.train(&mut optimizer, 1..3)?;
    let count: usize = varmap.all_vars().iter().map(|var| var.elem_count()).sum();
    assert_eq!(optimizer.state_bytes(), plain_bytes + 4 * count);
    let before = state_tensors(&optimizer)?;
    optimizer.backward_step(&(model.loss(0)? * f64::NAN)?)?;
    assert_eq!(state_tensors(&optimizer)?, before);

    optimizer.load_checkpoint(folder.path().join("plain"))?;
    assert_eq!(
        (optimizer.options().average_decay, optimizer.state_bytes()),
        (Some(0.5), plain_bytes)
    );
    model.train(&mut optimizer, 1..2)?;
    optimizer.configure(|options| options.average_decay = None)?;
    assert_eq!(optimizer.state_bytes(), plain_bytes);
    Ok(())
}
