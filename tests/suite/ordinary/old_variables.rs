//! Variables from before `initialize`, and optimizers that are not ours after it.

use super::*;

#[test]
fn reading_or_writing_a_replaced_variable_is_an_error() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let [old, bias] = ["b.weight", "b.bias"].map(|name| entry(&varmap, name));
    let (handle, mut optimizer) = initialize(&varmap, None, OptLevel::O2)?;
    let first_copy = old.copy()?;
    for round in 0..5 {
        model.train(&mut optimizer, round..round + 1)?;
        assert!(old.to_vec2::<f32>().is_err() && old.copy()?.to_vec2::<f32>().is_err());
        assert!(old.clamp(-0.01, 0.01).is_err() && (old.as_tensor() * 0.5).is_err());
        assert!(old.sqr().is_err() && old.t()?.contiguous().is_err());
        assert!(old.set(&normal(0, &[32, 32])).is_err() && old.set(&first_copy).is_err());
        assert!(handle.set([("b.weight", old.as_tensor())]).is_err());
        assert_fails!(nn::ops::softmax_last_dim(&old), Error::StaleVariable { .. });
        assert_fails!(model.0[1].forward(&old), Error::StaleVariable { .. });
    }
    assert_eq!(values(&bias), values(&entry(&varmap, "b.bias")));
    Ok(())
}

#[test]
fn a_single_layers_variable_keeps_its_values_until_they_are_out_of_date() -> Result<()> {
    for is_written in [false, true] {
        let old = variable(0, &[4, 4]);
        let (layer, mut optimizer) =
            initialize(nn::Linear::new(old.as_tensor().clone(), None), None, OptLevel::O2)?;
        assert_close(&layer.weight(), &old, 1e-3);
        let loss = layer.forward(&normal(1, &[2, 4]))?.sum_all()?;
        if is_written {
            old.set(&normal(2, &[4, 4]))?;
            assert_fails!(optimizer.backward_step(&loss), Error::StaleVariable { .. });
        } else {
            optimizer.backward_step(&loss)?;
        }
        assert!(old.to_vec2::<f32>().is_err());
    }
    Ok(())
}

#[test]
fn a_variable_that_is_its_own_master_follows() -> Result<()> {
    for (dtype, f32_master) in [(DType::F16, false), (DType::F32, true)] {
        let varmap = VarMap::new();
        let model = Mlp::new(nn::seeded_var_builder(&varmap, 0, dtype, CPU))?;
        let (old, before) = (entry(&varmap, "b.weight"), snapshot(&varmap));
        let config = Config::new(OptLevel::O2).f32_master(f32_master);
        model.train(&mut initialize_with(&varmap, None, config)?.1, 0..3)?;
        assert!(
            values(&old) == snapshot(&varmap)["b.weight"] && values(&old) != before["b.weight"]
        );
    }
    Ok(())
}

#[test]
fn candles_adamw_in_a_second_phase_is_refused_and_undone() -> Result<()> {
    for keeps_first in [true, false] {
        let (model, varmap) = Mlp::seeded(0)?;
        let mut first = start(&varmap, 0.01)?;
        model.train(&mut first, 0..20)?;
        let (_first, trained) = (keeps_first.then_some(first), snapshot(&varmap));
        let mut second = nn::AdamW::new_lr(varmap.all_vars(), 0.01)?;
        let (steps, error) =
            first_error(9, |batch| second.backward_step(&model.loss(batch)?)).unwrap();
        assert!(steps == 1 && matches!(error, Error::ForeignOptimizer { .. }), "{steps}: {error}");
        assert!(error.to_string().contains("msamp::optim"));
        for name in ["a.weight", "b.weight", "c.weight"] {
            assert!(snapshot(&varmap)[name] == trained[name], "{name}");
        }
        // The line that the error names goes on from there.
        let mut third = LbAdamW::from_varmap(&varmap, Default::default())?;
        model.train(&mut third, 0..3)?;
        assert!(third.applied_steps() == 3 && snapshot(&varmap)["b.weight"] != trained["b.weight"]);
    }
    Ok(())
}

#[test]
fn candles_sgd_is_refused_over_f16_masters_and_trains_f32_ones() -> Result<()> {
    for f32_master in [false, true] {
        let (model, varmap) = Mlp::seeded(0)?;
        let _ours =
            initialize_with(&varmap, None, Config::new(OptLevel::O2).f32_master(f32_master))?;
        let (mut sgd, before) = (nn::SGD::new(varmap.all_vars(), 0.2)?, scalar(&model.loss(0)?));
        match first_error(60, |batch| sgd.backward_step(&model.loss(batch)?)) {
            Some((3, Error::ForeignOptimizer { .. })) if !f32_master => {}
            None if f32_master => assert!(scalar(&model.loss(0)?) < 0.3 * before),
            other => panic!("{other:?}"),
        }
    }
    Ok(())
}

#[test]
fn an_average_by_hand_is_right_once_it_is_kept_in_f32() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let (mut optimizer, weight) = (start(&varmap, 0.01)?, entry(&varmap, "b.weight"));
    optimizer.configure(|options| options.average_decay = Some(0.999))?;
    model.train(&mut optimizer, 0..1)?;
    let first = weight.detach().to_dtype(DType::F32)?;
    let mut average = first.clone();
    for batch in 1..200 {
        model.train(&mut optimizer, batch..batch + 1)?;
        average = ((average * 0.999)? + (weight.detach().to_dtype(DType::F32)? * 0.001)?)?;
    }
    let ours = Tensor::new(state_tensors(&optimizer)?["average/b.weight"].clone(), CPU)?;
    let moved = |average: &Tensor| average.to_dtype(DType::F32)?.reshape((32, 32))? - &first;
    assert_close(&moved(&average)?, &moved(&ours)?, 1e-3);
    Ok(())
}

#[test]
fn candles_sgd_is_refused_after_our_optimizer_has_clipped_for_it() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let (mut ours, mut sgd) = (start(&varmap, 0.01)?, nn::SGD::new(varmap.all_vars(), 0.2)?);
    let error = first_error(9, |batch| {
        let mut grads = model.loss(batch)?.backward()?;
        ours.clip_grad_norm(&mut grads, 0.5)?;
        sgd.step(&grads)
    });
    assert!(matches!(error, Some((3, Error::ForeignOptimizer { .. }))), "{error:?}");
    Ok(())
}
