//! The whole blocks, against the same layers composed by hand with one attention for each sequence.

use msamp::nn::attention::ScaledDotProduct;
use msamp::nn::{AttentionBlock, GatedMlp, Positions, Projection};

use crate::fused_ops::differentiate;
use crate::support::*;

const WIDTH: usize = 40;
const HEAD: usize = 12;

#[derive(Clone, Copy, Debug, Default)]
struct Kind {
    has_biases: bool,
    /// On every layer but the key's, over a base that is constant.
    has_adapters: bool,
    window: Option<usize>,
    sees_ahead: bool,
}

/// An attention block with four query heads and two key heads, and then an MLP.
#[derive(Clone)]
struct Layer {
    kind: Kind,
    norms: [nn::LayerNorm; 2],
    projections: [Projection; 7],
    tables: [Tensor; 2],
}

impl Layer {
    fn new(kind: Kind, varmap: &VarMap, dtype: DType) -> Result<Self> {
        let vb = nn::seeded_var_builder(varmap, 0, dtype, CPU);
        let random = |mean| nn::Init::Randn { mean, stdev: 0.2 };
        let norm = |name: &str| -> Result<nn::LayerNorm> {
            let weight = vb.pp(name).get_with_hints(WIDTH, "weight", random(1.0))?;
            Ok(match kind.has_biases {
                true => nn::LayerNorm::new(
                    weight,
                    vb.pp(name).get_with_hints(WIDTH, "bias", random(0.0))?,
                    1e-5,
                ),
                false => nn::RmsNorm::new(weight, 1e-5).into(),
            })
        };
        let projection = |name: &str, inputs: usize, outputs: usize| -> Result<Projection> {
            Ok(nn::linear_b(inputs, outputs, kind.has_biases && name != "key", vb.pp(name))?.into())
        };
        let angles = normal(7, &[200, HEAD / 2]);
        let layer = Self {
            kind,
            norms: [norm("first")?, norm("second")?],
            projections: [
                projection("query", WIDTH, 4 * HEAD)?,
                projection("key", WIDTH, 2 * HEAD)?,
                projection("values", WIDTH, 2 * HEAD)?,
                projection("output_", 4 * HEAD, WIDTH)?,
                projection("gate", WIDTH, 70)?,
                projection("up", WIDTH, 70)?,
                projection("downward", 70, WIDTH)?,
            ],
            tables: [angles.cos()?, angles.sin()?],
        };
        if kind.has_adapters {
            let whole = ["key", "first", "second"];
            Adapters::attach(varmap, Lora::new(6, 12.0).also_train(whole), |_| true)?;
            stir(varmap)?;
        }
        Ok(layer)
    }

    fn blocks(&self) -> msamp::Result<(AttentionBlock, GatedMlp)> {
        let ([first, second], [q, k, v, o, gate, up, down]) =
            (self.norms.clone(), self.projections.clone());
        let attention =
            AttentionBlock::new(first, q, k, v, o, HEAD)?.causal(!self.kind.sees_ahead).scale(0.2);
        let attention = self.kind.window.into_iter().fold(attention, AttentionBlock::window);
        Ok((attention, GatedMlp::new(second, gate, up, down)?))
    }

    fn positions(&self) -> Positions {
        Positions::new().rotary(&self.tables[0], &self.tables[1])
    }

    fn whole(&self, x: &Tensor, positions: &Positions) -> candle_core::Result<Tensor> {
        let (attention, mlp) = self.blocks()?;
        mlp.forward(&attention.forward(x, positions)?)
    }

    /// `x` is `[tokens, width]`.
    fn by_hand(&self, x: &Tensor, lengths: &[usize]) -> candle_core::Result<Tensor> {
        let ([q, k, v, o, gate, up, down], [cos, sin]) = (&self.projections, &self.tables);
        let normed = self.norms[0].forward(x)?;
        let (q, k, v) = (q.forward(&normed)?, k.forward(&normed)?, v.forward(&normed)?);
        let (mut mixed, mut start) = (Vec::new(), 0);
        for &length in lengths.iter().filter(|&&length| length > 0) {
            let heads = |x: &Tensor| x.narrow(0, start, length)?.reshape((1, length, (), HEAD));
            let rotated = |x: &Tensor| nn::rotary_emb::rope_thd(&heads(x)?, cos, sin);
            let mask = mask(length, length, !self.kind.sees_ahead, self.kind.window);
            let attention = ScaledDotProduct::new().tokens_first(true).scale(0.2).bias(&mask);
            mixed.push(
                attention
                    .forward(&rotated(&q)?, &rotated(&k)?, &heads(&v)?)?
                    .reshape((length, ()))?,
            );
            start += length;
        }
        let x = (x + o.forward(&Tensor::cat(&mixed, 0)?)?)?;
        let normed = self.norms[1].forward(&x)?;
        &x + down.forward(&(gate.forward(&normed)?.silu()? * up.forward(&normed)?)?)?
    }
}

/// What hides keys when it is added to the scores. The last query lines up with the last key.
fn mask(queries: usize, keys: usize, is_causal: bool, window: Option<usize>) -> Tensor {
    let cells = (0..queries * keys).map(|cell| {
        let (own, key) = (cell / keys + keys - queries, cell % keys);
        let is_seen =
            (key <= own || !is_causal) && window.is_none_or(|span| own.abs_diff(key) < span);
        if is_seen { 0.0 } else { f32::NEG_INFINITY }
    });
    Tensor::from_vec(cells.collect(), (queries, keys), CPU).unwrap()
}

/// What `run` adds to its input, the input's gradient, and each variable's, with their names.
fn observed(
    x: &Tensor,
    varmap: &VarMap,
    optimizer: &AnyAdam,
    run: impl Fn(&Tensor) -> candle_core::Result<Tensor>,
) -> Result<Vec<(String, Tensor)>> {
    let x = Var::from_tensor(x)?;
    let (y, dy) = (run(&x)?, normal(99, x.dims()).to_dtype(x.dtype())?);
    let grads = (&y * &dy)?.sum_all()?.backward()?;
    optimizer.grad_norm(&grads)?;
    let mut all =
        vec![("y".into(), (y - x.as_tensor())?), ("x".into(), (grads.get(&x).unwrap() - dy)?)];
    for name in
        snapshot(varmap).into_keys().filter(|name| !optimizer.frozen_names().contains(&&**name))
    {
        all.push((name.clone(), optimizer.gradient(&name, &grads)?.expect("it has a gradient")));
    }
    Ok(all)
}

#[track_caller]
fn assert_all_close(found: &[(String, Tensor)], expected: &[(String, Tensor)], tolerance: f64) {
    assert_eq!(found.len(), expected.len());
    for ((name, found), (_, expected)) in found.iter().zip(expected) {
        let error = distance(&values(found), &values(expected));
        assert!(error <= tolerance, "{name} is off by {error}, over {tolerance}");
    }
}

fn kinds() -> [Kind; 4] {
    let plain = Kind::default();
    [
        plain,
        Kind { has_biases: true, window: Some(20), ..plain },
        Kind { has_adapters: true, sees_ahead: true, ..plain },
        Kind { has_adapters: true, has_biases: true, window: Some(3), sees_ahead: true },
    ]
}

const LENGTHS: [usize; 5] = [70, 1, 0, 130, 17];

#[test]
fn before_initialize_they_have_the_composed_ops_gradients() -> Result<()> {
    for kind in kinds() {
        for (dtype, tolerance) in
            [(DType::F32, 2e-5), (DType::F64, 1e-6), (DType::BF16, 0.05), (DType::F16, 0.01)]
        {
            // candle has no product in BF16 on the CPU, so there the hand-made layer is the F32 one.
            let hand_dtype = if dtype == DType::F64 { dtype } else { DType::F32 };
            let [found, expected] =
                [(dtype, true), (hand_dtype, false)].map(|(dtype, is_whole)| {
                    let varmap = VarMap::new();
                    let layer = Layer::new(kind, &varmap, dtype)?;
                    let (x, optimizer) = (
                        normal(1, &[218, WIDTH]).to_dtype(dtype)?,
                        optimizer_at(&varmap, OptLevel::O0, rate(0.0))?,
                    );
                    observed(&x, &varmap, &optimizer, |x| match is_whole {
                        true => layer.whole(x, &layer.positions().lengths(&LENGTHS)),
                        false => layer.by_hand(x, &LENGTHS),
                    })
                });
            assert_all_close(&found?, &expected?, tolerance);
        }
    }
    Ok(())
}

#[test]
fn under_every_recipe_they_are_as_close_to_f32_as_the_composed_ops() -> Result<()> {
    let x = normal(1, &[218, WIDTH]);
    for kind in kinds() {
        for (recipe, tolerance) in
            [(Recipe::PerTensor, 0.25), (Recipe::PerRow, 0.25), (Recipe::Int8, 0.08)]
        {
            let varmap = VarMap::new();
            let layer = nn::frozen_as_fp8_with(recipe, || {
                Ok(Layer::new(kind, &varmap, DType::F32).unwrap())
            })?;
            let (_, optimizer) =
                initialize_with(&varmap, None, Config::new(OptLevel::O2).recipe(recipe))?;
            let whole = |x: &Tensor| layer.whole(x, &layer.positions().lengths(&LENGTHS));
            let by_hand = |x: &Tensor| layer.by_hand(x, &LENGTHS);
            let exact = observed(&x, &varmap, &optimizer, |x| nn::full_precision(|| by_hand(x)))?;
            let precise = observed(&x, &varmap, &optimizer, |x| nn::full_precision(|| whole(x)))?;
            // The weights' gradients are still stored in FP8.
            assert_all_close(&precise[..2], &exact[..2], 2e-5);
            assert_all_close(&precise, &exact, 0.01);

            let [found, composed] = [
                observed(&x, &varmap, &optimizer, whole)?,
                observed(&x, &varmap, &optimizer, by_hand)?,
            ];
            assert_all_close(&found, &exact, tolerance);
            let [error, composed_error] = [found, composed].map(|all| {
                all.iter()
                    .zip(&exact)
                    .map(|(own, exact)| distance(&values(&own.1), &values(&exact.1)))
                    .sum::<f64>()
            });
            // Int8 blocks also round what they keep for backward.
            let most = if recipe == Recipe::Int8 { 1.5 } else { 1.2 };
            assert!(
                (0.7..most).contains(&(error / composed_error)),
                "{error} against {composed_error}: {kind:?}, {recipe}"
            );
        }
    }
    Ok(())
}

#[test]
fn finite_differences_confirm_every_variable_before_and_after_initialize() -> Result<()> {
    let (varmap, x) = (VarMap::new(), normal(1, &[2, 5, WIDTH]));
    let layer = Layer::new(kinds()[3], &varmap, DType::F32)?;
    let loss = || (layer.whole(&x, &layer.positions())? * normal(2, x.dims()))?.sum_all();
    msamp::check_gradients(&varmap, loss)?.assert_passed();
    let _optimizer = initialize(&varmap, None, OptLevel::O2)?;
    msamp::check_gradients(&varmap, loss)?.assert_passed();
    Ok(())
}

#[test]
fn a_sequence_gives_what_it_would_alone_and_a_batch_is_sequences_of_one_length() -> Result<()> {
    let (varmap, x) = (VarMap::new(), normal(1, &[3, 30, WIDTH]));
    let layer = Layer::new(kinds()[1], &varmap, DType::F32)?;
    let _optimizer =
        initialize_with(&varmap, None, Config::new(OptLevel::O2).recipe(Recipe::PerRow))?;
    let run = |x: &Tensor, lengths: &[usize]| layer.whole(x, &layer.positions().lengths(lengths));
    assert_eq!(values(&run(&x, &[30; 3])?), values(&layer.whole(&x, &layer.positions())?));
    let (rows, mut other) = (x.flatten_to(1)?, normal(2, &[90, WIDTH]));
    other = other.slice_assign(&[11..50, 0..WIDTH], &rows.narrow(0, 11, 39)?)?;
    let [own, beside_others] =
        [rows, other].map(|x| values(&run(&x, &[11, 39, 40]).unwrap().narrow(0, 11, 39).unwrap()));
    assert_eq!(own, beside_others);
    Ok(())
}

#[test]
fn each_is_one_node_and_follows_freezing_recomputation_and_evaluation() -> Result<()> {
    let (varmap, x) = (VarMap::new(), normal(1, &[9, WIDTH]));
    let layer = Layer::new(Kind::default(), &varmap, DType::F32)?;
    let frozen = ["query.weight", "key.weight", "values.weight"];
    let config = Config::new(OptLevel::O2).freeze(|name| frozen.contains(&name));
    let (_, optimizer) = initialize_with(&varmap, None, config)?;
    let y = layer.whole(&x, &layer.positions())?;
    // The other nodes only join weights to the graph, and hold at most three values.
    let holds_activations = |node: &&&Tensor| !node.is_variable() && node.elem_count() > 3;
    assert_eq!(y.sorted_nodes().iter().filter(holds_activations).count(), 2);
    assert!(!nn::no_grad(|| layer.whole(&x, &layer.positions()))?.track_op());

    let again = layer.clone();
    let recomputed = nn::recompute(&x, move |x| again.whole(x, &again.positions()))?;
    let [plain, recomputed] =
        [y, recomputed].map(|y| y.sqr().unwrap().sum_all().unwrap().backward().unwrap());
    for name in ["first.weight", "output_.weight", "gate.weight"] {
        let [plain, recomputed] = [&plain, &recomputed]
            .map(|grads| values(&optimizer.gradient(name, grads).unwrap().unwrap()));
        assert!(plain == recomputed && plain.iter().any(|&x| x != 0.0), "{name}");
    }
    Ok(())
}

#[test]
fn shapes_that_do_not_fit_are_errors_and_no_tokens_are_not() -> Result<()> {
    let layer = Layer::new(Kind::default(), &VarMap::new(), DType::F32)?;
    let (norm, [q, k, v, o, gate, up, down]) = (&layer.norms[0], &layer.projections);
    let attention = |[q, k, v, o]: [&Projection; 4], head| {
        AttentionBlock::new(norm.clone(), q.clone(), k.clone(), v.clone(), o.clone(), head)
    };
    for head in [0, 16] {
        assert_fails!(attention([q, k, v, o], head), Error::InvalidArgument { .. });
    }
    for layers in [[q, k, q, o], [q, k, v, down], [o, k, v, o]] {
        assert_fails!(attention(layers, HEAD), Error::WrongShape { .. });
    }
    assert_fails!(
        GatedMlp::new(norm.clone(), gate.clone(), q.clone(), down.clone()),
        Error::WrongShape { .. }
    );
    assert_fails!(
        GatedMlp::new(norm.clone(), gate.clone(), up.clone(), o.clone()),
        Error::WrongShape { .. }
    );

    let (block, x, table) =
        (attention([q, k, v, o], HEAD)?, normal(1, &[2, 4, WIDTH]), &layer.tables[0]);
    let short = table.narrow(0, 0, 4)?;
    let positions = [
        Positions::new().lengths(&[4, 3]),
        Positions::new().lengths(&[usize::MAX, 9]),
        Positions::new().lengths(&[3, 5]).rotary(&short, &short),
        Positions::new().rotary(table, &table.narrow(1, 0, 5)?),
    ];
    let failures = positions.map(|positions| failure(block.forward(&x, &positions)));
    assert_eq!(failures, ["InvalidArgument", "InvalidArgument", "WrongShape", "WrongShape"]);
    let inputs = [x.narrow(2, 0, 39)?, x.unsqueeze(0)?, x.to_dtype(DType::I64)?];
    let failures = inputs.map(|wrong| failure(block.forward(&wrong, &Positions::new())));
    assert_eq!(failures, ["WrongShape", "WrongShape", "WrongDtype"]);
    assert_fails!(
        block.clone().window(0).forward(&x, &Positions::new()),
        Error::InvalidArgument { .. }
    );
    assert_eq!(layer.whole(&x.narrow(1, 0, 0)?, &layer.positions())?.dims(), [2, 0, WIDTH]);
    Ok(())
}

/// F64 takes candle's own ops. The longest case has two tasks for each head.
#[test]
fn windows_and_lengths_equal_a_mask_fused_and_composed() -> Result<()> {
    for (queries, keys, is_causal, window) in
        [(5, 150, true, 70), (70, 70, false, 9), (520, 520, true, 100)]
    {
        let inputs = [(0, 2, queries), (1, 1, keys), (2, 1, keys)]
            .map(|(seed, heads, tokens)| normal(seed, &[1, heads, tokens, 5]));
        let (mut attention, mut hidden) = (
            ScaledDotProduct::new().causal(is_causal).window(window),
            mask(queries, keys, is_causal, Some(window)),
        );
        if queries == keys {
            attention = attention.lengths(&[4, keys - 4]);
            let is_late = Tensor::arange(0, keys as i64, CPU)?.ge(4i64)?;
            hidden = (hidden
                + is_late
                    .unsqueeze(0)?
                    .broadcast_eq(&is_late.unsqueeze(1)?)?
                    .to_dtype(DType::F32)?
                    .log()?)?;
        }
        let masked = ScaledDotProduct::new().bias(&hidden);
        let expected =
            differentiate(&|x| masked.forward(&x[0], &x[1], &x[2]), &inputs, DType::F64)?;
        for dtype in [DType::F32, DType::F64] {
            let found = differentiate(&|x| attention.forward(&x[0], &x[1], &x[2]), &inputs, dtype)?;
            found
                .iter()
                .zip(&expected)
                .for_each(|(found, expected)| assert_close(found, expected, 1e-5));
        }
    }
    Ok(())
}

#[test]
fn a_weights_rounding_changes_with_its_smallest_moves_and_averages_out() -> Result<()> {
    for recipe in RECIPES {
        let varmap = VarMap::new();
        let layer = Layer::new(Kind::default(), &varmap, DType::F32)?;
        let _optimizer = initialize_with(&varmap, None, Config::new(OptLevel::O2).recipe(recipe))?;
        let (mlp, weight) = (layer.blocks()?.1, entry(&varmap, "downward.weight"));
        let (x, start) = (normal(1, &[8, WIDTH]), weight.to_dtype(DType::F32)?.detach());
        let mut outputs = Vec::new();
        for seed in 0..20 {
            weight.set(&(&start + (normal(seed, start.dims()) * 5e-5)?)?.to_dtype(DType::F16)?)?;
            outputs.push(values(&(nn::no_grad(|| mlp.forward(&x))? - &x)?));
            assert_eq!(outputs[seed as usize], values(&(mlp.forward(&x)? - &x)?));
        }
        let mean = |all: &[Vec<f64>]| {
            (0..8 * WIDTH)
                .map(|at| all.iter().map(|own| own[at]).sum::<f64>() / 10.0)
                .collect::<Vec<_>>()
        };
        let (apart, of_means) = (
            distance(&outputs[0], &outputs[1]),
            distance(&mean(&outputs[..10]), &mean(&outputs[10..])),
        );
        assert!(apart > 0.02 && of_means < apart / 2.0, "{apart} and {of_means} under {recipe}");
    }
    Ok(())
}
