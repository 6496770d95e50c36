//! The four methods of `Tensor` whose gradient is wrong, and what only looks like them.

use super::*;

type Op = fn(&Tensor) -> Fallible<Tensor>;

/// A convolution to 4 x 6 x 6, then `op`, then a head.
struct Network {
    conv: nn::Conv2d,
    head: nn::Linear,
    op: Op,
    optimizer: LbAdamW,
    varmap: VarMap,
}

impl Network {
    fn new(op: Op) -> Result<Self> {
        let varmap = VarMap::new();
        let conv = nn::conv2d(2, 4, 3, Default::default(), seeded(&varmap, 0).pp("conv"))?;
        let features = op(&normal(0, &[3, 4, 6, 6]))?.elem_count() / 3;
        let head = nn::linear_no_bias(features, 16, seeded(&varmap, 0).pp("head"))?;
        Ok(Self { conv, head, op, optimizer: start(&varmap, 0.01)?, varmap })
    }

    fn loss(&self, is_recomputed: bool) -> Fallible<Tensor> {
        let (conv, op, x) = (self.conv.clone(), self.op, normal(1, &[3, 2, 8, 8]));
        let body = move |x: &Tensor| op(&conv.forward(x)?);
        let features = if is_recomputed { nn::recompute(&x, body)? } else { body(&x)? };
        self.head.forward(&features.flatten_from(1)?)?.sqr()?.mean_all()
    }

    /// The result of each way to take a first step, on a network of its own.
    fn first_steps(op: Op) -> Result<Vec<msamp::Result<()>>> {
        let mut results = Vec::new();
        for way in 0..5 {
            let mut network = Self::new(op)?;
            network.optimizer.configure(|options| options.step_in_backward = way == 4)?;
            let (loss, before) = (network.loss(way == 3)?, snapshot(&network.varmap));
            let result = match way {
                0 => msamp::backward(&loss).and_then(|grads| network.optimizer.step(&grads)),
                1 => loss.backward().and_then(|grads| network.optimizer.step(&grads)),
                _ => network.optimizer.backward_step(&loss),
            };
            assert_eq!(result.is_err(), snapshot(&network.varmap) == before, "way {way}");
            results.push(result.map_err(Error::from));
        }
        Ok(results)
    }
}

fn side_by_side(parts: [Tensor; 2]) -> Fallible<Tensor> {
    Tensor::cat(&[parts[0].flatten_from(1)?, parts[1].flatten_from(1)?], 1)
}

fn there_and_back(x: &Tensor) -> Fallible<Tensor> {
    x.upsample_nearest2d(12, 12)?.tanh()?.avg_pool2d(2)
}

#[test]
fn each_wrong_gradient_is_refused_in_each_models_first_pass() -> Result<()> {
    let cases: [(&str, Op); 13] = [
        ("max_pool2d", |x| side_by_side([x.max_pool2d(2)?, x.clone()])),
        ("max_pool2d", |x| x.relu()?.max_pool2d((3, 2))),
        ("max_pool2d", |x| x.max_pool2d(6)),
        ("avg_pool2d", |x| x.avg_pool2d(4)),
        ("avg_pool2d", |x| x.narrow(3, 0, 5)?.avg_pool2d(2)),
        ("upsample_nearest2d", |x| side_by_side([x.upsample_nearest2d(12, 12)?, x.tanh()?])),
        ("upsample_nearest2d", |x| x + there_and_back(x)?),
        ("upsample_nearest2d", |x| there_and_back(x)? * x),
        ("upsample_nearest2d", |x| Tensor::cat(&[x.clone(), there_and_back(x)?], 1)),
        ("upsample_nearest1d", |x| {
            let x = x.flatten_from(2)?;
            side_by_side([x.upsample_nearest1d(72)?, x])
        }),
        ("unfold", |x| x.unfold(2, 2, 2)),
        ("unfold", |x| x.unfold(3, 3, 1)),
        ("unfold", |x| x.unfold(2, 3, 3)?.unfold(3, 3, 3)),
    ];
    for (index, (expected, op)) in cases.into_iter().enumerate() {
        for result in Network::first_steps(op)? {
            let text = format!("{result:?}");
            let Err(error @ Error::WrongGradient { .. }) = result else {
                panic!("{index}: {text}")
            };
            assert!(
                error.to_string().contains(&format!("nn::ops::{expected}`")),
                "{index}: {error}"
            );
        }
    }
    Ok(())
}

#[test]
fn a_right_gradient_is_never_refused() -> Result<()> {
    let cases: [Op; 14] = [
        |x| side_by_side([nn::ops::max_pool2d(&x.relu()?, 2, 2)?, x.clone()]),
        |x| nn::ops::avg_pool2d(x, 4, 4),
        |x| x + nn::ops::upsample_nearest2d(x, 12, 12)?.tanh()?.avg_pool2d(2)?,
        |x| nn::ops::unfold(x, 2, 2, 2),
        |x| x.avg_pool2d(3),
        |x| x.max_pool2d(1),
        there_and_back,
        // Backward comes to the other use after the upsampling, and adds to its gradient.
        |x| side_by_side([x.tanh()?, x.upsample_nearest2d(12, 12)?]),
        |x| x.unfold(3, 2, 2),
        |x| x.broadcast_sub(&x.max_keepdim(3)?)?.exp(),
        |x| x.sum_keepdim((2, 3)),
        |x| x.reshape((3, 4, 3, 2, 6))?.transpose(3, 4),
        |x| side_by_side([x.narrow(2, 0, 3)?, x.narrow(3, 0, 2)?.contiguous()?]),
        |x| {
            let x = x.mean_keepdim((2, 3))?;
            side_by_side([x.broadcast_as((3, 4, 2, 2))?.contiguous()?, Tensor::cat(&[&x, &x], 2)?])
        },
    ];
    for (index, op) in cases.into_iter().enumerate() {
        let network = Network::new(op)?;
        let report = msamp::check_gradients(&network.varmap, || network.loss(false))?;
        assert!(report.passed(), "{index}: {report}");
        for result in Network::first_steps(op)? {
            assert!(result.is_ok(), "{index}: {result:?}");
        }
    }
    Ok(())
}

#[test]
fn a_branch_that_first_runs_later_is_audited_then() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let conv = nn::conv2d(1, 2, 3, Default::default(), seeded(&varmap, 0).pp("conv"))?;
    let mut optimizer = start(&varmap, 0.01)?;
    model.train(&mut optimizer, 0..3)?;
    let pooled = conv.forward(&normal(0, &[1, 1, 6, 6]))?.max_pool2d(2)?.sum_all()?;
    let loss = (model.loss(0)? + pooled)?;
    for _ in 0..2 {
        assert_fails!(optimizer.backward_step(&loss), Error::WrongGradient { .. });
    }
    Ok(())
}

#[test]
fn a_blank_first_batch_is_judged_too() -> Result<()> {
    let cases: [(bool, Op); 3] = [
        (true, |x| x.max_pool2d(2)),
        (false, |x| x.avg_pool2d(2)),
        (false, |x| nn::ops::max_pool2d(x, 2, 2)),
    ];
    for (is_wrong, op) in cases {
        let mut network = Network::new(op)?;
        let images = network.conv.forward(&Tensor::zeros((3, 2, 8, 8), DType::F32, CPU)?)?;
        let loss = network.head.forward(&op(&images)?.flatten_from(1)?)?.sqr()?.mean_all()?;
        match network.optimizer.backward_step(&loss).map_err(Error::from) {
            Err(Error::WrongGradient { method: "max_pool2d", .. }) if is_wrong => {}
            Ok(()) if !is_wrong => {}
            other => panic!("{is_wrong}: {other:?}"),
        }
    }
    Ok(())
}

#[test]
fn an_empty_piece_of_a_concatenation_is_no_suspect() -> Result<()> {
    let op: Op = |x| {
        let x = x.flatten_from(2)?;
        let x = x.broadcast_sub(&x.mean_keepdim(2)?)?;
        Tensor::cat(&[x.tanh()?, x.narrow(2, 36, 0)?], 2)
    };
    Network::first_steps(op)?.into_iter().try_for_each(|result| Ok(result?))
}
