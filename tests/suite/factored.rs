//! A factored second moment, and no first one.

use std::path::Path;

use crate::support::*;
use crate::warnings::assert_warns;

fn factored(varmap: &VarMap, level: OptLevel, params: ParamsFusedAdam) -> Result<AnyAdam> {
    let mut optimizer = optimizer_at(varmap, level, params)?;
    optimizer.configure(|options| options.factored = true)?;
    Ok(optimizer)
}

fn with_beta1(beta1: f64) -> ParamsFusedAdam {
    ParamsFusedAdam { beta1, ..rate(0.01) }
}

#[test]
fn it_is_adam_where_the_squares_have_rank_one() -> Result<()> {
    // The shapes lie on both sides of a block, and of a strip of rows.
    for dims in [&[3, 7][..], &[70, 300], &[5, 4, 65]] {
        let size = normal(0, &[dims[0], 1])
            .exp()?
            .broadcast_mul(&normal(1, &[1, dims[1..].iter().product()]).exp()?)?;
        let change = |is_factored: bool| -> Result<Tensor> {
            let varmap = map_of(&[("w", &Tensor::zeros(dims, DType::F32, CPU)?)]);
            let (w, mut optimizer) =
                (entry(&varmap, "w"), optimizer_at(&varmap, OptLevel::O1, rate(0.01))?);
            optimizer.configure(|options| options.factored = is_factored)?;
            for step in 1..6 {
                let gradient = (normal(step, dims).sign()? * (size.reshape(dims)? / step as f64)?)?;
                optimizer.step(&store(&[(&w, &gradient)]))?;
            }
            Ok(w.into_inner())
        };
        assert_close(&change(true)?, &change(false)?, 1e-5);
    }
    Ok(())
}

#[test]
fn a_rare_row_moves_no_further_than_a_few_steps_of_adam() -> Result<()> {
    for (beta1, lazy) in [(0.9, false), (0.0, false), (0.0, true)] {
        let varmap = VarMap::new();
        let table = nn::embedding(4, 64, seeded(&varmap, 0))?;
        let mut optimizer = factored(&varmap, OptLevel::O2, with_beta1(beta1))?;
        optimizer.configure(|options| options.lazy_mode = lazy)?;
        // The last column has no gradient until the rare row gives it one.
        let usual = normal(1, &[1, 63]).pad_with_zeros(1, 0, 1)?;
        let mut step = |row: u32, gradient: &Tensor| {
            optimizer
                .backward_step(&(table.forward(&Tensor::new(&[row], CPU)?)? * gradient)?.sum_all()?)
        };
        (0..1500).try_for_each(|_| step(0, &usual))?;
        let before = table.embeddings().get(3)?.copy()?;
        step(3, &Tensor::ones((1, 64), DType::F32, CPU)?)?;
        let moved = values(&(before - table.embeddings().get(3)?)?);
        assert!(moved.iter().all(|&own| own > 0.0 && own < 0.0401), "{beta1}: {moved:?}");
    }
    Ok(())
}

#[test]
fn the_state_shrinks_as_the_report_says_and_the_model_still_learns() -> Result<()> {
    let mut sizes = Vec::new();
    for (is_factored, beta1) in [(false, 0.9), (false, 0.0), (true, 0.9), (true, 0.0)] {
        for recipe in [Recipe::PerTensor, Recipe::PerRow, Recipe::Int8] {
            let (model, varmap) = Mlp::seeded(0)?;
            let config = Config::new(OptLevel::O2).recipe(recipe).factored(is_factored);
            let (handle, mut optimizer) = initialize_with(
                &varmap,
                FusedAdam::from_varmap(&varmap, with_beta1(beta1))?,
                config,
            )?;
            let before = scalar(&model.loss(99)?);
            model.train(&mut optimizer, 0..80)?;
            assert!(scalar(&model.loss(99)?) < 0.1 * before, "{is_factored}, {beta1}, {recipe}");
            assert_eq!(optimizer.state_bytes(), handle.report().optimizer_bytes);
            sizes.extend((recipe == Recipe::Int8).then(|| optimizer.state_bytes()));
        }
    }
    assert!(sizes.is_sorted_by(|a, b| a > b), "{sizes:?}");
    Ok(())
}

#[test]
fn a_group_has_its_own_beta1_and_an_excluded_layer_its_whole_moment() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let config = Config::new(OptLevel::O2).factored(true).exclude(|name| name == "c.weight");
    let mut optimizer =
        initialize_with(&varmap, FusedAdam::from_varmap(&varmap, with_beta1(0.0))?, config)?.1;
    optimizer.set_group(ParamGroup::matching(|name| name == "b.weight").betas(0.9, 0.99))?;
    let mut arrays = |beta1: f64| -> Result<Vec<String>> {
        optimizer.set_params(with_beta1(beta1));
        model.train(&mut optimizer, 0..1)?;
        let is_state = |name: &String| {
            name.ends_with(".weight") && !name.starts_with("weight/") && !name.contains("scale")
        };
        Ok(state_tensors(&optimizer)?.into_keys().filter(is_state).collect())
    };
    let expected = [
        "first/b.weight",
        "second/c.weight",
        "second_columns/a.weight",
        "second_columns/b.weight",
        "second_rows/a.weight",
        "second_rows/b.weight",
    ];
    assert_eq!(arrays(0.0)?, expected);
    assert!(arrays(0.5)?.contains(&"first/a.weight".to_owned()));
    Ok(())
}

#[test]
fn what_it_cannot_go_with_is_an_error() -> Result<()> {
    let varmap = Mlp::seeded(0)?.1;
    assert_fails!(
        optimizer_at(&varmap, OptLevel::O0, rate(0.1))?
            .configure(|options| options.factored = true),
        Error::ConflictingSettings { .. }
    );
    let mut optimizer = factored(&varmap, OptLevel::O2, rate(0.1))?;
    assert_fails!(
        optimizer.configure(|options| options.amsgrad = true),
        Error::ConflictingSettings { .. }
    );
    assert_fails!(
        optimizer.configure(|options| options.second_moment_8bit = true),
        Error::ConflictingSettings { .. }
    );
    Ok(())
}

fn version(checkpoint: &[u8]) -> u8 {
    checkpoint[checkpoint.windows(11).position(|window| window == b"\"version\":\"").unwrap() + 11]
}

#[test]
fn a_checkpoint_resumes_exactly_in_every_form_of_the_state() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("state");
    for (is_factored, beta1) in [(false, 0.9), (false, 0.0), (true, 0.9), (true, 0.0)] {
        let start = |seed, beta1| -> Result<_> {
            let (model, varmap) = Mlp::seeded(seed)?;
            let mut optimizer = optimizer_at(&varmap, OptLevel::O2, with_beta1(beta1))?;
            optimizer.configure(|options| options.factored = is_factored)?;
            Ok((model, optimizer))
        };
        let ((model, mut saver), (other, mut loader)) = (start(0, beta1)?, start(1, 0.5)?);
        model.train(&mut saver, 0..3)?;
        saver.save_checkpoint(&path)?;
        loader.load_checkpoint(&path)?;
        model.train(&mut saver, 3..6)?;
        other.train(&mut loader, 3..6)?;
        assert!(state_bytes(&saver)? == state_bytes(&loader)?);
    }
    Ok(())
}

/// A matrix of ones whose gradients have rank one, so that each form of the moment holds the same.
fn fixture_model(is_factored: bool) -> Result<(Var, AnyAdam, Tensor)> {
    let varmap = map_of(&[("matrix", &Tensor::ones((2, 3), DType::F32, CPU)?)]);
    let mut optimizer = optimizer_at(
        &varmap,
        OptLevel::O2,
        ParamsFusedAdam { beta1: 0.0, beta2: 0.5, ..rate(0.1) },
    )?;
    optimizer.configure(|options| options.factored = is_factored)?;
    Ok((
        entry(&varmap, "matrix"),
        optimizer,
        Tensor::new(&[[1f32, 2.0, 4.0], [3.0, 6.0, 12.0]], CPU)?,
    ))
}

/// The fixture has had steps with 1 and 3 times the gradient, and this takes one with 2 times.
fn assert_goes_on_from(path: &Path, is_factored: bool) -> Result<()> {
    let (matrix, mut optimizer, gradient) = fixture_model(is_factored)?;
    optimizer.load_checkpoint(path)?;
    optimizer.step(&store(&[(&matrix, &(gradient * 2.0)?)]))?;
    let moved = 0.1 * (1.0 + 3.0 / (4.75f64 / 0.75).sqrt() + 2.0 / (4.375f64 / 0.875).sqrt());
    assert_near(&matrix, &[1.0 - moved], 1e-4);
    Ok(())
}

/// This file is never rewritten: every release must open it.
#[test]
fn the_file_of_format_3_opens_whole_and_converts_with_a_warning() -> Result<()> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/checkpoint-v3.safetensors");
    assert_eq!(version(&std::fs::read(&path)?), b'3');
    assert_warns(&["it goes on as Adam"], || {
        [true, false].into_iter().try_for_each(|own| assert_goes_on_from(&path, own))
    })
}

#[test]
fn a_whole_second_moment_loads_as_its_means() -> Result<()> {
    let ((matrix, mut optimizer, gradient), folder) = (fixture_model(false)?, tempfile::tempdir()?);
    for factor in [1.0, 3.0] {
        optimizer.step(&store(&[(&matrix, &(&gradient * factor)?)]))?;
    }
    optimizer.save_checkpoint(folder.path().join("state"))?;
    assert_goes_on_from(&folder.path().join("state"), true)
}
