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
