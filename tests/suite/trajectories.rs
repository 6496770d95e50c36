//! The optimizers against other implementations' figures.

use serde_json::Value;

use crate::support::*;

fn floats(json: &Value) -> Vec<f64> {
    serde_json::from_value(json.clone()).unwrap()
}

#[test]
fn the_full_precision_fronts_reproduce_the_published_trajectories() -> Result<()> {
    let published: Value = serde_json::from_str(include_str!("../data/dfdx-trajectories.json"))?;
    for case in published["cases"].as_array().unwrap() {
        let (lr, eps, betas) =
            (case["lr"].as_f64().unwrap(), case["eps"].as_f64().unwrap(), floats(&case["betas"]));
        let (beta1, beta2, rate) =
            (betas[0], betas[1], Tensor::new(floats(&case["rate"]), CPU)?.to_dtype(DType::F32)?);
        for front in 0..3 {
            let w = Var::ones(5, DType::F32, CPU)?;
            let mut optimizer: AnyAdam = match front {
                0 => Adam::new(
                    vec![w.clone()],
                    ParamsAdam { lr, beta1, beta2, eps, ..Default::default() },
                )?
                .into(),
                1 => AdamW::new(
                    vec![w.clone()],
                    ParamsAdamW { lr, beta1, beta2, eps, weight_decay: 0.0 },
                )?
                .into(),
                _ => FusedAdam::new(
                    vec![w.clone()],
                    ParamsFusedAdam { lr, beta1, beta2, eps, ..Default::default() },
                )?
                .into(),
            };
            for expected in case["w_after_each_step"].as_array().unwrap() {
                optimizer.backward_step(&w.mul(&rate)?.sqr()?.mean_all()?)?;
                assert_near(&w, &floats(expected), 1e-6);
            }
        }
    }
    Ok(())
}

#[test]
fn adamw_follows_candles_also_when_a_gradient_comes_late() -> Result<()> {
    let params = ParamsAdamW { lr: 0.01, weight_decay: 0.2, ..Default::default() };
    let [theirs, global, own_count] = [(); 3].map(|()| variable(0, &[7, 300]));
    let mut reference = nn::AdamW::new(vec![theirs.clone()], params.clone())?;
    let mut ours = [
        AdamW::new(vec![global.clone()], params.clone())?,
        AdamW::new(vec![own_count.clone()], params)?,
    ];
    ours[0].configure(|options| options.global_step = true)?;
    for step in 0..20 {
        let gradient = normal(step, &[7, 300]);
        let grads = store(
            &[&theirs, &global, &own_count].map(|var| (var.as_tensor(), &gradient))
                [..if step < 5 { 0 } else { 3 }],
        );
        reference.step(&grads)?;
        ours.iter_mut().try_for_each(|optimizer| optimizer.step(&grads))?;
    }
    let change = |var: &Var| values(&(var.as_tensor() - normal(0, &[7, 300])).unwrap());
    assert!(distance(&change(&global), &change(&theirs)) < 2e-5);
    assert!(distance(&change(&own_count), &change(&theirs)) > 0.1);
    Ok(())
}

fn split(flat: &Value) -> Result<[Tensor; 2]> {
    let flat = Tensor::new(floats(flat), CPU)?.to_dtype(DType::F32)?;
    Ok([flat.narrow(0, 0, 4)?, flat.narrow(0, 4, 12)?.reshape((3, 4))?])
}

/// The weights after every third step, under the settings that the script calls `case`.
fn trajectory(figures: &Value, case: &str, level: OptLevel) -> Result<Vec<f64>> {
    let [bias, weight] = split(&figures["start"])?;
    let varmap = map_of(&[("bias", &bias), ("weight", &weight)]);
    let (bias, weight) = (entry(&varmap, "bias"), entry(&varmap, "weight"));
    let params = ParamsFusedAdam {
        beta1: if matches!(case, "no_momentum" | "adafactor" | "whole") { 0.0 } else { 0.8 },
        // With bias correction, this gives a plain mean of the squares.
        beta2: if matches!(case, "adafactor" | "whole") { 1.0 - 0.5f64.powi(22) } else { 0.7 },
        weight_decay: match case {
            "l2" | "amsgrad_maximize_l2" => 0.9,
            "decoupled" | "groups" => 0.3,
            _ => 0.0,
        },
        adam_w_mode: !case.ends_with("l2"),
        bias_correction: case != "no_bias_correction",
        ..rate(0.05)
    };
    let mut optimizer = optimizer_at(&varmap, level, params)?;
    optimizer.configure(|options| {
        (options.amsgrad, options.maximize, options.lazy_mode) =
            (case.contains("amsgrad"), case.contains("maximize"), case == "lazy");
        options.factored = case == "adafactor";
        options.max_grad_norm = (case == "clip").then_some(0.5);
        options.schedule = match case {
            "linear" => Some(Schedule::linear(4, 12)),
            "cosine" => Some(Schedule::cosine(4, 12).with_floor(0.1)),
            _ => None,
        };
    })?;
    if case == "groups" {
        optimizer
            .set_group(ParamGroup::no_decay_on_norms_and_biases().lr_ratio(2.0).betas(0.5, 0.9))?;
    }
    let mut path = Vec::new();
    for (step, gradients) in (0u32..).zip(figures["gradients"].as_array().unwrap()) {
        let [for_bias, for_weight] = split(gradients)?;
        let mut grads = store(&[(&bias, &for_bias)]);
        if case == "lazy" || case == "sparse" {
            let rows = Tensor::new(&[(step + 2) % 3, (step + 1) % 3], CPU)?;
            optimizer.accumulate_rows("weight", &rows, &for_weight.index_select(&rows, 0)?)?;
        } else if case != "late_gradient" || step >= 6 {
            grads.insert(&weight, for_weight);
        }
        optimizer.step(&grads)?;
        if step % 3 == 2 {
            path.extend([values(&bias), values(&weight)].concat());
        }
    }
    Ok(path)
}

#[test]
fn each_option_matches_pytorch_and_a_control_without_it_does_not() -> Result<()> {
    let figures: Value = serde_json::from_str(include_str!("../data/pytorch-trajectories.json"))?;
    let start = floats(&figures["start"]);
    let change = |path: Vec<f64>| {
        path.iter().zip(start.iter().cycle()).map(|(w, start)| w - start).collect::<Vec<_>>()
    };
    let cases = figures["after_every_third_step"].as_object().unwrap();
    assert_eq!(cases.len(), 16);
    for (case, expected) in cases {
        let expected = change(expected.as_array().unwrap().iter().flat_map(floats).collect());
        let control = match case.as_str() {
            "plain" => "amsgrad",
            "lazy" => "sparse",
            "adafactor" => "whole",
            _ => "plain",
        };
        let levels = PRECISIONS.into_iter().zip([1e-5, 1e-5, 0.04]);
        for (level, tolerance) in levels.skip(usize::from(case == "adafactor")) {
            let error = |case: &str| {
                anyhow::Ok(distance(&change(trajectory(&figures, case, level)?), &expected))
            };
            assert!(error(case)? < tolerance, "{case} at {level}: {}", error(case)?);
            assert!(error(control)? > 2.0 * tolerance, "the control of {case} passes at {level}");
        }
    }
    Ok(())
}
