//! Loops that read, scale, add or replace the entries of a `GradStore`.

use msamp::Adapters;
use msamp::models::Lora;

use super::*;

/// The gradients of `Mlp::seeded(0)` in candle's own layers, summed over `batches`.
fn candles_gradient(batches: std::ops::Range<u64>) -> Result<Vec<f64>> {
    let varmap = VarMap::new();
    let [a, b, c] = [("a", 16, 32), ("b", 32, 32), ("c", 32, 8)].map(|(name, inputs, outputs)| {
        candle_nn::linear(inputs, outputs, seeded(&varmap, 0).pp(name)).unwrap()
    });
    let mut loss = Tensor::new(0f32, CPU)?;
    for x in batches.map(|batch| normal(batch, &[24, 16])) {
        let y = x.apply(&a)?.tanh()?.apply(&b)?.tanh()?.apply(&c)?;
        loss = (loss + candle_nn::loss::mse(&y, &x.narrow(1, 0, 8)?.tanh()?)?)?;
    }
    let grads = loss.backward()?;
    Ok(sorted_vars(&varmap).iter().flat_map(|var| values(grads.get(var).unwrap())).collect())
}

fn length(vector: &[f64]) -> f64 {
    vector.iter().map(|value| value * value).sum::<f64>().sqrt()
}

/// A converted model, once with its variables as they were listed before `initialize`, and once after.
fn for_both_lists(test: impl Fn(&Mlp, &[Var], &mut LbAdamW) -> Result<()>) -> Result<()> {
    for is_listed_first in [true, false] {
        let (model, varmap) = Mlp::seeded(0)?;
        let first = sorted_vars(&varmap);
        let mut optimizer = start(&varmap, 0.01)?;
        test(&model, &if is_listed_first { first } else { sorted_vars(&varmap) }, &mut optimizer)?;
    }
    Ok(())
}

#[test]
fn a_clipping_loop_sees_the_true_norm_and_the_step_is_clipped() -> Result<()> {
    let expected = candles_gradient(0..1)?;
    for_both_lists(|model, vars, optimizer| {
        let mut grads = model.loss(0)?.backward()?;
        let norm = norm_by_hand(vars, &grads)?;
        assert!((norm / length(&expected) - 1.0).abs() < 0.05, "{norm}, not {}", length(&expected));
        assert!((norm / optimizer.grad_norm(&grads)? - 1.0).abs() < 1e-3);
        scale_by_hand(vars, &mut grads, 0.1 / norm)?;
        assert!(distance(&applied(optimizer, &grads)?, &times(&expected, 0.1 / norm)) < 0.1);
        assert!((optimizer.step_with_report(&grads)?.grad_norm - 0.1).abs() < 1e-4);
        Ok(())
    })
}

#[test]
fn a_list_from_before_initialize_has_f32_entries() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let vars = varmap.all_vars();
    let optimizer = start(&varmap, 0.01)?;
    let (grads, mut sum) = ((model.loss(0)? * 1e-9)?.backward()?, 0.0);
    for var in &vars {
        sum += grads.get(var).unwrap().sqr()?.sum_all()?.to_scalar::<f32>()?;
    }
    assert!((f64::from(sum).sqrt() / optimizer.grad_norm(&grads)? - 1.0).abs() < 1e-5);
    Ok(())
}

#[test]
fn accumulating_by_hand_applies_the_sum() -> Result<()> {
    let expected = candles_gradient(0..4)?;
    for_both_lists(|model, vars, optimizer| {
        for (mut total, rest) in [(model.loss(0)?.backward()?, 1..4), (GradStore::default(), 0..4)]
        {
            for batch in rest {
                add_by_hand(vars, &mut total, &model.loss(batch)?.backward()?)?;
            }
            assert!(distance(&applied(optimizer, &total)?, &expected) < 0.08);
        }
        Ok(())
    })
}

#[test]
fn a_removed_masked_or_zeroed_entry_is_what_the_step_applies() -> Result<()> {
    for_both_lists(|model, vars, optimizer| {
        let (mut grads, [_, a, _, b, _, c]) = (model.loss(0)?.backward()?, vars) else { panic!() };
        let before = optimizer.gradient("b.weight", &grads)?.unwrap();
        let mask = Tensor::ones((32, 32), DType::F32, CPU)?
            .slice_assign(&[5..6, 7..8], &Tensor::zeros((1, 1), DType::F32, CPU)?)?;
        grads.remove(a);
        grads.insert(b, (grads.get(b).unwrap().to_dtype(DType::F32)? * &mask)?);
        grads.get(c).unwrap().zero_set()?;
        let masked = optimizer.gradient("b.weight", &grads)?.unwrap();
        assert_close(&masked, &(before * mask)?, 1e-3);
        assert_eq!(values(&masked)[5 * 32 + 7], 0.0);
        assert_near(&optimizer.gradient("c.weight", &grads)?.unwrap(), &[0.0], 0.0);
        assert_eq!(optimizer.step_with_report(&grads)?.missing_gradients, ["a.weight"]);
        Ok(())
    })
}

#[test]
fn a_store_that_is_only_read_steps_as_backward_step_does() -> Result<()> {
    let run = |is_plain: bool, scale: f64| -> Result<Snapshot> {
        let (model, varmap) = Mlp::seeded(0)?;
        let mut optimizer = start(&varmap, 0.01)?;
        for batch in 0..12 {
            let loss = ((model.loss(batch)? + model.loss(batch + 50)?)? * scale)?;
            if is_plain {
                let grads = loss.backward()?;
                norm_by_hand(&varmap.all_vars(), &grads)?;
                optimizer.step(&grads)?;
            } else {
                optimizer.backward_step(&loss)?;
            }
        }
        Ok(snapshot(&varmap))
    };
    // F16 holds the gradients under the first scale only.
    for scale in [1.0, 1e-8, 1e8] {
        assert!(run(true, scale)? == run(false, scale)?, "{scale}");
    }
    Ok(())
}

#[test]
fn scaling_keeps_the_digits_that_an_f16_entry_lacks() -> Result<()> {
    for_both_lists(|model, vars, optimizer| {
        let mut grads = (model.loss(0)? * 1e-4)?.backward()?;
        let before = applied(optimizer, &grads)?;
        scale_by_hand(vars, &mut grads, 0.25)?;
        assert!(distance(&applied(optimizer, &grads)?, &times(&before, 0.25)) < 3e-3);
        Ok(())
    })
}

#[test]
fn a_gradient_that_f16_keeps_losing_is_refused() -> Result<()> {
    for (scale, is_penalty) in [(3e-6, false), (1e-9, false), (2e-7, true)] {
        let (model, varmap) = Mlp::seeded(0)?;
        let (mut optimizer, vars) = (start(&varmap, 1e-4)?, sorted_vars(&varmap));
        let error = first_error(20, |batch| {
            if is_penalty {
                let penalty = vars[3].to_dtype(DType::F32)?.sqr()?.sum_all()?;
                return optimizer
                    .backward_step(&((model.loss(batch)? * 1e-9)? + (penalty * scale)?)?);
            }
            let mut total = (model.loss(batch)? * scale)?.backward()?;
            add_by_hand(&vars, &mut total, &(model.loss(batch + 50)? * scale)?.backward()?)?;
            optimizer.step(&total)
        });
        assert!(matches!(error, Some((9, Error::GradientUnderflow { .. }))), "{scale}: {error:?}");
    }
    Ok(())
}

#[test]
fn a_penalty_over_the_varmap_adds_to_the_gradient_under_each_backward() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let (optimizer, weight) = (start(&varmap, 0.01)?, entry(&varmap, "b.weight"));
    let alone = optimizer.gradient("b.weight", &model.loss(0)?.backward()?)?.unwrap();
    let expected = (alone + (weight.to_dtype(DType::F32)? * 0.2)?)?;
    let loss = (model.loss(0)? + (weight.to_dtype(DType::F32)?.sqr()?.sum_all()? * 0.1)?)?;
    for grads in [loss.backward()?, msamp::backward(&loss)?] {
        assert_close(&optimizer.gradient("b.weight", &grads)?.unwrap(), &expected, 1e-3);
    }
    Ok(())
}

#[test]
fn tables_heads_blocks_adapters_and_recomputed_layers_show_their_gradients() -> Result<()> {
    for (has_adapters, is_recomputed) in [(false, false), (false, true), (true, false)] {
        let (model, varmap) = crate::decoder::trainable("llama")?;
        let model = model.with_recompute(is_recomputed);
        let _adapters = has_adapters
            .then(|| Adapters::attach(&varmap, Lora::new(4, 8.0), |_| true))
            .transpose()?;
        let mut optimizer = initialize(&varmap, None, OptLevel::O2)?.1;
        let loss = || crate::decoder::text_loss(&model);
        optimizer.backward_step(&loss()?)?;
        let (mut grads, vars) = (loss()?.backward()?, varmap.all_vars());
        let (norm, before) = (norm_by_hand(&vars, &grads)?, applied(&optimizer, &grads)?);
        assert!((norm / optimizer.grad_norm(&msamp::backward(&loss()?)?)? - 1.0).abs() < 1e-3);
        scale_by_hand(&vars, &mut grads, 0.5)?;
        assert!(distance(&applied(&optimizer, &grads)?, &times(&before, 0.5)) < 1e-3);
    }
    Ok(())
}

#[test]
fn a_lazy_table_stays_lazy_under_a_sum_by_hand() -> Result<()> {
    let varmap = VarMap::new();
    let table = nn::embedding(5, 4, seeded(&varmap, 0))?;
    let mut optimizer = AdamW::from_varmap(&varmap, Default::default())?;
    optimizer.configure(|options| options.lazy_mode = true)?;
    let grads = |row: u32| table.forward(&Tensor::new(&[row], CPU)?)?.sum_all()?.backward();
    let (mut total, before) = (grads(1)?, values(table.embeddings()));
    add_by_hand(&varmap.all_vars(), &mut total, &grads(3)?)?;
    optimizer.step(&total)?;
    let after = values(table.embeddings());
    let has_moved: Vec<_> = before.chunks(4).zip(after.chunks(4)).map(|(a, b)| a != b).collect();
    assert_eq!(has_moved, [false, true, false, true, false]);
    Ok(())
}

#[test]
fn a_layers_weight_is_a_key_between_backward_and_the_step() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let (mut optimizer, layer) = (start(&varmap, 0.01)?, &model.0[1]);
    for batch in 0..3 {
        let mut grads = model.loss(batch)?.backward()?;
        let (weight, expected) = (layer.weight(), optimizer.gradient("b.weight", &grads)?.unwrap());
        let before = values(&entry(&varmap, "b.weight"));
        assert_close(grads.get(&weight).unwrap(), &expected, 0.0);
        grads.insert(&layer.weight(), (&expected * 0.5)?);
        assert_close(&optimizer.gradient("b.weight", &grads)?.unwrap(), &(expected * 0.5)?, 1e-6);
        optimizer.step(&grads)?;
        assert!(values(&weight) == before && values(&layer.weight()) != before);
    }
    let grads = model.loss(0)?.backward()?;
    Var::from_tensor(&layer.weight())?.set(&normal(0, &[32, 32]))?;
    assert_fails!(optimizer.step(&grads), Error::StaleVariable { .. });
    Ok(())
}

#[test]
fn after_the_lean_backward_a_hand_loop_fails_and_a_merge_sums() -> Result<()> {
    for_both_lists(|model, vars, optimizer| {
        let lean = |batch| msamp::backward(&model.loss(batch)?);
        assert!(norm_by_hand(vars, &lean(0)?).is_err());
        let (mut scaled, mut added, mut merged) = (lean(0)?, lean(0)?, lean(0)?);
        scale_by_hand(vars, &mut scaled, 0.5)?;
        add_by_hand(vars, &mut added, &lean(1)?)?;
        assert_fails!(optimizer.step(&scaled), Error::AlteredGradients);
        assert_fails!(optimizer.step(&added), Error::AlteredGradients);
        assert_eq!(optimizer.applied_steps(), 0);

        merged.extend(lean(1)?)?;
        assert!(distance(&applied(optimizer, &merged)?, &candles_gradient(0..2)?) < 0.08);
        merged.remove(&vars[1]);
        assert_eq!(optimizer.step_with_report(&merged)?.missing_gradients, ["a.weight"]);
        Ok(())
    })
}

#[test]
fn a_loss_that_uses_a_weights_gradient_is_refused() -> Result<()> {
    for_both_lists(|model, vars, _| {
        let grads = model.loss(0)?.backward()?;
        let penalty = grads.get(&vars[3]).unwrap().to_dtype(DType::F32)?.sqr()?.sum_all()?;
        assert_fails!(penalty.backward(), Error::NoBackward { .. });
        Ok(())
    })
}

#[test]
fn a_sum_by_hand_has_each_penalty_on_a_layers_weight_or_is_refused() -> Result<()> {
    for is_penalty_first in [false, true] {
        let (model, varmap) = Mlp::seeded(0)?;
        let (optimizer, vars) = (start(&varmap, 0.01)?, sorted_vars(&varmap));
        let penalty = || model.0[1].weight().sqr()?.sum_all();
        let loss = |batch| match is_penalty_first {
            true => penalty()? + model.loss(batch)?,
            false => model.loss(batch)? + penalty()?,
        };
        let whole = ((loss(0)? + loss(1)?)? + loss(2)?)?;
        let expected = applied(&optimizer, &msamp::backward(&whole)?)?;
        let mut total = loss(0)?.backward()?;
        (1..3).try_for_each(|batch| add_by_hand(&vars, &mut total, &loss(batch)?.backward()?))?;
        if is_penalty_first {
            assert_fails!(optimizer.grad_norm(&total), Error::Mismatch { name, .. } if name == "b.weight");
        } else {
            assert!(distance(&applied(&optimizer, &total)?, &expected) < 1e-2);
        }
    }
    Ok(())
}

#[test]
fn a_gradient_above_f16s_range_is_clipped_or_refused() -> Result<()> {
    let expected = candles_gradient(0..1)?;
    let (model, varmap) = Mlp::seeded(0)?;
    let (mut optimizer, vars) = (start(&varmap, 0.01)?, sorted_vars(&varmap));
    let huge = || (model.loss(0)? * 1e8)?.backward();
    let mut grads = huge()?;
    let factor = 1.0 / norm_by_hand(&vars, &grads)?;
    scale_by_hand(&vars, &mut grads, factor)?;
    assert_fails!(optimizer.step(&grads), Error::GradientOverflow { .. });

    let mut grads = huge()?;
    optimizer.clip_grad_norm(&mut grads, 1.0)?;
    assert!((norm_by_hand(&vars, &grads)? - 1.0).abs() < 1e-3);
    assert!(
        distance(&applied(&optimizer, &grads)?, &times(&expected, 1.0 / length(&expected))) < 0.1
    );
    optimizer.step(&grads)?;
    assert_eq!(optimizer.applied_steps(), 1);
    Ok(())
}
