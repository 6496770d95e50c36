//! Updating during backward: an ordinary step's bits, or an honest report.

use std::sync::atomic::{AtomicBool, Ordering};

use rayon::prelude::*;

use crate::support::*;

type Loss = fn(&Net, &Tensor) -> candle_core::Result<Tensor>;

#[derive(Clone)]
struct Net {
    table: nn::Embedding,
    layers: [nn::Linear; 3],
    head: nn::Linear,
    varmap: VarMap,
}

impl Net {
    fn new(config: Config) -> Result<(Self, AnyAdam)> {
        let varmap = VarMap::new();
        let vb = seeded(&varmap, 0);
        let table = nn::embedding(9, 64, vb.pp("table"))?;
        let layer = |name| nn::linear(64, 64, vb.pp(name));
        let (layers, head) = (
            [layer("a")?, layer("b")?, layer("c")?],
            nn::Linear::new(table.embeddings().clone(), None),
        );
        let params = ParamsFusedAdam { weight_decay: 0.1, ..rate(0.02) };
        let mut optimizer =
            initialize_with(&varmap, FusedAdam::from_varmap(&varmap, params)?, config)?.1;
        optimizer.set_group(
            ParamGroup::matching(|name| name.starts_with("b.")).lr_ratio(0.5).betas(0.0, 0.9),
        )?;
        optimizer.configure(|options| {
            (options.schedule, options.track_health) = (Some(Schedule::cosine(1, 9)), true)
        })?;
        Ok((Self { table, layers, head, varmap }, optimizer.into()))
    }

    fn through(&self, order: &[usize], x: &Tensor) -> candle_core::Result<Tensor> {
        order.iter().try_fold(x.clone(), |x, &at| self.layers[at].forward(&x)?.tanh())
    }

    fn recomputed(&self, order: &'static [usize], x: &Tensor) -> candle_core::Result<Tensor> {
        let net = self.clone();
        nn::recompute(x, move |x| net.through(order, x))
    }

    fn loss(&self, body: Loss, step: u32) -> candle_core::Result<Tensor> {
        let ids = Tensor::new(&[step % 9, 1, 5], CPU)?;
        let hidden = body(self, &self.table.forward(&ids)?)?;
        nn::loss::linear_cross_entropy(&self.head, &hidden, &Tensor::new(&[2u32, 3, 4], CPU)?, None)
    }
}

fn early() -> Config<'static> {
    Config::new(OptLevel::O2).step_in_backward(true)
}

const PLAIN: Loss = |net, x| net.through(&[0, 1, 2], x);

const BODIES: [Loss; 10] = [
    PLAIN,
    |net, x| net.through(&[0, 1, 0, 2, 0, 1, 0, 0, 0, 0, 0], x),
    |net, x| net.recomputed(&[0, 2], &net.recomputed(&[1, 0], &net.through(&[0], x)?)?),
    // One block inside another, which also captures a tensor from outside.
    |net, x| {
        let (inner, captured) = (net.clone(), net.through(&[0], x)?);
        let other = captured.clone();
        nn::recompute(x, move |x| inner.through(&[1], &(inner.recomputed(&[2, 1], x)? + &other)?))?
            + captured
    },
    // A block reads `c` as a constant, and runs again after the only use that trains it.
    |net, x| {
        let inner = net.clone();
        let block = move |x: &Tensor| x * nn::no_grad(|| inner.through(&[2], x))?;
        net.through(&[0, 1, 2], &nn::recompute(x, block)?)
    },
    |net, x| net.through(&[0, 1, 2], &x.matmul(&net.layers[1].weight())?),
    |net, x| {
        net.through(&[0, 1, 2], &x.matmul(&entry(&net.varmap, "c.weight").to_dtype(DType::F32)?)?)
    },
    |net, x| net.through(&[0, 1, 2], &nn::full_precision(|| net.through(&[2], x))?),
    // `b` gets no gradient.
    |net, x| net.through(&[0, 2], x),
    |net, x| net.through(&[0, 1, 2], &x.matmul(&nn::no_grad(|| net.layers[2].weight()))?),
];

fn trained(config: Config, body: Loss) -> Result<(Snapshot, Vec<StepReport>)> {
    let (net, mut optimizer) = Net::new(config)?;
    let mut reports = Vec::new();
    for step in 0..3 {
        optimizer.backward_step(&net.loss(body, step)?)?;
        reports.extend(optimizer.last_report().cloned());
    }
    assert_eq!(optimizer.applied_steps(), 3);
    Ok((state_tensors(&optimizer)?, reports))
}

#[test]
fn shared_tied_and_recomputed_weights_get_an_ordinary_steps_bits() -> Result<()> {
    let configs: [fn() -> Config<'static>; 5] = [
        || Config::new(OptLevel::O2),
        || Config::new(OptLevel::O1).f32_master(true),
        || Config::new(OptLevel::O2).recipe(Recipe::PerRow).factored(true),
        || Config::new(OptLevel::O2).recipe(Recipe::Int8),
        || {
            Config::new(OptLevel::O2)
                .exclude(|name| name == "a.weight")
                .freeze(|name| name == "b.bias")
        },
    ];
    for (index, body) in BODIES.into_iter().enumerate() {
        for config in configs {
            let (found, expected) =
                (trained(config().step_in_backward(true), body)?, trained(config(), body)?);
            assert!(found.0 == expected.0, "body {index} under {:?}", config());
            assert_eq!(found.1, expected.1, "body {index}");
        }
    }
    Ok(())
}

#[test]
fn it_gives_the_same_bits_among_rayon_tasks() -> Result<()> {
    let expected = trained(early(), BODIES[2])?;
    (0..6).into_par_iter().try_for_each(|_| {
        assert!(nn::isolated(0, || trained(early(), BODIES[2]))? == expected);
        Ok(())
    })
}

#[test]
fn another_optimizers_layers_are_left_to_it() -> Result<()> {
    let ((ours, mut optimizer), (theirs, _other)) = (Net::new(early())?, Net::new(early())?);
    let before = [&ours, &theirs].map(|net| snapshot(&net.varmap));
    optimizer.backward_step(&(ours.loss(PLAIN, 0)? + theirs.loss(PLAIN, 0)?)?)?;
    assert!(snapshot(&ours.varmap) != before[0] && snapshot(&theirs.varmap) == before[1]);
    Ok(())
}

fn changed_since(before: &Snapshot, varmap: &VarMap) -> Vec<String> {
    let now = snapshot(varmap);
    assert!(now.values().flatten().all(|value| value.is_finite()));
    now.into_iter().filter(|(name, own)| *own != before[name]).map(|(name, _)| name).collect()
}

#[test]
fn a_gradient_that_is_not_finite_reaches_no_weight_and_the_report_names_those_updated() -> Result<()>
{
    // The root of zero has an infinite slope, which spoils every gradient before it.
    fn spoilt(x: &Tensor) -> candle_core::Result<Tensor> {
        x + (x - x.detach())?.sqrt()?
    }
    let cases: [(Loss, &[&str]); 3] = [
        (|net, x| spoilt(&net.through(&[0, 1, 2], x)?), &[]),
        (
            |net, x| net.through(&[1, 2], &spoilt(&net.through(&[0], x)?)?),
            &["b.weight", "c.weight"],
        ),
        (|net, x| net.through(&[0, 1, 2], &spoilt(x)?), &["a.weight", "b.weight", "c.weight"]),
    ];
    for (body, updated) in cases {
        let ((net, mut optimizer), folder) = (Net::new(early())?, tempfile::tempdir()?);
        let before = snapshot(&net.varmap);
        optimizer.backward_step(&net.loss(body, 0)?)?;
        let report = optimizer.last_report().unwrap();
        assert!(matches!(report.skipped, Some(SkipReason::NonFiniteGradient { .. })));
        assert_eq!(report.updated_before_skip, updated);
        assert_eq!(changed_since(&before, &net.varmap), updated);
        assert_eq!((optimizer.applied_steps(), optimizer.skipped_steps()), (0, 1));

        let (other, mut loader) = Net::new(early())?;
        optimizer.save_checkpoint(folder.path().join("state"))?;
        loader.load_checkpoint(folder.path().join("state"))?;
        optimizer.backward_step(&net.loss(PLAIN, 1)?)?;
        loader.backward_step(&other.loss(PLAIN, 1)?)?;
        assert!(
            optimizer.last_report().unwrap().applied()
                && state_bytes(&optimizer)? == state_bytes(&loader)?
        );
    }
    Ok(())
}

#[test]
fn an_error_or_a_panic_in_backward_leaves_the_optimizer_whole() -> Result<()> {
    let (net, mut optimizer) = Net::new(early())?;
    let before = snapshot(&net.varmap);
    let random: Loss = |net, x| {
        net.through(
            &[1, 2],
            &nn::recompute(&net.through(&[0], x)?, |x| x + x.randn_like(0.0, 1.0)?)?,
        )
    };
    assert_fails!(optimizer.backward_step(&net.loss(random, 0)?), Error::RecomputeMismatch);
    let report = optimizer.last_report().unwrap();
    assert_eq!(report.skipped, Some(SkipReason::Failed));
    assert_eq!(report.updated_before_skip, ["b.weight", "c.weight"]);
    assert_eq!(changed_since(&before, &net.varmap), report.updated_before_skip);

    let panicking: Loss = |net, x| {
        let has_run = AtomicBool::new(false);
        let block = move |x: &Tensor| {
            if has_run.swap(true, Ordering::Relaxed) { panic!("on purpose") } else { x.tanh() }
        };
        net.through(&[0, 1, 2], &nn::recompute(x, block)?)
    };
    let (before, loss) = (snapshot(&net.varmap), net.loss(panicking, 0)?);
    assert!(
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| optimizer.backward_step(&loss)))
            .is_err()
    );
    assert_eq!(
        changed_since(&before, &net.varmap),
        optimizer.last_report().unwrap().updated_before_skip
    );
    optimizer.backward_step(&net.loss(PLAIN, 0)?)?;
    assert_eq!((optimizer.applied_steps(), optimizer.skipped_steps()), (1, 2));
    Ok(())
}

#[test]
fn what_needs_all_the_gradients_at_once_is_an_error_and_changes_nothing() -> Result<()> {
    let (net, mut optimizer) = Net::new(early())?;
    let (before, grads) = (state_bytes(&optimizer)?, net.loss(PLAIN, 0)?.backward()?);
    assert!(optimizer.grad_norm(&grads)? > 0.0);
    assert_fails!(optimizer.step(&grads), Error::ConflictingSettings { .. });
    assert_fails!(optimizer.accumulate(&grads), Error::ConflictingSettings { .. });
    let (row, values) = (Tensor::new(&[1u32], CPU)?, normal(0, &[1, 64]));
    assert_fails!(
        optimizer.accumulate_rows("table.weight", &row, &values),
        Error::ConflictingSettings { .. }
    );
    assert_fails!(
        optimizer.configure(|options| options.max_grad_norm = Some(1.0)),
        Error::ConflictingSettings { .. }
    );

    let ((_, mut clipping), folder) = (Net::new(Config::new(OptLevel::O2))?, tempfile::tempdir()?);
    clipping.configure(|options| options.max_grad_norm = Some(1.0))?;
    clipping.save_checkpoint(folder.path().join("state"))?;
    assert_fails!(
        optimizer.load_checkpoint(folder.path().join("state")),
        Error::ConflictingSettings { .. }
    );
    assert!(state_bytes(&optimizer)? == before);

    let weights = snapshot(&net.varmap);
    optimizer.configure(|options| options.strict = true)?;
    assert_fails!(
        optimizer.backward_step(&net.loss(BODIES[8], 0)?),
        Error::MissingGradients { .. }
    );
    assert!(snapshot(&net.varmap) == weights);

    optimizer.configure(|options| options.step_in_backward = false)?;
    optimizer.accumulate(&grads)?;
    assert_fails!(
        optimizer.configure(|options| options.step_in_backward = true),
        Error::GradientsPending { .. }
    );
    let mut full = optimizer_at(&Mlp::seeded(0)?.1, OptLevel::O0, rate(0.1))?;
    assert_fails!(
        full.configure(|options| options.step_in_backward = true),
        Error::ConflictingSettings { .. }
    );
    Ok(())
}
