//! What a run says of its result, and what `eval` says of answers.

use serde_json::{Value, json};

use crate::support::{Place, assert_has, chats, figure, lines, pair, turn};

#[test]
fn a_run_that_ruins_the_model_fails() {
    let place = Place::new();
    place.refuses(
        "finetune --model model --output out --steps 4 --lr 100",
        "where a uniform guess has",
    );
    assert!(!place.path("out/model.safetensors").exists());
}

#[test]
fn the_untrained_model_is_a_candidate_for_the_best() {
    let place = Place::new();
    place.write("a.txt", "7".repeat(600));
    place.write("b.txt", "8".repeat(600));
    place.run("finetune --model model --data b.txt --steps 10 --lr 0.02 --output good");
    let harm = "finetune --model good --data a.txt --eval-data b.txt --steps 4 --lr 0.005 --output out --overwrite";
    for flags in ["", "--eval-every 2"] {
        let printed = place.run(&format!("{harm} {flags}"));
        assert!(figure(&printed, "loss after:") > figure(&printed, "loss before:"), "{printed}");
        assert_has(&printed, "at step 0, is that of the untrained");
        assert_has(
            &printed,
            &format!(
                "msamp generate {} --raw",
                place.path("good").canonicalize().unwrap().display()
            ),
        );
    }
    assert_eq!(place.json("out/best/best.json")["step"], 0);
    assert_eq!(
        place.run("eval out/best").lines().last(),
        place.run("eval good --data b.txt").lines().last()
    );
}

#[test]
fn the_samples_are_held_out_prompts_beside_their_answers() {
    let place = Place::new();
    place.write("a.jsonl", lines(vec![pair("7?", "lit"); 4]));
    place.write("b.jsonl", lines([pair("x?", "lit")]));
    let printed = place.run(
        "finetune --model model --data a.jsonl --eval-data b.jsonl --f32 --steps 80 --lr 0.02",
    );
    assert_has(
        &printed,
        "held-out sample 1: \"<s>\\nUSER:\\nx?</s>ASSISTANT:\\n\"\n  expected: lit\n  before:   ",
    );
    assert_has(&printed, "...\n  after:    lit\n");
}

#[test]
fn eval_generates_the_answers() {
    let place = Place::new();
    place.write("a.jsonl", lines(vec![pair("7?", "lit"); 4]));
    place.train("--data a.jsonl --f32 --steps 80 --lr 0.02");
    let chat = json!({ "messages": [turn("user", "7?"), turn("assistant", "out"), turn("user", "7?"), turn("assistant", "x")] });
    place.write("b.jsonl", lines([pair("7?", "lit"), chat]));
    let command = "eval out --data b.jsonl --answers answers.jsonl";
    assert_has(
        &place.run(command),
        "exact matches: 1 of 3 (33%)\nstopped by themselves: 3 of 3 (100%)",
    );
    let second: Value =
        serde_json::from_str(place.text("answers.jsonl").lines().nth(1).unwrap()).unwrap();
    let prompt = "<s>\nUSER:\n7?</s>ASSISTANT:\n";
    assert_eq!(
        second,
        json!({ "prompt": prompt, "expected": "out", "answer": "lit", "matches": false, "stopped": true })
    );
    place.refuses(command, "pass --overwrite");
    assert_has(
        &place.run(&format!("{command} --overwrite --max-tokens 1")),
        "stopped by themselves: 0 of 3",
    );
    place.refuses("eval out --max-tokens 1", "--generate");
    place.write("c.jsonl", lines([json!({ "text": "a b" })]));
    place.refuses("eval out --data c.jsonl --generate", "no answers to generate");
}

/// `scripts/check_readers.py` gives such a file to TensorBoard.
#[test]
fn tensorboard_gets_each_step_once_however_the_run_was_stopped() {
    let (place, events) = (Place::new(), "out/events.out.tfevents.msamp");
    place.write("a.jsonl", chats(9));
    let flags = "--data a.jsonl --warmup 0 --schedule constant --save-every 2";
    place.train(&format!("{flags} --steps 4"));
    let whole = place.bytes(events);
    let count = |bytes: &[u8]| whole.windows(bytes.len()).filter(|window| window == &bytes).count();
    assert_eq!([count(b"train/loss"), count(b"eval/loss")], [4, 2]);
    assert_eq!(count(&(place.metric("out/metrics.jsonl", "loss")[2] as f32).to_le_bytes()), 1);
    // The length 15, and the masked CRC-32C that TensorBoard's own writer gives it.
    assert_eq!(whole[..12], [15, 0, 0, 0, 0, 0, 0, 0, 109, 83, 43, 9]);
    place.train(&format!("{flags} --steps 2"));
    place.run("finetune --resume --output out --steps 4");
    assert!(place.bytes(events) == whole);
}
