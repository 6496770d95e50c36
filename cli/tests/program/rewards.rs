//! GRPO's rewards: the exact match, and programs that work or fail.

use serde_json::{Value, json};

use crate::objectives::{LETTERS, with_data};
use crate::support::{Place, assert_has, lines, turn};

#[test]
fn the_program_starts_once_and_reads_each_record_with_its_completion() {
    let place = Place::new();
    let record = json!({ "Question": "Lamp \"1\"?\n", "completion": "lit", "tests": [1, 2.5, { "é": null }] });
    place.write("a.jsonl", record.to_string());
    place.write("my reward.sh", r#"echo "$@" >> starts; while read -r line; do printf '%s\n' "$line" >> seen; printf ' 1e0\r\n'; done"#);
    let printed = place.train(
        r#"--data a.jsonl --eval-data a.jsonl --column prompt=Question --steps 2 --group-size 3 --max-tokens 4 --reward 'sh "my reward.sh" $HOME; a*'"#,
    );
    assert_eq!(place.text("starts"), "$HOME; a*\n");
    let seen: Vec<Value> =
        place.text("seen").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    // Two steps, and the held-out data before and after.
    assert_eq!(seen.len(), 4 * 3);
    assert!(seen[0]["completion"].is_string() && seen[0]["completion"] != seen[1]["completion"]);
    let expected = json!({ "Question": record["Question"], "record_completion": "lit", "tests": record["tests"], "completion": seen[0]["completion"] });
    assert_eq!(seen[0], expected);
    assert_has(&printed, "all the samples had the same reward");
    assert!(place.metric("out/metrics.jsonl", "length").iter().all(|&length| length <= 4.0));
}

#[test]
fn an_exact_match_needs_no_program() {
    let place = Place::new();
    let asked = |index| turn("user", &format!("Lamp {index}?"));
    let records = [
        json!({ "prompt": "Lamp 1?", "answer": 7 }),
        json!({ "prompt": [asked(2)], "completion": " 7\n" }),
        json!({ "messages": [asked(3), turn("assistant", "7")] }),
    ];
    place.write("a.jsonl", lines(records));
    let flags = "--data a.jsonl --eval-data a.jsonl --reward exact-match --max-tokens 1";
    place.train(&format!("{flags} --group-size 200 --steps 25 --lr 0.02"));
    let rewards = place.metric("out/metrics.jsonl", "reward");
    assert!(rewards[0] < 0.05 && rewards[24] > 0.8, "{rewards:?}");
    place.refuses("eval out", "read only prompts");
    place.refuses(
        &format!("finetune --model model {flags} --reward-timeout 5"),
        "--reward-timeout is for a program",
    );
    place.refuses_record(
        json!({ "prompt": "a", "solution": "b" }),
        "--reward exact-match",
        "--column answer=KEY",
    );
    let record = json!({ "prompt": "a", "solution": "b" });
    let flags = "--reward exact-match --column answer=solution --chat-template none";
    assert_eq!(place.example(record, flags), "<s>a");
}

#[test]
fn a_program_that_fails_ends_the_run_with_a_checkpoint_that_resumes_exactly() {
    let place = with_data(Place::new());
    let flags = "--data prompts.jsonl --steps 3 --lr 0.01 --eval-every 2";
    place.train(&format!("{flags} {LETTERS}"));
    let expected = [place.bytes("out/model.safetensors"), place.bytes("out/metrics.jsonl")];
    // The held-out data have 12 samples, and a step has 16.
    let faults = [
        (0, "exit 3", "ended (exit status: 3)"),
        (20, "echo nan", r#"answered "nan", which is not a finite number"#),
        (30, "sleep 100", "gave no answer in 2 s"),
        (50, r#"echo '{"reward": 1}'"#, "not a finite number"),
        (60, r"printf '1\n1\n'", "which no sample asked for"),
        (75, "echo 1e999", "not a finite number"),
    ];
    for (index, (after, fault, cause)) in faults.into_iter().enumerate() {
        let script = place.text("letters.sh").replace(
            "echo $count",
            &format!("if [ $((seen += 1)) = {} ]; then {fault}; else echo $count; fi", after + 1),
        );
        place.write("faulty.sh", script);
        let (output, faulty) =
            (format!("--output run{index}"), LETTERS.replace("letters.sh", "faulty.sh"));
        let timeout = if fault.starts_with("sleep") { 2 } else { 60 };
        place.refuses(&format!("finetune --model model --sample-tokens 0 {output} {flags} {faulty} --reward-timeout {timeout}"), cause);
        assert!(place.path(&format!("run{index}/checkpoint.safetensors")).exists(), "{fault}");
        place.run(&format!("finetune --resume {output} {LETTERS} --reward-timeout 60"));
        let found = ["model.safetensors", "metrics.jsonl"]
            .map(|name| place.bytes(&format!("run{index}/{name}")));
        assert!(found == expected, "{fault}");
    }
    place.refuses(
        "finetune --model model --data prompts.jsonl --reward letters.sh",
        "needs to be executable",
    );
    assert!(!place.path("finetune-output/run.json").exists());
}

#[test]
fn the_penalty_starts_at_zero_and_a_changed_program_scores_the_best_again() {
    let place = with_data(Place::new());
    place.run("finetune --model model --data labels.jsonl --lora-rank 2 --lr 0.05 --output tuned");
    for flags in ["--adapter tuned --base-format fp8", "--lora-rank 2", ""] {
        place.train(&format!("--data prompts.jsonl {LETTERS} --kl-penalty 0.1 --steps 6 --lr 0.01 --eval-every 3 --save-every 3 {flags}"));
        let kl = place.metric("out/metrics.jsonl", "kl");
        assert!(kl[0] < 1e-5 && kl[5] > 1e-3, "{flags}: {kl:?}");
    }
    let best = || place.json("out/best/best.json")["held_out_loss"].as_f64().unwrap();
    let before = best();
    place.write(
        "letters.sh",
        place.text("letters.sh").replace("echo $count", "echo $((count - 100))"),
    );
    place.run("finetune --resume --output out");
    assert!((best() - before - 100.0).abs() < 1e-9);
}
