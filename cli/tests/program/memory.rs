//! The flags that save memory, and the refusal of a run that will not fit.

use candle_core::DType;
use serde_json::json;

use crate::support::{Place, assert_has, figure, lines};

const LEAN: &str = "--factored --beta1 0 --step-in-backward";

#[test]
fn a_lean_run_has_no_clipping_and_a_16_bit_table_and_scores_as_it_is_saved() {
    let place = Place::new();
    let printed = place.train(&format!("{LEAN} --steps 3 --lr 1e-3 --save-every 3"));
    assert_eq!(place.json("out/run.json")["settings"]["clip"], 0.0);
    let table = |file, prefix: &str| {
        place.tensors(file)[&format!("{prefix}model.embed_tokens.weight")].dtype()
    };
    assert_eq!(table("out/model.safetensors", ""), DType::F32);
    assert_eq!(table("out/checkpoint.safetensors", "weight/"), DType::F16);
    assert!(
        (figure(&place.run("eval out"), "loss:") - figure(&printed, "loss after:")).abs() < 3e-4
    );
    place.refuses("finetune --resume --output out --beta1 0.9", "has --beta1 0.0");
}

#[test]
fn flags_that_cannot_go_together_are_refused() {
    let place = Place::new();
    for (flags, cause) in [
        ("--step-in-backward --clip 1", "cannot go with --clip"),
        ("--step-in-backward --grad-accum 2", "cannot go with --grad-accum"),
        ("--step-in-backward --f32", "cannot be used with"),
        ("--factored --f32", "cannot be used with"),
        ("--factored --second-moment-8bit", "cannot be used with"),
        ("--factored --shard", "cannot be used with"),
        ("--beta1 1", "below 1"),
        ("--max-memory 0", "above 0"),
    ] {
        place.refuses(&format!("finetune --model model {flags}"), cause);
    }
    place.write("job.toml", "step-in-backward = true");
    place.train("--config job.toml --steps 1");
}

/// Its config is of 3 billion weights, which its file does not hold: the refusal must come first.
#[test]
fn a_run_that_will_not_fit_is_refused_with_the_least_lossy_flags_that_would() {
    let place = Place::new();
    let sizes = json!({ "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "head_dim": 128 });
    place.edit("model/config.json", sizes);
    let refuses = |flags: &str, cause| {
        place.refuses(
            &format!("finetune --model model --output out --recipe per-tensor {flags}"),
            cause,
        )
    };
    refuses("--max-memory 17", "chose --recompute");
    refuses("--max-memory 17 --no-recompute", "With --recompute, it would take");
    refuses("--max-memory 12", "With --second-moment-8bit --step-in-backward, it");
    refuses("--max-memory 6.5", "With --step-in-backward --factored --beta1 0, it");
    refuses(
        "--max-memory 6.5 --second-moment-8bit",
        "--factored (in place of --second-moment-8bit)",
    );
    refuses("--max-memory 4", "--lora-rank 8, it");
    refuses("--max-memory 1", "No flags bring it under");
    refuses("--max-memory 99", "but the model needs");
    place.edit(
        "model/config.json",
        json!({ "intermediate_size": 1 << 20, "num_hidden_layers": 140 }),
    );
    refuses("", "this process has room for");
    assert!(!place.path("out").exists());
}

#[test]
fn a_run_that_does_not_fit_takes_the_measures_that_keep_its_result() {
    let place = Place::new();
    place.write("a.jsonl", lines((0..9).map(|index| json!({ "text": "78".repeat(700 + index) }))));
    let train = |flags: &str| {
        let printed = place.train(&format!("--data a.jsonl --f32 --steps 2 --lr 0.01 {flags}"));
        (place.metric("out/metrics.jsonl", "tokens"), figure(&printed, "loss after:"), printed)
    };
    let (tokens, loss, _) = train("");
    for (gib, chosen) in [
        (0.0615, "chose --recompute:"),
        (0.052, "chose --recompute --batch-size 1 --grad-accum 4:"),
    ] {
        let (fitted_tokens, fitted_loss, printed) = train(&format!("--max-memory {gib}"));
        assert_has(&printed, chosen);
        assert!(fitted_tokens == tokens && (fitted_loss - loss).abs() < 2e-4, "{printed}");
    }
    let given = "finetune --model model --data a.jsonl --f32 --max-memory 0.052 --batch-size 4";
    place.refuses(given, "--batch-size 1 --grad-accum 4, it would take");
}
