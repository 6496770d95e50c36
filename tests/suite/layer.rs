use crate::support::*;

fn converted(
    weight: &Tensor,
    bias: Option<&Tensor>,
    exact: bool,
) -> Result<(nn::Fp8Linear, LbAdam)> {
    let vars: Vec<_> =
        [Some(weight), bias].into_iter().flatten().map(|x| Var::from_tensor(x).unwrap()).collect();
    let layer = nn::Linear::new(
        vars[0].as_tensor().clone(),
        vars.get(1).map(|bias| bias.as_tensor().clone()),
    );
    Ok(initialize_with(
        layer,
        Adam::new_lr(vars, 0.1)?,
        Config::new(OptLevel::O2).exact_gemm(exact),
    )?)
}

#[test]
fn all_three_products_match_quantize_then_multiply() -> Result<()> {
    let leading: [&[usize]; 8] =
        [&[], &[1], &[3], &[15], &[2, 3], &[2, 1, 3], &[2, 2, 1, 3], &[70]];
    let sizes = [(17, 10), (16, 1), (1, 5), (300, 33)];
    for (seed, ((inputs, outputs), leading)) in
        (0..).zip(sizes.into_iter().flat_map(|size| leading.map(|dims| (size, dims))))
    {
        let (exact, bias) = (seed % 3 == 0, normal(seed + 300, &[outputs]));
        let (layer, optimizer) = converted(&normal(seed, &[outputs, inputs]), Some(&bias), exact)?;
        let (x, dy) = (
            variable(seed + 100, &[leading, &[inputs]].concat()),
            normal(seed + 200, &[leading, &[outputs]].concat()),
        );
        let (y, weight) = (layer.forward(&x)?, layer.weight());
        let grads = (&y * &dy)?.sum_all()?.backward()?;

        let (x8, w8) = (
            quantized(&x, 448.0, 3, -6)?.reshape(((), inputs))?,
            quantized_under(&weight, headroom(&weight), (448.0, 3, -6))?,
        );
        let (dy8, tolerance) = (
            quantized(&dy, 57344.0, 2, -14)?.reshape(((), outputs))?,
            if exact { 2e-6 } else { 2e-4 },
        );
        let expected = x8.matmul(&w8.t()?)?.broadcast_add(&bias.to_dtype(DType::F64)?)?;
        assert_close(&y, &expected.reshape(dy.shape())?, tolerance);
        assert_close(grads.get(&x).unwrap(), &dy8.matmul(&w8)?.reshape(x.shape())?, tolerance);
        assert_close(
            &optimizer.gradient("weight", &grads)?.unwrap(),
            &dy8.t()?.matmul(&x8)?,
            0.045,
        );
        assert_close(
            &optimizer.gradient("bias", &grads)?.unwrap(),
            &dy.reshape(((), outputs))?.sum(0)?,
            1e-6,
        );
    }
    Ok(())
}

#[test]
fn a_zero_initialised_layer_gives_zeros_and_trains() -> Result<()> {
    let (layer, mut optimizer) = converted(&Tensor::zeros((4, 4), DType::F32, CPU)?, None, false)?;
    let y = layer.forward(&Tensor::ones((2, 4), DType::F32, CPU)?)?;
    assert_near(&y, &[0.0], 0.0);
    optimizer.backward_step(&y.sum_all()?)?;
    assert_near(&layer.weight(), &[-0.1], 1e-4);
    Ok(())
}

#[test]
fn every_forward_sees_the_weights_of_its_moment() -> Result<()> {
    let (layer, mut optimizer) = converted(&(normal(0, &[32, 32]) * 0.1)?, None, false)?;
    let check = |seed| -> Result<Tensor> {
        let x = normal(seed, &[8, 32]);
        let y = layer.forward(&x)?;
        assert_close(&y, &x.matmul(&layer.weight().t()?)?, 0.06);
        Ok(y)
    };
    let outputs = (1..=5).map(check).collect::<Result<Vec<_>>>()?;
    optimizer.backward_step(&outputs[4].sqr()?.sum_all()?)?;
    check(6)?;
    layer.master().set(&normal(7, &[32, 32]).to_dtype(DType::F16)?)?;
    assert_close(&layer.weight(), &normal(7, &[32, 32]), 1e-3);
    check(8).map(drop)
}

#[test]
fn a_later_forward_does_not_disturb_an_earlier_backward() -> Result<()> {
    let (layer, optimizer) = converted(&normal(0, &[8, 8]), None, false)?;
    let x = variable(1, &[4, 8]);
    let gradients = |interrupt: bool| -> Result<_> {
        let loss = layer.forward(&x)?.sqr()?.sum_all()?;
        let _second = interrupt.then(|| layer.forward(&(x.as_tensor() * 1000.0)?));
        let grads = loss.backward()?;
        Ok((
            values(grads.get(&x).unwrap()),
            values(&optimizer.gradient("weight", &grads)?.unwrap()),
        ))
    };
    assert_eq!(gradients(true)?, gradients(false)?);
    Ok(())
}

#[test]
fn an_empty_batch_passes_through() -> Result<()> {
    let (layer, mut optimizer) = converted(&normal(0, &[8, 16]), Some(&normal(1, &[8])), false)?;
    let (before, y) =
        (values(&layer.weight()), layer.forward(&*Var::zeros((0, 16), DType::F32, CPU)?)?);
    assert_eq!(y.dims(), [0, 8]);
    assert!(optimizer.step_with_report(&y.sum_all()?.backward()?)?.applied());
    assert_eq!(values(&layer.weight()), before);
    Ok(())
}

#[test]
fn a_wrong_input_is_a_typed_error() -> Result<()> {
    let (layer, _optimizer) = converted(&normal(0, &[8, 16]), None, false)?;
    let inputs = [normal(0, &[2, 15]), normal(0, &[]), Tensor::zeros((2, 16), DType::U32, CPU)?];
    assert_eq!(
        inputs.map(|x| failure(layer.forward(&x))),
        ["WrongShape", "WrongShape", "WrongDtype"]
    );
    Ok(())
}

#[test]
fn views_give_the_bits_of_their_contiguous_copies() -> Result<()> {
    let (layer, optimizer) = converted(&normal(0, &[6, 6]), None, false)?;
    let views = [
        normal(1, &[6, 5]).t()?,
        normal(2, &[9, 11]).narrow(0, 2, 5)?.narrow(1, 3, 6)?,
        normal(3, &[9, 6]).narrow(0, 4, 5)?,
        normal(4, &[6]).broadcast_left(5)?,
    ];
    let run = |x: &Tensor, dy: &Tensor| -> Result<_> {
        let y = layer.forward(x)?;
        Ok((
            values(&y),
            values(&optimizer.gradient("weight", &(y * dy)?.sum_all()?.backward()?)?.unwrap()),
        ))
    };
    for (x, dy) in views.iter().zip(views.iter().rev()) {
        assert_eq!(run(x, dy)?, run(&x.force_contiguous()?, &dy.force_contiguous()?)?);
    }
    Ok(())
}

#[test]
fn models_of_every_float_dtype_train_and_keep_their_dtype() -> Result<()> {
    for dtype in [DType::F16, DType::BF16, DType::F64] {
        let varmap = VarMap::new();
        let model = Mlp::new(nn::seeded_var_builder(&varmap, 0, dtype, CPU))?;
        let mut optimizer =
            initialize(&varmap, Adam::new_lr(varmap.all_vars(), 0.01)?, OptLevel::O2)?.1;
        let before = scalar(&model.loss(99)?);
        model.train(&mut optimizer, 0..60)?;
        assert!(scalar(&model.loss(99)?) < before / 5.0, "{dtype:?}");
        assert_eq!(model.0[0].weight().dtype(), dtype);
        for input in [DType::F16, DType::BF16, DType::F32, DType::F64] {
            assert_eq!(model.0[0].forward(&normal(0, &[2, 16]).to_dtype(input)?)?.dtype(), input);
        }
    }
    Ok(())
}

#[test]
fn input_weight_and_bias_may_each_be_tracked_or_not() -> Result<()> {
    for case in 0..16 {
        let [x_tracked, weight_tracked, bias_tracked, fp8] =
            [0, 1, 2, 3].map(|bit| case >> bit & 1 == 1);
        let make = |tracked, seed, dims: &[usize]| {
            if tracked { variable(seed, dims).into_inner() } else { normal(seed, dims) }
        };
        let (x, weight, bias) = (
            make(x_tracked, 0, &[9, 16]),
            make(weight_tracked, 1, &[8, 16]),
            make(bias_tracked, 2, &[8]),
        );
        let build = || Ok(nn::Linear::new(weight.clone(), Some(bias.clone())));
        let layer = if fp8 { nn::frozen_as_fp8(build) } else { build() }?;
        let optimizer = (fp8 && weight_tracked)
            .then(|| initialize(layer.clone(), None, OptLevel::O2))
            .transpose()?;
        let grads = layer.forward(&(&x * 1.0)?)?.sqr()?.sum_all()?.backward()?;
        let expected = candle_nn::Linear::new(weight.clone(), Some(bias.clone()))
            .forward(&x)?
            .sqr()?
            .sum_all()?
            .backward()?;
        for tensor in [&x, &weight, &bias].into_iter().filter(|tensor| tensor.is_variable()) {
            let found = match &optimizer {
                Some((_, optimizer)) if tensor.id() == weight.id() => {
                    optimizer.gradient("weight", &grads)?
                }
                _ => grads.get(tensor).cloned(),
            };
            assert_close(
                &found.unwrap(),
                expected.get(tensor).unwrap(),
                if fp8 { 0.12 } else { 1e-6 },
            );
        }
    }
    Ok(())
}

#[test]
fn a_penalty_on_the_weight_adds_to_its_gradient() -> Result<()> {
    let (layer, optimizer) = converted(&normal(0, &[8, 8]), None, false)?;
    // Small enough that passing through unscaled F16 would make it zero.
    let loss = ((layer.forward(&Tensor::ones((1, 8), DType::F32, CPU)?)?.sum_all()?
        + layer.weight().sqr()?.sum_all()?)?
        * 1e-10)?;
    assert_close(
        &optimizer.gradient("weight", &loss.backward()?)?.unwrap(),
        &layer.weight().affine(2e-10, 1e-10)?,
        0.05,
    );
    Ok(())
}

#[test]
fn a_weight_kept_over_a_step_is_refused() -> Result<()> {
    let (layer, mut optimizer) = converted(&normal(0, &[8, 8]), None, false)?;
    let kept = layer.weight();
    optimizer.backward_step(&kept.sqr()?.sum_all()?)?;
    assert_fails!(optimizer.backward_step(&kept.sqr()?.sum_all()?), Error::StaleVariable { .. });
    Ok(())
}

#[test]
fn an_adapted_layer_starts_as_its_base_and_then_adds_the_low_rank_product() -> Result<()> {
    let (weight, x, up) = (normal(0, &[6, 10]), normal(1, &[4, 10]), normal(2, &[6, 2]));
    let varmap = map_of(&[("fc.weight", &weight)]);
    let layer = nn::linear_no_bias(10, 6, seeded(&varmap, 0).pp("fc"))?;
    Adapters::attach(&varmap, Lora::new(2, 4.0), |_| true)?;
    assert_close(&layer.forward(&x)?, &x.matmul(&weight.t()?)?, 0.0);
    entry(&varmap, "base_model.model.fc.lora_B.weight").set(&up)?;
    let sum = (weight + (up.matmul(&entry(&varmap, "base_model.model.fc.lora_A.weight"))? * 2.0)?)?;
    assert_close(&layer.weight(), &sum, 1e-6);
    assert_close(&layer.forward(&x)?, &x.matmul(&sum.t()?)?, 1e-6);
    Ok(())
}

#[test]
fn a_layer_with_no_inputs_or_no_outputs_trains() -> Result<()> {
    for (level, (inputs, outputs)) in
        PRECISIONS.into_iter().flat_map(|level| [(level, (0, 3)), (level, (3, 0))])
    {
        let varmap = VarMap::new();
        let layer =
            nn::linear(inputs, outputs, nn::VarBuilder::from_varmap(&varmap, DType::F32, CPU))?;
        let mut optimizer = optimizer_at(&varmap, level, rate(0.1))?;
        let before = values(layer.bias().unwrap());
        let x = Var::ones((2, 5, inputs), DType::F32, CPU)?;
        for _ in 0..2 {
            let y = layer.forward(&x)?;
            assert_eq!(y.dims(), [2, 5, outputs]);
            assert!(optimizer.step_with_report(&y.sum_all()?.backward()?)?.applied());
        }
        let moved =
            values(layer.bias().unwrap()).into_iter().zip(before).map(|(now, before)| now - before);
        assert!(distance(&moved.collect::<Vec<_>>(), &vec![-0.2; outputs]) < 1e-5);
        state_bytes(&optimizer)?;
    }
    Ok(())
}

#[test]
fn a_weight_that_cannot_be_frozen_as_fp8_is_an_error() -> Result<()> {
    let freeze = |weight: Tensor| nn::frozen_as_fp8(|| Ok(nn::Linear::new(weight, None)));
    assert_fails!(freeze(normal(0, &[2, 3, 4])), Error::WrongShape { .. });
    assert_fails!(freeze(Tensor::zeros((3, 4), DType::U8, CPU)?), Error::WrongDtype { .. });
    assert_close(&freeze(normal(0, &[3, 4]))?.try_weight()?, &normal(0, &[3, 4]), 0.04);
    Ok(())
}

#[test]
fn outliers_cost_the_fast_gemm_little_more_than_the_exact_one() -> Result<()> {
    // A matrix with its first column, or first row, at `value`.
    let with = |seed, dim: usize, value: f64| -> Result<Tensor> {
        let x = normal(seed, &[256, 256]);
        Ok(Tensor::cat(&[x.narrow(dim, 0, 1)?.affine(0.0, value)?, x.narrow(dim, 1, 255)?], dim)?)
    };
    let plain = |seed| normal(seed, &[256, 256]);
    for size in [1e2, 1e3, 3e3, 1e4, 3e4, 1e5] {
        let cases = [
            (0, [with(0, 1, size)?, with(1, 1, 0.0)?, plain(2)]),
            (0, [with(0, 1, 0.0)?, (with(1, 1, size)? * 0.1)?, plain(2)]),
            (1, [plain(0), with(1, 0, 0.0)?, with(2, 1, size)?]),
            (2, [with(0, 0, size)?, plain(1), with(2, 0, 0.0)?]),
            (2, [with(0, 0, 0.0)?, plain(1), with(2, 0, size * size)?]),
        ];
        for (which, [x, weight, dy]) in cases {
            let expected = [x.matmul(&weight.t()?)?, dy.matmul(&weight)?, dy.t()?.matmul(&x)?];
            let error = |exact| -> Result<f64> {
                let ((layer, optimizer), x) =
                    (converted(&weight, None, exact)?, Var::from_tensor(&x)?);
                let y = layer.forward(&x)?;
                let grads = (&y * &dy)?.sum_all()?.backward()?;
                let found = [
                    y,
                    grads.get(&x).unwrap().clone(),
                    optimizer.gradient("weight", &grads)?.unwrap(),
                ];
                Ok(distance(&values(&found[which]), &values(&expected[which])))
            };
            let (fast, exact) = (error(false)?, error(true)?);
            assert!(
                fast <= 1.1 * exact,
                "{fast} against {exact} in product {which}, beside {size}"
            );
        }
    }
    Ok(())
}
