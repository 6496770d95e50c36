//! Data sets on the Hub.

use serde_json::{Value, json};

use crate::mock_hub::{COMMIT, Hub, file};
use crate::support::{Place, assert_has, lines};

const PREVIEW: &str = "finetune --model model --preview 99 --data own/set";

/// Each of `files` has three records that name it.
fn hub(files: &'static [&str], configs: Value) -> Hub {
    Hub::start(move |request, reply| {
        let siblings: Vec<_> = files.iter().map(|name| json!({ "rfilename": name })).collect();
        let description =
            json!({ "sha": COMMIT, "siblings": siblings, "cardData": { "configs": configs } });
        let name = request.path.strip_prefix(&format!("/datasets/own/set/resolve/{COMMIT}/"));
        let contents = match name {
            Some(name) => {
                Some(lines((0..3).map(|index| json!({ "text": format!("[{name}] {index}") }))))
            }
            None => request
                .path
                .starts_with("/api/datasets/own/set/revision/")
                .then(|| description.to_string()),
        };
        *reply = file(request, contents.map(String::into_bytes));
    })
}

#[track_caller]
fn assert_trains_on(place: &Place, flags: &str, expected: &[&str]) {
    let printed = place.run(&format!("{PREVIEW} {flags}"));
    let mut found: Vec<_> =
        printed.split("⟦[").skip(1).map(|rest| rest.split(']').next().unwrap()).collect();
    found.dedup();
    assert_eq!(found, expected, "{printed}");
}

#[test]
fn the_card_says_which_files_a_subset_and_a_split_have() {
    let splits = |name: &str| json!([{ "split": "train", "path": format!("{name}/a-*") }, { "split": "hard", "path": [format!("{name}/b.jsonl")] }]);
    let files = &[
        "README.md",
        "en/a-0.jsonl",
        "en/a-1.jsonl",
        "en/b.jsonl",
        "gd/a-0.jsonl",
        "gd/b.jsonl",
        "../a-0.jsonl",
    ];
    let configs = json!([{ "config_name": "en", "data_files": splits("en") }, { "config_name": "gd", "data_files": splits("gd") }]);
    let hub = hub(files, configs);
    let place = hub.place();
    place.refuses(PREVIEW, "has the subsets [\"en\", \"gd\"]: name one with --subset");
    assert_trains_on(&place, "--subset en", &["en/a-0.jsonl", "en/a-1.jsonl"]);
    assert!(hub.requests().iter().all(|request| !request.path.contains("b.jsonl")));
    assert_trains_on(&place, "--subset gd --split hard", &["gd/b.jsonl"]);
    place.refuses(
        &format!("{PREVIEW} --subset gd --split test"),
        "its splits are [\"hard\", \"train\"]",
    );
}

#[test]
fn without_a_card_the_names_of_the_files_say_the_splits() {
    let place = hub(&["README.md", "load.py", "notes.txt", "all.jsonl"], Value::Null).place();
    assert_trains_on(&place, "", &["all.jsonl"]);
    assert_has(&place.run(&format!("{PREVIEW} --eval-data own/set")), "are the held-out data too");
    let place = hub(&["set_train.jsonl", "dev/x.jsonl", "stats.json"], Value::Null).place();
    assert_trains_on(&place, "", &["set_train.jsonl"]);
    assert_trains_on(&place, "--split validation", &["dev/x.jsonl"]);
    let place = hub(
        &["data/train_sft-00000-of-00001.jsonl", "data/test_sft-00000-of-00001.jsonl"],
        Value::Null,
    )
    .place();
    place.refuses(PREVIEW, "name one with --split");
    assert_trains_on(&place, "--split train_sft", &["data/train_sft-00000-of-00001.jsonl"]);
}

#[test]
fn a_run_on_a_data_set_resumes_and_is_scored_from_the_cache() {
    let hub = hub(&["train.jsonl", "test.jsonl"], Value::Null);
    let mut place = hub.place();
    let printed = place.train("--data own/set --eval-split test --steps 2 --save-every 2");
    assert_has(&printed, "held-out data: own/set, subset default, split test");
    assert_has(&printed, "split: 3 examples");
    hub.requests();

    // The run keeps its commit when the branch moves.
    let reference = "home/.cache/huggingface/hub/datasets--own--set/refs/main";
    place.variables.push(("HF_HUB_OFFLINE", "1".into()));
    assert_eq!(
        place.run("eval out --data own/set").lines().last(),
        place.run("eval out").lines().last()
    );
    place.write(reference, "f".repeat(40));
    assert_has(&place.run("finetune --resume --output out --steps 3"), "resuming after step 2");
    assert!(hub.requests().is_empty());
}

#[test]
fn a_mistyped_path_is_never_sent_to_the_hub() {
    let hub = Hub::honest();
    let place = hub.place();
    for path in ["data/chats.jsonl", "model/chats", "chats"] {
        place.refuses(&format!("finetune --model model --data {path}"), "cannot read");
    }
    assert!(hub.requests().is_empty());
    place.refuses(PREVIEW, "`own/set` is not a file, so it is taken as a data set");
    for flag in ["--subset", "--split", "--eval-split", "--data-revision"] {
        place.refuses(
            &format!("finetune --model model {flag} a"),
            &format!("{flag} is for a data set on the Hub"),
        );
    }
}
