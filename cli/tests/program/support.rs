use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use candle_core::{Device, Tensor};
use serde_json::{Value, json};

pub fn test_data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data").join(name)
}

pub fn turn(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}

pub fn lines(records: impl IntoIterator<Item = Value>) -> String {
    records.into_iter().map(|record| format!("{record}\n")).collect()
}

pub fn pair(prompt: &str, completion: &str) -> Value {
    json!({ "prompt": prompt, "completion": completion })
}

/// Chats of several lengths.
pub fn chats(count: usize) -> String {
    let chat = |index| json!({ "messages": [turn("user", &format!("Lamp {index}?")), turn("assistant", &"lit ".repeat(1 + index % 5))] });
    lines((0..count).map(chat))
}

/// The number that follows `label`.
#[track_caller]
pub fn figure(printed: &str, label: &str) -> f64 {
    let (_, rest) = printed.split_once(label).unwrap_or_else(|| panic!("no {label} in {printed}"));
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

#[track_caller]
pub fn assert_has(printed: &str, expected: &str) {
    assert!(printed.contains(expected), "`{expected}` is not in:\n{printed}");
}

/// A folder to run in, with a tiny model in `model`.
pub struct Place {
    folder: tempfile::TempDir,
    pub variables: Vec<(&'static str, String)>,
}

impl Place {
    pub fn new() -> Self {
        Self::with("llama")
    }

    pub fn with(family: &str) -> Self {
        let place = Self { folder: tempfile::tempdir().unwrap(), variables: Vec::new() };
        place.copy(&test_data(&format!("models/{family}")), "model");
        place
    }

    /// Its model has no chat template.
    pub fn bare() -> Self {
        let place = Self::new();
        fs::remove_file(place.path("model/chat_template.jinja")).unwrap();
        place
    }

    /// Every file under `name`, with its bytes. The program's hidden ones are left out.
    pub fn snapshot(&self, name: &str) -> BTreeMap<String, Vec<u8>> {
        let mut files = BTreeMap::new();
        for entry in fs::read_dir(self.path(name)).unwrap().map(Result::unwrap) {
            let inner = format!("{name}/{}", entry.file_name().display());
            match entry.path().is_dir() {
                _ if inner.contains("/.") => {}
                true => files.extend(self.snapshot(&inner)),
                false => drop(files.insert(inner.clone(), self.bytes(&inner))),
            }
        }
        files
    }

    pub fn copy(&self, from: &Path, to: &str) {
        for file in fs::read_dir(from).unwrap().map(Result::unwrap) {
            self.write(
                &format!("{to}/{}", file.file_name().display()),
                fs::read(file.path()).unwrap(),
            );
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn bytes(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.bytes(name)).unwrap()
    }

    /// Sets some fields of a JSON file.
    pub fn edit(&self, name: &str, changes: Value) {
        let mut json = self.json(name);
        json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self.write(name, json.to_string());
    }

    pub fn tensors(&self, name: &str) -> HashMap<String, Tensor> {
        candle_core::safetensors::load(self.path(name), &Device::Cpu).unwrap()
    }

    pub fn edit_tensors(&self, name: &str, change: impl FnOnce(&mut HashMap<String, Tensor>)) {
        let mut tensors = self.tensors(name);
        change(&mut tensors);
        candle_core::safetensors::save(&tensors, self.path(name)).unwrap();
    }

    /// One field of each step's metrics.
    pub fn metric(&self, name: &str, field: &str) -> Vec<f64> {
        let step = |line| serde_json::from_str::<Value>(line).unwrap()[field].as_f64();
        self.text(name).lines().filter_map(step).collect()
    }

    /// It has none of this machine's settings, and no Hub unless a test names one.
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_msamp"));
        command.args(shlex::split(words).unwrap()).current_dir(self.path("")).stdin(Stdio::null());
        let is_own = |name: &str| {
            name.starts_with("HF_")
                || name.starts_with("XDG_")
                || name.to_lowercase().ends_with("_proxy")
        };
        for (name, _) in std::env::vars().filter(|(name, _)| is_own(name)) {
            command.env_remove(name);
        }
        command
            .env("HOME", self.path("home"))
            .env("HF_HUB_OFFLINE", "1")
            .envs(self.variables.clone());
        command
    }

    #[track_caller]
    fn printed(&self, words: &str, succeeds: bool) -> String {
        let output = self.command(words).output().unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(
            output.status.success() == succeeds && !printed.contains("panicked"),
            "{words}:\n{printed}"
        );
        printed
    }

    #[track_caller]
    pub fn run(&self, words: &str) -> String {
        self.printed(words, true)
    }

    #[track_caller]
    pub fn refuses(&self, words: &str, cause: &str) {
        assert_has(&self.printed(words, false), cause);
    }

    /// Trains `model` into `out`, in place of any run there.
    #[track_caller]
    pub fn train(&self, flags: &str) -> String {
        self.run(&format!(
            "finetune --model model --output out --overwrite --sample-tokens 0 {flags}"
        ))
    }

    /// Every example of `data`, with its scored parts in brackets.
    #[track_caller]
    pub fn examples(&self, data: &str, flags: &str) -> Vec<String> {
        let printed = self.run(&preview(data, flags));
        let example =
            |part: &str| part.split_once('\n').unwrap().1.strip_suffix('\n').unwrap().to_owned();
        printed.split("\n--- example ").skip(1).map(example).collect()
    }

    #[track_caller]
    pub fn example(&self, record: Value, flags: &str) -> String {
        self.write("one.jsonl", record.to_string());
        self.examples("one.jsonl", flags).join("|")
    }

    #[track_caller]
    pub fn refuses_record(&self, record: Value, flags: &str, cause: &str) {
        self.write("one.jsonl", record.to_string());
        self.refuses(&preview("one.jsonl", flags), cause);
    }
}

pub fn preview(data: &str, flags: &str) -> String {
    format!("finetune --model model --data {data} --eval-data {data} --preview 9999 {flags}")
}
