//! No command loses a file.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::symlink;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::support::{Place, assert_has, chats, figure, test_data};

const TRAIN: &str = "finetune --model model --steps 2 --sample-tokens 0";
const EXPORT: &str = "export model --format bf16";
const RESUME: &str = "finetune --resume --output out";

#[test]
fn a_run_that_is_slow_to_load_does_not_replace_one_that_has_finished_meanwhile() {
    let place = Place::new();
    let mut slow = place.command(&format!("{TRAIN} --output out --data /dev/stdin"));
    let mut slow =
        slow.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // It has checked the folder by the time that it names its data.
    BufReader::new(slow.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    place.run(&format!("{TRAIN} --output out"));
    let first = place.snapshot("out");
    slow.stdin.take().unwrap().write_all(chats(9).as_bytes()).unwrap();
    assert_has(
        &String::from_utf8(slow.wait_with_output().unwrap().stderr).unwrap(),
        "already exists",
    );
    assert!(place.snapshot("out") == first);

    let lock = File::open(place.path("out/.lock")).unwrap();
    lock.lock().unwrap();
    for command in [&format!("{TRAIN} --output out --overwrite"), RESUME] {
        place.refuses(command, "another run is writing");
    }
}

#[test]
fn the_model_is_not_replaced_under_any_name_or_through_any_link() {
    let place = Place::new();
    let before = place.snapshot("model");
    symlink("model", place.path("alias")).unwrap();
    type Link = fn(std::path::PathBuf, std::path::PathBuf) -> std::io::Result<()>;
    for (name, link) in [("soft", symlink as Link), ("hard", fs::hard_link)] {
        fs::create_dir(place.path(name)).unwrap();
        link(place.path("model/model.safetensors"), place.path(name).join("model.safetensors"))
            .unwrap();
    }
    for command in [TRAIN, EXPORT] {
        for output in ["new/../model", "new/../alias", "alias/.", "soft", "hard"] {
            place.refuses(&format!("{command} --overwrite --output {output}"), "is an input");
        }
    }
    assert!(place.snapshot("model") == before && !place.path("new").exists());
    place.run(&format!("{TRAIN} --output new/../out"));
    place.refuses(&format!("{TRAIN} --output new/../out"), "already exists");
}

#[test]
fn nothing_is_written_or_deleted_through_a_link() {
    let place = Place::new();
    place.copy(&test_data("models/qwen2"), "other");
    let before = place.snapshot("other");
    place.run(&format!("{TRAIN} --output out --save-every 1"));
    for name in
        ["model.safetensors", "config.json", "metrics.jsonl", "checkpoint.safetensors", "loss.svg"]
    {
        fs::remove_file(place.path("out").join(name)).unwrap();
        symlink(place.path("other/config.json"), place.path("out").join(name)).unwrap();
    }
    place.run(&format!("{TRAIN} --output out --overwrite --save-every 1"));
    symlink("../other", place.path("out/best")).unwrap();
    for command in [&format!("{TRAIN} --output out --overwrite --eval-every 1"), RESUME] {
        place.refuses(command, "out/best is a link");
    }
    place.run("export model --format gguf --output other/a.gguf");
    let gguf = place.bytes("other/a.gguf");
    symlink("other/a.gguf", place.path("b.gguf")).unwrap();
    place.run("export out --format gguf --output b.gguf --overwrite");
    assert!(place.bytes("other/a.gguf") == gguf && place.bytes("b.gguf") != gguf);
    assert!(before.iter().all(|(name, bytes)| place.bytes(name) == *bytes));
}

#[test]
fn only_a_runs_own_files_go() {
    let place = Place::new();
    place.write("model/vocab.json", "the model's");
    for (command, output) in [(TRAIN, "out"), (EXPORT, "copy")] {
        let (command, at) =
            (format!("{command} --output {output}"), |name: &str| format!("{output}/{name}"));
        place.write(&at("model-00001-of-00002.safetensors"), "a shard");
        place.refuses(&command, "--overwrite");
        fs::remove_file(place.path(&at("model-00001-of-00002.safetensors"))).unwrap();

        place.write(&at("config.json"), "mine");
        place.refuses(&format!("{command} --overwrite"), "is no part of a model or a run");
        fs::rename(place.path(&at("config.json")), place.path(&at("vocab.json"))).unwrap();
        place.run(&command);
        place.write(&at("merges.txt"), "mine");
        place.run(&format!("{command} --overwrite"));
        assert_eq!([place.text(&at("vocab.json")), place.text(&at("merges.txt"))], ["mine"; 2]);
    }
}

#[test]
fn inputs_inside_the_output_are_never_deleted() {
    let place = Place::new();
    place.write("out/a.jsonl", chats(9));
    place.write("out/own.jinja", place.bytes("model/chat_template.jinja"));
    let inside = "--data out --chat-template out/own.jinja --steps 1";
    place.train(inside);
    assert_has(&place.train(inside), "read: a.jsonl\n");
    place.write("out/metrics.jsonl", chats(9));
    let before = place.snapshot("out");
    for flags in
        ["--data out/metrics.jsonl", "--data out/a.jsonl --chat-template out/chat_template.jinja"]
    {
        place.refuses(&format!("{TRAIN} --output out --overwrite {flags}"), "is an input");
    }
    place.refuses("eval out --data out/a.jsonl --answers out/a.jsonl --overwrite", "is an input");
    assert!(place.snapshot("out") == before && before.contains_key("out/own.jinja"));
}

#[test]
fn a_model_that_the_user_has_put_in_a_runs_folder_stays() {
    let place = Place::new();
    place.train("--steps 1 --lora-rank 2 --save-every 1");
    place.run(&format!("{TRAIN} --output out/next-run"));
    let nested = place.snapshot("out/next-run");
    place.run(&format!("{RESUME} --steps 2"));
    place.refuses(&format!("{TRAIN} --output out --overwrite"), "out/next-run is in the way");
    assert!(place.snapshot("out/next-run") == nested);

    place.write("out/model.safetensors", "merged by another tool");
    place.refuses(&format!("{RESUME} --steps 3"), "is no part of a model or a run");
    // A run of an earlier format has no list of its files.
    fs::remove_dir_all(place.path("out/.msamp")).unwrap();
    place.refuses(&format!("{RESUME} --steps 3"), "is no part of a model or a run");
}

/// Runs the program with no file allowed past `bytes`, as on a disk that fills up.
fn run_with_little_room(place: &Place, bytes: usize, words: &str) -> String {
    let program = place.command(words);
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("trap '' XFSZ; ulimit -f {}; exec \"$@\"", bytes / 512), "sh"]);
    let output = shell
        .arg(program.get_program())
        .args(program.get_args())
        .current_dir(place.path(""))
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

/// More than any text file or adapter, and less than the model.
const LITTLE: usize = 24 << 10;

#[test]
fn the_old_model_stays_until_the_new_one_is_whole() {
    let place = Place::new();
    place.train("--steps 2 --save-every 2 --eval-every 1");
    place.run(&format!("{EXPORT} --output copy"));
    let before = [place.snapshot("out"), place.snapshot("copy")];
    place.refuses(
        &format!("{TRAIN} --output out --overwrite --lr 100 --eval-every 1"),
        "no model is saved",
    );
    run_with_little_room(&place, LITTLE, &format!("{TRAIN} --output out --overwrite"));
    run_with_little_room(&place, LITTLE, "export out --format f32 --output copy --overwrite");
    assert!(
        [place.snapshot("out"), place.snapshot("copy")] == before
            && !place.path("out/next-run").exists()
    );
    assert_has(&place.run(&format!("{RESUME} --steps 3")), "resuming after step 2");
}

#[test]
fn resuming_finishes_a_merge_that_found_no_room() {
    let (place, flags) = (Place::new(), "--lora-rank 2 --lr 0.01 --merge");
    place.run(&format!("{TRAIN} {flags} --output whole"));
    for old in [None, Some("--seed 1")] {
        old.map(|seed| place.train(&format!("--steps 1 {seed}")));
        let printed = run_with_little_room(
            &place,
            LITTLE,
            &format!("{TRAIN} {flags} --output out --overwrite"),
        );
        assert_has(&printed, "finish with --resume --output out");
        assert_eq!(place.path("out/model.safetensors").exists(), old.is_some());
        if old.is_some() {
            place.refuses(&format!("{TRAIN} --output out --overwrite"), "not yet in its place");
        }
        place.run(RESUME);
        assert!(place.snapshot("out").into_values().eq(place.snapshot("whole").into_values()));
        place.refuses(RESUME, "is finished");
    }
}

#[test]
fn a_swap_that_a_kill_cut_short_is_ended() {
    let place = Place::new();
    let printed = place.train("--steps 2 --save-every 2");
    let before = place.snapshot("out");
    let added = ["config.json", "model.safetensors", "run.json"];
    fs::create_dir(place.path("out/.msamp/staged")).unwrap();
    for name in &added[1..] {
        fs::rename(place.path("out").join(name), place.path("out/.msamp/staged").join(name))
            .unwrap();
    }
    let swap = json!({ "from": ".msamp/staged", "added": added, "removed": added, "listed": place.json("out/.msamp/files.json") });
    place.write("out/.msamp/swap.json", swap.to_string());
    assert_eq!(figure(&place.run(RESUME), "loss after:"), figure(&printed, "loss after:"));
    assert!(place.snapshot("out") == before);
}

#[test]
fn another_runs_checkpoint_and_a_retrained_base_are_refused() {
    let place = Place::new();
    place.write("a.jsonl", chats(9));
    place.write("b.jsonl", chats(10));
    place.run(&format!("{TRAIN} --data a.jsonl --lr 0.01 --save-every 1 --output other"));
    place.train("--data b.jsonl --lr 0.01 --steps 2 --save-every 1");
    place.write("out/checkpoint.safetensors", place.bytes("other/checkpoint.safetensors"));
    place.refuses(RESUME, "is the checkpoint of another run");

    place.train("--steps 2 --lora-rank 2");
    place.copy(&place.path("model"), "original");
    place.write("model/model.safetensors", place.bytes("other/model.safetensors"));
    for command in [
        "export out --format f32 --output new",
        "generate out --prompt a",
        "finetune --adapter out",
        &format!("{RESUME} --merge"),
    ] {
        place.refuses(command, "have changed since the adapter");
    }
    place.run("export out --format f32 --output new --base original");
}
