//! A model's tokenizer, set up as transformers sets it up.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use serde_json::Value;
use tokenizers::{AddedToken, Encoding, Tokenizer};

use super::folder::TOKENIZER_CONFIG;
use super::hub::ModelFiles;

pub struct Vocabulary {
    pub tokenizer: Tokenizer,
    /// The text of `eos_token`, `bos_token` and their like.
    pub named: BTreeMap<String, String>,
    pub end_of_text: Option<u32>,
    /// The special tokens that the tokenizer puts before a text.
    pub opening: Vec<u32>,
    /// And after it.
    pub closing: Vec<u32>,
}

/// A token's text, from either way that the files spell it.
fn content(entry: &Value) -> Option<&str> {
    entry.as_str().or(entry["content"].as_str())
}

fn named_tokens(settings: &Value) -> BTreeMap<String, String> {
    let entries = settings.as_object().into_iter().flatten();
    (entries.filter(|(name, _)| name.ends_with("_token")))
        .filter_map(|(name, entry)| Some((name.clone(), content(entry)?.to_owned())))
        .collect()
}

/// The ids of a field that holds one or a list.
pub fn token_ids(field: &Value) -> Vec<u32> {
    let all = field.as_array().map_or(std::slice::from_ref(field), Vec::as_slice);
    all.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()).collect()
}

impl Vocabulary {
    /// `config` is the model's, which has the last word on the end of a text.
    pub fn new(files: &ModelFiles, config: &Value) -> Result<Self> {
        let (mut tokenizer, settings) = (files.tokenizer()?, files.settings(TOKENIZER_CONFIG)?);
        let older = files.settings("special_tokens_map.json")?;
        let listed: Option<BTreeMap<u32, Value>> =
            serde_json::from_value(settings["added_tokens_decoder"].clone())
                .context("tokenizer_config.json has an invalid added_tokens_decoder")?;
        // The older file overrides only a config that lists no tokens.
        let order = if listed.is_some() { [&older, &settings] } else { [&settings, &older] };
        let mut named: BTreeMap<_, _> = order.into_iter().flat_map(named_tokens).collect();

        let mut added = Vec::new();
        for entry in listed.iter().flat_map(BTreeMap::values) {
            let flag = |name: &str| entry[name] == true;
            let token = AddedToken::from(content(entry).unwrap_or_default(), flag("special"));
            let token = token.lstrip(flag("lstrip")).rstrip(flag("rstrip"));
            added.push(token.single_word(flag("single_word")).normalized(flag("normalized")));
        }
        let lists = order.into_iter().flat_map(|json| {
            ["additional_special_tokens", "extra_special_tokens"].map(|name| json[name].as_array())
        });
        let special =
            named.values().map(String::as_str).chain(lists.flatten().flatten().filter_map(content));
        added.extend(special.map(|text| AddedToken::from(text, true)));
        for token in added {
            if !tokenizer.get_added_vocabulary().get_vocab().contains_key(&token.content) {
                tokenizer
                    .add_tokens([token])
                    .map_err(|error| anyhow!("{}: {error}", files.name))?;
            }
        }
        let last_resort = token_ids(&config["eos_token_id"]).first().copied();
        if let Some(text) = last_resort.and_then(|id| tokenizer.id_to_token(id)) {
            named.entry("eos_token".to_owned()).or_insert(text);
        }
        Self::with(tokenizer, named)
    }

    /// From `tokenizer.json` and the names in `tokenizer_config.json` alone.
    pub fn from_named_tokens(files: &ModelFiles) -> Result<Self> {
        Self::with(files.tokenizer()?, named_tokens(&files.settings(TOKENIZER_CONFIG)?))
    }

    fn with(tokenizer: Tokenizer, named: BTreeMap<String, String>) -> Result<Self> {
        let probe = tokenizer.encode("a", true).map_err(failure)?;
        let added = |index: &usize| probe.get_special_tokens_mask()[*index] == 1;
        let before = (0..probe.len()).take_while(added).count();
        let after = (before..probe.len()).rev().take_while(added).count();
        Ok(Self {
            end_of_text: named.get("eos_token").and_then(|text| tokenizer.token_to_id(text)),
            opening: probe.get_ids()[..before].to_vec(),
            closing: probe.get_ids()[probe.len() - after..].to_vec(),
            tokenizer,
            named,
        })
    }

    /// With no opening or closing.
    pub fn encode(&self, text: &str) -> Result<Encoding> {
        self.tokenizer.encode(text, false).map_err(failure)
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.tokenizer.decode(ids, false).map_err(failure)
    }

    /// What must go before `ids`: the opening, unless they have it.
    pub fn opening_for(&self, ids: impl Iterator<Item = u32>) -> &[u32] {
        if ids.take(self.opening.len()).eq(self.opening.iter().copied()) {
            &[]
        } else {
            &self.opening
        }
    }

    /// Whether `id` stands outside the merges, as the tokens that end a turn do.
    pub fn is_added(&self, id: u32) -> bool {
        self.tokenizer.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id)
    }
}

pub fn failure(error: tokenizers::Error) -> anyhow::Error {
    anyhow!("the tokenizer failed: {error}")
}
