use crate::support::*;

const FORMATS: [Fp8Format; 2] = [Fp8Format::E4M3, Fp8Format::E5M2];

fn kinds() -> impl Iterator<Item = (Fp8Format, Recipe)> + Clone {
    FORMATS.into_iter().flat_map(|format| RECIPES.map(|recipe| (format, recipe)))
}

fn e4m3(tensor: &Tensor, recipe: Recipe) -> msamp::Result<ScaledTensor> {
    ScaledTensor::cast(tensor, Fp8Format::E4M3, recipe)
}

#[test]
fn codes_times_scale_are_the_values_and_the_codes_are_candles_own() -> Result<()> {
    let shapes: [&[usize]; 4] = [&[], &[37], &[5, 40], &[2, 3, 9]];
    for (dims, recipe) in shapes.into_iter().flat_map(|dims| RECIPES.map(|recipe| (dims, recipe))) {
        let x = normal(1, dims);
        let cast = e4m3(&x, recipe)?;
        let largest = match recipe {
            Recipe::PerRow if !dims.is_empty() => x.abs()?.max_keepdim(D::Minus1)?,
            _ => x.abs()?.max_all()?,
        };
        assert_close(&cast.scale()?, &(largest / 448.0)?, 3e-7);
        let theirs = x.broadcast_mul(&cast.scale()?.recip()?)?.to_dtype(DType::F8E4M3)?;
        let bytes = cast.codes()?.flatten_all()?.to_vec1::<u8>()?;
        let ours = Tensor::from_raw_buffer(&bytes, DType::F8E4M3, cast.dims(), CPU)?;
        let [ours, theirs] = [ours, theirs].map(|codes| codes.to_dtype(DType::F32).unwrap());
        assert_close(&ours, &theirs, 0.0);
        assert_close(&cast.dequantize(DType::F32)?, &ours.broadcast_mul(&cast.scale()?)?, 0.0);
    }
    Ok(())
}

#[test]
fn any_float_layout_casts_to_either_format() -> Result<()> {
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        let x = normal(2, &[11, 6]).to_dtype(dtype)?.t()?;
        let cast = ScaledTensor::cast(&x, Fp8Format::E5M2, Recipe::PerTensor)?;
        assert_close(&cast.dequantize(DType::F64)?, &quantized(&x, 57344.0, 2, -14)?, 1e-7);
        assert_eq!((cast.format(), cast.dequantize(dtype)?.dtype()), (Fp8Format::E5M2, dtype));
        assert_close(
            &e4m3(&x, Recipe::PerRow)?.dequantize(DType::F32)?,
            &quantized_rows(&x)?,
            1e-7,
        );
    }
    Ok(())
}

#[test]
fn a_product_of_any_two_kinds_is_that_of_their_values() -> Result<()> {
    for (left, right) in kinds().flat_map(|left| kinds().map(move |right| (left, right))) {
        let a = ScaledTensor::cast(&normal(3, &[2, 9, 300]), left.0, left.1)?;
        let b = ScaledTensor::cast(&normal(4, &[17, 300]), right.0, right.1)?;
        let expected =
            a.dequantize(DType::F64)?.broadcast_matmul(&b.dequantize(DType::F64)?.t()?)?;
        assert_close(&a.matmul_t(&b, DType::F32)?, &expected, 2e-4);
        assert_close(&a.matmul_t(&b, DType::BF16)?, &expected, 4e-3);
    }
    Ok(())
}

#[test]
fn empty_tensors_cast_and_multiply() -> Result<()> {
    for recipe in RECIPES {
        let zeros = |dims: [usize; 2]| e4m3(&Tensor::zeros(&dims, DType::F32, CPU)?, recipe);
        let (no_rows, no_depth) = (zeros([0, 4])?, zeros([3, 0])?);
        assert_eq!(no_rows.matmul_t(&zeros([2, 4])?, DType::F32)?.dims(), [0, 2]);
        assert_eq!(values(&no_depth.matmul_t(&no_depth, DType::F32)?), [0.0; 9]);
        for empty in [no_rows, no_depth] {
            assert_eq!(empty.codes()?.dims(), empty.dequantize(DType::F32)?.dims());
            assert!(values(&empty.scale()?).iter().all(|scale| scale.is_finite()));
        }
    }
    Ok(())
}

#[test]
fn the_function_has_a_converted_layers_products_and_a_dense_weight_gradient() -> Result<()> {
    for recipe in RECIPES {
        let varmap = VarMap::new();
        let layer = nn::linear(40, 9, seeded(&varmap, 0))?;
        let config = Config::new(OptLevel::O2).recipe(recipe);
        let (_, optimizer) = initialize_with(&varmap, None, config)?;
        let (x, dy) = (variable(1, &[2, 7, 40]), normal(2, &[2, 7, 9]));
        let (weight, bias) = (Var::from_tensor(&layer.weight().detach())?, layer.bias().unwrap());
        let outputs = [nn::ops::fp8_linear(&x, &weight, Some(bias), recipe)?, layer.forward(&x)?];
        assert_close(&outputs[0], &outputs[1], 0.0);
        let [ours, layers] = outputs.map(|y| (y * &dy)?.sum_all()?.backward());
        let (ours, layers) = (ours?, layers?);
        for input in [&x, bias] {
            assert_close(ours.get(input).unwrap(), layers.get(input).unwrap(), 0.0);
        }
        let (dy, x) = (dy.flatten_to(1)?.t()?, x.flatten_to(1)?.t()?);
        let (dy, x) = match recipe {
            Recipe::PerRow => (quantized_rows(&dy)?, quantized_rows(&x)?),
            _ => (quantized(&dy, 57344.0, 2, -14)?, quantized(&x, 448.0, 3, -6)?),
        };
        let dense = ours.get(&weight).unwrap();
        assert_close(dense, &dy.matmul(&x.t()?)?, 2e-4);
        assert_close(&optimizer.gradient("weight", &layers)?.unwrap(), dense, 0.045);
    }
    Ok(())
}

#[test]
fn a_computed_weight_trains_under_candles_optimizer_and_passes_the_check() -> Result<()> {
    let varmap =
        map_of(&[("a", &(normal(0, &[6, 3]) * 0.3)?), ("b", &(normal(1, &[3, 8]) * 0.3)?)]);
    let x = normal(2, &[32, 8]);
    let target = x.matmul(&normal(3, &[8, 2]))?.matmul(&normal(4, &[2, 6]))?;
    let loss = || {
        let weight = entry(&varmap, "a").matmul(&entry(&varmap, "b"))?;
        nn::loss::mse(&nn::ops::fp8_linear(&x, &weight, None, Recipe::PerRow)?, &target)
    };
    assert_eq!(msamp::check_gradients(&varmap, loss)?.right, ["a", "b"]);
    let (before, mut sgd) = (scalar(&loss()?), nn::SGD::new(varmap.all_vars(), 0.05)?);
    (0..200).try_for_each(|_| sgd.backward_step(&loss()?))?;
    assert!(scalar(&loss()?) < 0.02 * before);
    assert!(!nn::no_grad(loss)?.track_op());
    Ok(())
}

#[test]
fn bad_input_is_a_typed_error() -> Result<()> {
    let (recipe, x, w) = (Recipe::PerRow, normal(0, &[2, 4]), normal(1, &[3, 4]));
    let integers = w.to_dtype(DType::U32)?;
    let linear = |x, w, bias| nn::ops::fp8_linear(x, w, bias, recipe).map_err(Error::from);
    let (vector, turned, one) = (w.get(0)?, w.t()?, normal(0, &[]));
    let results = [
        e4m3(&integers, recipe).map(|_| x.clone()),
        e4m3(&x, recipe)?.dequantize(DType::U8),
        e4m3(&x, recipe)?.matmul_t(&e4m3(&w, recipe)?, DType::I64),
        e4m3(&x, recipe)?.matmul_t(&e4m3(&turned, recipe)?, DType::F32),
        e4m3(&x, recipe)?.matmul_t(&e4m3(&vector, recipe)?, DType::F32),
        linear(&x, &turned, None),
        linear(&x, &vector, None),
        linear(&one, &w, None),
        linear(&x, &integers, None),
        linear(&integers, &w, None),
        linear(&x, &w, Some(&vector)),
    ];
    let (dtype, shape) = ("WrongDtype", "WrongShape");
    assert_eq!(
        results.map(failure),
        [dtype, dtype, dtype, shape, shape, shape, shape, shape, dtype, dtype, shape]
    );
    Ok(())
}
