//! The files of a model's folder.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub const MODEL: &str = "model.safetensors";
pub const CONFIG: &str = "config.json";
pub const ADAPTER: &str = "adapter_model.safetensors";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
pub const SHARD_INDEX: &str = "model.safetensors.index.json";

/// What any reader needs, beside the weights, to turn text into the same tokens and to stop.
pub const TEXT_FILES: [&str; 10] = [
    "tokenizer.json",
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    CHAT_TEMPLATE,
    TOOL_TEMPLATE,
    GENERATION_CONFIG,
];

/// All that a model or an adapter is saved as.
pub fn model_files() -> impl Iterator<Item = &'static str> {
    [MODEL, SHARD_INDEX, ADAPTER, ADAPTER_CONFIG, CONFIG].into_iter().chain(TEXT_FILES)
}

/// Writes a small file so that it is whole or absent.
pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    msamp::write_atomically(path, |mut file| file.write_all(contents.as_ref()))
        .context("cannot write a file")
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write(path, serde_json::to_string_pretty(value)?)
}

/// `None` if there is no such file.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let read = || {
        serde_json::from_str(&super::text::read(path)?)
            .with_context(|| format!("{} is damaged", path.display()))
    };
    path.exists().then(read).transpose()
}

/// Removes those of `names` that are there, in order.
pub fn remove<'a>(folder: &Path, names: impl IntoIterator<Item = &'a str>) -> Result<()> {
    for path in names.into_iter().map(|name| folder.join(name)).filter(|path| path.exists()) {
        std::fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
    }
    Ok(())
}

/// Removes the shards of a model that is being replaced, which some readers would prefer.
pub fn remove_shards(folder: &Path) -> Result<()> {
    let is_shard = |name: &String| {
        let numbers = name.strip_prefix("model-").and_then(|own| own.strip_suffix(".safetensors"));
        let numbers = numbers.and_then(|own| own.split_once("-of-"));
        numbers.is_some_and(|(one, all)| one.parse::<u32>().and(all.parse::<u32>()).is_ok())
    };
    let names = folder.read_dir()?.filter_map(|own| own.ok()?.file_name().into_string().ok());
    let shards: Vec<_> = names.filter(is_shard).collect();
    remove(folder, [SHARD_INDEX].into_iter().chain(shards.iter().map(String::as_str)))
}

pub fn is_same(one: impl AsRef<Path>, other: impl AsRef<Path>) -> bool {
    same_file::is_same_file(one, other).unwrap_or(false)
}
