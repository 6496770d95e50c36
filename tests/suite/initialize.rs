use msamp::LeftReason;

use crate::support::*;

fn layer() -> Result<(candle_nn::Linear, Vec<Var>)> {
    let (weight, bias) = (Var::ones((4, 4), DType::F32, CPU)?, Var::zeros(4, DType::F32, CPU)?);
    Ok((
        candle_nn::Linear::new(weight.as_tensor().clone(), Some(bias.as_tensor().clone())),
        vec![weight, bias],
    ))
}

fn mapped() -> Result<(nn::Linear, VarMap)> {
    let varmap = map_of(&[
        ("weight", &Tensor::ones((4, 4), DType::F32, CPU)?),
        ("bias", &Tensor::zeros(4, DType::F32, CPU)?),
    ]);
    Ok((nn::linear(4, 4, seeded(&varmap, 0))?, varmap))
}

/// The gradient of every weight is 1.
fn step(layer: &impl Module, optimizer: &mut impl Optimizer) -> Result<()> {
    Ok(optimizer
        .backward_step(&layer.forward(&Tensor::ones((1, 4), DType::F32, CPU)?)?.sum_all()?)?)
}

#[test]
fn fast_accumulation_is_refused_where_it_would_do_nothing() -> Result<()> {
    let (_layer, varmap) = mapped()?;
    let fast = || Config::new(OptLevel::O2).fast_accumulation(true);
    let refusals = [
        (fast(), "needs a GPU"),
        (fast().exact_gemm(true), "exact_gemm"),
        (fast().recipe(Recipe::Int8), "int8"),
    ];
    for (config, cause) in refusals {
        assert_fails!(
            initialize_with(&varmap, None, config),
            error @ Error::ConflictingSettings { .. } if error.to_string().contains(cause)
        );
    }
    assert_eq!(entry(&varmap, "weight").dtype(), DType::F32);
    Ok(())
}

macro_rules! mapping {
    ($($test:ident: $build:expr => $low_bit:ty;)+) => {$(
        #[test]
        fn $test() -> Result<()> {
            for level in LEVELS {
                let (plain, vars) = layer()?;
                let (layer, mut optimizer): (nn::Fp8Linear, $low_bit) = initialize(plain, $build(vars)?, level)?;
                step(&layer, &mut optimizer)?;
                assert_near(&layer.weight(), &[0.9], 1e-3);
                assert_near(layer.bias().unwrap(), &[-0.1], 1e-6);
                assert_eq!((optimizer.level(), layer.master().dtype()), (level, DType::F16));
                // The weight's moments and their scales, then the bias's.
                assert_eq!(optimizer.state_bytes(), if level == OptLevel::O1 { 16 * 8 } else { 16 * 3 + 4 * 8 } + 4 * 8);

                let (layer, varmap) = mapped()?;
                let (model, mut optimizer): (Fp8Model, $low_bit) = initialize(&varmap, $build(varmap.all_vars())?, level)?;
                step(&layer, &mut optimizer)?;
                assert_near(&entry(&varmap, "weight"), &[0.9], 1e-3);
                assert_eq!(model.report().converted, ["weight"]);
                assert_eq!(model.report().optimizer_bytes, optimizer.state_bytes());
            }
            Ok(())
        }
    )+};
}

fn undecayed() -> ParamsAdamW {
    ParamsAdamW { lr: 0.1, weight_decay: 0.0, ..Default::default() }
}

mapping! {
    adam_becomes_lb_adam: |vars| Adam::new_lr(vars, 0.1) => LbAdam;
    adamw_becomes_lb_adamw: |vars| AdamW::new(vars, undecayed()) => LbAdamW;
    candles_adamw_becomes_lb_adamw: |vars| nn::AdamW::new(vars, undecayed()) => LbAdamW;
    fused_adam_becomes_ds_adam: |vars| FusedAdam::new_lr(vars, 0.1) => DsAdam;
}

#[test]
fn none_becomes_the_default_lb_adamw_over_everything() -> Result<()> {
    for level in LEVELS {
        let (_layer, varmap) = mapped()?;
        let both: [LbAdamW; 2] =
            [initialize(layer()?.0, None, level)?.1, initialize(&varmap, None, level)?.1];
        for optimizer in both {
            assert_eq!(
                format!("{:?}", optimizer.params()),
                format!("{:?}", ParamsAdamW::default())
            );
            assert_eq!(optimizer.variable_names().collect::<Vec<_>>(), ["bias", "weight"]);
        }
    }
    Ok(())
}

#[test]
fn o0_and_sgd_are_refused_and_leave_the_model_as_it_was() -> Result<()> {
    let (_layer, varmap) = mapped()?;
    assert_fails!(initialize(&varmap, None, OptLevel::O0), Error::UnsupportedOptLevel { .. });
    assert_fails!(initialize(layer()?.0, None, OptLevel::O0), Error::UnsupportedOptLevel { .. });
    for level in LEVELS {
        assert_fails!(
            initialize(&varmap, nn::SGD::new(varmap.all_vars(), 0.1)?, level),
            Error::UnsupportedOptimizer { .. }
        );
        let (plain, vars) = layer()?;
        assert_fails!(
            initialize(plain, nn::SGD::new(vars, 0.1)?, level),
            Error::UnsupportedOptimizer { .. }
        );
    }
    let eight_bit = Config::new(OptLevel::O1).second_moment_8bit(true);
    assert_fails!(initialize_with(&varmap, None, eight_bit), Error::ConflictingSettings { .. });
    assert_eq!(entry(&varmap, "weight").dtype(), DType::F32);
    assert_eq!(initialize(&varmap, None, OptLevel::O1)?.0.report().converted, ["weight"]);
    assert_fails!(initialize(&varmap, None, OptLevel::O1), Error::AlreadyInitialized { .. });
    Ok(())
}

#[test]
fn levels_parse_and_display() {
    assert_eq!(
        ("o2".parse::<OptLevel>().unwrap(), OptLevel::default().to_string()),
        (OptLevel::O2, "O1".to_owned())
    );
    assert_fails!("O3".parse::<OptLevel>(), Error::InvalidArgument { .. });
}

#[test]
fn handles_can_cross_threads() {
    fn shareable<T: Send + Sync + std::fmt::Debug>(_: &T) -> bool {
        true
    }
    let (model, varmap) = Mlp::seeded(0).unwrap();
    let (handle, mut optimizer) = initialize(&varmap, None, OptLevel::O2).unwrap();
    assert!(shareable(&handle) && shareable(&optimizer) && shareable(&Error::NoLinearLayers));
    drop(handle);
    let before = snapshot(&varmap);
    std::thread::spawn(move || model.train(&mut optimizer, 0..1)).join().unwrap().unwrap();
    assert_ne!(snapshot(&varmap), before);
}

#[test]
fn a_model_on_candles_own_layers_is_told_what_to_change() -> Result<()> {
    let varmap = VarMap::new();
    let _theirs = candle_nn::linear(4, 4, seeded(&varmap, 0).pp("theirs"))?;
    let message = initialize(&varmap, None, OptLevel::O2).unwrap_err().to_string();
    assert!(
        ["use msamp::nn as candle_nn", "msamp vendor", "allow_no_layers"]
            .iter()
            .all(|hint| message.contains(hint))
    );
    let _ours = nn::linear(4, 4, seeded(&varmap, 0).pp("ours"))?;
    assert!(
        initialize(&varmap, None, OptLevel::O2)?.0.report().warnings[0].contains("theirs.weight")
    );
    Ok(())
}

#[test]
fn excluded_layers_equal_f32() -> Result<()> {
    let ((model, varmap), (twin, _)) = (Mlp::seeded(0)?, Mlp::seeded(0)?);
    let config = Config::new(OptLevel::O2).exclude(|name| !name.starts_with("b."));
    let (handle, _optimizer) = initialize_with(&varmap, None, config)?;
    let report = handle.report();
    assert_eq!(
        report.left,
        ["a.weight", "c.weight"].map(|name| (name.to_owned(), LeftReason::Excluded))
    );
    assert!(report.warnings.is_empty());
    for (index, width) in [16, 32, 32].into_iter().enumerate() {
        let x = normal(1, &[5, width]);
        assert_eq!(
            values(&model.0[index].forward(&x)?) == values(&twin.0[index].forward(&x)?),
            index != 1
        );
    }
    Ok(())
}

#[test]
fn a_layer_outside_the_optimizer_never_changes_and_those_before_it_learn() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let owned =
        ["a.weight", "a.bias", "c.weight", "c.bias"].map(|name| entry(&varmap, name)).to_vec();
    let adamw = nn::AdamW::new(owned, ParamsAdamW { weight_decay: 0.1, ..Default::default() })?;
    let (handle, mut optimizer) = initialize(&varmap, adamw, OptLevel::O2)?;
    let before = snapshot(&varmap);
    model.train(&mut optimizer, 0..3)?;
    snapshot(&varmap)
        .iter()
        .for_each(|(name, now)| assert_eq!(*now == before[name], name.starts_with("b."), "{name}"));
    assert_eq!(handle.report().left, [("b.weight".to_owned(), LeftReason::NotInOptimizer)]);
    assert!(state_tensors(&optimizer)?.keys().all(|key| !key.contains("/b.")));
    Ok(())
}

#[test]
fn frozen_variables_keep_their_values_and_get_no_gradient() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let before = snapshot(&varmap);
    let (handle, mut optimizer) = initialize_with(
        &varmap,
        None,
        Config::new(OptLevel::O2).freeze(|name| name.starts_with("b.")),
    )?;
    let grads = model.loss(0)?.backward()?;
    assert!(grads.get(&entry(&varmap, "b.weight")).is_none());
    assert!(optimizer.step_with_report(&grads)?.missing_gradients.is_empty());
    snapshot(&varmap)
        .iter()
        .for_each(|(name, now)| assert_eq!(*now == before[name], name.starts_with("b."), "{name}"));
    assert_eq!(handle.report().frozen, ["b.bias", "b.weight"]);
    Ok(())
}

#[test]
fn two_networks_in_one_varmap_both_train() -> Result<()> {
    let varmap = VarMap::new();
    let [first, second] =
        [Mlp::new(seeded(&varmap, 0).pp("first"))?, Mlp::new(seeded(&varmap, 0).pp("second"))?];
    let adamw = |prefix: &str| {
        let names = snapshot(&varmap).into_keys().filter(|name| name.starts_with(prefix));
        nn::AdamW::new_lr(names.map(|name| entry(&varmap, &name)).collect(), 0.01)
    };
    let all_move = |step: &mut dyn FnMut(&GradStore) -> candle_core::Result<()>| {
        let before = snapshot(&varmap);
        step(&(first.loss(0)? + second.loss(1)?)?.backward()?)?;
        snapshot(&varmap).iter().for_each(|(name, now)| assert_ne!(*now, before[name], "{name}"));
        anyhow::Ok(())
    };
    let (mut low_bit, mut plain) =
        (initialize(&varmap, adamw("first")?, OptLevel::O2)?.1, adamw("second")?);
    all_move(&mut |grads| low_bit.step(grads).and(plain.step(grads)))?;
    let mut other = initialize(&varmap, adamw("second")?, OptLevel::O1)?.1;
    all_move(&mut |grads| low_bit.step(grads).and(other.step(grads)))
}

#[test]
fn candles_adamw_is_refused_when_it_hides_something() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let free = Var::ones(3, DType::F32, CPU)?;
    let vars = [varmap.all_vars(), vec![free.clone()]].concat();
    let before = snapshot(&varmap);
    assert_fails!(
        initialize(&varmap, nn::AdamW::new_lr(vars.clone(), 0.1)?, OptLevel::O2),
        Error::ForeignVariables { count: 1 }
    );
    assert_eq!(snapshot(&varmap), before, "finding the optimizer's variables must write nothing");

    let mut stepped = nn::AdamW::new_lr(varmap.all_vars(), 0.1)?;
    model.train(&mut stepped, 0..2)?;
    assert_fails!(
        initialize(&varmap, stepped, OptLevel::O2),
        Error::OptimizerAlreadyStepped { steps: 2 }
    );

    let mut ours = initialize(&varmap, Adam::new_lr(vars, 0.1)?, OptLevel::O2)?.1;
    ours.backward_step(&(model.loss(0)? + free.sum_all()?)?)?;
    assert_near(&free, &[0.9], 1e-6);
    Ok(())
}

#[test]
fn our_optimizers_keep_their_moments_through_initialize() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let mut adamw = AdamW::from_varmap(&varmap, Default::default())?;
    model.train(&mut adamw, 0..3)?;
    let before = state_tensors(&adamw)?;
    let optimizer = initialize(&varmap, adamw, OptLevel::O1)?.1;
    assert_eq!(
        (&state_tensors(&optimizer)?["second/a.weight"], optimizer.applied_steps()),
        (&before["second/a.weight"], 3)
    );
    Ok(())
}

#[test]
fn a_low_bit_optimizer_built_directly_finds_the_converted_layers() -> Result<()> {
    let (layer, varmap) = mapped()?;
    let old_vars = varmap.all_vars();
    drop(initialize(&varmap, None, OptLevel::O2)?);
    for (vars, expected) in [(varmap.all_vars(), 0.9), (old_vars, 0.8)] {
        step(&layer, &mut LbAdam::new_lr(vars, 0.1)?)?;
        assert_near(&layer.weight(), &[expected], 2e-3);
    }
    Ok(())
}

#[test]
fn a_use_of_the_replaced_tensor_fails_with_its_name() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let (old, mut earlier) =
        (model.0[1].weight(), AdamW::from_varmap(&varmap, Default::default())?);
    let penalty = old.sum_all()?;
    let mut optimizer = initialize(&varmap, None, OptLevel::O2)?.1;
    assert_fails!(optimizer.backward_step(&(model.loss(0)? + penalty)?), Error::StaleVariable { name } if name == "b.weight");
    assert_fails!(earlier.backward_step(&model.loss(0)?), Error::StaleVariable { .. });
    Ok(())
}

#[test]
fn a_weight_too_large_for_f16_is_left_and_reported() -> Result<()> {
    let (_model, varmap) = Mlp::seeded(0)?;
    entry(&varmap, "b.weight").set(&Tensor::full(7e4f32, (32, 32), CPU)?)?;
    let handle = initialize(&varmap, None, OptLevel::O2)?.0;
    assert_eq!(handle.report().left, [("b.weight".to_owned(), LeftReason::TooLargeForF16)]);
    assert_near(&entry(&varmap, "b.weight"), &[7e4], 0.0);
    Ok(())
}

#[test]
fn a_target_network_tracks_under_an_f32_master() -> Result<()> {
    let run = |low_bit: bool| -> Result<Vec<f64>> {
        let varmap = VarMap::new();
        let online = Mlp::new(seeded(&varmap, 0).pp("online"))?;
        let (mut adamw, pairs) =
            (AdamW::from_varmap(&varmap, Default::default())?, snapshot(&varmap));
        let _target = Mlp::new(seeded(&varmap, 0).pp("target"))?;
        adamw.set_learning_rate(3e-3);
        let mut optimizer: AnyAdam = match low_bit {
            true => initialize_with(&varmap, adamw, Config::new(OptLevel::O2).f32_master(true))?
                .1
                .into(),
            false => adamw.into(),
        };
        let start = values(&entry(&varmap, "target.b.weight"));
        for batch in 0..60 {
            online.train(&mut optimizer, batch..batch + 1)?;
            for name in pairs.keys() {
                let (from, to) =
                    (entry(&varmap, name), entry(&varmap, &name.replace("online", "target")));
                to.set(&((from.as_tensor() * 0.005)? + (to.as_tensor() * 0.995)?)?)?;
            }
        }
        Ok(values(&entry(&varmap, "target.b.weight"))
            .iter()
            .zip(start)
            .map(|(now, start)| now - start)
            .collect())
    };
    assert!(distance(&run(true)?, &run(false)?) < 0.02);
    Ok(())
}

#[test]
fn a_filter_matches_a_variable_under_any_of_its_names() -> Result<()> {
    let (_model, varmap) = Mlp::seeded(0)?;
    let shared = entry(&varmap, "b.weight");
    varmap.data().lock().unwrap().insert("z.alias".to_owned(), shared);
    let config = Config::new(OptLevel::O2).freeze(|name| name == "z.alias");
    assert_eq!(initialize_with(&varmap, None, config)?.0.report().frozen, ["b.weight"]);
    Ok(())
}

#[test]
fn layers_that_were_initialized_apart_can_share_an_optimizer() -> Result<()> {
    let layers = (0..3)
        .map(|_| Ok(initialize(layer()?.0, None, OptLevel::O2)?.0))
        .collect::<Result<Vec<_>>>()?;
    let mut optimizer =
        LbAdam::new_lr(layers.iter().map(|layer| layer.master().clone()).collect(), 0.1)?;
    for (layer, name) in layers.iter().zip(["x", "y", "z"]) {
        optimizer.name_variable(layer.master(), name)?;
        step(layer, &mut optimizer)?;
        assert_near(&layer.weight(), &[0.9], 1e-3);
    }
    assert_eq!(optimizer.variable_names().collect::<Vec<_>>(), ["x", "y", "z"]);
    Ok(())
}

#[test]
fn the_report_gives_the_share_in_fp8_and_the_way_to_reload_and_passes_over_bare_tables()
-> Result<()> {
    let varmap = VarMap::new();
    let vb = seeded(&varmap, 0);
    let _layer = nn::linear_no_bias(11, 4, vb.pp("layer"))?;
    nn::embedding(4, 4, vb.pp("embed_positions"))?;
    vb.get((10, 4), "pos_table")?;
    let report = initialize(&varmap, None, OptLevel::O2)?.0.report().clone();
    assert_eq!((report.fp8_values, report.model_values, &report.warnings[..]), (44, 100, &[][..]));
    let text = report.to_string();
    for part in ["44% of the model's values", "`Fp8Model::load`", "`export_gathered`"] {
        assert!(text.contains(part), "{text}");
    }
    Ok(())
}
