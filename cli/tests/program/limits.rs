//! Input that would take all the memory or the time, or forge a report, gets an error or stays text.

use std::io::Write;

use serde_json::json;

use crate::support::{Place, assert_has, lines, pair, preview};

#[test]
fn a_template_cannot_hang_or_end_the_program() {
    let cases = [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}".to_owned(), "takes too many steps"),
        ("{% for a in range(99999) %}{{ 'x' * 9999999 }}{% endfor %}".to_owned(), "writes too much text"),
        (format!("{{{{ {}1 }}}}", "1+".repeat(100_000)), "an expression has more than"),
        (format!("{{% if a %}}{}{{% endif %}}", "{% elif a %}".repeat(50_000)), "`elif`s"),
        ("{% set ns = namespace() %}{% set ns.a = [ns] %}{{ ns }}".to_owned(), "must not hold a namespace"),
        ("{% set ns = namespace(a=1) %}{% for i in range(99999) %}{% set ns.a = [ns.a] %}{% endfor %}".to_owned(), "nested too deeply"),
        ("{% set ns = namespace(a='x') %}{% for i in range(99) %}{% set ns.a = ns.a + ns.a %}{% endfor %}".to_owned(), "too large"),
    ];
    for (template, cause) in cases {
        let place = Place::new();
        place.write("model/chat_template.jinja", template);
        place.refuses_record(pair("a", "b"), "", cause);
    }
    // The longest expression that is allowed still renders.
    let place = Place::new();
    place.write(
        "model/chat_template.jinja",
        format!(
            "{{{{ {}1 }}}}{{% for m in messages %}}{{{{ m.content }}}}</s>{{% endfor %}}",
            "1+".repeat(499)
        ),
    );
    assert_eq!(place.example(pair("a", "b"), ""), "500a</s>⟦b</s>⟧");
}

#[test]
fn a_small_gzip_of_endless_line_ends_is_refused() {
    let place = Place::new();
    let member = |text: &[u8]| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(text).unwrap();
        encoder.finish().unwrap()
    };
    let blank = member(&vec![b'\n'; 1 << 20]).repeat(1000);
    for start in [&b""[..], b"a word"] {
        place.write("a.txt.gz", [member(start), blank.clone()].concat());
        place.refuses(&preview("a.txt.gz", ""), "a.txt.gz:1: more than 16 MiB of white space");
    }
}

#[test]
fn an_enormous_step_and_a_broken_post_processor_are_errors() {
    let place = Place::new();
    place.refuses(
        "finetune --model model --batch-size 1 --grad-accum 16777216",
        "is more than 65536",
    );
    let mut processor = place.json("model/tokenizer.json")["post_processor"].clone();
    processor["special_tokens"] = json!({});
    place.edit("model/tokenizer.json", json!({ "post_processor": processor }));
    place.refuses("generate model --prompt a", "names an unknown token");
}

#[test]
fn a_key_or_a_files_name_cannot_forge_a_line_of_the_report() {
    let place = Place::new();
    let bad = json!({ "messages": [{ "role": "user", "content": "a", "weight": "x\nforged" }] });
    place.write("set/a\nforged.jsonl", lines([json!({ "text": "a", "b\nforged": 1 }), bad]));
    let printed = place.run(&preview("set", "--skip-bad-records"));
    assert_has(&printed, "ignored keys: b\\nforged");
    assert!(!printed.contains("\nforged"), "{printed}");
}
