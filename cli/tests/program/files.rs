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
    let place = Place::bare();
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
    assert_eq!(place.examples("set/1.jsonl set/more/2.csv", ""), expected);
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
    let place = Place::bare();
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

fn with_types() -> Place {
    let place = Place::bare();
    place.write("a.parquet", std::fs::read(test_data("chats/types.parquet")).unwrap());
    place
}

#[test]
fn parquets_own_types_are_learned_as_python_prints_them() {
    let place = with_types();
    let expected: serde_json::Map<_, _> =
        serde_json::from_slice(&std::fs::read(test_data("chats/types.json")).unwrap()).unwrap();
    for (column, text) in expected {
        let found = place.examples("a.parquet", &format!("--column completion={column}"));
        assert_eq!(found, [format!("<s>7⟦{}</s>⟧", text.as_str().unwrap())]);
    }
    place.write("model/chat_template.jinja", "{% for m in messages %}{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls }}</s>{% endfor %}");
    assert_has(
        &place.examples("a.parquet", "--column messages=call")[0],
        r#""arguments": {"on": "1969-12-31"}"#,
    );
    place.refuses(
        &preview("a.parquet", "--column completion=image"),
        "`image` has bytes that are not text",
    );
}

#[test]
fn a_parquet_page_that_fails_its_checksum_is_an_error_unless_its_column_is_never_read() {
    let place = with_types();
    let mut bytes = place.bytes("a.parquet");
    for text in [&b"picture"[..], b"say "] {
        let at = bytes.windows(text.len()).position(|window| window == text).unwrap();
        bytes[at] ^= 1;
    }
    place.write("a.parquet", bytes);
    place.refuses(&preview("a.parquet", "--column completion=quoted"), "checksum");
    assert_has(
        &place.run(&preview("a.parquet", "--column completion=date")),
        "ignored keys: call, decimal, image, ",
    );
    place.refuses(&preview("a.parquet", "--column prompt="), "this one has [\"date\", ");
}

#[test]
fn a_row_that_a_table_cannot_mean_is_a_bad_record() {
    let place = Place::bare();
    let cases = [
        ("1,a,\"[{'role': 'assistant', 'content': 'b'}]\",\n", "as Python prints them"),
        ("a,b,x\n", "the row has fewer cells than the header"),
        ("\u{FEFF}id,prompt,completion,note\n", "a second header"),
        ("ID,completion,prompt,note\n", "a second header"),
    ];
    for (row, cause) in cases {
        let last = if row.starts_with("ID") { "2,d,c," } else { "2,c,d," };
        place.write("a.csv", format!("id,prompt,completion,note\n0,prompt,b,\n{row}{last}\n"));
        place.refuses(&preview("a.csv", ""), "a.csv:3: ");
        assert_has(&place.run(&preview("a.csv", "--skip-bad-records")), cause);
        assert_eq!(
            place.examples("a.csv", "--skip-bad-records"),
            ["<s>prompt⟦b</s>⟧", "<s>c⟦d</s>⟧"]
        );
    }
}

#[test]
fn a_bad_line_takes_no_good_one_with_it() {
    let place = Place::new();
    place.write(
        "a.jsonl",
        format!("{{\"text\": \"a\nnot JSON\n{}", " {\"text\": \"b\"}\n".repeat(20)),
    );
    let printed = place.run(&preview("a.jsonl", "--skip-bad-records"));
    assert!(
        printed.contains("left out: 2 records") && printed.contains("split: 20 examples"),
        "{printed}"
    );
    // What lies inside a bad record that is spread over lines is no record.
    place.write(
        "a.jsonl",
        "{\n \"parts\": [oops,\n  {\"text\": \"a\"}\n ]\n}\n{\n \"text\": \"b\"\n}\n",
    );
    assert_eq!(place.examples("a.jsonl", "--skip-bad-records"), ["<s>⟦b</s>⟧"]);
}
