use super::layer;
use crate::support::*;

/// Layers of many kinds, bare variables, and two ops whose backward fails.
fn backbone(vb: nn::VarBuilder) -> Result<impl Module + use<>> {
    let conv = nn::conv2d(3, 8, 3, Default::default(), vb.pp("conv"))?;
    let (batch_norm, norm) =
        (nn::batch_norm(8, 1e-5, vb.pp("bn"))?, nn::layer_norm(8, 1e-5, vb.pp("norm"))?);
    let group_norm = nn::group_norm(2, 8, 1e-5, vb.pp("groups"))?;
    let (mix, head) = (nn::linear(8, 8, vb.pp("mix"))?, nn::linear(8, 4, vb.pp("head"))?);
    let positions = vb.get_with_hints((1, 8, 3, 3), "positions", nn::Init::Const(0.1))?;
    let gain = vb.get_with_hints(8, "gain", nn::Init::Const(0.5))?;
    Ok(nn::func(move |x| {
        let x = x
            .apply(&conv)?
            .apply_t(&batch_norm, false)?
            .apply(&group_norm)?
            .max_pool2d_with_stride(3, 2)?;
        let x = x.broadcast_add(&positions.upsample_nearest2d(2, 2)?)?.mean((2, 3))?;
        let x = (&x + x.apply(&norm)?.apply(&mix)?.broadcast_mul(&gain)?)?;
        x.apply(&head)
    }))
}

fn changed(before: &Snapshot, varmap: &VarMap) -> Vec<String> {
    snapshot(varmap)
        .into_iter()
        .filter(|(name, now)| before[name] != *now)
        .map(|(name, _)| name)
        .collect()
}

#[test]
fn backward_stops_at_a_linear_probe_however_it_was_frozen() -> Result<()> {
    let is_backbone = |name: &str| !name.starts_with("head.");
    for way in ["at run time", "in f32", "in the config", "outside the optimizer"] {
        let varmap = VarMap::new();
        let model = backbone(seeded(&varmap, 0))?;
        let loss = || model.forward(&normal(1, &[2, 3, 8, 8]))?.sqr()?.mean_all();
        assert!(loss()?.backward().is_err(), "the backbone must be one that backward cannot pass");
        let config = Config::new(OptLevel::O2).freeze(is_backbone);
        let mut optimizer: AnyAdam = match way {
            "at run time" => optimizer_at(&varmap, OptLevel::O2, rate(0.01))?,
            "in f32" => optimizer_at(&varmap, OptLevel::O0, rate(0.01))?,
            "in the config" => initialize_with(&varmap, None, config)?.1.into(),
            _ => {
                let head = ["head.weight", "head.bias"].map(|name| entry(&varmap, name));
                initialize_with(&varmap, nn::AdamW::new_lr(head.into(), 0.01)?, config)?.1.into()
            }
        };
        if ["at run time", "in f32"].contains(&way) {
            optimizer.freeze(is_backbone)?;
        }
        optimizer.configure(|options| options.strict = true)?;
        let before = snapshot(&varmap);
        for _ in 0..2 {
            let loss = loss()?;
            // The head's bias and weight. A converted one also has its carrier and its first variable.
            let variables = loss.sorted_nodes().iter().filter(|node| node.is_variable()).count();
            assert_eq!(variables, if way == "in f32" { 2 } else { 4 }, "{way}");
            optimizer.backward_step(&loss)?;
        }
        assert_eq!(changed(&before, &varmap), ["head.bias", "head.weight"], "{way}");
    }
    Ok(())
}

#[test]
fn a_gradient_still_passes_through_frozen_layers() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let (x, mut optimizer) =
        (variable(1, &[4, 16]), optimizer_at(&varmap, OptLevel::O2, rate(0.01))?);
    let gradients = |optimizer: &AnyAdam| -> Result<_> {
        let grads = msamp::backward(&model.forward(&x)?.sqr()?.sum_all()?)?;
        Ok([grads.get(&x).cloned(), optimizer.gradient("a.weight", &grads)?]
            .map(|own| own.as_ref().map(values)))
    };
    let [of_input, of_weight] = gradients(&optimizer)?;
    optimizer.freeze(|name| !name.starts_with("a."))?;
    assert_eq!(gradients(&optimizer)?, [of_input.clone(), of_weight]);
    optimizer.freeze(layer("a."))?;
    assert!(!model.loss(0)?.track_op());
    assert_eq!(gradients(&optimizer)?, [of_input, None]);
    drop(optimizer);
    assert!(model.loss(0)?.track_op(), "freezing ends with its optimizer");
    Ok(())
}

#[test]
fn freezing_holds_in_backward_and_between_micro_batches() -> Result<()> {
    for in_backward in [false, true] {
        let (model, varmap) = Mlp::seeded(0)?;
        let mut optimizer = optimizer_at(&varmap, OptLevel::O2, rate(0.01))?;
        optimizer.configure(|options| {
            (options.step_in_backward, options.strict) = (in_backward, true)
        })?;
        let (before, loss) = (snapshot(&varmap), model.loss(0)?);
        if !in_backward {
            optimizer.accumulate(&msamp::backward(&model.loss(1)?)?)?;
        }
        optimizer.freeze(layer("b."))?;
        if !in_backward {
            optimizer.accumulate(&msamp::backward(&model.loss(2)?)?)?;
        }
        optimizer.backward_step(&loss)?;
        assert_eq!(changed(&before, &varmap), ["a.bias", "a.weight", "c.bias", "c.weight"]);
    }
    Ok(())
}

#[test]
fn another_optimizer_goes_on_training_what_one_has_frozen() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let _first = initialize_with(&varmap, None, Config::new(OptLevel::O2).freeze(layer("a.")))?;
    let (before, mut second) =
        (snapshot(&varmap), LbAdamW::new_lr(vec![entry(&varmap, "a.bias")], 0.01)?);
    model.train(&mut second, 0..1)?;
    assert_eq!(changed(&before, &varmap), ["a.bias"]);
    Ok(())
}

#[test]
fn what_the_config_froze_can_join_later_and_checkpoints_follow() -> Result<()> {
    let start = || -> Result<_> {
        let (model, varmap) = Mlp::seeded(0)?;
        let (handle, optimizer) =
            initialize_with(&varmap, None, Config::new(OptLevel::O2).freeze(layer("a.")))?;
        Ok((model, varmap, handle, optimizer))
    };
    let folder = tempfile::tempdir()?;
    let [early, late, partial] = ["early", "late", "partial"].map(|name| folder.path().join(name));
    let (model, varmap, handle, mut optimizer) = start()?;
    optimizer.set_group(ParamGroup::matching(|name| name == "a.bias").lr_ratio(0.0))?;
    model.train(&mut optimizer, 0..2)?;
    handle.save_checkpoint(&optimizer, &early)?;
    optimizer.save_checkpoint(&partial)?;
    let before = snapshot(&varmap);
    optimizer.unfreeze(|_| true)?;
    model.train(&mut optimizer, 2..4)?;
    handle.save_checkpoint(&optimizer, &late)?;
    model.train(&mut optimizer, 4..6)?;
    assert_eq!(changed(&before, &varmap), ["a.weight", "b.bias", "b.weight", "c.bias", "c.weight"]);
    let expected = state_bytes(&optimizer)?;

    // That file lacks the weights that have trained since.
    assert_fails!(optimizer.load_checkpoint(&partial), Error::Mismatch { .. });
    assert!(state_bytes(&optimizer)? == expected);
    handle.load_checkpoint(&mut optimizer, &early)?;
    assert_eq!((optimizer.frozen_names(), snapshot(&varmap)), (vec!["a.bias", "a.weight"], before));

    for (path, step) in [(&early, 2), (&late, 4)] {
        let (model, _, handle, mut optimizer) = start()?;
        handle.load_checkpoint(&mut optimizer, path)?;
        if step == 2 {
            optimizer.unfreeze(|_| true)?;
        }
        model.train(&mut optimizer, step..6)?;
        assert!(state_bytes(&optimizer)? == expected, "from step {step}");
    }
    Ok(())
}

#[test]
fn a_filter_that_matches_nothing_is_an_error() -> Result<()> {
    let (_model, varmap) = Mlp::seeded(0)?;
    let mut optimizer = optimizer_at(&varmap, OptLevel::O2, rate(0.01))?;
    assert_fails!(optimizer.freeze(layer("z.")), Error::NoMatch { .. });
    assert_fails!(optimizer.unfreeze(layer("z.")), Error::NoMatch { .. });
    let mut unnamed = AdamW::new_lr(vec![variable(0, &[2])], 0.1)?;
    assert_fails!(unnamed.freeze(|_| true), Error::UnnamedVariable { .. });
    Ok(())
}

#[test]
fn a_buffer_is_saved_but_never_trained_or_missed() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let buffer =
        nn::Buffer::new(seeded(&varmap, 0).get_with_hints((), "scale", nn::Init::Const(2.0))?);
    let mut optimizer =
        optimizer_at(&varmap, OptLevel::O2, ParamsFusedAdam { weight_decay: 0.1, ..rate(0.01) })?;
    optimizer.configure(|options| options.strict = true)?;
    optimizer.backward_step(&(model.loss(0)? * buffer.tensor())?)?;
    assert_eq!(state_tensors(&optimizer)?["weight/scale"], [2.0]);
    Ok(())
}
