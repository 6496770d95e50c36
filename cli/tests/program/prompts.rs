//! `generate --prompts`.

use serde_json::{Value, json};

use crate::support::{Place, lines, turn};

const PROMPTS: [&str; 3] = ["Hi", "The lamp, the \"fog\" and the long night", "7"];

fn printed(place: &Place, flags: &str, prompt: Option<&str>) -> String {
    let mut command = place.command(&format!("generate model --max-tokens 12 {flags}"));
    let output = command.args(prompt.iter().flat_map(|text| ["--prompt", text])).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn answers(place: &Place, flags: &str) -> Vec<String> {
    let answer =
        |line| serde_json::from_str::<Value>(line).unwrap()["answer"].as_str().unwrap().to_owned();
    let printed = printed(place, flags, None);
    assert!(!printed.chars().any(|c| c.is_control() && c != '\n'));
    printed.lines().map(answer).collect()
}

/// An answer as `--prompt` prints it.
fn shown(answer: &str) -> String {
    let spelt = |c: char| {
        if c.is_control() && !"\n\t".contains(c) {
            c.escape_default().to_string()
        } else {
            c.into()
        }
    };
    answer.chars().map(spelt).chain(["\n".into()]).collect()
}

#[test]
fn each_answer_is_that_of_its_prompt_alone_in_the_order_of_the_file() {
    let place = Place::new();
    place.write("a.txt", PROMPTS.join("\n"));
    place.edit("model/generation_config.json", json!({ "stop_strings": ["e"] }));
    for flags in ["", "--raw", "--system Be.brief"] {
        let found = answers(&place, &format!("--prompts a.txt {flags}"));
        assert_eq!(
            Vec::from_iter(found.iter().map(|own| shown(own))),
            PROMPTS.map(|own| printed(&place, flags, Some(own)))
        );
    }
}

#[test]
fn each_prompt_draws_by_a_seed_of_its_own_at_any_batch_size() {
    let place = Place::new();
    place.write("a.txt", "Hi\nHi\nHi\n");
    let found = answers(&place, "--prompts a.txt --seed 5");
    assert!(found[0] != found[1] && found[1] != found[2]);
    assert_eq!(found, answers(&place, "--prompts a.txt --seed 5 --batch-size 2"));
    assert_eq!(shown(&found[0]), printed(&place, "--seed 5", Some("Hi")));
    assert!(answers(&place, "--prompts a.txt --seed 6").iter().all(|own| !found.contains(own)));
}

#[test]
fn every_form_of_the_file_gives_the_same_answers() {
    let place = Place::new();
    place.write("a.txt", PROMPTS.join("\n"));
    let expected = answers(&place, "--prompts a.txt");
    let chat = |prompt| json!({ "prompt": "Other", "messages": [turn("user", prompt), turn("assistant", "The expected answer")] });
    for (name, contents) in [
        ("b.txt", format!("\u{FEFF}{}\r\n\r\n", PROMPTS.join("\r\n \r\n"))),
        ("c.jsonl", lines(PROMPTS.map(|prompt| json!({ "id": 1, "prompt": prompt })))),
        ("strings.json", json!(PROMPTS).to_string()),
        ("d.jsonl", lines(PROMPTS.map(chat))),
        (
            "e.json",
            json!(PROMPTS.map(|prompt| json!({ "prompt": [turn("user", prompt)] }))).to_string(),
        ),
        ("f.csv", format!("id,Prompt\n1,Hi\n2,\"{}\"\n3,7\n", PROMPTS[1].replace('"', "\"\""))),
    ] {
        place.write(name, contents);
        assert_eq!(answers(&place, &format!("--prompts {name}")), expected, "{name}");
    }
    place.write(
        "g.jsonl",
        lines(PROMPTS.map(|prompt| json!({ "prompt": prompt, "system": "Be.brief" }))),
    );
    assert_eq!(
        answers(&place, "--prompts g.jsonl"),
        answers(&place, "--prompts a.txt --system Be.brief")
    );
}

#[test]
fn a_bad_prompt_is_refused_with_its_line() {
    let place = Place::new();
    let chat = json!({ "messages": [turn("system", "Be brief"), turn("user", "Hi")] });
    for (second, flags, cause) in [
        (json!({ "question": "Hi" }), "", "a.jsonl:2: a record needs a `prompt`"),
        (json!({ "prompt": { "a": 1 } }), "", "a.jsonl:2: `prompt` must be a string"),
        (json!({ "prompt": "7 ".repeat(40_000) }), "", "a.jsonl:2: the prompt has"),
        (chat.clone(), "--raw", "a.jsonl:2: this is a chat"),
        (chat, "--system Other", "a.jsonl:2: the record has a system message"),
    ] {
        place.write("a.jsonl", lines([json!({ "prompt": "Hi" }), second]));
        place.refuses(&format!("generate model --prompts a.jsonl {flags}"), cause);
    }
    place.write("a.txt", "\n \n");
    place.refuses("generate model --prompts a.txt", "has no prompts");
    place.refuses("generate model --prompts a.txt --prompt Hi", "cannot be used with");
    place.refuses("generate model --batch-size 2", "--prompts");
}
