use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::support::*;

type Block = Box<dyn Fn(&Tensor) -> candle_core::Result<Tensor> + Send + Sync>;

#[test]
fn recomputed_blocks_give_the_same_gradients_bit_for_bit() -> Result<()> {
    for level in PRECISIONS {
        let run = |recompute: bool| -> Result<(Snapshot, Snapshot)> {
            let (model, varmap) = Mlp::seeded(0)?;
            let vb = seeded(&varmap, 0);
            let (norm, table) =
                (nn::batch_norm(32, 1e-5, vb.pp("norm"))?, nn::embedding(9, 32, vb.pp("table"))?);
            let (outer, optimizer) =
                (nn::linear(32, 32, vb.pp("outer"))?, optimizer_at(&varmap, level, rate(0.1))?);
            let wrap = move |x: &Tensor, block: Block| {
                if recompute { nn::recompute(x, block) } else { block(x) }
            };
            nn::seed_dropout(1);
            let [a, b, c] = model.0;
            // The first block's input is a constant. The second holds a third, and a tensor from outside.
            let x = wrap(
                &normal(0, &[6, 16]),
                Box::new(move |x| nn::ops::dropout(&a.forward(x)?, 0.3)),
            )?;
            let outside = table.forward(&Tensor::new(&[1u32, 2, 3, 1, 2, 8], CPU)?)?;
            let block = move |x: &Tensor| {
                let b = b.clone();
                let inner = wrap(
                    &norm.forward_train(x)?.contiguous()?,
                    Box::new(move |x| nn::ops::dropout(&b.forward(x)?, 0.3)),
                )?;
                outer.forward(&(inner * &outside)?)
            };
            let grads = c
                .forward(&nn::ops::dropout(&wrap(&x, Box::new(block))?, 0.3)?)?
                .sqr()?
                .sum_all()?
                .backward()?;
            let gradient = |name: &str| {
                Some((name.to_owned(), values(&optimizer.gradient(name, &grads).unwrap()?)))
            };
            Ok((optimizer.variable_names().filter_map(gradient).collect(), snapshot(&varmap)))
        };
        let (plain, recomputed) = (run(false)?, run(true)?);
        assert_eq!(plain.0.len(), 11);
        assert!(plain.0 == recomputed.0, "the gradients differ at {level}");
        assert!(plain.1 == recomputed.1, "the running statistics differ at {level}");
    }
    Ok(())
}

#[test]
fn a_block_that_changes_before_backward_is_refused() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let mut optimizer = optimizer_at(&varmap, OptLevel::O2, rate(0.1))?;
    let loss = nn::recompute(&normal(0, &[4, 16]), move |x| model.forward(x))?.sum_all()?;
    optimizer.backward_step(&loss)?;
    assert_fails!(loss.backward(), Error::RecomputeMismatch);
    Ok(())
}

#[test]
fn blocks_that_capture_earlier_outputs_each_run_twice() -> Result<()> {
    for (level, nested) in [(OptLevel::O0, false), (OptLevel::O0, true), (OptLevel::O2, false)] {
        let run = |recompute: bool| -> Result<(Vec<f64>, usize)> {
            let (varmap, runs) = (VarMap::new(), Arc::new(AtomicUsize::new(0)));
            let layers = (0..20).map(|index| nn::linear(8, 8, seeded(&varmap, 0).pp(index)));
            let layers = layers.collect::<Result<Vec<_>, _>>()?;
            let optimizer = optimizer_at(&varmap, level, rate(0.1))?;
            let (mut before, mut x) = (normal(0, &[4, 8]), normal(1, &[4, 8]));
            for layer in layers {
                // One use of the earlier output is direct, and one goes through an op outside.
                let (direct, halved, runs) = (before.clone(), (&before * 0.5)?, runs.clone());
                let block = move |x: &Tensor| {
                    runs.fetch_add(1, Ordering::Relaxed);
                    let direct = direct.clone();
                    let add = move |x: &Tensor| x + &direct;
                    let sum = if nested && recompute { nn::recompute(x, add) } else { add(x) }?;
                    layer.forward(&sum)?.tanh()? - &halved
                };
                let next = if recompute { nn::recompute(&x, block) } else { block(&x) }?;
                (before, x) = (x, next);
            }
            let grads = x.sqr()?.sum_all()?.backward()?;
            let of = |name| values(&optimizer.gradient(name, &grads).unwrap().unwrap());
            Ok((optimizer.variable_names().flat_map(of).collect(), runs.load(Ordering::Relaxed)))
        };
        let ((expected, _), (found, runs)) = (run(false)?, run(true)?);
        assert_eq!(runs, 40);
        let error = distance(&found, &expected);
        assert!(error < if level == OptLevel::O0 { 1e-5 } else { 0.01 }, "{error} at {level}");
    }
    Ok(())
}

#[test]
fn an_op_that_runs_a_backward_of_its_own_finds_its_gradients_there() -> Result<()> {
    /// Gives the gradient of `x + softmax(x)`, whatever its forward is.
    struct Nested;
    impl candle_core::CustomOp1 for Nested {
        fn name(&self) -> &'static str {
            "nested"
        }
        fn cpu_fwd(
            &self,
            x: &candle_core::CpuStorage,
            layout: &candle_core::Layout,
        ) -> candle_core::Result<(candle_core::CpuStorage, candle_core::Shape)> {
            Ok((x.clone(), layout.shape().clone()))
        }
        fn bwd(&self, x: &Tensor, _: &Tensor, dy: &Tensor) -> candle_core::Result<Option<Tensor>> {
            let x = Var::from_tensor(&x.detach())?;
            let y = (x.as_tensor() + nn::ops::softmax_last_dim(&x)?)?;
            Ok((y * dy)?.sum_all()?.backward()?.remove(&x).map(|gradient| gradient.detach()))
        }
    }
    let (x, dy) = (variable(0, &[2, 3]), normal(1, &[2, 3]));
    let gradient =
        |y: Tensor| -> Result<Tensor> { Ok((y * &dy)?.sum_all()?.backward()?.remove(&x).unwrap()) };
    let expected = gradient((x.as_tensor() + nn::ops::softmax_last_dim(&x)?)?)?;
    assert_close(&gradient(nn::recompute(&x, |x| x.apply_op1(Nested))?)?, &expected, 1e-6);
    Ok(())
}
