//! How gradients travel in stores, and what the optimizer can do with them.

use crate::support::*;

fn converted() -> Result<(Mlp, VarMap, AnyAdam)> {
    let (model, varmap) = Mlp::seeded(0)?;
    let optimizer = optimizer_at(&varmap, OptLevel::O2, rate(0.01))?;
    Ok((model, varmap, optimizer))
}

fn of_b(optimizer: &AnyAdam, grads: &GradStore) -> Tensor {
    optimizer.gradient("b.weight", grads).unwrap().unwrap()
}

#[test]
fn a_dropped_store_leaves_no_trace_and_two_stores_step_in_turn() -> Result<()> {
    let (model, _varmap, mut optimizer) = converted()?;
    let (first, second) = (model.loss(0)?.backward()?, model.loss(1)?.backward()?);
    let expected = [of_b(&optimizer, &first), of_b(&optimizer, &second)];
    drop(model.loss(2)?.backward()?);
    for (grads, expected) in [first, second].iter().zip(expected) {
        assert_close(&of_b(&optimizer, grads), &expected, 0.0);
        assert!(optimizer.step_with_report(grads)?.missing_gradients.is_empty());
    }
    assert!(optimizer.gradient("b.weight", &GradStore::default())?.is_none());
    Ok(())
}

#[test]
fn a_layer_used_twice_and_merged_stores_both_sum() -> Result<()> {
    let (model, _varmap, optimizer) = converted()?;
    let (mut first, second) = (model.loss(0)?.backward()?, model.loss(1)?.backward()?);
    let sum = (of_b(&optimizer, &first) + of_b(&optimizer, &second))?;
    first.extend(second)?;
    assert_close(&of_b(&optimizer, &first), &sum, 1e-7);
    assert_close(&of_b(&optimizer, &(model.loss(0)? + model.loss(1)?)?.backward()?), &sum, 1e-7);
    Ok(())
}

#[test]
fn two_backward_passes_of_one_graph_step_accumulate_or_merge() -> Result<()> {
    let (model, _varmap, mut optimizer) = converted()?;
    let loss = model.loss(0)?;
    let (mut first, second) = (loss.backward()?, (&loss * 3.0)?.backward()?);
    assert_close(&of_b(&optimizer, &second), &(of_b(&optimizer, &first) * 3.0)?, 0.02);
    let sum = (of_b(&optimizer, &first) + of_b(&optimizer, &second))?;
    optimizer.accumulate(&first)?;
    assert_close(&of_b(&optimizer, &second), &sum, 1e-3);
    optimizer.step(&second)?;
    optimizer.step(&first)?;

    first.extend(second)?;
    assert_close(&of_b(&optimizer, &first), &sum, 1e-6);

    let mut lean = msamp::backward(&loss)?;
    lean.extend(msamp::backward(&loss)?)?;
    assert_fails!(optimizer.step(&lean), Error::AlteredGradients);
    Ok(())
}

#[test]
fn a_store_whose_every_id_was_scaled_is_applied_so_or_refused() -> Result<()> {
    let (model, _varmap, mut optimizer) = converted()?;
    let (mut plain, mut lean) = (model.loss(0)?.backward()?, msamp::backward(&model.loss(0)?)?);
    let expected = (of_b(&optimizer, &plain) * 0.5)?;
    for grads in [&mut plain, &mut lean] {
        for id in grads.get_ids().copied().collect::<Vec<_>>() {
            grads.insert_id(id, (grads.get_id(id).unwrap() * 0.5)?);
        }
    }
    assert_close(&of_b(&optimizer, &plain), &expected, 0.0);
    assert_fails!(optimizer.step(&lean), Error::AlteredGradients);
    Ok(())
}

#[test]
fn a_non_finite_input_or_gradient_skips_the_step_and_changes_nothing() -> Result<()> {
    for (level, bad) in
        PRECISIONS.into_iter().flat_map(|level| [f32::NAN, f32::INFINITY].map(|bad| (level, bad)))
    {
        let varmap = VarMap::new();
        let layer = nn::linear(33, 33, seeded(&varmap, 0))?;
        let mut optimizer = optimizer_at(&varmap, level, rate(0.1))?;
        let fine = Tensor::ones((1, 33), DType::F32, CPU)?;
        for (case, position) in (1..).zip([0, 16, 32, 0, 16, 32]) {
            let mut step = |x: &Tensor, dy: &Tensor| {
                optimizer.step_with_report(&(layer.forward(x)? * dy)?.sum_all()?.backward()?)
            };
            assert!(step(&fine, &fine)?.applied());
            let poisoned = Tensor::from_iter(
                (0..33).map(|index| if index == position { bad } else { 1.0 }),
                CPU,
            )?
            .unsqueeze(0)?;
            let (x, dy) = if case <= 3 { (&poisoned, &fine) } else { (&fine, &poisoned) };
            let before = state_tensors(&optimizer)?;
            let report =
                optimizer.step_with_report(&(layer.forward(x)? * dy)?.sum_all()?.backward()?)?;
            assert!(matches!(report.skipped, Some(SkipReason::NonFiniteGradient { .. })));
            assert_eq!(
                (state_tensors(&optimizer)?, optimizer.applied_steps(), optimizer.skipped_steps()),
                (before, case, case)
            );
        }
    }
    Ok(())
}

#[test]
fn a_long_run_of_skipped_steps_is_an_error() -> Result<()> {
    let (model, _varmap, mut optimizer) = converted()?;
    optimizer.configure(|options| options.max_skipped_steps = 3)?;
    // Finite, but too large to square.
    let exploded = (model.loss(0)? * 1e30)?;
    for loss in [&exploded, &exploded, &model.loss(0)?, &exploded, &exploded] {
        optimizer.backward_step(loss)?;
    }
    assert_fails!(optimizer.backward_step(&exploded), Error::TooManySkippedSteps { count: 3, .. });
    Ok(())
}

#[test]
fn the_caller_can_skip_a_step_and_drop_its_sum() -> Result<()> {
    let (model, _varmap, mut optimizer) = converted()?;
    optimizer.accumulate(&model.loss(0)?.backward()?)?;
    assert_eq!(optimizer.skip_step()?.skipped, Some(SkipReason::Requested));
    assert_eq!(
        (
            optimizer.grad_norm(&GradStore::default())?,
            optimizer.skipped_steps(),
            optimizer.state_bytes()
        ),
        (0.0, 1, 0)
    );
    Ok(())
}

#[test]
fn small_terms_survive_accumulation_beside_a_large_one() -> Result<()> {
    let layer = nn::Linear::new(Var::zeros((1, 2), DType::F32, CPU)?.into_inner(), None);
    let (layer, mut optimizer) = initialize(layer, None, OptLevel::O2)?;
    for x in std::iter::once([448f32, 0.0]).chain([[0.0, 1.0]; 64]) {
        optimizer.accumulate(&layer.forward(&Tensor::new(&[x], CPU)?)?.sum_all()?.backward()?)?;
        assert_eq!(optimizer.state_bytes(), 2 * 2 + 4);
    }
    assert_near(
        &optimizer.gradient("weight", &GradStore::default())?.unwrap(),
        &[448.0, 64.0],
        0.64,
    );
    Ok(())
}

#[test]
fn accumulating_equals_one_step_on_the_summed_loss() -> Result<()> {
    for level in PRECISIONS {
        let run = |accumulate: bool| -> Result<Vec<f64>> {
            let (model, varmap) = Mlp::seeded(0)?;
            let mut optimizer = optimizer_at(
                &varmap,
                level,
                ParamsFusedAdam { lr: 1.0, eps: 1.0, ..Default::default() },
            )?;
            let start = values(&entry(&varmap, "b.weight"));
            if accumulate {
                (0..3)
                    .try_for_each(|batch| optimizer.accumulate(&model.loss(batch)?.backward()?))?;
                optimizer.step_accumulated()?;
            } else {
                optimizer.backward_step(&((model.loss(0)? + model.loss(1)?)? + model.loss(2)?)?)?;
            }
            assert_eq!(optimizer.grad_norm(&GradStore::default())?, 0.0);
            Ok(values(&entry(&varmap, "b.weight"))
                .iter()
                .zip(start)
                .map(|(now, start)| now - start)
                .collect())
        };
        assert!(distance(&run(true)?, &run(false)?) < 5e-3, "{level}");
    }
    Ok(())
}

#[test]
fn clipping_covers_fp8_dense_and_sparse_gradients_together() -> Result<()> {
    for sparse in [false, true] {
        let varmap = map_of(&[
            ("weight", &Tensor::zeros((1, 4), DType::F32, CPU)?),
            ("other", &Tensor::zeros((1, 1), DType::F32, CPU)?),
        ]);
        let (layer, other) =
            (nn::linear_no_bias(4, 1, seeded(&varmap, 0))?, entry(&varmap, "other"));
        let mut optimizer = optimizer_at(
            &varmap,
            OptLevel::O1,
            ParamsFusedAdam { beta1: 0.5, ..Default::default() },
        )?;
        optimizer.configure(|options| options.max_grad_norm = Some(1.0))?;
        let mut grads =
            layer.forward(&Tensor::full(1.5f32, (1, 4), CPU)?)?.sum_all()?.backward()?;
        let four = Tensor::new(&[[4f32]], CPU)?;
        if sparse {
            optimizer.accumulate_rows("other", &Tensor::new(&[0u32], CPU)?, &four)?;
        } else {
            grads.insert(&other, four);
        }
        assert!((optimizer.grad_norm(&grads)? - 5.0).abs() < 1e-5);
        assert!((optimizer.step_with_report(&grads)?.grad_norm - 5.0).abs() < 1e-5);
        // The first moment is half the clipped gradient.
        let state = state_tensors(&optimizer)?;
        assert!(
            distance(&state["first/weight"], &[0.15; 4]) < 1e-5
                && distance(&state["first/other"], &[0.4]) < 1e-5
        );
    }
    Ok(())
}

#[test]
fn a_variable_without_a_gradient_is_listed_or_refused_and_never_touched() -> Result<()> {
    let varmap = VarMap::new();
    let vb = seeded(&varmap, 0);
    let (used, _unused) =
        (nn::linear_no_bias(4, 4, vb.pp("used"))?, nn::linear_no_bias(4, 4, vb.pp("unused"))?);
    let norm = nn::batch_norm(4, 1e-5, vb.pp("norm"))?;
    let mut optimizer = initialize(&varmap, None, OptLevel::O2)?.1;
    let grads =
        norm.forward_train(&used.forward(&normal(0, &[5, 4]))?)?.exp()?.sum_all()?.backward()?;
    let before = snapshot(&varmap);

    optimizer.configure(|options| options.strict = true)?;
    assert_fails!(optimizer.step(&grads), Error::MissingGradients { names } if names == ["unused.weight"]);
    assert_eq!(snapshot(&varmap), before);

    optimizer.configure(|options| options.strict = false)?;
    optimizer.step(&grads)?;
    assert_eq!(optimizer.last_report().unwrap().missing_gradients, ["unused.weight"]);
    let after = snapshot(&varmap);
    assert!(
        after["unused.weight"] == before["unused.weight"]
            && after["used.weight"] != before["used.weight"]
    );
    Ok(())
}

#[test]
fn health_counts_what_each_cast_lost() -> Result<()> {
    let layer = nn::Linear::new(Var::ones((1, 4), DType::F32, CPU)?.into_inner(), None);
    let (layer, mut optimizer) = initialize(layer, None, OptLevel::O2)?;
    let loss = || {
        layer
            .forward(&Tensor::new(&[[-8f32, 1e-9, 0.0, 1.0]], CPU)?)?
            .sum_all()?
            .affine(3.0, 0.0)?
            .backward()
    };
    assert!(optimizer.step_with_report(&loss()?)?.health.is_empty());
    optimizer.configure(|options| options.track_health = true)?;
    let health = optimizer.step_with_report(&loss()?)?.health.remove(0);
    let input = health.input.unwrap();
    assert_eq!(
        (health.name.as_str(), input.maximum, input.flushed, input.saturated),
        ("weight", 8.0, 0.25, 0.25)
    );
    assert_eq!(
        (health.weight.unwrap().flushed, health.output_gradient.unwrap().maximum),
        (0.0, 3.0)
    );
    Ok(())
}

#[test]
fn a_foreign_gradient_is_checked_and_may_alias_its_variable() -> Result<()> {
    let var = Var::ones((2, 2), DType::F32, CPU)?;
    let mut optimizer = Adam::new_lr(vec![var.clone(), var.clone()], 0.1)?;
    assert_fails!(optimizer.step(&store(&[(&var, &normal(0, &[3]))])), Error::Mismatch { .. });
    optimizer.step(&store(&[(&var, &var.detach())]))?;
    assert_near(&var, &[0.9], 1e-6);
    assert_fails!(optimizer.gradient("typo", &GradStore::default()), Error::UnknownVariable { .. });
    Ok(())
}

#[test]
fn merged_stores_give_the_same_bits_in_whatever_order_their_passes_ended() -> Result<()> {
    // With 2 rows the gradients may be deferred, and with 90 they are not.
    for rows in [2, 90] {
        let varmap = VarMap::new();
        let vb = seeded(&varmap, 0);
        let (table, layer) =
            (nn::embedding(5, 64, vb.pp("table"))?, nn::linear_no_bias(64, 64, vb)?);
        let optimizer = optimizer_at(&varmap, OptLevel::O2, rate(0.1))?;
        let merged = |order: [usize; 8]| -> Result<_> {
            let mut stores: Vec<_> = (0..8).map(|_| GradStore::default()).collect();
            for batch in order {
                let ids = Tensor::from_iter((0..rows).map(|row| row % 5u32), CPU)?;
                let y = layer.forward(&table.forward(&ids)?)?;
                stores[batch] = (&y * normal(batch as u64, y.dims()))?.sum_all()?.backward()?;
            }
            let mut all = GradStore::default();
            stores.into_iter().try_for_each(|store| all.extend(store))?;
            let of = |name| values(&optimizer.gradient(name, &all).unwrap().unwrap());
            Ok([of("weight"), of("table.weight")])
        };
        assert!(
            merged([0, 1, 2, 3, 4, 5, 6, 7])? == merged([6, 2, 7, 0, 5, 1, 4, 3])?,
            "{rows} rows"
        );
    }
    Ok(())
}

#[test]
fn a_layer_that_is_applied_many_times_gets_the_sum_of_its_gradients() -> Result<()> {
    let varmap = VarMap::new();
    let layer = nn::linear_no_bias(64, 64, seeded(&varmap, 0))?;
    let optimizer = optimizer_at(&varmap, OptLevel::O2, rate(0.1))?;
    let loss = |batch| layer.forward(&normal(batch, &[2, 64]))?.sqr()?.sum_all();
    let gradient =
        |loss: Tensor| anyhow::Ok(optimizer.gradient("weight", &loss.backward()?)?.unwrap());
    let (mut joint, mut sum) = (loss(0)?, gradient(loss(0)?)?);
    for batch in 1..20 {
        (joint, sum) = ((joint + loss(batch)?)?, (sum + gradient(loss(batch)?)?)?);
    }
    assert_close(&gradient(joint)?, &sum, 1e-6);
    Ok(())
}

/// Pending changes to candle store a variable's first gradient as it is, without adding it to zeros.
#[test]
fn a_store_without_candles_addition_to_zeros_is_accepted_unless_scaled() -> Result<()> {
    let (model, _varmap, optimizer) = converted()?;
    let mut grads = msamp::backward(&model.loss(0)?)?;
    let expected = of_b(&optimizer, &grads);
    let is_carrier = |id: &_| grads.get_id(*id).unwrap().dims() == [1, 1, 1, 1, 1, 1, 1, 3];
    let carriers: Vec<_> = grads.get_ids().copied().filter(is_carrier).collect();
    assert_eq!(carriers.len(), 3);
    for &id in &carriers {
        grads.insert_id(id, grads.get_id(id).unwrap().sorted_nodes()[1].clone());
    }
    assert_close(&of_b(&optimizer, &grads), &expected, 0.0);
    grads.insert_id(carriers[0], (grads.get_id(carriers[0]).unwrap() * 0.5)?);
    assert_fails!(optimizer.grad_norm(&grads), Error::AlteredGradients);
    Ok(())
}
