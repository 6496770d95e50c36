//! What the library says on stderr, and when it says nothing.

use crate::processes::stderr_of;
use crate::support::*;

/// Each of `expected` must be in exactly one warning, and there must be no others.
#[track_caller]
pub fn assert_warns(expected: &[&str], work: impl FnOnce() -> Result<()>) -> Result<()> {
    if let Some(stderr) = stderr_of(work)? {
        let once = expected.iter().all(|text| stderr.matches(text).count() == 1);
        assert!(once && stderr.matches("msamp: warning").count() == expected.len(), "{stderr}");
    }
    Ok(())
}

#[test]
fn candles_optimizer_over_weights_that_ours_holds_draws_a_warning() -> Result<()> {
    assert_warns(&["`a.weight` was dropped", "`table.weight` was dropped"], || {
        let varmap = VarMap::new();
        let table = nn::embedding(4, 4, seeded(&varmap, 0).pp("table"))?;
        let layer = nn::linear(4, 4, seeded(&varmap, 0).pp("a"))?;
        let loss = || layer.forward(&table.forward(&Tensor::new(&[1u32], CPU)?)?)?.sum_all();
        let mut ours = initialize(&varmap, None, OptLevel::O2)?.1;
        ours.backward_step(&loss()?)?;
        let mut sgd = nn::SGD::new(varmap.all_vars(), 0.1)?;
        (0..3).try_for_each(|_| Ok(sgd.backward_step(&loss()?)?))
    })
}

#[test]
fn networks_that_train_in_turn_draw_none_until_one_is_left_out() -> Result<()> {
    assert_warns(&["`idle.weight` was dropped"], || {
        let network = |name: &str| -> Result<_> {
            let varmap = VarMap::new();
            let layer = nn::linear_no_bias(4, 4, seeded(&varmap, 0).pp(name))?;
            Ok((layer, initialize(&varmap, None, OptLevel::O2)?.1))
        };
        let [(first, mut one), (second, mut other), (idle, _unused)] =
            [network("first")?, network("second")?, network("idle")?];
        let loss = || normal(0, &[2, 4]).apply(&first)?.apply(&second)?.apply(&idle)?.sum_all();
        for _ in 0..3 {
            one.backward_step(&loss()?)?;
            (0..5).try_for_each(|_| other.backward_step(&loss()?))?;
        }
        Ok(())
    })
}

#[test]
fn a_penalty_over_the_varmaps_f16_masters_draws_a_warning() -> Result<()> {
    assert_warns(&["F16 entries for a.weight, b.weight, c.weight"], || {
        let (model, varmap) = Mlp::seeded(0)?;
        let mut optimizer = initialize(&varmap, None, OptLevel::O2)?.1;
        for _ in 0..2 {
            let mut loss = model.loss(0)?;
            for var in varmap.all_vars() {
                loss = (loss + (var.to_dtype(DType::F32)?.sqr()?.sum_all()? * 1e-7)?)?;
            }
            optimizer.backward_step(&loss)?;
        }
        Ok(())
    })
}

#[test]
fn a_frozen_layer_under_a_new_optimizer_is_told_apart_from_a_cut_one() -> Result<()> {
    let expected =
        ["reached b.weight. A layer that `Config::freeze`", "reached a.bias, a.weight. Either"];
    assert_warns(&expected, || {
        let (model, varmap) = Mlp::seeded(0)?;
        initialize_with(
            &varmap,
            None,
            Config::new(OptLevel::O2).freeze(|name| name == "b.weight"),
        )?;
        let cut = Tensor::new(model.0[0].forward(&normal(0, &[2, 16]))?.to_vec2::<f32>()?, CPU)?;
        let loss = cut.apply(&model.0[1])?.apply(&model.0[2])?.sum_all()?;
        Ok(LbAdamW::from_varmap(&varmap, Default::default())?.backward_step(&loss)?)
    })
}

#[test]
fn each_way_to_lose_an_adapters_training_draws_one() -> Result<()> {
    assert_warns(
        &["holds the model already", "lacks the changes to a.bias:", "keeps the adapters apart"],
        || {
            let ((model, varmap), folder) = (Mlp::seeded(0)?, tempfile::tempdir()?);
            let _of_the_head = AdamW::new_lr(vec![entry(&varmap, "c.bias")], 0.1)?;
            let adapters = msamp::Adapters::attach(
                &varmap,
                msamp::models::Lora::new(2, 4.0).also_train(["c"]),
                |_| true,
            )?;
            let (handle, mut optimizer) = initialize(&varmap, None, OptLevel::O2)?;
            model.train(&mut optimizer, 0..3)?;
            adapters.save(&folder, None)?;
            handle.set([("a.bias", normal(0, &[32]))])?;
            adapters.save(&folder, None)?;
            Ok(handle.export(folder.path().join("model"))?)
        },
    )
}
