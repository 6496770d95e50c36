//! Configs that cannot be obeyed are errors where the model is built.

use anyhow::Result;
use serde_json::json;

use crate::fixture::Case;
use crate::models::Model;

#[test]
fn each_error_names_its_field() -> Result<()> {
    let short = json!({ "type": "longrope", "short_factor": [1.0], "long_factor": [1.0] });
    for (name, field, value, expected) in [
        ("gemma2", "layer_types", json!(["full_attention"]), "`layer_types` has 1 entries"),
        ("mistral", "sliding_window", json!(0), "at least one token"),
        ("qwen3", "rope_scaling", json!({ "rope_type": "llama3" }), "and not llama3"),
        ("olmo2", "rope_scaling", json!({ "type": "linear" }), "needs a `factor`"),
        ("phi3", "rope_scaling", short, "each need 4 values"),
    ] {
        let mut case = Case::named(name)?;
        case.config[field] = value;
        let error = Model::of(name, &case).err().expect("it was built").to_string();
        assert!(error.contains(expected), "{name}: {error}");
    }
    Ok(())
}
