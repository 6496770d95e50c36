//! A config's activation is msamp's.

use anyhow::Result;

use crate::fixture::Case;
use crate::models::Model;

/// candle's Mish is NaN from 89.
#[test]
fn mish_is_finite_at_large_inputs() -> Result<()> {
    let mut case = Case::named("qwen2")?;
    case.config["hidden_act"] = "mish".into();
    let mut model = Model::of("qwen2", &case)?;
    let gate = model.varmap.data().lock().unwrap()["model.layers.0.mlp.gate_proj.weight"].clone();
    gate.set(&(gate.as_tensor() * 200.0)?)?;
    let grads = msamp::backward(&case.loss_of(&(model.forward)()?)?)?;
    let norm = grads.get(&gate).expect("no gradient").norm()?.to_scalar::<f32>()?;
    assert!(norm.is_finite() && norm > 0.0, "{norm}");
    Ok(())
}
