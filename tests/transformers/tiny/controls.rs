//! Slightly wrong models, which the comparison with PyTorch must refuse.

use anyhow::Result;
use candle_core::Tensor;

use crate::compare;
use crate::fixture::Case;
use crate::models::Model;

fn assert_refused(case: &Case, mut model: Model, reason: &str) {
    let refusal = compare::with_pytorch(case, &mut model).err().expect("it passed").to_string();
    assert!(refusal.contains(reason), "{refusal}");
}

#[test]
fn a_window_one_token_too_wide() -> Result<()> {
    let mut case = Case::named("mistral")?;
    case.config["sliding_window"] = 5.into();
    assert_refused(&case, Model::of("mistral", &case)?, "the loss");
    Ok(())
}

#[test]
fn gelu_by_its_approximation() -> Result<()> {
    let mut case = Case::named("vit")?;
    case.config["hidden_act"] = "gelu_new".into();
    assert_refused(&case, Model::of("vit", &case)?, "the loss");
    Ok(())
}

#[test]
fn the_right_loss_with_a_gradient_a_thousandth_too_large() -> Result<()> {
    let case = Case::named("mixtral")?;
    let Model { varmap, mut forward } = Model::of("mixtral", &case)?;
    let steeper = move || -> candle_core::Result<Tensor> {
        let logits = forward()?;
        &logits + ((&logits - logits.detach())? * 1e-3)?
    };
    assert_refused(&case, Model { varmap, forward: Box::new(steeper) }, "the gradient");
    Ok(())
}
