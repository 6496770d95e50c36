//! The records of DPO and KTO, and those that give only a prompt.

use serde_json::{Value, json};

use crate::support::{Place, assert_has, lines, pair, preview, turn};

fn chat(answer: &str) -> Value {
    json!([turn("user", "Lamp?"), turn("assistant", answer)])
}

#[test]
fn every_way_to_write_a_pair_gives_the_examples_of_its_two_answers() {
    let place = Place::new();
    let expected = ["lit", "out"].map(|answer| place.example(pair("Lamp?", answer), "")).join("|");
    let (asked, [lit, out]) =
        (json!([turn("user", "Lamp?")]), ["lit", "out"].map(|text| turn("assistant", text)));
    let records = [
        json!({ "prompt": "Lamp?", "chosen": "lit", "rejected": "out" }),
        json!({ "prompt": asked, "chosen": [lit], "rejected": [out] }),
        json!({ "prompt": asked, "chosen": "lit", "rejected": "out" }),
        json!({ "prompt": "Lamp?", "chosen": [lit], "rejected": [out] }),
        json!({ "chosen": chat("lit"), "rejected": chat("out") }),
        json!({ "chosen": chat("lit").to_string(), "rejected": chat("out").to_string() }),
        json!({ "prompt": "Lamp?", "chosen": chat("lit"), "rejected": chat("out"), "messages": chat("lit") }),
        json!({ "prompt": asked, "chosen": chat("lit"), "rejected": chat("out") }),
        json!({ "instruction": "Lamp?", "input": "", "chosen": "lit", "rejected": "out" }),
        json!({ "conversations": [{ "from": "human", "value": "Lamp?" }], "chosen": { "from": "gpt", "value": "lit" }, "rejected": { "from": "gpt", "value": "out" } }),
    ];
    for record in records {
        assert_eq!(place.example(record.clone(), ""), expected, "{record}");
        assert_eq!(place.example(record, "--kto"), expected);
    }
    place.write("a.csv", "Question,Good,rejected\r\nLamp?,lit,out\r\n");
    assert_eq!(
        place.examples("a.csv", "--column prompt=question --column chosen=good").join("|"),
        expected
    );
}

#[test]
fn only_what_follows_a_shared_prompt_is_scored() {
    let place = Place::new();
    let texts = json!({ "chosen": "Q: 1? A: lit", "rejected": "Q: 1? A: out" });
    let [chosen, rejected] = [("lit", 0), ("out", 1)].map(|(answer, side)| {
        let example = place.example(texts.clone(), "").split('|').nth(side).unwrap().to_owned();
        assert_eq!(example.replace(['⟦', '⟧'], ""), format!("<s>Q: 1? A: {answer}</s>"));
        example.split_once('⟦').unwrap().0.to_owned()
    });
    assert!(chosen == rejected && chosen.starts_with("<s>Q: 1? A:"));

    let long = |answer| {
        json!([
            turn("user", "a"),
            turn("assistant", "b"),
            turn("user", "c"),
            turn("assistant", answer)
        ])
    };
    let labelled = json!({ "messages": long("out"), "label": 0 });
    for (record, flags, count) in
        [(json!({ "chosen": long("lit"), "rejected": long("out") }), "", 2), (labelled, "--kto", 1)]
    {
        let examples = place.example(record, flags);
        assert!(examples.matches('⟦').count() == count && examples.contains("⟦out"), "{examples}");
    }
}

#[test]
fn a_pair_that_says_nothing_is_left_out_and_an_unclear_one_is_refused() {
    let place = Place::new();
    let record = |chosen: &str, rejected: Value| json!({ "prompt": "a", "chosen": chosen, "rejected": rejected });
    let good = record("lit", json!("out"));
    place.write(
        "a.jsonl",
        lines([record("lit", json!("lit")), record("lit", json!(null)), good.clone()]),
    );
    assert_has(&place.run(&preview("a.jsonl", "")), "left out: 2 records with nothing to learn");
    place.write(
        "a.jsonl",
        lines([record("7 7 7 7 7 7 7 1", json!("7 7 7 7 7 7 7 2")), good.clone()]),
    );
    assert_has(&place.run(&preview("a.jsonl", "--chat-template none --seq-len 6")), "1 left out");

    let other_question = json!([turn("user", "Tide?"), turn("assistant", "out")]);
    let refused = [
        (json!({ "asked": "a", "chosen": "lit", "rejected": "out" }), "", "--column prompt=KEY"),
        (
            json!({ "query": "a", "chosen": "7 lit", "rejected": "7 out" }),
            "",
            "--column prompt=query",
        ),
        (json!({ "prompt": "a", "chosen": "lit" }), "", "`rejected` is missing"),
        (json!({ "chosen": chat("lit"), "rejected": other_question }), "", "part at message 1"),
        (
            json!({ "messages": chat("lit"), "chosen": "lit", "rejected": "out" }),
            "",
            "ends with an answer",
        ),
        (pair("a", "b"), "--kto", "KTO needs a `label`"),
        (json!({ "prompt": "a", "completion": "b", "label": "maybe" }), "--kto", "maybe"),
        (json!({ "text": "a" }), "--reward exact-match", "--column prompt=KEY"),
        (good.clone(), "--teacher model", "--column completion=KEY"),
    ];
    for (record, flags, cause) in refused {
        place.refuses_record(record, flags, cause);
    }
    place.write("pairs.jsonl", good.to_string());
    place.write("plain.jsonl", pair("a", "b").to_string());
    place.write("a.txt", "The lamp was lit.");
    for data in [
        "pairs.jsonl plain.jsonl",
        "plain.jsonl pairs.jsonl",
        "pairs.jsonl a.txt",
        "a.txt pairs.jsonl",
    ] {
        place.refuses(&preview(data, ""), "DPO needs `chosen` and `rejected` in all the data");
    }
    place.refuses(
        "finetune --model model --data pairs.jsonl --eval-data plain.jsonl",
        "the held-out data must be too",
    );
    place.refuses(&preview("a.txt", "--kto"), "this is plain text");
}

#[test]
fn a_prompt_has_the_tokens_that_its_answer_would_follow() {
    let place = Place::new();
    for flags in ["", "--chat-template none"] {
        let record = json!({ "prompt": "Lamp?", "completion": "7" });
        let learned = place.example(record.clone(), flags);
        let asked = place.example(record, &format!("{flags} --teacher model --on-policy"));
        assert_eq!(asked, learned.split_once('⟦').unwrap().0);
    }
}

#[test]
fn a_prompt_that_a_chat_repeats_is_read_once() {
    let place = Place::new();
    let after =
        |first: Value, answer| json!([first, turn("user", "Lamp?"), turn("assistant", answer)]);
    let alone = |first: &Value, answer| {
        let turns = after(first.clone(), answer);
        place.example(json!({ "prompt": turns.as_array().unwrap()[..2], "completion": answer }), "")
    };
    let (system, greeting) = (turn("system", "Be brief."), turn("assistant", "Hello."));
    let repeating = json!({ "prompt": [system, turn("user", "Lamp?")], "chosen": chat("lit"), "rejected": chat("out") });
    let greeted = json!({ "chosen": after(greeting.clone(), "lit"), "rejected": after(greeting.clone(), "out") });
    for (record, first) in [(repeating, system), (greeted, greeting)] {
        assert_eq!(
            place.example(record, ""),
            ["lit", "out"].map(|answer| alone(&first, answer)).join("|")
        );
    }
    let expected = place.example(pair("Lamp?", "lit"), "");
    let whole = json!({ "prompt": "Lamp?", "chosen": chat("lit"), "rejected": chat("out") });
    assert_eq!(place.example(whole, "--column completion=chosen"), expected);
    let votes = json!({ "prompt": "Lamp?", "completion": "lit", "chosen": 3, "rejected": 0 });
    assert_eq!(place.example(votes, ""), expected);
}
