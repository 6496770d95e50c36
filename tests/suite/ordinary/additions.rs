//! What such programs would otherwise write by hand.

use msamp::nn::Activation;
use serde::{Deserialize, Serialize};

use super::*;

#[test]
fn clip_grad_norm_returns_the_norm_and_scales_every_kind_of_gradient() -> Result<()> {
    for (level, is_plain) in
        PRECISIONS.into_iter().flat_map(|level| [(level, true), (level, false)])
    {
        let (model, varmap) = Mlp::seeded(0)?;
        let table = nn::embedding(5, 16, seeded(&varmap, 0).pp("table"))?;
        let mut optimizer = optimizer_at(&varmap, level, rate(0.01))?;
        let backward = |row: u32| {
            let loss =
                model.forward(&table.forward(&Tensor::new(&[row, 4], CPU)?)?)?.sqr()?.sum_all()?;
            if is_plain { loss.backward() } else { msamp::backward(&loss) }
        };
        optimizer.accumulate(&backward(0)?)?;
        let mut grads = backward(1)?;
        let before = applied(&optimizer, &grads)?;
        let norm = before.iter().map(|value| value * value).sum::<f64>().sqrt();
        for (limit, factor) in [(f64::INFINITY, 1.0), (2.0 * norm, 1.0), (0.5, 0.5 / (norm + 1e-6))]
        {
            assert!((optimizer.clip_grad_norm(&mut grads, limit)? / norm - 1.0).abs() < 1e-5);
            assert!(
                distance(&applied(&optimizer, &grads)?, &times(&before, factor)) < 1e-5,
                "{level}"
            );
        }
        assert!((optimizer.step_with_report(&grads)?.grad_norm - 0.5).abs() < 1e-5);
        if is_plain {
            let mut grads = backward(2)?;
            optimizer.clip_grad_norm(&mut grads, 0.5)?;
            assert!((norm_by_hand(&varmap.all_vars(), &grads)? - 0.5).abs() < 1e-3);
        }
        for limit in [0.0, -1.0, f64::NAN] {
            assert_fails!(
                optimizer.clip_grad_norm(&mut grads, limit),
                Error::InvalidArgument { .. }
            );
        }
        let mut exploded = (model.loss(0)? * f64::NAN)?.backward()?;
        assert!(optimizer.clip_grad_norm(&mut exploded, 1.0)?.is_nan());
        assert!(!optimizer.step_with_report(&exploded)?.applied());
    }
    Ok(())
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Progress {
    epoch: u32,
    file: String,
    seed: u128,
    best_loss: f64,
}

#[test]
fn the_programs_own_data_are_saved_and_loaded_with_a_checkpoint_or_not_at_all() -> Result<()> {
    let ((model, varmap), folder) = (Mlp::seeded(0)?, tempfile::tempdir()?);
    let [path, bare] = ["state", "bare"].map(|name| folder.path().join(name));
    let (handle, mut optimizer) = initialize(&varmap, None, OptLevel::O2)?;
    let progress =
        Progress { epoch: 3, file: "a \"b\"\n".into(), seed: u128::MAX, best_loss: 0.1 + 0.2 };
    model.train(&mut optimizer, 0..2)?;
    handle.save_checkpoint_with(&optimizer, &path, &progress)?;
    handle.save_checkpoint(&optimizer, &bare)?;
    let saved = snapshot(&varmap);

    model.train(&mut optimizer, 0..2)?;
    let later = state_bytes(&optimizer)?;
    let unstorable = Progress { best_loss: f64::INFINITY, file: String::new(), ..progress };
    assert_fails!(optimizer.save_checkpoint_with(&path, &unstorable), Error::UnstorableData { .. });
    assert_fails!(optimizer.load_checkpoint_with::<Vec<u8>>(&path), Error::Mismatch { .. });
    assert_fails!(optimizer.load_checkpoint_with::<Progress>(&bare), Error::Mismatch { .. });
    assert!(state_bytes(&optimizer)? == later);

    assert_eq!(handle.load_checkpoint_with::<Progress>(&mut optimizer, &path)?, progress);
    assert!(snapshot(&varmap) == saved && optimizer.applied_steps() == 2);
    Ok(handle.load_checkpoint(&mut optimizer, &path)?)
}

#[test]
fn log_sigmoid_has_its_value_and_slope_at_every_size() -> Result<()> {
    let sizes = [0.0, 1e-6, 0.5, 3.0, 3.3, 6.9, 7.0, 17.0, 50.0, 80.0, 104.0, 1e4, 1e38];
    let inputs: Vec<f64> = sizes.into_iter().flat_map(|size| [size, -size]).collect();
    for (dtype, tolerance) in [(DType::F64, 1e-12), (DType::F32, 5e-6), (DType::BF16, 8e-3)] {
        let x = Var::from_tensor(&Tensor::new(inputs.clone(), CPU)?.to_dtype(dtype)?)?;
        let y = nn::ops::log_sigmoid(&x)?;
        let slopes = values(y.sum_all()?.backward()?.get(&x).unwrap());
        for ((x, y), slope) in values(&x).into_iter().zip(values(&y)).zip(slopes) {
            let expected = [x.min(0.0) - (-x.abs()).exp().ln_1p(), 1.0 / (1.0 + x.exp())];
            for (found, expected) in [y, slope].into_iter().zip(expected) {
                assert!(
                    (found - expected).abs() <= tolerance * expected.abs() + 1e-38,
                    "{x}: {found}, not {expected}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn the_mlp_block_and_post_norms_equal_their_layers_called_one_by_one() -> Result<()> {
    for (is_post_norm, activation) in
        [(false, Activation::NewGelu), (true, Activation::Gelu), (false, Activation::Relu)]
    {
        for (level, tolerance) in [(OptLevel::O0, 1e-5), (OptLevel::O2, 0.06)] {
            let varmap = VarMap::new();
            let vb = seeded(&varmap, 0);
            let norm = nn::layer_norm(24, 1e-5, vb.pp("norm"))?;
            let (up, down) = (nn::linear(24, 96, vb.pp("up"))?, nn::linear(96, 24, vb.pp("down"))?);
            let [q, k, v, o] =
                ["q", "k", "v", "o"].map(|name| nn::linear(24, 24, vb.pp(name)).unwrap());
            let mlp = nn::Mlp::new(norm.clone(), up.clone(), down.clone(), activation)?
                .post_norm(is_post_norm);
            let attention = nn::AttentionBlock::new(
                norm.clone(),
                q.clone(),
                k.clone(),
                v.clone(),
                o.clone(),
                24,
            )?;
            let attention = attention.causal(false).post_norm(is_post_norm);
            let residual =
                |x: &Tensor, branch: &dyn Fn(&Tensor) -> Fallible<Tensor>| match is_post_norm {
                    true => norm.forward(&(x + branch(x)?)?),
                    false => x + branch(&norm.forward(x)?)?,
                };
            let attend = |x: &Tensor| {
                let scores = (x.apply(&q)?.matmul(&x.apply(&k)?.t()?)? / 24f64.sqrt())?;
                nn::ops::softmax_last_dim(&scores)?.matmul(&x.apply(&v)?)?.apply(&o)
            };
            let feed = |x: &Tensor| nn::ops::activate(&x.apply(&up)?, activation)?.apply(&down);
            let (optimizer, x) =
                (optimizer_at(&varmap, level, rate(0.01))?, variable(1, &[2, 9, 24]));
            let outputs = [
                mlp.forward(&attention.forward(&x, &nn::Positions::new())?)?,
                residual(&residual(&x, &attend)?, &feed)?,
            ];
            assert_close(&outputs[0], &outputs[1], tolerance);
            let [block, layers] = outputs
                .map(|y| (y * normal(2, x.dims())).unwrap().sum_all().unwrap().backward().unwrap());
            assert_close(block.get(&x).unwrap(), layers.get(&x).unwrap(), 3.0 * tolerance);
            assert!(
                distance(&applied(&optimizer, &block)?, &applied(&optimizer, &layers)?)
                    < 3.0 * tolerance
            );
            assert_fails!(
                nn::Mlp::new(norm.clone(), up.clone(), down.clone(), Activation::Swiglu),
                Error::ConflictingSettings { .. }
            );
            assert_fails!(
                nn::Mlp::new(norm.clone(), up.clone(), up, activation),
                Error::WrongShape { .. }
            );
        }
    }
    Ok(())
}

#[test]
fn the_f32_baseline_trains_as_candles_adamw_does() -> Result<()> {
    let ((model, varmap), (plain, plain_map)) = (Mlp::seeded(0)?, Mlp::seeded(0)?);
    let config =
        || Config::new(OptLevel::O2).factored(true).recipe(Recipe::Int8).f32_baseline(true);
    let adamw = nn::AdamW::new_lr(varmap.all_vars(), 0.01)?;
    let (handle, mut optimizer) =
        initialize_with(&varmap, adamw, config().freeze(|name| name == "a.weight"))?;
    let trained = sorted_vars(&plain_map).into_iter().enumerate().filter(|(index, _)| *index != 1);
    model.train(&mut optimizer, 0..20)?;
    plain.train(&mut nn::AdamW::new_lr(trained.map(|(_, var)| var).collect(), 0.01)?, 0..20)?;
    for (found, expected) in sorted_vars(&varmap).iter().zip(sorted_vars(&plain_map)) {
        assert_eq!(found.dtype(), DType::F32);
        assert_close(found, &expected, 1e-5);
    }
    assert!(handle.report().converted.is_empty() && optimizer.level() == OptLevel::O0);

    let (_model, narrow) = nn::weights_in_f16(|| Mlp::seeded(0))?;
    assert_fails!(initialize_with(&narrow, None, config()), Error::WrongDtype { .. });
    let o0 = Config::new(OptLevel::O0).f32_baseline(true);
    assert_fails!(initialize_with(&plain_map, None, o0), Error::UnsupportedOptLevel { .. });
    let (layer, _) = initialize_with(plain.0[0].clone(), None, config())?;
    assert_eq!(layer.master().dtype(), DType::F32);
    Ok(())
}

#[test]
fn a_stored_head_is_compared_with_its_table_and_makes_no_variable() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("weights");
    let file = [("table.weight", 0), ("copy.weight", 0), ("other.weight", 1)];
    candle_core::safetensors::save(
        &file.map(|(name, seed)| (name, normal(seed, &[5, 4]))).into(),
        &path,
    )?;
    let varmap = VarMap::new();
    let vb = Pretrained::open(&[&path], &varmap)?.variables(DType::F32, CPU);
    let is_untied = |head| nn::is_stored_untied(&vb.pp(head), &vb.pp("table"), (5, 4));
    assert!(is_untied("other")? && !is_untied("copy")? && !is_untied("absent")?);
    assert!(varmap.all_vars().is_empty());
    Ok(())
}
