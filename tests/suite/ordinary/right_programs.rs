//! Programs that are right, and must train with no error and no warning.

use super::*;
use crate::warnings::assert_warns;

fn quietly(program: impl FnOnce() -> Result<()>) -> Result<()> {
    assert_warns(&[], program)
}

#[test]
fn a_gan_with_two_optimizers() -> Result<()> {
    quietly(|| {
        let (generator, own) = Mlp::seeded(0)?;
        let other = VarMap::new();
        let [wide, verdict] =
            [("wide", 8, 32), ("verdict", 32, 1)].map(|(name, inputs, outputs)| {
                nn::linear(inputs, outputs, seeded(&other, 1).pp(name)).unwrap()
            });
        let judge = |x: &Tensor| x.apply(&wide)?.tanh()?.apply(&verdict);
        let start = |varmap: &VarMap, lr| {
            let params = nn::ParamsAdamW { lr, beta1: 0.5, ..Default::default() };
            anyhow::Ok(
                initialize(varmap, nn::AdamW::new(varmap.all_vars(), params)?, OptLevel::O2)?.1,
            )
        };
        let (mut of_generator, mut of_judge) = (start(&own, 1e-3)?, start(&other, 4e-3)?);
        let fake = |seed| generator.forward(&normal(seed, &[32, 16]));
        let mut means = Vec::new();
        for step in 0..300 {
            let real = ((normal(step + 1000, &[32, 8]) * 0.3)? + 2.0)?;
            let right = nn::ops::log_sigmoid(&judge(&real)?)?;
            let wrong = nn::ops::log_sigmoid(&judge(&fake(step)?.detach())?.neg()?)?;
            of_judge.backward_step(&(right + wrong)?.mean_all()?.neg()?)?;
            let loss = nn::ops::log_sigmoid(&judge(&fake(step)?)?)?.mean_all()?.neg()?;
            of_generator.step(&loss.backward()?)?;
            means.push(scalar(&fake(step)?.mean_all()?));
        }
        let late = means[200..].iter().sum::<f64>() / 100.0;
        assert!(means[0].abs() < 0.5 && (late - 2.0).abs() < 0.5, "{late}");
        Ok(())
    })
}

#[test]
fn a_target_network_that_is_copied_from_the_trained_one() -> Result<()> {
    quietly(|| {
        for is_converted in [false, true] {
            let ((model, varmap), (target, copies)) = (Mlp::seeded(0)?, Mlp::seeded(1)?);
            let mut optimizer = start(&varmap, 0.01)?;
            let _never_stepped = is_converted.then(|| start(&copies, 0.01)).transpose()?;
            let before = scalar(&model.loss(0)?);
            for batch in 0..80 {
                // The target is not detached, so it gets gradients that nothing applies.
                let x = normal(batch, &[24, 16]);
                let apart = nn::loss::mse(&model.forward(&x)?, &target.forward(&x)?)?;
                optimizer.step(&(model.loss(batch)? + (apart * 0.1)?)?.backward()?)?;
                for (copy, var) in sorted_vars(&copies).iter().zip(sorted_vars(&varmap)) {
                    copy.set(&((copy.detach() + var.to_dtype(copy.dtype())?)? * 0.5)?)?;
                }
            }
            assert!(scalar(&target.loss(0)?) < 0.1 * before);
        }
        Ok(())
    })
}

#[test]
fn a_head_that_rests_and_experts_that_get_no_tokens() -> Result<()> {
    quietly(|| {
        let (model, varmap) = Mlp::seeded(0)?;
        let [head, passed_over, given_nothing, evaluated] = ["head", "idle", "empty", "probe"]
            .map(|name| nn::linear(16, 16, seeded(&varmap, 0).pp(name)).unwrap());
        let mut optimizer = start(&varmap, 0.01)?;
        let before = snapshot(&varmap);
        for batch in 0..60 {
            let (x, mut loss) = (normal(batch, &[24, 16]), model.loss(batch)?);
            given_nothing.forward(&x.narrow(0, 0, 0)?)?;
            nn::no_grad(|| evaluated.forward(&x))?;
            if batch >= 50 {
                loss = (loss + x.apply(&head)?.sqr()?.mean_all()?)?;
            }
            optimizer.backward_step(&loss)?;
        }
        assert!(values(&head.weight()) != before["head.weight"]);
        assert!(values(&passed_over.weight()) == before["idle.weight"]);
        Ok(())
    })
}

#[test]
fn a_loop_that_only_logs_gradient_norms() -> Result<()> {
    quietly(|| {
        let (model, varmap) = Mlp::seeded(0)?;
        let mut optimizer = start(&varmap, 0.01)?;
        for batch in 0..30 {
            let loss = model.loss(batch)?;
            let norm = norm_by_hand(&varmap.all_vars(), &loss.backward()?)?;
            // It only looks for some steps, and clamps a weight between the others.
            if batch >= 15 {
                optimizer.backward_step(&loss)?;
                assert!((norm / optimizer.last_report().unwrap().grad_norm - 1.0).abs() < 1e-3);
            }
            let weight = entry(&varmap, "b.weight");
            weight.set(&weight.clamp(-0.3 + 0.01 * batch as f64, 0.3)?)?;
        }
        Ok(())
    })
}

#[test]
fn sharpness_aware_steps_that_move_the_weights_and_back() -> Result<()> {
    quietly(|| {
        let (model, varmap) = Mlp::seeded(0)?;
        let (mut optimizer, vars) = (start(&varmap, 0.01)?, varmap.all_vars());
        let before = scalar(&model.loss(0)?);
        for batch in 0..60 {
            let grads = model.loss(batch)?.backward()?;
            let kept: Vec<_> = vars.iter().map(|var| var.copy().unwrap()).collect();
            for var in &vars {
                var.set(&(var.detach() + (grads.get(var).unwrap() * 0.05)?)?)?;
            }
            let grads = model.loss(batch)?.backward()?;
            vars.iter().zip(&kept).try_for_each(|(var, kept)| var.set(kept))?;
            optimizer.step(&grads)?;
        }
        assert!(scalar(&model.loss(0)?) < 0.1 * before);
        Ok(())
    })
}

#[test]
fn a_bias_that_a_mask_hides() -> Result<()> {
    quietly(|| {
        let (model, varmap) = Mlp::seeded(0)?;
        let hidden = nn::linear(16, 8, seeded(&varmap, 0).pp("hidden"))?;
        let mut optimizer = start(&varmap, 0.01)?;
        let mask = Tensor::zeros((24, 8), DType::U8, CPU)?;
        for batch in 0..30 {
            let x = normal(batch, &[24, 16]);
            let y = mask.where_cond(&hidden.forward(&x)?, &model.forward(&x)?)?;
            let mut grads = y.sqr()?.mean_all()?.backward()?;
            scale_by_hand(&varmap.all_vars(), &mut grads, 0.5)?;
            assert_near(&optimizer.gradient("hidden.bias", &grads)?.unwrap(), &[0.0], 0.0);
            assert!(optimizer.step_with_report(&grads)?.applied());
        }
        Ok(())
    })
}

#[test]
fn a_convolutional_network_on_the_ops_of_nn() -> Result<()> {
    quietly(|| {
        let varmap = VarMap::new();
        let config = nn::Conv2dConfig { padding: 1, ..Default::default() };
        let first = nn::conv2d(1, 4, 3, config, seeded(&varmap, 0).pp("first"))?;
        let second = nn::conv2d(4, 4, 3, config, seeded(&varmap, 0).pp("second"))?;
        let head = nn::linear(16, 2, seeded(&varmap, 0).pp("head"))?;
        let (x, mut optimizer) = (normal(0, &[16, 1, 8, 8]), start(&varmap, 0.02)?);
        let labels = x.flatten_from(1)?.sum(1)?.gt(0.0)?.to_dtype(DType::U32)?;
        let loss = || {
            let wide = first.forward(&x)?.relu()?;
            let narrow = second.forward(&nn::ops::max_pool2d(&wide, 2, 2)?)?;
            let joined = (nn::ops::upsample_nearest2d(&narrow, 8, 8)? + wide)?;
            let features = nn::ops::avg_pool2d(&joined, 3, 3)?.flatten_from(1)?;
            nn::loss::cross_entropy(&head.forward(&features)?, &labels)
        };
        (0..80).try_for_each(|_| optimizer.backward_step(&loss()?))?;
        assert!(scalar(&loss()?) < 0.05);
        Ok(())
    })
}

#[test]
fn adapters_that_learn_well() -> Result<()> {
    quietly(|| {
        let (model, varmap) = crate::decoder::trainable("llama")?;
        msamp::Adapters::attach(&varmap, msamp::models::Lora::new(4, 8.0), |_| true)?;
        let (mut optimizer, loss) = (start(&varmap, 0.02)?, || crate::decoder::text_loss(&model));
        let before = scalar(&loss()?);
        for _ in 0..60 {
            optimizer.backward_step(&loss()?)?;
        }
        assert!(scalar(&loss()?) < 0.6 * before);
        Ok(())
    })
}
