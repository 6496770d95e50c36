use anyhow::Result;
use serde_json::{Value, json};

use super::*;
use crate::cli::finetune::tests::{references, tiny};
use crate::cli::hub::ModelFiles;

fn load(name: &str, contents: impl AsRef<[u8]>, seq_len: usize) -> Result<Dataset> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join(name), contents)?;
    Dataset::load(
        Some(&folder.path().join(name)),
        &Encoder::new(&ModelFiles::open(&tiny("llama"))?)?,
        seq_len,
    )
}

/// The text of the tokens that count for the loss.
fn scored(record: Value) -> Result<String> {
    let ids: Vec<_> = load("data.jsonl", record.to_string(), 200)?
        .tokens
        .into_iter()
        .filter(|token| token & UNSCORED == 0)
        .collect();
    ModelFiles::open(&tiny("llama"))?
        .tokenizer()?
        .decode(&ids, false)
        .map_err(|error| anyhow!(error))
}

#[test]
fn token_ids_equal_those_of_transformers() -> Result<()> {
    for (files, reference) in references()? {
        let encoder = Encoder::new(&files)?;
        assert_eq!(
            json!(Dataset::from_text(&BUILT_IN[..2000], &encoder, 8)?.tokens),
            reference["document"]
        );
        let chat = Dataset::from_records(reference["record"].as_str().unwrap(), &encoder, 1000)?;
        assert_eq!(
            json!(chat.tokens.iter().map(|token| token & !UNSCORED).collect::<Vec<_>>()),
            reference["chat"]
        );
    }
    Ok(())
}

#[test]
fn text_in_pieces_has_the_tokens_of_the_whole() -> Result<()> {
    let encoder = Encoder::new(&ModelFiles::open(&tiny("llama"))?)?;
    for text in [
        BUILT_IN.trim_end().to_owned(),
        "灯台の光、".repeat(400),
        "the  lamp\n\n\n  was lit 🦀".repeat(200),
    ] {
        assert_eq!(
            encoder.document(&text)?,
            encoder.tokenizer.encode(format!("{text}\n"), true).unwrap().get_ids()
        );
    }
    Ok(())
}

#[test]
fn only_answers_are_scored() -> Result<()> {
    let turn = |role: &str, content: &str| json!({ "role": role, "content": content });
    let turns = [
        turn("system", "Be brief."),
        turn("user", "Wind?"),
        turn("assistant", "West."),
        turn("user", "Sky?"),
        turn("assistant", "Clear."),
    ];
    assert_eq!(scored(json!({ "messages": turns }))?, "West.</s>Clear.</s>");
    assert_eq!(scored(json!({ "prompt": turns[..4], "completion": turns[4..] }))?, "Clear.</s>");
    assert_eq!(scored(json!({ "prompt": "Wind:", "completion": " west" }))?, " west</s>");
    assert_eq!(scored(json!({ "text": "All is well." }))?, "All is well.</s>");
    Ok(())
}

#[test]
fn a_batch_shifts_pads_and_masks() -> Result<()> {
    let data = Dataset {
        tokens: vec![5 | UNSCORED, 6 | UNSCORED, 7, 8, 1, 2],
        examples: vec![0..4, 4..6],
        ..Dataset::default()
    };
    let batch = data.batch(&[0, 1])?;
    assert_eq!(batch.ids.to_vec2::<u32>()?, [[5, 6, 7], [1, 0, 0]]);
    assert_eq!(
        (batch.targets.to_vec2::<i64>()?, batch.scored),
        (vec![vec![IGNORE_INDEX, 7, 8], vec![2, IGNORE_INDEX, IGNORE_INDEX]], 3)
    );
    Ok(())
}

#[test]
fn cut_and_left_out_records_are_counted() -> Result<()> {
    let long = "word ".repeat(50);
    let records = json!([{ "text": "a" }, { "text": long }, { "prompt": long, "completion": "a" }]);
    let data = load("data.json", records.to_string(), 16)?;
    assert_eq!((data.len(), data.cut, data.dropped, data.longest()), (2, 2, 1, 16));
    Ok(())
}

#[test]
fn files_as_people_save_them_give_the_clean_files_tokens() -> Result<()> {
    let utf16 = |text: &str| {
        format!("\u{FEFF}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()
    };
    let lines = "{\"text\":\"café\"}\n{\"prompt\":\"a\",\"completion\":\"b\"}\n";
    let clean = load("data.jsonl", lines, 16)?.fingerprint();
    let forms = [
        ("DATA.JSONL", utf16(&lines.replace('\n', "\r\n"))),
        ("data.jsonl", format!("\u{FEFF}\n{}", lines.replace('\n', "\n \n")).into_bytes()),
        ("data.txt", lines.replace('{', "{\"id\":[1],\"messages\":null,").into_bytes()),
        ("data.json", format!("[\n{}\n]", lines.trim().replace('\n', ",\n")).into_bytes()),
    ];
    for (name, contents) in forms {
        assert_eq!(load(name, contents, 16)?.fingerprint(), clean, "{name}");
    }
    let saved = utf16(&format!("\n{BUILT_IN}\n\n").replace('\n', "\r\n"));
    assert_eq!(load("LOG.TXT", saved, 16)?.tokens, load("log.txt", BUILT_IN, 16)?.tokens);
    Ok(())
}

#[test]
fn a_bad_record_is_refused_with_its_file_line_and_cause() {
    let deep = format!("{{\"text\":\"a\",\"x\":{}{}}}", "[".repeat(100_000), "]".repeat(100_000));
    let huge = format!("{{\"text\":\"{}\"}}", "a".repeat(records::MAX_RECORD_BYTES));
    let cases = [
        ("{\"text\":\"a\"", "invalid JSON"),
        ("7", "must be a JSON object"),
        ("{\"body\":\"a\"}", "this one has [\"body\"]"),
        ("{\"text\":3}", "`text` must be a string"),
        ("{\"prompt\":\"a\"}", "`completion` is missing"),
        ("{\"messages\":[{\"role\":\"user\",\"content\":\"a\"}]}", "no assistant message"),
        ("{\"messages\":[{\"from\":\"gpt\"}]}", "message 1 needs a `role`"),
        (
            "{\"messages\":[{\"role\":\"assistant\",\"content\":\"a\"},{\"role\":\"system\",\"content\":\"a\"}]}",
            "system comes first",
        ),
        (&deep, "nested more than 127 levels"),
        (&huge, "the limit is 16 MiB"),
    ];
    for (record, cause) in cases {
        let error =
            load("data.jsonl", format!("{{\"text\":\"a\"}}\n\n{record}\n{{\"text\":\"a\"}}\n"), 16)
                .err()
                .unwrap()
                .to_string();
        assert!(error.contains("data.jsonl:3: ") && error.contains(cause), "{error}");
    }
}

#[test]
fn each_epoch_is_a_new_order_of_all_examples() {
    let mut shuffle = Shuffle::new(20, 1);
    let [mut first, second] = [0, 20]
        .map(|start| (start..start + 20).map(|position| shuffle.at(position)).collect::<Vec<_>>());
    assert!(first != second && Shuffle::new(20, 1).at(25) == second[5]);
    first.sort();
    assert_eq!(first, Vec::from_iter(0..20));
}
