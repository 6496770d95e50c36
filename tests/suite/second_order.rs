//! Losses that use a gradient from an earlier backward pass.

use std::path::Path;

use msamp::nn::attention::ScaledDotProduct;

use crate::processes::{as_child, child, succeed};
use crate::support::*;

type Op<'a> = &'a dyn Fn(&Tensor) -> candle_core::Result<Tensor>;

fn penalty(op: Op, x: &Var) -> candle_core::Result<Tensor> {
    let y = op(x)?;
    let grads = (y.sqr()? * normal(9, y.dims()))?.sum_all()?.backward()?;
    grads.get(x).unwrap().sqr()?.sum_all()
}

/// Runs `test` in a process where candle keeps the graph of its backward pass.
fn with_second_derivatives(test: impl FnOnce() -> Result<()>) -> Result<()> {
    if as_child().is_some() {
        return test();
    }
    let stderr = succeed(child(Path::new("."))?.env("CANDLE_GRAD_DO_NOT_DETACH", "1"))?;
    assert!(!stderr.contains("warning"), "{stderr}");
    Ok(())
}

fn for_each_op(check: impl Fn(&str, Op) -> Result<()>) -> Result<()> {
    let (gain, angles) = (normal(1, &[8]), normal(2, &[4, 4]));
    let targets = Tensor::new(&[0u32, 7, 2, 2], CPU)?;
    let constant = nn::Linear::new(normal(3, &[8, 8]), None);
    let frozen = nn::frozen_as_fp8(|| Ok(nn::Linear::new(normal(3, &[8, 8]), None)))?;
    let rows = |x: &Tensor| x.reshape((4, 8));
    let ops: [(&str, Op); 17] = [
        ("silu", &|x| nn::ops::silu(x)),
        ("mish", &|x| nn::ops::mish(x)),
        ("gelu", &|x| nn::ops::activate(x, nn::Activation::Gelu)),
        ("max_pool2d", &|x| nn::ops::max_pool2d(x, 2, 1)),
        ("upsample", &|x| nn::ops::upsample_bilinear2d(x, 5, 11, false)),
        ("softmax", &|x| nn::ops::softmax_last_dim(x)),
        ("rms_norm", &|x| nn::ops::rms_norm(x, &gain, 1e-5)),
        ("layer_norm", &|x| nn::ops::layer_norm(x, &gain, &gain, 1e-5)),
        ("rope", &|x| nn::rotary_emb::rope(x, &angles.cos()?, &angles.sin()?)),
        ("swiglu", &|x| nn::ops::swiglu(x)),
        ("attention", &|x| ScaledDotProduct::new().causal(true).forward(x, x, x)),
        ("dropout", &|x| nn::isolated(0, || nn::ops::dropout(x, 0.3))),
        ("recompute", &|x| nn::recompute(x, |x| x.tanh())),
        ("constant layer", &|x| constant.forward(x)),
        ("frozen layer", &|x| frozen.forward(x)),
        ("cross_entropy", &|x| nn::loss::cross_entropy(&rows(x)?, &targets)),
        ("head", &|x| nn::loss::linear_cross_entropy(&constant, &rows(x)?, &targets, None)),
    ];
    ops.into_iter().try_for_each(|(name, op)| check(name, op))
}

#[test]
fn second_derivatives_of_every_fused_op_match_finite_differences() -> Result<()> {
    with_second_derivatives(|| {
        for_each_op(|name, op| {
            let x = variable(0, &[1, 1, 4, 8]);
            let gradient = penalty(op, &x)?.backward()?.get(&x).unwrap().detach();
            let direction =
                (normal(5, x.dims()) + (&gradient * (8.0 / scalar(&gradient.norm()?)))?)?;
            let at = |step: f64| -> Result<f64> {
                Ok(scalar(&penalty(op, &Var::from_tensor(&(x.detach() + (&direction * step)?)?)?)?))
            };
            let measured = (at(1e-3)? - at(-1e-3)?) / 2e-3;
            let computed = scalar(&(gradient * &direction)?.sum_all()?);
            assert!(
                (measured / computed - 1.0).abs() < 0.01,
                "{name}: {measured} against {computed}"
            );
            Ok(())
        })
    })
}

#[test]
fn a_gradient_penalty_trains_converted_layers_as_it_does_candles() -> Result<()> {
    with_second_derivatives(|| {
        let (x, plain_map) = (variable(0, &[24, 16]), VarMap::new());
        let plain = [("a", 16, 32), ("b", 32, 32), ("c", 32, 8)].map(|(name, inputs, outputs)| {
            candle_nn::linear(inputs, outputs, seeded(&plain_map, 0).pp(name)).unwrap()
        });
        let forward =
            |x: &Tensor| x.apply(&plain[0])?.tanh()?.apply(&plain[1])?.tanh()?.apply(&plain[2]);
        let expected = penalty(&forward, &x)?.backward()?;
        for level in PRECISIONS {
            let (model, varmap) = Mlp::seeded(0)?;
            let optimizer = optimizer_at(&varmap, level, rate(0.1))?;
            let grads = penalty(&|x| model.forward(x), &x)?.backward()?;
            for name in optimizer.variable_names() {
                let expected = expected.get(&entry(&plain_map, name)).unwrap();
                assert_close(&optimizer.gradient(name, &grads)?.unwrap(), expected, 0.04);
            }
        }
        Ok(())
    })
}

#[test]
fn without_candles_switch_a_used_gradient_is_refused_unless_detached() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let mut optimizer = optimizer_at(&varmap, OptLevel::O2, rate(0.1))?;
    let (x, before) = (variable(0, &[24, 16]), snapshot(&varmap));
    let loss = (model.loss(0)? + penalty(&|x| model.forward(x), &x)?)?;
    assert_fails!(optimizer.backward_step(&loss), Error::NoBackward { advice, .. } if advice.contains("CANDLE_GRAD_DO_NOT_DETACH"));
    assert_eq!(snapshot(&varmap), before);

    let grads = model.forward(&x)?.sum_all()?.backward()?;
    let moved = (x.detach() + grads.get(&x).unwrap().detach())?;
    optimizer.backward_step(&model.forward(&moved)?.sum_all()?)?;

    for_each_op(|name, op| {
        // Behind candle's own `reshape`, the gradient is a constant before it gets to `x`.
        if !["cross_entropy", "head"].contains(&name) {
            let loss = penalty(op, &variable(0, &[1, 1, 4, 8]))?;
            assert_fails!(loss.backward(), Error::NoBackward { .. });
        }
        Ok(())
    })
}
