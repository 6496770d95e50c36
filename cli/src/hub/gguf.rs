//! A model that is a GGUF file: choosing it among others, and the text files that transformers would have beside it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use msamp::models::GgufFile;
use serde_json::{Value, json};

use crate::folder::{
    CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, TOOL_TEMPLATE,
};

pub struct Embedded {
    /// The file, or its parts.
    pub paths: Vec<PathBuf>,
    /// By the names that they would have in a folder.
    pub texts: BTreeMap<&'static str, String>,
}

impl Embedded {
    pub fn read(path: &Path) -> Result<Self> {
        let file = GgufFile::open(path)?;
        let named = [
            ("bos_token", "bos"),
            ("eos_token", "eos"),
            ("unk_token", "unknown"),
            ("pad_token", "padding"),
        ];
        let settings: Value = named
            .into_iter()
            .filter_map(|(name, kind)| Some((name, file.token_text(kind)?)))
            .collect();
        let generation =
            json!({ "bos_token_id": file.token_id("bos"), "eos_token_id": file.stop_tokens() });
        let mut texts = BTreeMap::from([
            (CONFIG, file.config()?.json().to_string()),
            (TOKENIZER, file.tokenizer_json()?),
            (TOKENIZER_CONFIG, settings.to_string()),
            (GENERATION_CONFIG, generation.to_string()),
        ]);
        for (name, kind) in [(CHAT_TEMPLATE, None), (TOOL_TEMPLATE, Some("tool_use"))] {
            texts.extend(file.chat_template(kind).map(|source| (name, source.to_owned())));
        }
        Ok(Self { paths: file.paths().to_vec(), texts })
    }
}

pub fn has_extension(name: &str) -> bool {
    Path::new(name).extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
}

/// The one model among the `files` of the folder or repository `place`, or the one whose name ends in a `tag` such as
/// Q4_K_M. `None` if no file is a model.
pub fn choose(place: &str, files: Vec<String>, tag: Option<&str>) -> Result<Option<String>> {
    // A vision tower, or an importance matrix, may lie beside them.
    let is_model = |name: &str| {
        has_extension(name) && !["mmproj", "imatrix"].iter().any(|word| name.contains(word))
    };
    let first_part = |name: String| GgufFile::parts_of(name)[0].to_string_lossy().into_owned();
    let mut files: Vec<_> =
        files.into_iter().filter(|name| is_model(name)).map(first_part).collect();
    files.sort();
    files.dedup();
    let has_tag = |name: &&String| {
        let stem = name.to_lowercase();
        let stem = stem.split("-00001-of-").next().unwrap_or_default().trim_end_matches(".gguf");
        let before = |tag: &str| stem.strip_suffix(&tag.to_lowercase());
        tag.is_none_or(|tag| before(tag).is_some_and(|rest| !rest.ends_with(char::is_alphanumeric)))
    };
    match &Vec::from_iter(files.iter().filter(has_tag))[..] {
        [only] => Ok(Some((*only).clone())),
        _ if files.is_empty() => Ok(None),
        _ => bail!(
            "{place} has the GGUF files {}: name one, as in {place}/{}",
            files.join(", "),
            files[0]
        ),
    }
}
