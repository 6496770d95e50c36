use crate::support::*;

/// A converted model after a few steps, and a plain one with its exported weights.
fn trained_and_exported(recipe: Recipe) -> Result<(Mlp, LbAdamW, Mlp)> {
    let (model, varmap) = Mlp::seeded(0)?;
    let config = Config::new(OptLevel::O2).recipe(recipe);
    let (weights, mut optimizer) = initialize_with(&varmap, None, config)?;
    model.train(&mut optimizer, 0..3)?;
    let folder = tempfile::tempdir()?;
    weights.export(folder.path().join("model"))?;
    let (exported, mut varmap) = Mlp::seeded(1)?;
    varmap.load(folder.path().join("model"))?;
    Ok((model, optimizer, exported))
}

#[test]
fn it_gives_the_exported_models_output_and_ends_with_its_scope() -> Result<()> {
    for recipe in RECIPES {
        let (model, _optimizer, exported) = trained_and_exported(recipe)?;
        let x = normal(9, &[2, 5, 16]);
        let evaluate = || nn::no_grad(|| model.forward(&x));
        let (in_fp8, expected) = (values(&evaluate()?), exported.forward(&x)?);
        assert!(distance(&in_fp8, &values(&expected)) > 1e-2);
        assert_close(&nn::full_precision(evaluate)?, &expected, 1e-6);
        assert_eq!(values(&nn::full_precision(|| nn::isolated(0, evaluate))?), in_fp8);
        assert_eq!(values(&evaluate()?), in_fp8);
    }
    Ok(())
}

#[test]
fn gradients_flow_through_it_and_a_recomputed_block_remembers_it() -> Result<()> {
    let (model, optimizer, exported) = trained_and_exported(Recipe::PerTensor)?;
    let (x, block) = (variable(9, &[5, 16]), model.clone());
    let y = nn::full_precision(|| nn::recompute(&x, move |x| block.forward(x)))?;
    let found = y.sqr()?.sum_all()?.backward()?;
    let expected = exported.forward(&x)?.sqr()?.sum_all()?.backward()?;
    assert_close(found.get(&x).unwrap(), expected.get(&x).unwrap(), 1e-5);
    let of_weight = optimizer.gradient("a.weight", &found)?.unwrap();
    assert_close(&of_weight, expected.get(&exported.0[0].weight()).unwrap(), 0.045);
    Ok(())
}

#[test]
fn a_weight_that_exists_only_in_fp8_meets_an_unrounded_input() -> Result<()> {
    for recipe in RECIPES {
        let build = || Ok(nn::Linear::new(normal(0, &[7, 20]), None));
        let (layer, x) = (nn::frozen_as_fp8_with(recipe, build)?, variable(1, &[3, 20]));
        let pass = |y: Tensor| -> Result<_> {
            Ok([y.sqr()?.sum_all()?.backward()?.get(&x).unwrap().clone(), y])
        };
        let found = pass(nn::full_precision(|| layer.forward(&x))?)?;
        for (found, expected) in found.iter().zip(pass(x.matmul(&layer.weight().t()?)?)?) {
            assert_close(found, &expected, 1e-6);
        }
    }
    Ok(())
}
