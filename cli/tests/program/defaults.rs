//! What a run chooses when it has no flags but its data.

use serde_json::json;

use crate::support::{Place, assert_has, chats, figure, lines, pair, turn};

const METRICS: &str = "out/metrics.jsonl";

fn long_chats(count: usize) -> String {
    lines((0..count).map(|index| pair(&"7".repeat(130 + 10 * index), &"8".repeat(20))))
}

#[test]
fn records_are_learned_and_scored_whole() {
    let place = Place::new();
    place.write("a.jsonl", long_chats(10));
    let examples = place.examples("a.jsonl", "");
    assert!(examples.len() == 10 && examples.iter().all(|example| example.ends_with("88</s>⟧")));
    assert_has(&place.run("eval model --data a.jsonl"), "scored: 210 tokens of 10 examples");
    place.train("--data a.jsonl --steps 0");
    assert_has(&place.run("eval out"), "scored: 21 tokens");

    place.edit("model/config.json", json!({ "max_position_embeddings": 200 }));
    let printed = place.train("--data a.jsonl --steps 1");
    assert_has(&printed, "the model's context of 200 tokens cuts 6 of 10 records");
    assert_has(&printed, "4 left out, with no answer before the cut");
    assert_has(&printed, "1 step of 4 examples, which see 40% of the data");
}

#[test]
fn a_run_makes_whole_passes_and_more_of_a_small_file() {
    let place = Place::new();
    for (records, passes) in [(10_000, 1), (300, 2), (40, 3), (6, 10)] {
        place.write("a.jsonl", lines(vec![json!({ "text": "a" }); records]));
        assert_has(
            &place.run("finetune --model model --data a.jsonl --preview 1"),
            &format!("chose --epochs {passes}:"),
        );
    }
    assert_has(&place.run("finetune --model model --preview 1"), "run: 20 steps");
    let printed = place.train("--data a.jsonl");
    assert_eq!(place.metric(METRICS, "tokens"), [8.0, 2.0].repeat(10));
    for line in [
        "chose --eval-every 8:",
        "chose --warmup 2 --schedule linear:",
        "chose --lr ",
        "time: about ",
    ] {
        assert_has(&printed, line);
    }
    let given = place.train(
        "--data a.jsonl --epochs 2 --lr 0.001 --warmup 0 --schedule constant --recipe per-row",
    );
    assert!(!given.contains("chose") && place.metric(METRICS, "lr") == [0.001; 4], "{given}");
}

#[test]
fn the_rate_follows_the_weights_the_adapters_the_batch_and_the_momentum() {
    let place = Place::new();
    let rate = |flags: &str| {
        figure(&place.train(&format!("--steps 0 {flags}")).replace(':', " "), "chose --lr")
    };
    let usual = rate("");
    assert!(
        rate("--batch-size 1") < usual
            && usual < rate("--beta1 0")
            && usual < rate("--grad-accum 4")
    );
    assert!(
        usual < rate("--lora-rank 8")
            && rate("--lora-rank 8 --lora-alpha 64") < rate("--lora-rank 8")
    );
    place.edit_tensors("model/model.safetensors", |all| {
        all.values_mut().for_each(|tensor| *tensor = (&*tensor / 8.0).unwrap())
    });
    assert!((8.0 * rate("") / usual - 1.0).abs() < 0.1);
}

#[test]
fn a_run_that_chose_its_schedule_can_be_made_longer_and_given_other_held_out_data() {
    let place = Place::new();
    place.write("a.jsonl", chats(9));
    place.write("b.txt", "The lamp was lit at dusk, and the keeper slept. ".repeat(20));
    place.train("--data a.jsonl --lr 0.01 --save-every 99");
    let tokens = place.metric(METRICS, "tokens");
    let printed = place.run("finetune --resume --output out --epochs 11 --eval-data b.txt");
    assert_has(&printed, "split: 8 examples");
    assert_eq!(place.metric(METRICS, "tokens")[..20], tokens);
    assert!(place.metric(METRICS, "lr")[20..].iter().all(|&lr| lr > 0.0));
    assert_eq!(figure(&place.run("eval out"), "loss:"), figure(&printed, "loss after:"));
}

#[test]
fn prompts_go_through_the_template_unless_they_have_been_already() {
    let place = Place::new();
    let expected = "<s>\nUSER:\na</s>ASSISTANT:\n⟦b</s>⟧";
    for record in
        [pair("a", "b"), pair("<s>a", "b</s>\n"), pair("<s>\nUSER:\na</s>ASSISTANT:\n", "b")]
    {
        assert_eq!(place.example(record, ""), expected);
    }
    assert_eq!(
        place.example(pair("a</s>", "<s>b"), ""),
        "<s>\nUSER:\na</s></s>ASSISTANT:\n⟦<s>b</s>⟧"
    );
    assert_eq!(place.example(pair("a", "b"), "--chat-template none"), "<s>a⟦b</s>⟧");
    let chat = json!({ "messages": [turn("user", "a"), turn("assistant", "b")] });
    place.refuses_record(chat, "--chat-template none", "a chat needs a template");
}

#[test]
fn a_model_is_asked_as_it_was_taught() {
    for (place, flags, is_bare) in [
        (Place::new(), "", false),
        (Place::new(), "--chat-template none", true),
        (Place::bare(), "", true),
    ] {
        place.write("a.jsonl", lines([pair("7?", "lit"), pair("x?", "out")]));
        place.train(&format!(
            "--data a.jsonl --eval-data a.jsonl --f32 --steps 150 --lr 0.02 {flags}"
        ));
        assert_eq!(
            [place.run("generate out --prompt 7?"), place.run("generate out --prompt x?")],
            ["lit\n", "out\n"]
        );
        // Another tool renders the saved template.
        place.write("saved.jinja", place.text("out/chat_template.jinja"));
        assert_eq!(
            place
                .example(pair("7?", "lit"), "--chat-template saved.jinja")
                .starts_with("<s>7?⟦lit</s>"),
            is_bare
        );
        assert_has(&place.run("eval out --generate"), "exact matches: 2 of 2");
    }
}

#[test]
fn the_saved_template_assumes_what_all_the_chats_share() {
    let place = Place::new();
    let template = "{{ 'terse ' if terse }}{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}{{ 'assistant:' if add_generation_prompt }}";
    place.write("model/chat_template.jinja", template);
    let system = "Say \"{{ 7 }}\" {% generation %}\\n\né";
    let record = |system: &str| json!({ "system": system, "prompt": "a", "completion": "b", "chat_template_kwargs": { "terse": true } });
    place.write("a.jsonl", lines([record(system), record("Other")]));
    assert_has(
        &place.train("--data a.jsonl --eval-data a.jsonl --steps 0"),
        "all the chats share terse = true,",
    );
    place.write("a.jsonl", lines([record(system), record(system)]));
    place.write("b.jsonl", lines([pair("a", "b")]));
    let apart = place.train("--data a.jsonl --eval-data b.jsonl --steps 0 --add-tokens Say");
    let alike = place.train("--data a.jsonl --steps 0 --add-tokens Say");
    assert_eq!(figure(&apart, "loss before:"), figure(&alike, "loss before:"));
    place.run("eval out");
    place.train("--data a.jsonl --steps 0");
    place.run("eval out");
    let asked = |record| place.example(record, "--chat-template out");
    assert_eq!(asked(pair("a", "b")), place.example(record(system), ""));
    assert_eq!(asked(record("Other")), "terse system:Other</s>user:a</s>assistant:⟦b</s>⟧");
}

#[test]
fn going_on_with_a_run_loses_none_of_its_best_weights() {
    let (place, resume) = (Place::new(), "finetune --resume --output out");
    place.write("a.jsonl", chats(8));
    place.write("b.txt", "The lamp was lit at dusk, and the keeper slept. ".repeat(20));
    let flags = "--data a.jsonl --eval-data b.txt --save-every 99";
    place.train(&format!("{flags} --lr 0.008"));
    assert!(!place.path("out/best").exists());
    let finished = place.bytes("out/model.safetensors");
    assert_has(
        &place.run(&format!("{resume} --epochs 100 --eval-every 999")),
        "at step 20, is that of out/best",
    );
    assert!(place.bytes("out/best/model.safetensors") == finished);

    place.train(&format!("{flags} --lr 0.017"));
    let best = place.bytes("out/best/model.safetensors");
    place.run(&format!("{resume} --eval-data a.jsonl"));
    assert!(place.bytes("out/best/model.safetensors") == best);
}

#[test]
fn a_new_run_takes_the_fastest_recipe_that_its_flags_allow_and_keeps_it_when_resumed() {
    let place = Place::new();
    let fastest = msamp::Recipe::fastest_on(&candle_core::Device::Cpu).unwrap().to_string();
    let saved = || {
        let run = std::fs::read(place.path("out/run.json")).unwrap();
        serde_json::from_slice::<serde_json::Value>(&run).unwrap()["settings"]["recipe"].clone()
    };
    assert_has(&place.train("--steps 1 --exact-gemm"), "chose --recipe per-tensor: ");
    assert!(!place.train("--steps 1 --recipe per-row").contains("chose --recipe"));
    assert_eq!(saved(), "per-row");
    assert_has(&place.train("--steps 1 --save-every 1"), &format!("chose --recipe {fastest}: "));
    assert_eq!(saved(), fastest);

    let mut resumed = place.command("finetune --output out --resume --steps 2");
    let output = resumed.env("MSAMP_KERNELS", "portable").output().unwrap();
    assert!(output.status.success() && saved() == fastest, "{output:?}");
}
