//! DPO, KTO, distillation and GRPO: what they learn, and that each serves every kind of run.

use serde_json::{Value, json};

use crate::support::{Place, assert_has, figure, lines, test_data};

const METRICS: &str = "out/metrics.jsonl";

/// Its reward counts the small letters of a sample.
pub const LETTERS: &str = r#"--reward "sh letters.sh" --max-tokens 6 --group-size 4"#;

/// With a file for each objective, and a `teacher`.
pub fn with_data(place: Place) -> Place {
    let prompt = |index| format!("Lamp {index}?");
    let answers = |index: usize| ["lit ", "out "].map(|word| word.repeat(1 + index % 3));
    let pair = |index| json!({ "prompt": prompt(index), "chosen": answers(index)[0], "rejected": answers(index + 1)[1] });
    let labelled = |index| json!({ "prompt": prompt(index), "completion": answers(index)[index % 2], "label": index % 2 == 0 });
    place.write("pairs.jsonl", lines((0..24).map(pair)));
    place.write("labels.jsonl", lines((0..24).map(labelled)));
    place.write("prompts.jsonl", lines((0..24).map(|index| json!({ "prompt": prompt(index) }))));
    let script = r#"export LC_ALL=C
while read -r line; do
    text=${line##*completion} count=0
    while case $text in *[a-z]*) ;; *) false ;; esac; do text=${text#*[a-z]} count=$((count + 1)); done
    echo $count
done"#;
    place.write("letters.sh", script);
    place.copy(&test_data("models/mistral"), "teacher");
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        place.write(&format!("teacher/{name}"), place.bytes(&format!("model/{name}")));
    }
    place
}

pub fn all_objectives() -> [String; 5] {
    [
        "--data pairs.jsonl".to_owned(),
        "--data labels.jsonl --kto".to_owned(),
        "--data labels.jsonl --teacher teacher".to_owned(),
        "--data prompts.jsonl --teacher teacher --on-policy --max-tokens 6".to_owned(),
        format!("--data prompts.jsonl {LETTERS}"),
    ]
}

fn weights(place: &Place) -> Vec<u8> {
    let is_adapter = place.path("out/adapter_model.safetensors").exists();
    place.bytes(if is_adapter { "out/adapter_model.safetensors" } else { "out/model.safetensors" })
}

/// `scripts/trl_compare.py record` has taken TRL's figures for the weights after two steps.
#[test]
fn each_loss_and_the_norm_of_its_gradient_are_trls() {
    let place = with_data(Place::new());
    for line in std::fs::read_to_string(test_data("trl-steps.jsonl")).unwrap().lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        place.write("a.jsonl", lines(case["records"].as_array().unwrap().clone()));
        let teacher = if case["method"] == "distillation" { "--teacher teacher" } else { "" };
        let flags = case["flags"].as_str().unwrap();
        place.train(&format!(
            "--data a.jsonl --eval-data a.jsonl --chat-template none --steps 3 {flags} {teacher}"
        ));
        for name in ["loss", "grad_norm"] {
            let (found, expected) = (place.metric(METRICS, name)[2], case[name].as_f64().unwrap());
            assert!(
                (found / expected - 1.0).abs() < 1e-4,
                "{flags}: the {name} is {found}, and TRL's {expected}"
            );
        }
    }
}

#[test]
fn each_objective_learns_and_logs_what_its_users_watch() {
    let place = with_data(Place::new());
    let watched = [
        &["margin", "accuracy"][..],
        &["margin", "accuracy", "kl"],
        &["kl"],
        &["kl", "length"],
        &["reward", "length"],
    ];
    for (flags, watched) in all_objectives().iter().zip(watched) {
        let printed = place.train(&format!("{flags} --steps 30 --lr 0.01"));
        let [before, after] =
            ["before:", "after:"].map(|when| figure(&printed, &format!("held-out loss {when}")));
        assert!(after < before - 0.2 * before.abs(), "{flags}: {before} to {after}");
        assert_eq!(place.metric(METRICS, "loss").len(), 30);
        for name in watched {
            assert!(place.metric(METRICS, name).len() > 20, "{flags}: {name}");
            let last = place.metric(METRICS, &format!("held_out_{name}"))[0];
            assert!((figure(&printed, &format!("held-out {name} after:")) - last).abs() < 1e-4);
            assert_has(&place.text("out/loss.svg"), &format!("\n{name}\n"));
            assert_has(
                &String::from_utf8_lossy(&place.bytes("out/events.out.tfevents.msamp")),
                &format!("eval/{name}"),
            );
        }
        assert!(
            !watched.contains(&"accuracy") || place.metric(METRICS, "held_out_accuracy") == [1.0]
        );
    }
}

#[test]
fn the_reference_is_the_starting_model_whatever_that_is() {
    let place = with_data(Place::new());
    place.run("finetune --model model --data labels.jsonl --lora-rank 2 --lora-dropout 0.3 --lr 0.05 --output tuned");
    for flags in [
        "",
        "--f32",
        "--recipe per-tensor",
        "--lora-rank 2 --dora",
        "--lora-rank 2 --base-format fp8",
        "--adapter tuned",
        "--lora-rank 2 --lora-targets lm_head",
    ] {
        for (data, first) in [("pairs.jsonl", 2f64.ln()), ("labels.jsonl --kto", 0.5)] {
            let printed =
                place.train(&format!("--data {data} --steps 2 --warmup 0 --lr 0.01 {flags}"));
            let losses = place.metric(METRICS, "loss");
            assert!(
                (losses[0] - first).abs() < 1e-4 && (losses[1] - first).abs() > 1e-3,
                "{flags}: {losses:?}"
            );
            assert_eq!(
                printed.contains("reference: scoring 8 records"),
                !flags.contains("--lora-rank"),
                "{flags}"
            );
        }
    }
}

#[test]
fn dividing_a_step_changes_nothing_but_the_rounding() {
    let place = with_data(Place::new());
    for flags in all_objectives() {
        let [whole, divided] = ["--batch-size 6", "--batch-size 2 --grad-accum 3"].map(|size| {
            place.train(&format!("{flags} {size} --steps 4 --lr 1e-3 --f32"));
            ["loss", "grad_norm", "tokens"].map(|name| place.metric(METRICS, name)).concat()
        });
        assert!(
            whole.iter().zip(&divided).all(|(a, b)| (a - b).abs() < 1e-4),
            "{flags}: {whole:?}, {divided:?}"
        );
    }
}

#[test]
fn each_objective_resumes_to_the_same_bytes() {
    let place = with_data(Place::new());
    for flags in all_objectives() {
        for kind in
            ["--batch-size 2 --grad-accum 2", "--lora-rank 2 --lora-dropout 0.1 --eval-every 2"]
        {
            let flags = format!("{flags} {kind} --lr 0.01 --warmup 0 --schedule constant");
            place.train(&format!("{flags} --steps 8"));
            let expected = (weights(&place), place.text(METRICS));
            place.train(&format!("{flags} --steps 3 --save-every 3"));
            let printed = place.run("finetune --output out --resume --steps 8");
            assert!((weights(&place), place.text(METRICS)) == expected, "{flags}");
            // The first three steps' records are not scored again.
            assert!(
                !printed.contains("reference:") || printed.contains("scoring 9 records"),
                "{printed}"
            );
        }
    }
}

#[test]
fn each_flag_takes_effect_on_its_objective_and_is_refused_by_the_others() {
    let place = with_data(Place::new());
    let [dpo, kto, taught, on_policy, grpo] = all_objectives();
    let all = [
        "--data labels.jsonl".to_owned(),
        dpo,
        kto,
        taught,
        on_policy,
        grpo.replace(" --group-size 4", ""),
    ];
    let all = all.map(|flags| flags.replace("--max-tokens 6", "--seq-len 48"));
    let owners: [(&str, &[usize]); 9] = [
        ("--beta 0.5", &[1, 2]),
        ("--good-weight 3", &[2]),
        ("--bad-weight 3", &[2]),
        ("--reverse-kl", &[3, 4]),
        ("--label-weight 1", &[3]),
        ("--group-size 3", &[5]),
        ("--kl-penalty 1", &[5]),
        ("--max-tokens 2", &[4, 5]),
        ("--temperature 2", &[3, 4, 5]),
    ];
    for (index, objective) in all.iter().enumerate() {
        let trained = |flag: &str| {
            place.train(&format!("{objective} --steps 2 --warmup 0 --lr 0.01 {flag}"));
            weights(&place)
        };
        let usual = trained("");
        for (flag, owners) in owners {
            match owners.contains(&index) {
                true => assert!(trained(flag) != usual, "{objective} {flag}"),
                false => place.refuses(
                    &format!("finetune --model model {objective} {flag}"),
                    flag.split(' ').next().unwrap(),
                ),
            }
        }
    }
    place.refuses(
        "finetune --model model --data pairs.jsonl --on-policy",
        "--on-policy is for distillation",
    );
    place.refuses(
        "finetune --model model --data pairs.jsonl --kto --teacher teacher",
        "cannot be used with",
    );
    place.refuses("finetune --model model --kto", "KTO needs records");
    assert!(!place.path("finetune-output").exists());
}

#[test]
fn a_teacher_must_have_the_students_vocabulary_and_stay_as_it_was() {
    let place = with_data(Place::new());
    place.train("--teacher model --steps 1 --seq-len 16 --f32 --save-every 1");
    assert!(place.metric(METRICS, "loss")[0].abs() < 1e-6);
    place.train("--teacher teacher --steps 1 --seq-len 16 --save-every 1");
    place.refuses(
        "finetune --model model --teacher teacher --output teacher --overwrite",
        "teacher",
    );
    place.edit_tensors("teacher/model.safetensors", |all| {
        all.entry("model.norm.weight".to_owned())
            .and_modify(|gain| *gain = (&*gain * 2.0).unwrap());
    });
    place.refuses("finetune --output out --resume --steps 2", "the teacher has changed");

    place.refuses(
        "finetune --model model --teacher teacher --add-tokens '<new>'",
        "another vocabulary",
    );
    let mut tokenizer = place.json("teacher/tokenizer.json");
    let ids = &mut tokenizer["model"]["vocab"];
    (ids["a"], ids["b"]) = (ids["b"].clone(), ids["a"].clone());
    place.write("teacher/tokenizer.json", tokenizer.to_string());
    place.refuses(
        "finetune --model model --teacher teacher",
        r#"is "b" there, and "a" to the student"#,
    );
}

#[test]
fn kto_weights_a_rare_label_and_eval_scores_the_good_answers() {
    let place = with_data(Place::new());
    let record = |index: usize| json!({ "prompt": format!("{index}"), "completion": "lit", "label": index < 9 });
    place.write("a.jsonl", lines((0..10).map(record)));
    let printed = place.train("--data a.jsonl --eval-data a.jsonl --kto --steps 1");
    assert_has(&printed, "chose --good-weight 0.56 --bad-weight 5");
    assert_has(&place.run("eval out"), "of 9 examples");
    let [pairs, chosen] = ["", "--column completion=chosen"]
        .map(|flags| place.run(&format!("eval model --data pairs.jsonl {flags}")));
    assert_eq!(figure(&pairs, "loss:"), figure(&chosen, "loss:"));
}
