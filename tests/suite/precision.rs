//! What the low-bit formats could lose over a run: each is kept, or reported.

use crate::support::*;

/// The mean distance that the weights of `[rows, 256]` move, from zero, under `gradient(step)`.
fn mean_fall(
    (level, rows): (OptLevel, usize),
    steps: u64,
    change: impl FnOnce(&mut Options),
    gradient: impl Fn(u64) -> Tensor,
) -> Result<f64> {
    let varmap = map_of(&[("w", &Tensor::zeros((rows, 256), DType::F32, CPU)?)]);
    let (w, mut optimizer) = (entry(&varmap, "w"), optimizer_at(&varmap, level, rate(1e-4))?);
    optimizer.configure(change)?;
    (0..steps).try_for_each(|step| optimizer.step(&store(&[(&w, &gradient(step))])))?;
    Ok(-scalar(&w.mean_all()?))
}

#[test]
fn amsgrads_maximum_does_not_creep_on_rounding_noise() -> Result<()> {
    let gradients: Vec<_> =
        (0..20_000).map(|step| normal(step, &[1, 256]) + 0.3).collect::<Result<_, _>>()?;
    let fall = |level, second_moment_8bit| {
        let change =
            |own: &mut Options| (own.amsgrad, own.second_moment_8bit) = (true, second_moment_8bit);
        mean_fall((level, 1), 20_000, change, |step| gradients[step as usize].clone())
    };
    let expected = fall(OptLevel::O0, false)?;
    for second_moment_8bit in [false, true] {
        let share = fall(OptLevel::O2, second_moment_8bit)? / expected;
        assert!((share - 1.0).abs() < 0.02, "{share} with 8 bits at {second_moment_8bit}");
    }
    Ok(())
}
