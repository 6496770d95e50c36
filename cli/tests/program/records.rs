//! The layouts of records, and what is said of them before training.

use serde_json::json;

use crate::support::{Place, assert_has, chats, figure, lines, preview, turn};

const CHAT: &str = "<s>\nSYSTEM:\nBe brief.</s>USER:\nWind?\n\nNow.</s>ASSISTANT:\n⟦West.</s>⟧";

#[test]
fn every_layout_of_a_chat_gives_the_same_example() {
    let place = Place::new();
    let (system, question, answer) = ("Be brief.", "Wind?\n\nNow.", "West.");
    let turns = [turn("system", system), turn("user", question), turn("assistant", answer)];
    let parts =
        json!([{ "type": "text", "text": "Wind?\n\n" }, { "type": "text", "text": "Now." }]);
    let cases = [
        (json!({ "messages": turns }), ""),
        (json!({ "messages": json!(turns).to_string() }), ""),
        (
            json!({ "system": system, "messages": [{ "role": " User ", "content": parts }, turn("ASSISTANT", answer)] }),
            "",
        ),
        (json!({ "prompt": turns[..2], "completion": turns[2..] }), ""),
        (
            json!({ "system": system, "conversations": [{ "from": "human", "value": question }, { "from": "gpt", "value": answer }] }),
            "",
        ),
        (
            json!({ "system": system, "instruction": "Wind?", "input": "Now.", "output": answer }),
            "",
        ),
        (json!({ "system": system, "prompt": question, "completion": answer }), ""),
        (
            json!({ "system": system, "messages": [{ "role": "user", "from": "gpt", "content": question }, { "role": "assistant", "content": answer, "value": "0.9" }] }),
            "",
        ),
        (
            json!({ "text": "x", "s": system, "q": question, "a": answer }),
            "--column instruction=q --column output=a --column system=s",
        ),
        (
            json!({ "text": "x", "system": system, "instruction": question, "input": "", "output": answer }),
            "--column text=",
        ),
    ];
    for (record, flags) in cases {
        assert_eq!(place.example(record.clone(), flags), CHAT, "{record}");
    }
    let record = json!({ "instruction": "c", "output": "d", "history": [["a", "b"]] });
    assert_eq!(
        place.example(record, ""),
        "<s>\nUSER:\na</s>ASSISTANT:\n⟦b</s>⟧USER:\nc</s>ASSISTANT:\n⟦d</s>⟧"
    );
}

#[test]
fn a_text_has_one_start_and_one_end() {
    let place = Place::bare();
    for text in ["All is well.", "<s>All is well.", "All is well.</s>\n", "<s>All is well.</s>"] {
        let example = place.example(json!({ "text": text }), "");
        assert_eq!(example, "<s>⟦All is well.</s>⟧", "{text}");
    }
    assert_eq!(
        place.example(json!({ "prompt": "<s>a", "completion": " b</s> " }), ""),
        "<s>a⟦ b</s>⟧"
    );
}

#[test]
fn what_a_record_says_not_to_learn_is_not_learned() {
    let place = Place::new();
    let skipped = json!({ "role": "assistant", "content": "b", "weight": 0 });
    let record = json!({ "messages": [turn("user", "a"), skipped, turn("user", "c"), turn("assistant", "d")] });
    assert_eq!(
        place.example(record, ""),
        "<s>\nUSER:\na</s>ASSISTANT:\nb</s>USER:\nc</s>ASSISTANT:\n⟦d</s>⟧"
    );

    let place = Place::bare();
    let labels = [json!(false), json!(0), json!("0.0"), json!("False"), json!(true), json!(1)];
    let record = |label: &serde_json::Value| json!({ "prompt": "a", "completion": label.to_string(), "label": label });
    place.write("kto.jsonl", lines(labels.iter().map(record)));
    assert_eq!(place.examples("kto.jsonl", ""), ["<s>a⟦true</s>⟧", "<s>a⟦1</s>⟧"]);
    assert_has(&place.run(&preview("kto.jsonl", "")), "left out: 4 records whose `label` is false");
    assert_eq!(place.examples("kto.jsonl", "--column label=").len(), 6);
}

#[test]
fn a_texts_label_is_never_passed_over_unasked() {
    let (place, flags) = (Place::bare(), "--column prompt=text --column completion=label");
    for (label, answer) in [(json!("spam"), "spam"), (json!(0), "0"), (json!(false), "false")] {
        let record = json!({ "text": "7", "label": label });
        place.refuses_record(record.clone(), "", flags);
        assert_eq!(place.example(record.clone(), flags), format!("<s>7⟦{answer}</s>⟧"));
        assert_eq!(place.example(record, "--column label="), "<s>⟦7</s>⟧");
    }
}

#[test]
fn tokenized_records_are_learned_as_they_are() {
    let place = Place::new();
    let vocabulary = &place.json("model/tokenizer.json")["model"]["vocab"];
    let [a, b, c] = ["a", "b", "c"].map(|text| vocabulary[text].as_i64().unwrap());
    for (record, expected) in [
        (json!({ "input_ids": [a, b, c], "text": "x" }), "a⟦bc⟧"),
        (json!({ "input_ids": [a, b, c, 1], "labels": [-100, -100, c, 1] }), "ab⟦c</s>⟧"),
        (json!({ "input_ids": [1, a, b, 1], "attention_mask": [0, 1, 1, 0] }), "a⟦b⟧"),
        (json!({ "input_ids": format!("[{a}, {b}, {c}]"), "completion_mask": [0, 0, 1] }), "ab⟦c⟧"),
    ] {
        assert_eq!(place.example(record, ""), expected);
    }
    for (record, cause) in [
        (json!({ "input_ids": [a, b, c], "labels": [b, c, -100] }), "not shifted"),
        (json!({ "input_ids": [a, b], "labels": [a] }), "`labels` has 1 entries"),
        (json!({ "input_ids": [a, 320] }), "has 320, but the model has 320 tokens"),
        (json!({ "input_ids": [a, -1] }), "which is no token's id"),
        (json!({ "input_ids": [a, b], "text": "ab", "label": 0 }), "pass --column input_ids="),
        (json!({ "input_ids": [[a, b]] }), "a list of whole numbers"),
    ] {
        place.refuses_record(record, "", cause);
    }
    let place = Place::new();
    place.write(
        "a.jsonl",
        lines(vec![json!({ "input_ids": [a, b, c], "labels": [-100, -100, c] }); 2]),
    );
    place.train("--data a.jsonl --steps 0");
    assert_has(&place.text("out/chat_template.jinja"), "taught bare prompts");
}

#[test]
fn a_bad_record_is_refused_with_its_line_or_else_skipped_and_counted() {
    let place = Place::new();
    let deep = format!("{{\"text\":\"a\",\"x\":{}{}}}", "[".repeat(100_000), "]".repeat(100_000));
    let huge = format!("{{\"text\":\"{}\"}}", "a".repeat(16 << 20));
    let cases = [
        (r#"{"text":"a""#, "invalid JSON"),
        ("7", "a record must be a JSON object"),
        (r#"{"body":"a"}"#, "this one has [\"body\"]: map them with --column"),
        (r#"{"text":3}"#, "`text` must be a string"),
        (r#"{"prompt":"a","chosen":"b"}"#, "`rejected` is missing"),
        (r#"{"messages":[{"role":"user","content":"a"}]}"#, "no assistant message"),
        (r#"{"messages":[{"role":"narrator","content":"a"}]}"#, "message 1: it needs a `role`"),
        (r#"{"messages":[{"role":"assistant","content":"a","weight":0.5}]}"#, "must be 0 or 1"),
        (r#"{"messages":[{"role":"assistant","content":[{"type":"image"}]}]}"#, "type `image`"),
        (
            r#"{"messages":[{"role":"assistant","content":"a"},{"role":"system","content":"a"}]}"#,
            "system comes first",
        ),
        (&deep, "recursion limit exceeded"),
        (&huge, "the limit is 16 MiB"),
    ];
    for (record, cause) in cases {
        place.write("a.jsonl", format!("{{\"text\":\"a\"}}\n\n{record}\n{{\"text\":\"b\"}}\n"));
        place.refuses(&preview("a.jsonl", ""), "a.jsonl:3: ");
        let printed = place.run(&preview("a.jsonl", "--skip-bad-records"));
        for expected in ["left out: 1 record that cannot be used", cause, "split: 2 examples"] {
            assert_has(&printed, expected);
        }
    }
}

#[test]
fn the_report_says_what_the_run_will_not_see() {
    let place = Place::new();
    let named = json!({ "role": "user", "content": "a", "name": "Ann" });
    let odd = [
        json!({ "id": 1, "messages": [named, turn("assistant", "b")], "chat_template_kwargs": { "mood": 1 } }),
        json!({ "text": "" }),
        json!({ "messages": [] }),
        json!({ "text": "7".repeat(150) }),
        json!({ "prompt": "7".repeat(200), "completion": "7" }),
    ];
    place.write("a.jsonl", chats(398) + &lines(odd));
    let printed =
        place.run("finetune --model model --data a.jsonl --preview 2 --seq-len 128 --steps 20");
    for expected in [
        "layout: 399 records of JSON, as chats in `messages`, through the chat template",
        "ignored keys: a message's name, chat_template_kwargs.mood, id\n",
        "left out: 2 records with nothing to learn",
        "--seq-len 128 cuts 2 of 401 records",
        "1 left out, with no answer before the cut",
        "--seq-len 221 would fit them all",
        "which see 20% of the data; --epochs 1 would take 92",
    ] {
        assert_has(&printed, expected);
    }
    assert!(printed.matches("--- example").count() == 2 && !place.path("finetune-output").exists());
    assert_has(&place.run(&preview("a.jsonl", "--seq-len 221")), "cuts no record");
    assert_has(&place.run(&preview("a.jsonl", "--seq-len 220")), "cuts 1 of");
}

#[test]
fn a_flag_that_finds_nothing_to_act_on_is_refused() {
    let place = Place::new();
    place.refuses_record(json!({ "text": "a" }), "--column system=rules", "--column names `rules`");
    place.refuses_record(json!({ "text": "a" }), "--chat-template plain", "the data have none");
    let with_system = json!({ "prompt": "a", "completion": "b", "system": "c" });
    place.refuses_record(with_system, "--chat-template none", "no place for `system`");
    place.refuses_record(json!({ "text": "a" }), "--column reply=a", "NAME must be one of");
}

#[test]
fn one_draw_is_held_out_at_any_batch_size_and_packing_keeps_the_loss() {
    let place = Place::new();
    place.write("a.jsonl", chats(400));
    let losses = [1, 4, 8].map(|size| {
        let printed =
            place.train(&format!("--data a.jsonl --steps 0 --batch-size {size} --seed {size}"));
        assert_has(&printed, "to train on, 32 held out");
        figure(&printed, "loss before:")
    });
    assert!(losses.iter().all(|loss| (loss - losses[0]).abs() < 2e-4), "{losses:?}");
    let trained = place.run("finetune --model model --data a.jsonl --preview 400");
    let held_out: Vec<_> =
        (0..400).filter(|index| !trained.contains(&format!("Lamp {index}?"))).collect();
    assert!(held_out.len() == 32 && held_out[0] < 100 && held_out[31] > 300, "{held_out:?}");
}

#[test]
fn a_record_cannot_command_the_terminal() {
    assert_eq!(Place::new().example(json!({ "text": "\u{1B}[2J" }), ""), "<s>⟦\\u{1b}[2J</s>⟧");
}
