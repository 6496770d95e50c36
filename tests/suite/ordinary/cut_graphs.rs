//! Layers that never get a gradient, and gradients that a loss takes for constants.

use super::*;

/// Attention whose queries and keys candle's softmax cuts off.
fn cut_attention() -> Result<(impl Fn(u64) -> Fallible<Tensor>, VarMap)> {
    let varmap = VarMap::new();
    let vb = seeded(&varmap, 0);
    let norm = nn::rms_norm(16, 1e-5, vb.pp("norm"))?;
    let [q, k, v] = ["q", "k", "v"].map(|name| nn::linear_no_bias(16, 16, vb.pp(name)).unwrap());
    let loss = move |batch| {
        let x = normal(batch, &[5, 16]);
        let scores = x.apply(&q)?.apply(&norm)?.matmul(&x.apply(&k)?.t()?)?;
        nn::loss::mse(&candle_nn::ops::softmax_last_dim(&scores)?.matmul(&x.apply(&v)?)?, &x)
    };
    Ok((loss, varmap))
}

#[test]
fn a_layer_that_runs_and_never_gets_a_gradient_is_refused_at_the_tenth_step() -> Result<()> {
    const CUT: [&str; 3] = ["k.weight", "norm.weight", "q.weight"];
    for way in 0..3 {
        let (loss, varmap) = cut_attention()?;
        let mut optimizer = start(&varmap, 0.01)?;
        optimizer.configure(|options| options.step_in_backward = way == 2)?;
        let (steps, error) = first_error(20, |batch| match way {
            0 => optimizer.step(&loss(batch)?.backward()?),
            _ => optimizer.backward_step(&loss(batch)?),
        })
        .unwrap();
        let text = error.to_string();
        assert!(matches!(error, Error::MissingGradients { names } if names == CUT), "{text}");
        assert_eq!((steps, optimizer.applied_steps()), (9, 9));
        assert_fails!(optimizer.backward_step(&loss(0)?), Error::MissingGradients { .. });

        // Each of the lines that the error gives lets the run go on.
        assert!(text.contains(&format!("optimizer.freeze(|name| {CUT:?}.contains(&name))?")));
        assert!(text.contains("optimizer.configure(|options| options.allow_unused = true)?"));
        match way {
            0 => optimizer.freeze(|name| CUT.contains(&name))?,
            _ => optimizer.configure(|options| options.allow_unused = true)?,
        }
        assert!(first_error(20, |batch| optimizer.backward_step(&loss(batch)?)).is_none());
    }
    Ok(())
}

#[test]
fn a_recurrent_layer_or_a_table_that_is_cut_is_refused_too() -> Result<()> {
    use msamp::nn::RNN;
    let (model, varmap) = Mlp::seeded(0)?;
    let table = nn::embedding(4, 4, seeded(&varmap, 0).pp("table"))?;
    let gru = nn::gru(4, 4, Default::default(), seeded(&varmap, 0).pp("gru"))?;
    let mut optimizer = start(&varmap, 0.01)?;
    let error = first_error(20, |batch| {
        gru.seq(&table.forward(&Tensor::new(&[[1u32, 2]], CPU)?)?)?;
        optimizer.backward_step(&model.loss(batch)?)
    });
    assert!(
        matches!(&error, Some((9, Error::MissingGradients { names })) if names.len() == 5),
        "{error:?}"
    );
    Ok(())
}

#[test]
fn a_pinn_is_refused_whatever_its_input_first_passes_through() -> Result<()> {
    let preparations: [fn(&Tensor) -> Fallible<Tensor>; 5] = [
        |x| x.affine(2.0, -1.0),
        |x| x.sin(),
        |x| Tensor::cat(&[x.narrow(1, 8, 8)?, x.narrow(1, 0, 8)?], 1),
        |x| Ok(x.clone()),
        |x| Ok(x.clone()),
    ];
    for (prepare, level) in preparations.into_iter().zip(PRECISIONS.into_iter().cycle()) {
        let (model, varmap) = Mlp::seeded(0)?;
        let mut optimizer = optimizer_at(&varmap, level, rate(0.01))?;
        model.train(&mut optimizer, 0..2)?;
        let x = variable(0, &[24, 16]);
        let slope = || -> Fallible<Tensor> {
            Ok(model.forward(&prepare(&x)?)?.sum_all()?.backward()?.get(&x).unwrap().clone())
        };
        let loss = (model.loss(0)? + slope()?.sqr()?.mean_all()?)?;
        assert_fails!(optimizer.backward_step(&loss), Error::NoBackward { advice, .. } if advice.contains("CANDLE_GRAD_DO_NOT_DETACH"));
        // As a constant, or through its sign, it is a right program.
        for direction in [slope()?.detach(), slope()?.sign()?] {
            optimizer
                .backward_step(&model.forward(&(x.detach() + direction)?)?.sqr()?.mean_all()?)?;
        }
    }
    Ok(())
}
