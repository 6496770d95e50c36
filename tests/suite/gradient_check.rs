use msamp::nn::attention::ScaledDotProduct;
use msamp::nn::{ModuleT, RNN, ops};
use msamp::{GradientReport, check_gradients};

use crate::support::*;
use crate::warnings::assert_warns;

type Loss = Box<dyn Fn() -> candle_core::Result<Tensor>>;
type Pool = fn(&Tensor) -> candle_core::Result<Tensor>;

fn convolutional(vb: nn::VarBuilder, seed: u64, pool: Pool) -> Result<Loss> {
    let padded = nn::Conv2dConfig { padding: 1, ..Default::default() };
    let (first, second) = (
        nn::conv2d(2, 6, 3, padded, vb.pp("first"))?,
        nn::conv2d_no_bias(6, 6, 3, padded, vb.pp("second"))?,
    );
    let (norm, head) = (nn::batch_norm(6, 1e-5, vb.pp("norm"))?, nn::linear(96, 3, vb.pp("head"))?);
    let (x, targets) =
        (normal(seed, &[4, 2, 8, 8]).to_dtype(vb.dtype())?, Tensor::new(&[0u32, 1, 2, 1], CPU)?);
    Ok(Box::new(move || {
        let x = pool(&first.forward(&x)?.relu()?)?;
        let x = norm.forward_t(&second.forward(&x)?, true)?.relu()?;
        nn::loss::cross_entropy(&head.forward(&x.flatten_from(1)?)?.to_dtype(DType::F32)?, &targets)
    }))
}

/// With a tied head, dropout, recomputation, and a key bias.
fn transformer(vb: nn::VarBuilder, seed: u64) -> Result<Loss> {
    let table = nn::embedding(11, 16, vb.pp("table"))?;
    let layer = |name: &str, outputs| nn::linear(16, outputs, vb.pp(name));
    let (q, k, v, mlp) = (layer("q", 16)?, layer("k", 16)?, layer("v", 16)?, layer("mlp", 32)?);
    let (first, last) =
        (nn::layer_norm(16, 1e-5, vb.pp("first"))?, nn::rms_norm(16, 1e-5, vb.pp("last"))?);
    let head = nn::Linear::new(table.embeddings().clone(), None);
    let ids = normal(seed, &[2, 6, 11]).argmax(2)?;
    Ok(Box::new(move || {
        let x = table.forward(&ids)?;
        let normed = first.forward(&x)?;
        let heads = |layer: &dyn Module| layer.forward(&normed)?.reshape((2, 6, 2, 8));
        let attention = ScaledDotProduct::new().causal(true).tokens_first(true);
        let x = (attention.forward(&heads(&q)?, &heads(&k)?, &heads(&v)?)?.flatten_from(2)? + x)?;
        let mlp = mlp.clone();
        let x =
            nn::recompute(&x, move |x| ops::dropout(&ops::swiglu(&mlp.forward(x)?)?, 0.1)? + x)?;
        nn::loss::linear_cross_entropy(&head, &(last.forward(&x)? * 0.25)?, &ids.roll(1, 1)?, None)
    }))
}

fn recurrent(vb: nn::VarBuilder, seed: u64) -> Result<Loss> {
    let (lstm, gru) = (
        nn::lstm(3, 4, Default::default(), vb.pp("lstm"))?,
        nn::gru(4, 4, Default::default(), vb.pp("gru"))?,
    );
    let spread = nn::conv_transpose1d(5, 4, 2, Default::default(), vb.pp("spread"))?;
    let (norm, prelu) =
        (nn::group_norm(2, 4, 1e-5, vb.pp("norm"))?, nn::prelu(Some(4), vb.pp("prelu"))?);
    let x = normal(seed, &[2, 5, 3]).to_dtype(vb.dtype())?;
    Ok(Box::new(move || {
        let x = gru.states_to_tensor(&gru.seq(&lstm.states_to_tensor(&lstm.seq(&x)?)?)?)?;
        let y = x.reshape((2, 5, 4))?.apply(&spread)?.apply(&norm)?.apply(&prelu)?;
        nn::loss::mse(&y.to_dtype(DType::F32)?, &normal(seed + 1, y.dims()))
    }))
}

fn checked(
    (seed, dtype, level): (u64, DType, OptLevel),
    build: impl Fn(nn::VarBuilder, u64) -> Result<Loss>,
) -> Result<GradientReport> {
    let varmap = VarMap::new();
    let loss = build(nn::seeded_var_builder(&varmap, seed, dtype, CPU), seed)?;
    let _optimizer = optimizer_at(&varmap, level, rate(0.1))?;
    nn::seed_dropout(seed);
    let before = snapshot(&varmap);
    let report = check_gradients(&varmap, loss)?;
    assert!(snapshot(&varmap) == before);
    Ok(report)
}

fn settings() -> impl Iterator<Item = (u64, DType, OptLevel)> {
    let kinds =
        [(DType::F32, OptLevel::O0), (DType::F32, OptLevel::O2), (DType::F64, OptLevel::O0)];
    (0..SEEDS).flat_map(move |seed| kinds.map(|(dtype, level)| (seed, dtype, level)))
}

const SEEDS: u64 = 5;

const OWN_MODELS: [fn(nn::VarBuilder, u64) -> Result<Loss>; 3] =
    [|vb, seed| convolutional(vb, seed, |x| ops::max_pool2d(x, 2, 2)), transformer, recurrent];

#[test]
fn the_librarys_own_layers_are_confirmed_without_a_word() -> Result<()> {
    assert_warns(&[], || {
        for (setting, build) in
            settings().flat_map(|setting| OWN_MODELS.map(|build| (setting, build)))
        {
            let report = checked(setting, build)?;
            let is_resolved = report.unresolved.iter().all(|name| name == "k.bias");
            assert!(report.passed() && is_resolved, "{setting:?}: {report}");
        }
        Ok(())
    })
}

#[test]
fn a_16_bit_model_raises_no_false_alarm() -> Result<()> {
    for (seed, build) in (0..SEEDS).flat_map(|seed| OWN_MODELS.map(|build| (seed, build))) {
        for (dtype, level) in
            [(DType::BF16, OptLevel::O0), (DType::F16, OptLevel::O0), (DType::BF16, OptLevel::O2)]
        {
            let report = checked((seed, dtype, level), build)?;
            let faults = report.wrong.len() + report.cut.len() + report.no_effect.len();
            assert!(faults == 0, "seed {seed} in {dtype:?} at {level}: {report}");
        }
    }
    Ok(())
}

#[test]
fn candles_max_pool_makes_the_variables_before_it_wrong() -> Result<()> {
    for setting in settings() {
        let report = checked(setting, |vb, seed| convolutional(vb, seed, |x| x.max_pool2d(2)))?;
        assert!(
            report.wrong == ["first.bias", "first.weight"] && report.right.len() == 5,
            "{setting:?}: {report}"
        );
        assert!(!report.passed() && report.to_string().contains(": first.bias, first.weight"));
    }
    Ok(())
}

#[test]
fn a_router_that_is_read_out_is_cut_and_what_feeds_it_is_wrong() -> Result<()> {
    let mixture = |vb: nn::VarBuilder, seed: u64| -> Result<Loss> {
        let layer = |name: &str, outputs| nn::linear_no_bias(8, outputs, vb.pp(name));
        let (input, router, experts) =
            (layer("input", 8)?, layer("router", 2)?, [layer("e0", 8)?, layer("e1", 8)?]);
        let x = normal(seed, &[12, 8]).to_dtype(vb.dtype())?;
        Ok(Box::new(move || {
            let x = input.forward(&x)?;
            let shares = ops::softmax_last_dim(&router.forward(&x)?)?
                .to_dtype(DType::F64)?
                .to_vec2::<f64>()?;
            let shares = Tensor::new(shares, CPU)?.to_dtype(x.dtype())?;
            let part =
                |at: usize| experts[at].forward(&x)?.broadcast_mul(&shares.narrow(1, at, 1)?);
            (part(0)? + part(1)?)?.sin()?.sqr()?.mean_all()
        }))
    };
    for setting in settings() {
        let report = checked(setting, mixture)?;
        let is_named = report.cut == ["router.weight"] && report.wrong == ["input.weight"];
        assert!(is_named && report.right.len() == 2, "{setting:?}: {report}");
    }
    Ok(())
}

#[test]
fn the_variables_behind_a_weight_derived_at_load_time_have_no_effect() -> Result<()> {
    let derived = |vb: nn::VarBuilder, seed: u64| -> Result<Loss> {
        let init = nn::Init::Randn { mean: 0.0, stdev: 0.3 };
        let (a, b) = (vb.get_with_hints((2, 8), "a", init)?, vb.get((8, 2), "b")?);
        let adapted =
            nn::Linear::new((vb.get_with_hints((8, 8), "w", init)? + b.matmul(&a)?)?, None);
        let (head, _unused) = (nn::linear(8, 1, vb.pp("head"))?, vb.get(3, "unused")?);
        let x = normal(seed, &[12, 8]).to_dtype(vb.dtype())?;
        Ok(Box::new(move || x.apply(&adapted)?.tanh()?.apply(&head)?.sqr()?.mean_all()))
    };
    for setting in settings().take(3) {
        let report = checked(setting, derived)?;
        assert!(
            report.no_effect == ["a", "b", "unused", "w"] && report.right.len() == 2,
            "{setting:?}: {report}"
        );
    }
    Ok(())
}

#[test]
fn a_gradient_that_is_a_tenth_off_partly_missing_or_nan_is_wrong() -> Result<()> {
    let (names, start) = (["half", "nan", "right", "tenth"], normal(0, &[30, 30]));
    let varmap = map_of(&names.map(|name| (name, &start)));
    let [half, nan, right, tenth] = names.map(|name| entry(&varmap, name));
    let report = check_gradients(&varmap, || {
        let half = Tensor::cat(&[half.narrow(0, 0, 15)?, half.narrow(0, 15, 15)?.detach()], 0)?;
        let tenth = ((tenth.as_tensor() * 0.9)? + (tenth.detach() * 0.1)?)?;
        let nan = nan.sub(&nan)?.sqrt()?;
        (half + tenth + nan + right.as_tensor())?.sin()?.mean_all()
    })?;
    assert!(report.wrong == ["half", "nan", "tenth"] && report.right == ["right"], "{report}");
    Ok(())
}

#[test]
fn a_check_in_the_middle_of_a_run_changes_none_of_its_bits() -> Result<()> {
    let run = |checks: bool| -> Result<Vec<u8>> {
        let varmap = VarMap::new();
        let loss = transformer(seeded(&varmap, 0), 0)?;
        let mut optimizer = optimizer_at(&varmap, OptLevel::O2, rate(0.01))?;
        nn::seed_dropout(0);
        for _ in 0..2 {
            if checks {
                nn::no_grad(|| check_gradients(&varmap, &loss))?.assert_passed();
            }
            optimizer.backward_step(&loss()?)?;
        }
        state_bytes(&optimizer)
    };
    assert!(run(true)? == run(false)?);
    Ok(())
}

#[test]
fn a_loss_that_cannot_be_checked_is_a_typed_error_that_changes_nothing() -> Result<()> {
    let varmap = map_of(&[("w", &normal(0, &[4])), ("zeros", &Tensor::zeros(4, DType::F32, CPU)?)]);
    let (w, before, mut calls) = (entry(&varmap, "w"), snapshot(&varmap), 0.0);
    assert_fails!(check_gradients(&varmap, || w.sqr()), Error::InvalidArgument { .. });
    assert_fails!(check_gradients(&varmap, || w.sum_all()? * f64::NAN), Error::NotFinite { .. });
    assert_fails!(check_gradients(&VarMap::new(), || w.sum_all()), Error::NothingToTrain);
    let mut counted = || {
        calls += 1.0;
        calls
    };
    assert_fails!(
        check_gradients(&varmap, || w.sum_all()? + counted()),
        Error::UnrepeatableLoss { .. }
    );
    let failing = || if counted() > 8.0 { w.reshape(5) } else { w.sum_all() };
    assert_fails!(check_gradients(&varmap, failing), Error::Candle(_));
    assert_eq!(snapshot(&varmap), before);
    Ok(())
}

#[test]
fn a_loss_that_levels_off_within_a_masters_rounding_is_not_called_wrong() -> Result<()> {
    let varmap = map_of(&[("weight", &normal(0, &[32, 32]))]);
    let layer = nn::Linear::new(entry(&varmap, "weight").into_inner(), None);
    let _optimizer = initialize(&varmap, None, OptLevel::O2)?;
    let start = layer.weight().detach();
    let loss =
        || (((layer.weight() - &start)? * normal(1, &[32, 32]))?.sum_all()? * 1e4)?.tanh()? + 3.0;
    let report = check_gradients(&varmap, loss)?;
    assert!(report.wrong.is_empty(), "{report}");
    Ok(())
}

#[test]
fn what_the_forward_writes_is_restored_and_a_bias_that_cancels_is_not_called_cut() -> Result<()> {
    let varmap = VarMap::new();
    let norm = candle_nn::batch_norm(4, 1e-5, seeded(&varmap, 0).pp("norm"))?;
    let reward = nn::linear(4, 1, seeded(&varmap, 0).pp("reward"))?;
    let before = snapshot(&varmap);
    let report = check_gradients(&varmap, || {
        let score = |seed| reward.forward(&norm.forward_train(&normal(seed, &[6, 4]))?.tanh()?);
        ops::sigmoid(&(score(0)? - score(1)?)?)?.log()?.mean_all()
    })?;
    assert_eq!(report.right, ["norm.bias", "norm.weight", "reward.weight"]);
    assert_eq!([report.no_effect, report.unresolved].concat(), ["reward.bias"]);
    assert!(snapshot(&varmap) == before);
    Ok(())
}

#[test]
fn every_kind_of_adapter_passes_at_its_start() -> Result<()> {
    let on_ends = Lora::new(2, 4.0).targets(["table", "q", "lm_head"]);
    for lora in [
        on_ends.clone(),
        on_ends.dora(true),
        Lora::new(2, 4.0).targets(["q"]).trainable_tokens([0, 3, 7]),
    ] {
        let varmap = VarMap::new();
        let loss = transformer(seeded(&varmap, 0), 0)?;
        Adapters::attach(&varmap, lora, |_| true)?;
        let report = msamp::check_gradients(&varmap, loss)?;
        let is_trained = |name: &&String| name.starts_with("base_model.");
        assert!(
            report.passed() && report.right.iter().eq(snapshot(&varmap).keys().filter(is_trained)),
            "{report}"
        );
    }
    Ok(())
}
