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
