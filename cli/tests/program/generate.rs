//! `generate` and `eval`.

use std::fs::File;

use candle_core::DType;
use serde_json::json;

use crate::support::{Place, assert_has, chats, figure, lines, turn};

#[test]
fn a_chat_remembers_its_turns() {
    let place = Place::new();
    let chat = |name: &str| json!({ "messages": [turn("user", name), turn("assistant", "Hi."), turn("user", "Who?"), turn("assistant", name)] });
    place.write("a.jsonl", lines(["7", "x"].map(chat)));
    place.train("--data a.jsonl --eval-data a.jsonl --f32 --steps 300 --lr 0.01");
    for name in ["7", "x"] {
        place.write("typed", format!("{name}\n\nWho?\r\n"));
        let output = place
            .command("generate out")
            .stdin(File::open(place.path("typed")).unwrap())
            .output()
            .unwrap();
        assert_eq!(String::from_utf8(output.stdout).unwrap(), format!("Hi.\n{name}\n"));
    }
}

#[test]
fn raw_text_goes_on_as_in_transformers() {
    let place = Place::with("qwen3");
    let reference = place.tensors("model/reference.safetensors");
    let tokenizer = tokenizers::Tokenizer::from_file(place.path("model/tokenizer.json")).unwrap();
    let [prompt, expected] = ["prompt", "generated"].map(|name| {
        tokenizer
            .decode(&reference[name].to_dtype(DType::U32).unwrap().to_vec1().unwrap(), false)
            .unwrap()
    });
    let output = place
        .command("generate model --raw --max-tokens 32 --prompt")
        .arg(prompt)
        .output()
        .unwrap();
    let visible =
        |text: &str| text.chars().filter(char::is_ascii_alphabetic).take(8).collect::<String>();
    let found = String::from_utf8(output.stdout).unwrap();
    let spelt: String = expected
        .chars()
        .map(|c| {
            if c.is_control() && !c.is_ascii_whitespace() {
                c.escape_default().to_string()
            } else {
                c.into()
            }
        })
        .collect();
    assert!(
        visible(&found).len() == 8 && visible(&found) == visible(&spelt),
        "{found:?} {expected:?}"
    );
}

#[test]
fn each_sampling_flag_takes_effect_and_a_seed_repeats() {
    let place = Place::new();
    let answer =
        |flags: &str| place.run(&format!("generate model --prompt a --max-tokens 24 {flags}"));
    let mut seen = Vec::new();
    for flags in [
        "",
        "--seed 1",
        "--seed 2",
        "--seed 1 --top-k 3",
        "--seed 1 --top-p 0.3",
        "--seed 1 --temperature 3",
        "--repetition-penalty 0.2",
        "--system b",
        "--raw",
    ] {
        let own = answer(flags);
        assert!(!seen.contains(&own) && own == answer(flags), "{flags}");
        seen.push(own);
    }
    assert_has(&seen[0], "cut after 24 tokens, by --max-tokens");
    place.edit("model/generation_config.json", json!({ "do_sample": true, "top_k": 3 }));
    assert!(answer("--seed 1") == seen[3] && answer("--temperature 0") == seen[0]);
    place.refuses("generate model --temperature 0 --top-k 2", "draws nothing");
    place.refuses("generate model --top-p 2", "top_p");
    place.refuses(&format!("generate model --prompt {}", "7".repeat(3000)), "was made for 2048");
}

#[test]
fn eval_gives_the_loss_of_transformers() {
    let place = Place::with("gemma3");
    let reference = place.json("model/reference.json");
    let ids: Vec<u32> = serde_json::from_value(reference["document"].clone()).unwrap();
    let tokenizer = tokenizers::Tokenizer::from_file(place.path("model/tokenizer.json")).unwrap();
    place.write("a.txt", tokenizer.decode(&ids[..60], false).unwrap());
    let printed = place.run("eval model --data a.txt --seq-len 39");
    assert!(
        (figure(&printed, "loss:") - reference["loss"].as_f64().unwrap()).abs() < 2e-4,
        "{printed}"
    );
    place.refuses("eval model", "is not the output of a run: pass --data");
}

#[test]
fn eval_refuses_a_runs_data_once_they_change() {
    let place = Place::new();
    place.write("a.jsonl", chats(20));
    let printed = place.train("--data a.jsonl --steps 2 --chat-template plain");
    assert_eq!(figure(&place.run("eval out"), "loss:"), figure(&printed, "loss after:"));
    place.refuses("eval out --seq-len 8", "--data");
    place.write("a.jsonl", chats(21));
    place.refuses("eval out", "have changed");
}
