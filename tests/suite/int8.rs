//! The int8 recipe, and the heads that multiply in int8.

use crate::support::*;
use crate::warnings::assert_warns;

fn config(recipe: Recipe) -> Config<'static> {
    Config::new(OptLevel::O2).recipe(recipe)
}

/// The errors of y, dx and dW against f64.
fn errors(x: &Tensor, weight: &Tensor, dy: &Tensor, recipe: Recipe) -> Result<[f64; 3]> {
    let (input, variable) = (Var::from_tensor(x)?, Var::from_tensor(weight)?);
    let y = nn::ops::fp8_linear(&input, &variable, None, recipe)?;
    let grads = (&y * dy)?.sum_all()?.backward()?;
    let [x, weight, dy] = [x, weight, dy].map(|own| own.to_dtype(DType::F64).unwrap());
    let found = [&y, grads.get(&input).unwrap(), grads.get(&variable).unwrap()];
    let expected = [x.matmul(&weight.t()?)?, dy.matmul(&weight)?, dy.t()?.matmul(&x)?];
    Ok([0, 1, 2].map(|at| distance(&values(found[at]), &values(&expected[at]))))
}

#[test]
fn all_three_products_beat_fp8_and_keep_up_with_it_beside_outliers() -> Result<()> {
    let (x, weight, dy) = (normal(0, &[100, 300]), normal(1, &[70, 300]), normal(2, &[100, 70]));
    let times = |matrix: &Tensor, dim: usize, factor: f32| -> Result<Tensor> {
        let factors = (0..matrix.dim(dim)?).map(|at| if at == 3 { factor } else { 1.0 });
        Ok(matrix.broadcast_mul(&Tensor::from_iter(factors, CPU)?.unsqueeze(1 - dim)?)?)
    };
    let mut cases = vec![(x.clone(), weight.clone(), dy.clone(), 1.0)];
    for (size, partner) in
        [30.0, 1e2, 1e3, 1e4].into_iter().flat_map(|own| [(own, 0.0), (own, 1.0)])
    {
        cases.push((times(&x, 1, size)?, times(&weight, 1, partner)?, dy.clone(), 1.25));
        cases.push((times(&x, 0, size)?, weight.clone(), times(&dy, 0, partner)?, 1.25));
        cases.push((x.clone(), times(&weight, 0, partner)?, times(&dy, 1, size)?, 1.25));
    }
    for (case, (x, weight, dy, limit)) in cases.iter().enumerate() {
        let [found, fp8] =
            [errors(x, weight, dy, Recipe::Int8)?, errors(x, weight, dy, Recipe::PerTensor)?];
        assert!(
            (0..3).all(|at| found[at] <= limit * fp8[at]),
            "case {case}: {found:?} against {fp8:?}"
        );
        assert!(case > 0 || found.iter().all(|&error| error > 1e-3), "nothing was rounded");
    }
    Ok(())
}

#[test]
fn storage_stays_as_it_is_and_the_report_names_the_kernel() -> Result<()> {
    let [int8, fp8] = [Recipe::Int8, Recipe::PerTensor].map(|recipe| {
        let (model, varmap) = Mlp::seeded(0).unwrap();
        let (weights, mut optimizer) = initialize_with(&varmap, None, config(recipe)).unwrap();
        model.train(&mut optimizer, 0..1).unwrap();
        assert_eq!(entry(&varmap, "a.weight").dtype(), DType::F16);
        let state = state_tensors(&optimizer).unwrap();
        (
            weights.report().to_string(),
            state.into_iter().map(|(name, own)| (name, own.len())).collect::<Vec<_>>(),
        )
    });
    assert!(int8.0.contains("int8, ") && !fp8.0.contains("int8"), "{}", int8.0);
    assert_eq!(int8.1, fp8.1);
    Ok(())
}

#[test]
fn what_has_no_meaning_in_int8_is_refused() -> Result<()> {
    assert_eq!("INT8".parse::<Recipe>()?, Recipe::Int8);
    let (_model, varmap) = Mlp::seeded(0)?;
    assert_fails!(
        initialize_with(&varmap, None, config(Recipe::Int8).exact_gemm(true)),
        Error::ConflictingSettings { .. }
    );
    assert_eq!(entry(&varmap, "a.weight").dtype(), DType::F32);
    assert_fails!(
        ScaledTensor::cast(&normal(0, &[2, 2]), Fp8Format::E4M3, Recipe::Int8),
        Error::InvalidArgument { .. }
    );
    Ok(())
}

/// A table with a head that is tied to it.
struct Tied {
    _table: nn::Embedding,
    head: nn::Linear,
    varmap: VarMap,
}

impl Tied {
    fn new(classes: usize) -> Self {
        let varmap = map_of(&[("table", &(normal(0, &[classes, 64]) * 0.5).unwrap())]);
        let table = entry(&varmap, "table").into_inner();
        Self {
            _table: nn::Embedding::new(table.clone(), 64),
            head: nn::Linear::new(table, None),
            varmap,
        }
    }

    fn start(&self, config: Config) -> Result<AnyAdam> {
        Ok(initialize_with(&self.varmap, None, config.allow_no_layers(true))?.1.into())
    }

    /// The loss, and the gradients of the hidden state and the table.
    fn observed(&self, optimizer: &AnyAdam, rows: usize) -> Result<[Tensor; 3]> {
        let (hidden, targets) = (variable(1, &[rows, 64]), Tensor::arange(0, rows as i64, CPU)?);
        let loss = nn::loss::linear_cross_entropy(&self.head, &hidden, &targets, Some(3))?;
        let grads = (&loss * 2.0)?.backward()?;
        Ok([
            loss,
            grads.get(&hidden).unwrap().clone(),
            optimizer.gradient("table", &grads)?.unwrap(),
        ])
    }
}

#[test]
fn a_head_takes_int8_under_that_recipe_or_if_it_is_large_and_stays_close_to_f32() -> Result<()> {
    const LARGE: usize = 1 << 14;
    let is_portable = std::env::var("MSAMP_KERNELS").is_ok_and(|path| path == "portable");
    let exclude = config(Recipe::Int8).exclude(|name| name == "table");
    for (classes, config, is_rounded) in [
        (200, config(Recipe::Int8), true),
        (200, exclude, false),
        (200, config(Recipe::PerRow), false),
        (LARGE, config(Recipe::PerTensor), !is_portable),
        (LARGE, config(Recipe::PerTensor).exact_gemm(true), false),
    ] {
        let model = Tied::new(classes);
        let exact = model.observed(&optimizer_at(&model.varmap, OptLevel::O0, rate(0.0))?, 40)?;
        let optimizer = model.start(config)?;
        let found = model.observed(&optimizer, 40)?;
        assert_near(&found[0], &values(&exact[0]), 1e-3);
        let error = distance(&values(&found[1]), &values(&exact[1]));
        assert!(error < 0.02 && (error > 1e-4) == is_rounded, "{error} with {classes} classes");
        assert_close(&found[2], &exact[2], 0.04);
        assert_close(&nn::full_precision(|| model.observed(&optimizer, 40))?[1], &exact[1], 1e-5);
    }
    Ok(())
}

#[test]
fn a_checkpoint_brings_back_the_recipe_of_a_tied_head() -> Result<()> {
    assert_warns(&["now have the checkpoint's int8"], || {
        let (saved, resumed, folder) = (Tied::new(200), Tied::new(200), tempfile::tempdir()?);
        let (first, mut second) =
            (saved.start(config(Recipe::Int8))?, resumed.start(Config::new(OptLevel::O2))?);
        first.save_checkpoint(folder.path().join("run"))?;
        let expected = values(&saved.observed(&first, 9)?[1]);
        assert!(values(&resumed.observed(&second, 9)?[1]) != expected);
        second.load_checkpoint(folder.path().join("run"))?;
        assert!(values(&resumed.observed(&second, 9)?[1]) == expected);
        Ok(())
    })
}

#[test]
fn a_tied_heads_own_forward_gives_f32_logits_and_int8_gradients() -> Result<()> {
    let (model, hidden) = (Tied::new(200), variable(1, &[9, 64]));
    let observed = |optimizer: AnyAdam| -> Result<_> {
        let logits = model.head.forward(&hidden)?;
        let grads = (&logits * normal(2, &[9, 200]))?.sum_all()?.backward()?;
        optimizer.grad_norm(&grads)?;
        Ok([values(&logits), values(grads.get(&hidden).unwrap())])
    };
    let exact = observed(optimizer_at(&model.varmap, OptLevel::O0, rate(0.0))?)?;
    let found = observed(model.start(config(Recipe::Int8))?)?;
    assert!(distance(&found[0], &exact[0]) < 1e-6);
    assert!((1e-3..0.03).contains(&distance(&found[1], &exact[1])));
    Ok(())
}
