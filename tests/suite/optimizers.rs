use crate::support::*;

fn ones(dims: &[usize], dtype: DType) -> Result<(VarMap, Var)> {
    let varmap = map_of(&[("w", &Tensor::ones(dims, dtype, CPU)?)]);
    let var = entry(&varmap, "w");
    Ok((varmap, var))
}

#[test]
fn decoupled_and_l2_decay_differ_and_l2_reaches_the_moments() -> Result<()> {
    for (level, (adam_w_mode, expected)) in
        PRECISIONS.into_iter().flat_map(|level| [(level, (true, 0.99)), (level, (false, 0.9))])
    {
        let (varmap, w) = ones(&[2, 2], DType::F32)?;
        let mut optimizer = optimizer_at(
            &varmap,
            level,
            ParamsFusedAdam { weight_decay: 0.1, adam_w_mode, ..rate(0.1) },
        )?;
        optimizer.step(&store(&[(&w, &w.zeros_like()?)]))?;
        assert_near(&w, &[expected], 1e-6);
        assert_eq!(state_tensors(&optimizer)?["first/w"].iter().all(|&m| m == 0.0), adam_w_mode);
    }
    Ok(())
}

#[test]
fn each_setting_survives_initialize_and_takes_effect() -> Result<()> {
    type Change = fn(&mut ParamsFusedAdam, &mut Options);
    let changes: [Change; 13] = [
        |_, _| {},
        |params, _| params.lr = 0.02,
        |params, _| params.beta1 = 0.5,
        |params, _| params.beta2 = 0.5,
        |params, _| params.eps = 0.1,
        |params, _| params.weight_decay = 1.0,
        |params, _| (params.weight_decay, params.adam_w_mode) = (1.0, false),
        |params, _| params.bias_correction = false,
        |params, options| (params.beta2, options.amsgrad) = (0.5, true),
        |_, options| options.maximize = true,
        |_, options| options.max_grad_norm = Some(0.01),
        |_, options| options.schedule = Some(Schedule::constant(5)),
        |_, options| options.seed = 1,
    ];
    for level in LEVELS {
        let mut outcomes = Vec::new();
        for change in changes {
            let (model, varmap) = Mlp::seeded(0)?;
            let (mut params, mut options) = (rate(0.01), Options::default());
            change(&mut params, &mut options);
            let mut full = FusedAdam::from_varmap(&varmap, params.clone())?;
            full.configure(|own| *own = options.clone())?;
            let mut optimizer = initialize(&varmap, full, level)?.1;
            assert_eq!((optimizer.params(), optimizer.options()), (&params, &options));
            model.train(&mut optimizer, 0..8)?;
            assert!(!outcomes.contains(&snapshot(&varmap)), "{params:?} {options:?}");
            outcomes.push(snapshot(&varmap));
            optimizer.set_learning_rate(0.0);
            model.train(&mut optimizer, 8..10)?;
            assert_eq!(outcomes.last(), Some(&snapshot(&varmap)));
        }
    }
    Ok(())
}

#[test]
fn candles_hyperparameters_and_global_step_count_are_kept() -> Result<()> {
    let (_model, varmap) = Mlp::seeded(0)?;
    let params = ParamsAdamW { lr: 0.3, beta1: 0.4, beta2: 0.5, eps: 0.6, weight_decay: 0.7 };
    let mut optimizer =
        initialize(&varmap, nn::AdamW::new(varmap.all_vars(), params.clone())?, OptLevel::O2)?.1;
    assert_eq!(format!("{:?}", optimizer.params()), format!("{params:?}"));
    assert!(optimizer.options().global_step);
    optimizer.set_params(ParamsAdamW { lr: 0.2, ..params });
    assert_eq!((optimizer.learning_rate(), optimizer.params().lr), (0.2, 0.2));
    Ok(())
}

#[test]
fn updates_smaller_than_a_16_bit_step_add_up() -> Result<()> {
    for (dtype, tolerance) in [(DType::F16, 4e-4), (DType::BF16, 1.2e-3)] {
        for (level, f32_master) in
            PRECISIONS.into_iter().flat_map(|level| [(level, false), (level, true)])
        {
            let (varmap, w) = ones(&[16, 64], dtype)?;
            let mut optimizer = optimizer_at(&varmap, level, rate(1e-5))?;
            optimizer.configure(|options| options.f32_master = f32_master)?;
            let grads = store(&[(&w, &w.ones_like()?)]);
            (0..1000).try_for_each(|_| optimizer.step(&grads))?;
            assert_near(
                &w.to_dtype(DType::F32)?.mean_all()?,
                &[0.99],
                if f32_master { 2.0 * tolerance } else { tolerance },
            );
            // A master copy needs no noise, so its weights stay within one 16-bit step of each other.
            let spread = scalar(&(w.max_all()? - w.min_all()?)?);
            assert_eq!(spread < if dtype == DType::F16 { 5e-4 } else { 4e-3 }, f32_master);
        }
    }
    Ok(())
}

#[test]
fn a_write_to_the_variable_overrides_its_f32_master() -> Result<()> {
    let (varmap, w) = ones(&[4], DType::BF16)?;
    let mut optimizer = optimizer_at(&varmap, OptLevel::O0, rate(0.25))?;
    optimizer.configure(|options| options.f32_master = true)?;
    let grads = store(&[(&w, &w.ones_like()?)]);
    optimizer.step(&grads)?;
    w.set(&(w.ones_like()? * 8.0)?)?;
    optimizer.step(&grads)?;
    assert_near(&w, &[7.75], 0.0);
    Ok(())
}

#[test]
fn rows_of_very_different_gradients_move_alike() -> Result<()> {
    for (width, second_moment_8bit) in [(256, false), (576, false), (576, true)] {
        let (varmap, w) = ones(&[3, width], DType::F32)?;
        let mut optimizer = optimizer_at(&varmap, OptLevel::O2, rate(1e-3))?;
        optimizer.configure(|options| options.second_moment_8bit = second_moment_8bit)?;
        // The third row mixes both sizes in each block.
        let size = |index: usize| {
            if index < width || (index >= 2 * width && index.is_multiple_of(2)) {
                1f32
            } else {
                1e-6
            }
        };
        let grads =
            store(&[(&w, &Tensor::from_iter((0..3 * width).map(size), CPU)?.reshape((3, width))?)]);
        for _ in 0..50 {
            let before = w.detach().copy()?;
            optimizer.step(&grads)?;
            assert_near(&(w.as_tensor() - before)?, &[0.0], 10e-3);
        }
        assert_near(&w.narrow(0, 0, 2)?, &[0.95], 1e-3);
    }
    Ok(())
}

#[test]
fn an_f16_vector_moves_by_the_rate_whatever_its_gradients_size() -> Result<()> {
    for level in PRECISIONS {
        let (varmap, w) = ones(&[3], DType::F16)?;
        optimizer_at(&varmap, level, rate(0.1))?.step(&store(&[(
            &w,
            &Tensor::new(&[0f32, 1e-4, 300.0], CPU)?.to_dtype(DType::F16)?,
        )]))?;
        assert_near(&w, &[1.0, 0.9, 0.9], 1e-3);
    }
    Ok(())
}

#[test]
fn invalid_settings_are_typed_errors_that_change_nothing() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let bad = [
        rate(-1.0),
        rate(f64::NAN),
        ParamsFusedAdam { beta1: 1.0, ..rate(0.1) },
        ParamsFusedAdam { beta2: -0.1, ..rate(0.1) },
        ParamsFusedAdam { eps: 0.0, ..rate(0.1) },
        ParamsFusedAdam { weight_decay: f64::INFINITY, ..rate(0.1) },
    ];
    let (mut optimizer, before) = (FusedAdam::from_varmap(&varmap, rate(0.1))?, snapshot(&varmap));
    for params in bad {
        assert_fails!(
            FusedAdam::new(varmap.all_vars(), params.clone()),
            Error::InvalidArgument { .. }
        );
        optimizer.set_params(params);
        assert_fails!(optimizer.backward_step(&model.loss(0)?), Error::InvalidArgument { .. });
    }
    let changes: [fn(&mut Options); 4] = [
        |options| options.max_grad_norm = Some(0.0),
        |options| options.max_skipped_steps = 0,
        |options| options.schedule = Some(Schedule::cosine(5, 5)),
        |options| options.schedule = Some(Schedule::linear(1, 5).with_floor(2.0)),
    ];
    for change in changes {
        assert_fails!(optimizer.configure(change), Error::InvalidArgument { .. });
    }
    assert_fails!(
        optimizer.configure(|options| options.second_moment_8bit = true),
        Error::ConflictingSettings { .. }
    );
    assert_eq!((optimizer.options(), snapshot(&varmap)), (&Options::default(), before));
    Ok(())
}

#[test]
fn groups_are_checked_and_kept_through_initialize() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    assert_fails!(
        AdamW::new_lr(varmap.all_vars(), 0.1)?.set_group(ParamGroup::matching(|_| true)),
        Error::UnnamedVariable { .. }
    );
    let mut adamw = AdamW::from_varmap(
        &varmap,
        ParamsAdamW { lr: 0.1, weight_decay: 1.0, ..Default::default() },
    )?;
    adamw.set_group(ParamGroup::no_decay_on_norms_and_biases())?;
    adamw.set_group(ParamGroup::matching(|name| name == "a.weight").lr_ratio(2.0))?;
    let mut optimizer = initialize(&varmap, adamw, OptLevel::O2)?.1;
    let before = snapshot(&varmap);
    optimizer.backward_step(&(model.loss(0)? * Tensor::new(0f32, CPU)?)?)?;
    for (name, factor) in [("a.weight", 0.8), ("b.weight", 0.9), ("b.bias", 1.0)] {
        assert!(
            distance(
                &snapshot(&varmap)[name],
                &before[name].iter().map(|x| x * factor).collect::<Vec<_>>()
            ) < 1e-3,
            "{name}"
        );
    }
    Ok(())
}

#[test]
fn every_combination_of_options_follows_full_precision() -> Result<()> {
    for combination in 0..128u32 {
        let on = |bit: u32| combination >> bit & 1 == 1;
        let run = |level: OptLevel, second_moment_8bit: bool| -> Result<Vec<f64>> {
            let start = normal(0, &[6, 40]).to_dtype(DType::F16)?;
            let varmap = map_of(&[(
                "w",
                &start.to_dtype(if level == OptLevel::O0 { DType::F32 } else { DType::F16 })?,
            )]);
            let params = ParamsFusedAdam {
                weight_decay: 0.3,
                beta2: 0.9,
                adam_w_mode: on(0),
                bias_correction: on(1),
                ..rate(0.1)
            };
            let mut optimizer = optimizer_at(&varmap, level, params)?;
            optimizer.configure(|o| {
                (o.amsgrad, o.maximize, o.lazy_mode, o.global_step, o.f32_master) =
                    (on(2), on(3), on(4), on(5), on(6));
                o.second_moment_8bit = second_moment_8bit;
            })?;
            for step in 0u32..6 {
                if step != 1 {
                    optimizer.accumulate_rows(
                        "w",
                        &Tensor::new(&[step % 6, 2, 5], CPU)?,
                        &normal(step.into(), &[3, 40]),
                    )?;
                }
                optimizer.step_accumulated()?;
            }
            Ok(values(&entry(&varmap, "w"))
                .iter()
                .zip(values(&start))
                .map(|(now, start)| now - start)
                .collect())
        };
        let expected = run(OptLevel::O0, false)?;
        for (level, second_moment_8bit, tolerance) in
            [(OptLevel::O1, false, 0.01), (OptLevel::O2, false, 0.06), (OptLevel::O2, true, 0.07)]
        {
            assert!(
                distance(&run(level, second_moment_8bit)?, &expected) < tolerance,
                "{combination:07b} at {level}"
            );
        }
    }
    Ok(())
}

#[test]
fn sparse_rows_sum_and_equal_the_dense_result_unless_lazy() -> Result<()> {
    for level in PRECISIONS {
        let (rows, given) = (Tensor::new(&[4u32, 1, 4], CPU)?, normal(1, &[3, 300]));
        let run = |sparse: bool, lazy: bool| -> Result<_> {
            let varmap = map_of(&[("w", &normal(0, &[6, 300]))]);
            let w = entry(&varmap, "w");
            let mut optimizer =
                optimizer_at(&varmap, level, ParamsFusedAdam { weight_decay: 0.1, ..rate(0.1) })?;
            optimizer.configure(|options| options.lazy_mode = lazy)?;
            optimizer.step(&store(&[(&w, &normal(2, &[6, 300]))]))?;
            let before = state_tensors(&optimizer)?;
            if sparse {
                optimizer.accumulate_rows("w", &rows, &given)?;
                optimizer.step_accumulated()?;
            } else {
                optimizer.step(&store(&[(&w, &w.zeros_like()?.index_add(&rows, &given, 0)?)]))?;
            }
            Ok((before, state_tensors(&optimizer)?))
        };
        let ((before, dense), (_, lazy)) = (run(false, false)?, run(true, true)?);
        assert_eq!(run(true, false)?.1, dense);
        for (key, found) in lazy {
            for (row, found) in found.chunks(found.len() / 6).enumerate() {
                let source = if row == 1 || row == 4 { &dense } else { &before };
                assert_eq!(
                    found,
                    &source[&key][row * found.len()..][..found.len()],
                    "{key}, row {row}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn a_bad_sparse_gradient_is_refused() -> Result<()> {
    let (varmap, _) = ones(&[3, 2], DType::F32)?;
    let mut optimizer = optimizer_at(&varmap, OptLevel::O2, rate(0.1))?;
    let mut add = |(row, dims): (i64, [usize; 2])| {
        failure(optimizer.accumulate_rows(
            "w",
            &Tensor::new(&[row], CPU).unwrap(),
            &normal(0, &dims),
        ))
    };
    assert_eq!([(3, [1, 2]), (-1, [1, 2])].map(&mut add), ["IndexOutOfRange"; 2]);
    assert_eq!([(0, [1, 3]), (0, [2, 2])].map(&mut add), ["InvalidArgument"; 2]);
    assert_eq!(optimizer.state_bytes(), 0);
    Ok(())
}
