//! The losses of DPO, KTO and GRPO, against values that are worked out by hand.

use msamp::nn::loss::{Grpo, Kto, dpo, group_advantages, grpo, kto};

use crate::support::*;

fn vector(values: &[f32]) -> Var {
    Var::new(values, CPU).unwrap()
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

#[test]
fn dpo_is_finite_at_any_margin_and_leaves_the_reference_alone() -> Result<()> {
    let [chosen, rejected] = [vector(&[-1., -3000., -2.]), vector(&[-5., -1., -3000.])];
    let reference = vector(&[-2., -1., -2.]);
    let loss = dpo(&chosen, &rejected, &reference, &reference, 0.5)?;
    assert_near(&(&loss * 3.0)?, &[1499.5 - sigmoid(2.0).ln()], 1e-3);
    let grads = loss.backward()?;
    let slopes = [sigmoid(-2.0) / 6.0, 1.0 / 6.0, 0.0];
    assert_near(grads.get(&rejected).unwrap(), &slopes, 1e-6);
    assert_near(grads.get(&chosen).unwrap(), &slopes.map(|slope| -slope), 1e-6);
    assert!(grads.get(&reference).is_none());

    let tokens = chosen.unsqueeze(0)?;
    assert_fails!(dpo(&tokens, &tokens, &tokens, &tokens, 0.1), Error::WrongShape { .. });
    assert_fails!(
        dpo(&chosen, &vector(&[0.]), &chosen, &vector(&[0.]), 0.1),
        Error::WrongShape { .. }
    );
    assert_fails!(dpo(&chosen, &chosen, &chosen, &chosen, 0.0), Error::InvalidArgument { .. });
    Ok(())
}

#[test]
fn kto_weights_each_label_and_measures_from_a_kl_of_at_least_zero() -> Result<()> {
    let (log_probs, reference) = (vector(&[-1., -2.]), vector(&[-4., -4.]));
    let settings = Kto { beta: 0.5, good_weight: 1.5, bad_weight: 3.0 };
    for (kl, counted) in [(1.0, 1.0), (-7.0, 0.0)] {
        let expected = 1.5 * sigmoid(0.5 * (counted - 3.0)) + 3.0 * sigmoid(0.5 * (2.0 - counted));
        assert_near(
            &kto(&log_probs, &reference, &[true, false], kl, settings)?,
            &[expected / 2.0],
            1e-6,
        );
    }
    assert!(scalar(&kto(&log_probs, &reference, &[true, false], f64::NAN, settings)?).is_nan());
    assert_fails!(kto(&log_probs, &reference, &[true], 0.0, settings), Error::WrongShape { .. });
    Ok(())
}

#[test]
fn advantages_are_standard_scores_at_any_size_of_the_rewards() -> Result<()> {
    let unit = 0.25 / (0.5 + 1e-4);
    assert!(
        distance(&group_advantages(&[1., 0., 0., 0.])?, &[3.0 * unit, -unit, -unit, -unit]) < 1e-12
    );
    assert_eq!(group_advantages(&[0.1; 7])?, [0.0; 7]);
    assert!(distance(&group_advantages(&[f64::MAX, 0.0, f64::MIN])?, &[1.0, 0.0, -1.0]) < 1e-12);
    assert_fails!(group_advantages(&[1.0]), Error::InvalidArgument { .. });
    assert_fails!(group_advantages(&[1.0, f64::NAN]), Error::NotFinite { .. });
    Ok(())
}

#[test]
fn grpo_counts_each_token_alike_and_stops_at_the_clip() -> Result<()> {
    let log_probs = Var::new(&[[-1f32, -1., -1.], [-1., -1., -1.]], CPU)?;
    let (advantages, mask) =
        (Tensor::new(&[2f32, -1.], CPU)?, Tensor::new(&[[1u8, 1, 0], [1, 1, 1]], CPU)?);
    let run = |settings| {
        let loss = (grpo(&log_probs, &advantages, &mask, settings)? * 5.0)?;
        anyhow::Ok((loss.backward()?.get(&log_probs).unwrap().clone(), loss))
    };
    let (slopes, loss) = run(Grpo::default())?;
    assert_near(&loss, &[-1.0], 1e-6);
    assert_near(&slopes, &[-2., -2., 0., 1., 1., 1.], 1e-6);

    // The ratios are e, 1/e and 1. The ignored one would overflow.
    let (old, e) = (Tensor::new(&[[-2f32, 0., -900.], [-2., 0., -1.]], CPU)?, 1f64.exp());
    let (slopes, loss) = run(Grpo { old_log_probs: Some(&old), ..Grpo::default() })?;
    assert_near(&loss, &[-2.4 - 2.0 / e + e + 0.8 + 1.0], 1e-5);
    assert_near(&slopes, &[0., -2.0 / e, 0., e, 0., 1.], 1e-5);

    // The penalty's slope is the log-ratio to the reference.
    let (slopes, loss) = run(Grpo { penalty: Some((&old, 0.5)), ..Grpo::default() })?;
    assert_near(&loss, &[-1.0 + 1.0 / e + e - 2.0], 1e-5);
    assert_near(&slopes, &[-1.5, -2.5, 0., 1.5, 0.5, 1.], 1e-5);
    assert_fails!(
        grpo(&log_probs, &vector(&[1., 2., 3.]), &mask, Grpo::default()),
        Error::WrongShape { .. }
    );
    Ok(())
}
