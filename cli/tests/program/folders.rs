//! Which files of a folder are data.

use serde_json::json;

use crate::support::{Place, assert_has, lines};

fn place_with(files: &[&str]) -> Place {
    let place = Place::new();
    for name in files {
        let is_records = name.contains(".jsonl");
        let text = if is_records {
            lines(vec![json!({ "text": name }); 2])
        } else {
            format!("{name} ").repeat(99)
        };
        place.write(&format!("set/{name}"), text);
    }
    place
}

fn report(place: &Place, flags: &str) -> String {
    place.run(&format!("finetune --model model --preview 99 {flags}"))
}

#[test]
fn every_file_is_named_as_read_or_passed_over() {
    let files = [
        "data.jsonl",
        "license.jsonl",
        "test.jsonl",
        "val/a.jsonl",
        "prepare.py",
        "notes.txt",
        "x.jsonl.bak",
        "LICENSE",
    ];
    let printed = report(&place_with(&files), "--data set");
    for line in [
        "read: data.jsonl, license.jsonl\n",
        "as a description of the data: LICENSE\n",
        "as a test split, which --eval-data can name: test.jsonl, val/a.jsonl\n",
        "as hidden, or a backup: x.jsonl.bak\n",
        "as not records: notes.txt, prepare.py\n",
        "split: 3 examples",
    ] {
        assert_has(&printed, line);
    }
    assert_has(&report(&place_with(&["book.txt", "prepare.py"]), "--data set"), "read: book.txt\n");
    assert_has(
        &report(&place_with(&["a.py", "b.py", "notes.md"]), "--data set"),
        "read: a.py, b.py, notes.md\n",
    );
    assert_has(
        &report(&place_with(&["test-0.jsonl", "test-1.jsonl"]), "--data set"),
        "read: test-0.jsonl, test-1.jsonl\n",
    );
}

#[test]
fn scoring_a_folder_passes_over_its_training_split() {
    let place = place_with(&["train.jsonl", "test.jsonl", "more.jsonl"]);
    assert_has(&place.run("eval model --data set"), "read: more.jsonl, test.jsonl\n");
}

#[test]
fn the_held_out_file_is_never_trained_on() {
    let place = place_with(&["a.jsonl", "b.jsonl"]);
    for data in ["set", "set/a.jsonl set/b.jsonl"] {
        let printed = report(&place, &format!("--data {data} --eval-data ./set/../set/b.jsonl"));
        assert_has(&printed, "passed over, as held-out data: ");
        assert!(printed.contains("⟦a.jsonl") && !printed.contains("⟦b.jsonl"), "{printed}");
    }
    place.train("--data set --eval-data set/b.jsonl --steps 1 --save-every 1");
    place.write("c.jsonl", lines([json!({ "text": "c" })]));
    assert_has(
        &place.run("finetune --resume --output out --eval-data c.jsonl"),
        "split: 2 examples",
    );
}
