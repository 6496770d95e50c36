use super::*;

#[test]
fn scaled_tensors_have_the_cpus_codes_and_products() -> Result<()> {
    let formats = [Fp8Format::E4M3, Fp8Format::E5M2];
    let kinds: Vec<_> =
        formats.into_iter().flat_map(|own| RECIPES.map(|recipe| (own, recipe))).collect();
    for (left, right) in kinds.iter().flat_map(|left| kinds.iter().map(move |right| (left, right)))
    {
        let (cpu, gpu) = on_both(|device| {
            let a = normal_on(device, DType::BF16, 1, &[2, 3, 37])?;
            let a = ScaledTensor::cast(&a, left.0, left.1)?;
            let b = normal_on(device, DType::F32, 2, &[16, 37])?;
            let b = ScaledTensor::cast(&b, right.0, right.1)?;
            Ok([a.codes()?, a.scale()?, a.dequantize(DType::F32)?, a.matmul_t(&b, DType::F32)?])
        })?;
        for ((found, expected), tolerance) in gpu.iter().zip(&cpu).zip([0.0, 0.0, 0.0, 3e-3]) {
            assert_close(found, expected, tolerance);
        }
    }
    Ok(())
}

#[test]
fn the_functional_linear_agrees_with_the_cpu() -> Result<()> {
    for (recipe, is_precise) in RECIPES.into_iter().flat_map(|own| [(own, false), (own, true)]) {
        let (cpu, gpu) = on_both(|device| {
            let variable = |seed, dims| {
                anyhow::Ok(Var::from_tensor(&normal_on(device, DType::F32, seed, dims)?)?)
            };
            let [x, weight, bias] =
                [variable(1, &[9, 33])?, variable(2, &[17, 33])?, variable(3, &[17])?];
            let forward = || nn::ops::fp8_linear(&x, &weight, Some(&bias), recipe);
            let y = if is_precise { nn::full_precision(forward)? } else { forward()? };
            let grads = probe(&y, 4)?.backward()?;
            let of = |input| grads.get(input).unwrap().clone();
            Ok([y, of(&x), of(&weight), of(&bias)])
        })?;
        gpu.iter().zip(&cpu).for_each(|(found, expected)| assert_close(found, expected, 3e-3));
    }
    Ok(())
}

#[test]
fn operands_on_two_devices_are_refused() -> Result<()> {
    let cast = |device| {
        anyhow::Ok(ScaledTensor::cast(
            &normal_on(device, DType::F32, 1, &[2, 2])?,
            Fp8Format::E4M3,
            Recipe::PerRow,
        )?)
    };
    let device = gpu();
    let error = cast(&device)?.matmul_t(&cast(CPU)?, DType::F32).unwrap_err();
    assert!(error.to_string().contains("device mismatch"), "{error}");
    Ok(())
}
