use super::layer;
use crate::support::*;

fn descend(parameter: &Parameter) -> msamp::Result<Option<Tensor>> {
    let decay = (parameter.weight()? * parameter.weight_decay())?;
    Ok(Some(((parameter.gradient()? + decay)? * -parameter.learning_rate())?))
}

#[test]
fn changes_below_a_16_bit_step_add_up() -> Result<()> {
    for (dtype, change) in [(DType::F16, 2e-5), (DType::BF16, 2e-4)] {
        let varmap = map_of(&[("w", &Tensor::ones((64, 64), dtype, CPU)?)]);
        let (weight, mut optimizer) =
            (entry(&varmap, "w"), optimizer_at(&varmap, OptLevel::O2, rate(change))?);
        assert_eq!(values(&(weight.to_dtype(DType::F32)? + change)?.to_dtype(dtype)?), [1.0; 4096]);
        for _ in 0..200 {
            optimizer.step_with(&store(&[(&weight, &weight.ones_like()?.neg()?)]), descend)?;
        }
        let moved: Vec<_> =
            values(&weight).iter().map(|value| (value - 1.0) / (200.0 * change)).collect();
        let mean = moved.iter().sum::<f64>() / 4096.0;
        // Noise that repeated itself would move a few weights far, and the others not at all.
        assert!(
            (mean - 1.0).abs() < 0.03 && moved.iter().all(|&share| share < 5.0),
            "{mean} in {dtype:?}"
        );
    }
    Ok(())
}

#[test]
fn a_rule_gets_fp8_gradients_clipped_and_its_groups_settings() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let exact = model.loss(0)?.backward()?.get(&entry(&varmap, "b.weight")).unwrap().detach();
    let mut optimizer = optimizer_at(&varmap, OptLevel::O2, rate(0.1))?;
    optimizer
        .configure(|options| (options.max_grad_norm, options.maximize) = (Some(0.01), true))?;
    optimizer.set_group(ParamGroup::matching(layer("b.")).lr_ratio(3.0).weight_decay(0.25))?;
    optimizer.freeze(layer("a."))?;
    let (grads, mut seen) = (msamp::backward(&model.loss(0)?)?, Vec::new());
    let scale = -0.01 / optimizer.grad_norm(&grads)?;
    optimizer.step_with(&grads, |parameter| {
        if parameter.name() == "b.weight" {
            assert_close(&parameter.gradient()?, &(&exact * scale)?, 0.15);
            assert_eq!((parameter.learning_rate(), parameter.weight_decay()), (0.1 * 3.0, 0.25));
        }
        seen.push(parameter.name().to_owned());
        descend(parameter)
    })?;
    assert_eq!(seen, ["b.bias", "b.weight", "c.bias", "c.weight"]);
    Ok(())
}

#[test]
fn it_trains_beside_adam_and_resumes() -> Result<()> {
    let train = |model: &Mlp, optimizer: &mut AnyAdam, steps: std::ops::Range<u64>| -> Result<()> {
        for batch in steps {
            optimizer.step_with(&msamp::backward(&model.loss(batch)?)?, |parameter| {
                if parameter.dims().len() == 2 { descend(parameter) } else { Ok(None) }
            })?;
        }
        Ok(())
    };
    let ((model, varmap), (other, other_map), folder) =
        (Mlp::seeded(0)?, Mlp::seeded(1)?, tempfile::tempdir()?);
    let mut optimizer = optimizer_at(&varmap, OptLevel::O2, rate(0.3))?;
    optimizer.set_group(ParamGroup::no_decay_on_norms_and_biases().lr_ratio(0.001))?;
    let before = scalar(&model.loss(99)?);
    train(&model, &mut optimizer, 0..20)?;
    optimizer.save_checkpoint(folder.path().join("run"))?;
    train(&model, &mut optimizer, 20..40)?;
    assert!(scalar(&model.loss(99)?) < 0.3 * before);
    assert_eq!(optimizer.state_bytes(), 2 * 4 * (32 + 32 + 8));
    let mut resumed = optimizer_at(&other_map, OptLevel::O2, rate(1.0))?;
    resumed.load_checkpoint(folder.path().join("run"))?;
    train(&other, &mut resumed, 20..40)?;
    assert_eq!(snapshot(&other_map), snapshot(&varmap));
    Ok(())
}

#[test]
fn a_bad_change_or_gradient_changes_no_weight() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let mut optimizer = optimizer_at(&varmap, OptLevel::O2, rate(0.1))?;
    let (before, grads) = (snapshot(&varmap), msamp::backward(&model.loss(0)?)?);
    let mut ending_in = |last: Tensor| {
        optimizer.step_with(&grads, |own| {
            if own.name() == "c.weight" { Ok(Some(last.clone())) } else { descend(own) }
        })
    };
    assert_fails!(ending_in(normal(0, &[32, 8])), Error::Mismatch { .. });
    assert_fails!(ending_in((normal(0, &[8, 32]) * f64::INFINITY)?), Error::NotFinite { .. });
    let not_finite = msamp::backward(&(model.loss(0)? * f64::NAN)?)?;
    assert!(!optimizer.step_with(&not_finite, |_| panic!("the rule ran"))?.applied());
    optimizer.configure(|options| options.f32_master = true)?;
    assert_fails!(optimizer.step_with(&grads, descend), Error::ConflictingSettings { .. });
    assert_eq!(snapshot(&varmap), before);
    Ok(())
}

/// As in docs/optimizers.md.
#[test]
fn lion_trains() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let mut optimizer = optimizer_at(&varmap, OptLevel::O2, rate(3e-3))?;
    let (before, mut momenta) =
        (scalar(&model.loss(99)?), std::collections::HashMap::<String, Tensor>::new());
    for batch in 0..60 {
        optimizer.step_with(&msamp::backward(&model.loss(batch)?)?, |parameter| {
            let gradient = parameter.gradient()?;
            let momentum =
                momenta.entry(parameter.name().to_owned()).or_insert(gradient.zeros_like()?);
            let direction = ((&*momentum * 0.9)? + (&gradient * 0.1)?)?.sign()?;
            *momentum = ((&*momentum * 0.99)? + (gradient * 0.01)?)?;
            let decay = (parameter.weight()? * parameter.weight_decay())?;
            Ok(Some(((direction + decay)? * -parameter.learning_rate())?))
        })?;
    }
    assert!(scalar(&model.loss(99)?) < 0.3 * before);
    Ok(())
}
