use msamp::models::{Decoder, Lora};

use crate::support::*;
use crate::warnings::assert_warns;

const LLAMA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/models/llama");

fn config(recipe: Recipe) -> Config<'static> {
    Config::new(OptLevel::O2).recipe(recipe)
}

/// A matrix whose rows span five orders of magnitude, and its columns two.
fn uneven(seed: u64, [rows, cols]: [usize; 2]) -> Result<Tensor> {
    let sizes = |count: usize, top: f32| {
        Tensor::from_iter((0..count).map(|at| top.powf((at % 7) as f32 / 6.0 - 1.0)), CPU)
    };
    let sizes = sizes(rows, 1e5)?.unsqueeze(1)?.broadcast_mul(&sizes(cols, 1e2)?)?;
    Ok((normal(seed, &[rows, cols]) * sizes)?)
}

#[track_caller]
fn assert_rows_close(found: &Tensor, expected: &Tensor, tolerance: f64) {
    assert_eq!(found.dims(), expected.dims());
    for row in 0..found.dims()[0] {
        assert_close(&found.get(row).unwrap(), &expected.get(row).unwrap(), tolerance);
    }
}

/// `a b^T`, with both in E4M3 under a scale along each sum.
fn per_row_product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    Ok(quantized_rows(a)?.matmul(&quantized_rows(b)?.t()?)?)
}

#[test]
fn per_row_gives_every_operand_a_scale_along_each_sum() -> Result<()> {
    for (seed, [tokens, inputs, outputs]) in (0..).zip([[1, 5, 3], [15, 17, 10], [70, 300, 33]]) {
        for exact in [false, true] {
            let varmap = map_of(&[("weight", &normal(seed, &[outputs, inputs]))]);
            let layer = nn::Linear::new(entry(&varmap, "weight").into_inner(), None);
            let (_, optimizer) =
                initialize_with(&varmap, None, config(Recipe::PerRow).exact_gemm(exact))?;
            let x = Var::from_tensor(&uneven(seed + 10, [tokens, inputs])?)?;
            let (dy, w) = (uneven(seed + 20, [tokens, outputs])?, layer.weight().detach());
            let y = layer.forward(&x)?;
            let grads = (&y * &dy)?.sum_all()?.backward()?;

            let tolerance = if exact { 5e-6 } else { 2e-3 };
            let times_weight = |a: &Tensor, b: &Tensor| -> Result<Tensor> {
                Ok(quantized_rows(a)?.matmul(&quantized_rows_under(b, headroom(&w))?.t()?)?)
            };
            assert_rows_close(&y, &times_weight(&x, &w)?, tolerance);
            assert_rows_close(grads.get(&x).unwrap(), &times_weight(&dy, &w.t()?)?, tolerance);
            let dw = optimizer.gradient("weight", &grads)?.unwrap();
            assert_rows_close(&dw, &per_row_product(&dy.t()?, &x.t()?)?, 0.06);
        }
    }
    Ok(())
}

/// Whether the first tokens' logits keep their bits when later tokens and the other row change.
fn tokens_are_independent(model: &Decoder) -> Result<bool> {
    let first = Tensor::new(&[[5u32, 6, 7, 8, 9, 10], [11, 12, 13, 14, 15, 16]], CPU)?;
    let second = Tensor::new(&[[5u32, 6, 7, 90, 91, 92], [40, 41, 42, 43, 44, 45]], CPU)?;
    let start = |ids| -> Result<_> {
        Ok(values(&nn::no_grad(|| model.logits(ids))?.get(0)?.narrow(0, 0, 3)?))
    };
    Ok(start(&first)? == start(&second)?)
}

#[test]
fn a_tokens_output_depends_on_no_other_token_only_per_row() -> Result<()> {
    for recipe in RECIPES {
        let varmap = VarMap::new();
        let model = Decoder::load(LLAMA, Some(&varmap), DType::F32, CPU)?;
        let frozen_in_part = config(recipe).freeze(|name| name.contains("layers.0."));
        let (weights, _optimizer) = initialize_with(&varmap, None, frozen_in_part)?;
        assert_eq!(tokens_are_independent(&model)?, recipe == Recipe::PerRow);
        assert_eq!(weights.report().recipe, recipe);
        assert!(weights.report().to_string().contains(&format!("{recipe} scales")));
    }
    Ok(())
}

#[test]
fn a_non_finite_token_spoils_only_itself_and_skips_the_step() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let (_, mut optimizer) = initialize_with(&varmap, None, config(Recipe::PerRow))?;
    let (good, bad) = (normal(0, &[3, 16]), Tensor::full(f32::NAN, (1, 16), CPU)?);
    let y = model.forward(&Tensor::cat(&[&good, &bad], 0)?)?;
    assert_close(&y.narrow(0, 0, 3)?, &nn::no_grad(|| model.forward(&good))?, 1e-6);
    assert!(values(&y.get(3)?).iter().all(|x| x.is_nan()));
    assert!(!optimizer.step_with_report(&y.sum_all()?.backward()?)?.applied());
    Ok(())
}

#[test]
fn a_frozen_weight_has_a_scale_for_each_row_in_both_directions() -> Result<()> {
    let zero_row = Tensor::zeros((1, 40), DType::F32, CPU)?;
    let weight = (Tensor::cat(&[&uneven(0, [20, 40])?, &zero_row], 0)? * 1e-6)?;
    let layer =
        nn::frozen_as_fp8_with(Recipe::PerRow, || Ok(nn::Linear::new(weight.clone(), None)))?;
    let stored = layer.weight();
    assert_rows_close(&stored.narrow(0, 0, 20)?, &quantized_rows(&weight.narrow(0, 0, 20)?)?, 1e-6);

    let (x, dy) = (Var::from_tensor(&uneven(1, [9, 40])?)?, uneven(2, [9, 21])?);
    let y = layer.forward(&x)?;
    assert_rows_close(&y, &quantized_rows(&x)?.matmul(&stored.to_dtype(DType::F64)?.t()?)?, 2e-3);
    let grads = (y * &dy)?.sum_all()?.backward()?;
    assert_rows_close(grads.get(&x).unwrap(), &dy.matmul(&stored)?, 0.06);

    // The fused head takes its own path to the same weight.
    let (hidden, target) = (Var::from_tensor(&(normal(3, &[4, 40]) * 1e5)?)?, [0u32, 3, 7, 20]);
    let gradient = |head: &nn::Linear| -> Result<Tensor> {
        let loss =
            nn::loss::linear_cross_entropy(head, &hidden, &Tensor::new(&target, CPU)?, None)?;
        Ok(loss.backward()?.get(&hidden).unwrap().clone())
    };
    assert_close(&gradient(&layer)?, &gradient(&nn::Linear::new(stored, None))?, 1e-5);
    Ok(())
}

#[test]
fn a_frozen_base_must_be_built_with_the_recipe_of_its_adapters() -> Result<()> {
    let load = || Decoder::load(LLAMA, None, DType::F32, CPU);
    let convert = |model: &Decoder| {
        let adapters = Adapters::attach(model, Lora::new(2, 4.0), |_| true)?;
        initialize_with(adapters.varmap(), None, config(Recipe::PerRow))
    };
    assert_fails!(convert(&nn::frozen_as_fp8(load)?), Error::ConflictingSettings { .. });
    let model = nn::frozen_as_fp8_with(Recipe::PerRow, load)?;
    let _optimizer = convert(&model)?;
    assert!(tokens_are_independent(&model)?);
    Ok(())
}

#[test]
fn per_row_trains_and_recomputation_keeps_its_bits() -> Result<()> {
    let ids = Tensor::arange(5u32, 37, CPU)?.reshape((2, 16))?;
    let targets = (&ids + 1.0)?;
    let mut results = Vec::new();
    for recompute in [false, true] {
        let varmap = VarMap::new();
        let model = Decoder::load(LLAMA, Some(&varmap), DType::F32, CPU)?.with_recompute(recompute);
        let adamw = AdamW::new_lr(varmap.all_vars(), 1e-2)?;
        let (_, mut optimizer) = initialize_with(&varmap, adamw, config(Recipe::PerRow))?;
        let loss = || model.loss(&ids, &targets);
        let before = scalar(&nn::no_grad(loss)?);
        (0..20).try_for_each(|_| anyhow::Ok(optimizer.backward_step(&loss()?)?))?;
        assert!(scalar(&nn::no_grad(loss)?) < 0.5 * before);
        results.push(snapshot(&varmap));
    }
    assert!(results[0] == results[1]);
    Ok(())
}

#[test]
fn per_row_reports_its_health() -> Result<()> {
    let x = Var::from_tensor(&Tensor::new(&[[1e6f32, 1e-3], [1e-3, 2e-4]], CPU)?)?;
    for (recipe, flushed) in RECIPES.into_iter().zip([0.75, 0.25]) {
        let varmap = VarMap::new();
        let layer = nn::linear(2, 3, seeded(&varmap, 0))?;
        let (_, mut optimizer) = initialize_with(&varmap, None, config(recipe))?;
        optimizer.configure(|options| options.track_health = true)?;
        let report = optimizer.step_with_report(&layer.forward(&x)?.sum_all()?.backward()?)?;
        let [health] = &report.health[..] else { panic!("{report:?}") };
        assert_eq!((health.input.unwrap().maximum, health.input.unwrap().flushed), (1e6, flushed));
        assert!(health.weight.is_some() && health.output_gradient.unwrap().saturated == 1.0);
    }
    Ok(())
}

/// The weights after four steps, of which the first two may be a checkpoint's.
fn trained(first: Config, resumed_with: Option<Config>) -> Result<Snapshot> {
    let (model, varmap) = Mlp::seeded(0)?;
    let (weights, mut optimizer) = initialize_with(&varmap, None, first)?;
    model.train(&mut optimizer, 0..2)?;
    let Some(config) = resumed_with else {
        return model.train(&mut optimizer, 2..4).map(|()| snapshot(&varmap));
    };
    let folder = tempfile::tempdir()?;
    weights.save_checkpoint(&optimizer, folder.path().join("run"))?;
    let (model, varmap) = Mlp::seeded(1)?;
    let (weights, mut optimizer) = initialize_with(&varmap, None, config)?;
    weights.load_checkpoint(&mut optimizer, folder.path().join("run"))?;
    model.train(&mut optimizer, 2..4).map(|()| snapshot(&varmap))
}

#[test]
fn a_resumed_run_keeps_its_recipe_unless_another_is_chosen() -> Result<()> {
    assert_warns(&["now have the checkpoint's per-row", "keep the per-tensor recipe"], || {
        let frozen = |config: Config<'static>| config.freeze(|name| name.starts_with("b."));
        let per_row = || frozen(config(Recipe::PerRow));
        let whole = trained(per_row(), None)?;
        assert!(trained(per_row(), Some(per_row()))? == whole);
        assert!(trained(per_row(), Some(frozen(Config::new(OptLevel::O2))))? == whole);
        assert!(trained(per_row(), Some(frozen(config(Recipe::PerTensor))))? != whole);
        Ok(())
    })
}

#[test]
fn the_optimizers_own_checkpoint_restores_the_recipe_of_frozen_layers_too() -> Result<()> {
    assert_warns(&["now have the checkpoint's per-row"], || {
        let folder = tempfile::tempdir()?;
        let start = |config: Config<'static>| -> Result<_> {
            let varmap = VarMap::new();
            let model = Decoder::load(LLAMA, Some(&varmap), DType::F32, CPU)?;
            let config = config.freeze(|name| name.contains("layers.0."));
            Ok((model, initialize_with(&varmap, None, config)?.1))
        };
        start(config(Recipe::PerRow))?.1.save_checkpoint(folder.path().join("run"))?;
        let (model, mut optimizer) = start(Config::new(OptLevel::O2))?;
        optimizer.load_checkpoint(folder.path().join("run"))?;
        assert!(tokens_are_independent(&model)?);
        Ok(())
    })
}

#[test]
fn the_default_is_per_tensor_and_names_parse() -> Result<()> {
    assert!(trained(Config::new(OptLevel::O2), None)? == trained(config(Recipe::PerTensor), None)?);
    assert_eq!(["per-tensor".parse::<Recipe>()?, "Per-Row".parse()?], RECIPES);
    let error = "rowwise".parse::<Recipe>().unwrap_err().to_string();
    assert!(error.contains("per-tensor, per-row or int8"), "{error}");
    Ok(())
}
