//! Data files, as people save them.

use std::io::Write;

use serde_json::json;

use crate::support::{Place, assert_has, lines, preview, test_data};

const CLEAN: &str = "{\"prompt\":\"Café, \\\"open\\\"?\",\"completion\":\" Yes\\nit is\"}\n{\"prompt\":\"b\",\"completion\":\"42\"}\n";
const TABLE: &str = "prompt,completion\n\"Café, \"\"open\"\"?\",\" Yes\nit is\"\nb,42\n";

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{FEFF}{text}")
        .replace('\n', "\r\n")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect()
}

#[test]
fn every_format_gives_the_clean_files_examples() {
    let place = Place::new();
    let expected = ["<s>Café, \"open\"?⟦ Yes\nit is</s>⟧", "<s>b⟦42</s>⟧"];
    let (first, second) = CLEAN.split_once('\n').unwrap();
    let tabbed = TABLE.replace("t,c", "t\tc").replace("\",\" ", "\"\t\" ").replace("b,", "b\t");
    let forms = [
        ("a.jsonl", CLEAN.into()),
        ("B.JSONL", utf16(CLEAN)),
        (
            "c.txt",
            format!("\u{FEFF}\n{}", CLEAN.replace('\n', "\n \n").replace("\"42\"", "42"))
                .into_bytes(),
        ),
        (
            "d.json",
            format!("[\n  {first},\n  {second}]\n").replace("prompt", "Prompt").into_bytes(),
        ),
        ("e.jsonl.gz", [gzip(first), gzip(second)].concat()),
        ("f.csv", TABLE.into()),
        (
            "g.csv",
            format!("My data\n\n{}\n;\n", tabbed.replace('\t', ";").replace("prompt", "PROMPT"))
                .into_bytes(),
        ),
        ("h.tsv", tabbed.clone().into_bytes()),
        ("i.txt", utf16(&tabbed)),
        ("j.csv.gz", gzip(&TABLE.replace("\nb,", "\nprompt,completion\nb,"))),
    ];
    for (name, contents) in forms {
        place.write(name, contents);
        assert_eq!(place.examples(name, ""), expected, "{name}");
    }
    place.write("set/1.jsonl", first);
    place.write("set/more/2.csv", "completion, prompt\n42, b\n");
    place.write("set/README.md", "Not data");
    place.write("set/.cache/x", [0, 255]);
    assert_eq!(place.examples("set", ""), expected);
    assert_eq!(place.examples("set/1.jsonl", "--data set/more/2.csv"), expected);
    place.write("set/train-0.jsonl", CLEAN);
    place.write("set/test-0.jsonl", CLEAN);
    place.refuses(&preview("set", ""), "holds several splits");
}

#[test]
fn records_are_whole_across_the_readers_chunks() {
    let place = Place::new();
    let texts: Vec<_> =
        (0..2500).map(|index| format!("\"{index}\",\né{}", "x".repeat(index % 61))).collect();
    let records = || texts.iter().map(|text| json!({ "n": -1.5e-7, "text": text }));
    let rows: String =
        texts.iter().map(|text| format!("\"{}\"\r\n", text.replace('"', "\"\""))).collect();
    place.write("a.jsonl", lines(records()));
    place.write("a.json", json!(Vec::from_iter(records())).to_string());
    place.write("a.csv", format!("text\r\n{rows}"));
    let expected: Vec<_> = texts.iter().map(|text| format!("<s>⟦{text}</s>⟧")).collect();
    for name in ["a.jsonl", "a.json", "a.csv"] {
        assert!(place.examples(name, "") == expected, "{name}");
    }
}

#[test]
fn a_parquet_file_from_pyarrow_gives_the_examples_of_its_json() {
    let place = Place::new();
    place.copy(&test_data("chats"), "chats");
    let found = place.examples("chats/chats.parquet", "");
    assert_eq!(found, place.examples("chats/chats.jsonl", ""));
    assert_has(&found[1], "\"parameters\": {\"loud\": true}");

    let whole = place.bytes("chats/chats.parquet");
    place.write("cut.parquet", &whole[..whole.len() / 2]);
    place.refuses(&preview("cut.parquet", ""), "the Parquet file is damaged");
    for start in (4..whole.len()).step_by(whole.len() / 16) {
        let mut damaged = whole.clone();
        damaged[start] ^= 0x55;
        place.write("bad.parquet", damaged);
        let output = place.command(&preview("bad.parquet", "")).output().unwrap();
        let is_quiet = !String::from_utf8_lossy(&output.stderr).contains("panicked");
        assert!(is_quiet && matches!(output.status.code(), Some(0 | 1)), "at {start}: {output:?}");
    }
}

#[test]
fn a_file_that_cannot_be_read_is_refused_with_its_line_and_cause() {
    let place = Place::new();
    let whole = gzip(CLEAN);
    let cases: [(&str, &[u8], &str); 10] = [
        ("a.txt", b"one\ncaf\xE9\n", "a.txt:2: this is not UTF-8"),
        ("a.xlsx", b"PK\x03\x04....", "an Excel workbook"),
        ("a.jsonl.gz", &whole[..whole.len() - 9], "cannot read on"),
        ("a.json", b"[{\"text\":\"a\"},\n{\"text\":\"b\"}", "a.json:2: invalid JSON"),
        ("a.json", b"[{\"text\":\"a\"}]\n[]", "a.json:2: invalid JSON: more follows"),
        ("a.csv", b"question,answer\na,b\n", "has: question, answer. Map them with --column"),
        ("a.csv", b"text\none\n\ntwo, three\n", "a.csv:4: there are more cells"),
        ("a.csv", b"prompt,completion\na,\"b\nc,d\n", "a.csv:2: a quote is not closed"),
        ("a.tsv", b"prompt\tcompletion\n\"Hi\" she said\tb\n", "a.tsv:2: a quote is not closed"),
        ("a.csv", b"prompt,completion\na,b\nc\n", "a.csv:3: `completion` is missing"),
    ];
    for (name, contents, cause) in cases {
        place.write(name, contents);
        place.refuses(&preview(name, ""), cause);
    }
}

#[test]
fn plain_text_is_named_as_such_and_files_of_it_are_kept_apart() {
    let place = Place::new();
    place.write("a.yaml", "- prompt: a\n  completion: b\n");
    assert_has(&place.run(&preview("a.yaml", "--seq-len 4")), "layout: plain text");
    place.write("texts/1.txt", "\n\nx y\n\n");
    place.write("texts/2.txt", "<s>z\n1234567890");
    let windows = place.examples("texts", "--seq-len 10");
    assert!(windows[0].starts_with("<s>⟦x y\n</s><s>z\n"), "{windows:?}");
}

#[test]
fn only_a_table_is_read_as_one() {
    let place = Place::new();
    let rest = "Then the lamp is lit.\nIt burns, all night.\n".repeat(200);
    let openings = ["A title\nIt reads images, text, and audio.\n", "Images, text, and audio.\n"];
    let markdown = format!("| Kind | Text |\n{}", "| a | b |\n".repeat(12));
    for opening in openings.into_iter().chain([markdown.as_str()]) {
        place.write("a.txt", format!("{opening}{rest}"));
        assert_has(&place.run(&preview("a.txt", "")), "layout: plain text");
    }
    place.write("a.csv", "id,type,body\n1,text,hello\n2,code,x\n");
    place.refuses(&preview("a.csv", ""), "the first row has: id, type, body");
}

#[test]
fn quotes_after_a_space_are_not_text() {
    let place = Place::new();
    place.write("a.csv", "prompt, completion\n\"a:\", \"say \"\"b\"\"\"\nc, \"d\" or \"e\"\n");
    assert_eq!(place.examples("a.csv", ""), ["<s>a:⟦say \"b\"</s>⟧", "<s>c⟦\"d\" or \"e\"</s>⟧"]);
}

#[test]
fn pythons_nan_is_named() {
    let place = Place::new();
    place.write("a.jsonl", "{\"text\": \"é\"}\n{\"text\": \"é\", \"score\": NaN}\n");
    place.refuses(&preview("a.jsonl", ""), "a.jsonl:2: JSON has no NaN");
}

#[test]
fn a_run_among_its_data_is_not_data() {
    let place = Place::new();
    place.write("set/a.jsonl", crate::support::chats(10));
    place.run("finetune --model model --data set --output set/out --steps 1 --save-every 1 --lora-rank 2 --lora-targets all-linear");
    assert_has(&place.run("finetune --resume --output set/out --steps 2"), "resuming after step 1");
}
