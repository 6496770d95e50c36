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
fn a_layer_that_stays_frozen_and_a_bare_variable_without_a_gradient_draw_one_each() -> Result<()> {
    let expected =
        ["reached b.weight. A layer that `Config::freeze`", "has reached gain so far. Either"];
    assert_warns(&expected, || {
        let (model, varmap) = Mlp::seeded(0)?;
        seeded(&varmap, 0).get(4, "gain")?;
        initialize_with(
            &varmap,
            None,
            Config::new(OptLevel::O2).freeze(|name| name == "b.weight"),
        )?;
        model.train(&mut LbAdamW::from_varmap(&varmap, Default::default())?, 0..25)
    })
}

#[test]
fn each_way_to_lose_an_adapters_training_draws_one_or_an_error() -> Result<()> {
    assert_warns(&["holds the model already"], || {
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
        assert_fails!(adapters.save(&folder, None), Error::Mismatch { name, .. } if name == "a.bias");
        Ok(())
    })
}
