//! Tokens that a model gains, and what their rows start from.

use std::ops::Range;

use anyhow::{Result, ensure};
use tokenizers::AddedToken;

use crate::chat::Sources;
use crate::vocabulary::Vocabulary;

#[derive(Default)]
pub struct NewTokens {
    /// For the tokenizer, unless its files have them.
    pub tokens: Vec<AddedToken>,
    pub first_id: usize,
    /// For each new row, the old tokens that spell its text.
    pub spellings: Vec<Vec<u32>>,
}

/// Checks a value of `--add-tokens`.
pub fn token(text: &str) -> Result<String> {
    ensure!(!text.trim().is_empty(), "a token must not be blank");
    Ok(text.trim().to_owned())
}

impl NewTokens {
    /// Adds `texts` to the vocabulary `before`, for a model that has `rows`. Tags that the chat `template`
    /// writes become special tokens. It also gives the ids of `texts`.
    pub fn add(
        texts: &[String],
        before: &Vocabulary,
        template: Option<&Sources>,
        rows: usize,
    ) -> Result<(Self, Vec<u32>)> {
        let is_special = |text: &str| {
            !text.starts_with(char::is_alphanumeric)
                && template
                    .is_some_and(|template| template.all().any(|source| source.contains(text)))
        };
        let is_added = |text: &&String| {
            before.tokenizer.get_added_vocabulary().get_vocab().contains_key(*text)
        };
        let unknown = texts.iter().filter(|text| !is_added(text));
        let tokens: Vec<_> = unknown
            .map(|text| AddedToken::from(text, is_special(text)).normalized(false))
            .collect();
        let mut after = before.clone();
        after.add(&tokens)?;
        let ids: Vec<_> =
            texts.iter().filter_map(|text| after.tokenizer.token_to_id(text)).collect();
        // A byte-level decoder takes a letter such as ü for the byte that it stands for.
        for (text, &id) in texts.iter().zip(&ids) {
            let decoded = after.decode(&[id])?;
            ensure!(
                decoded.trim() == text,
                "this tokenizer cannot gain the token {text:?}, which it would decode as {decoded:?}"
            );
        }
        Ok((Self { tokens, ..Self::between(before, &after, rows)? }, ids))
    }

    /// The rows for what the vocabulary `after` has beyond that `before`, in a model that has `rows`.
    pub fn between(before: &Vocabulary, after: &Vocabulary, rows: usize) -> Result<Self> {
        if after.size() <= before.size() {
            return Ok(Self::default());
        }
        // A tokenizer may have more tokens than its model has rows, or fewer.
        let first_id = before.size().min(rows);
        let spelling = |id: usize| {
            let text = after.tokenizer.id_to_token(id as u32).unwrap_or_default();
            let mut ids = before.encode(&text)?.get_ids().to_vec();
            ids.retain(|&id| (id as usize) < first_id);
            Ok(if ids.is_empty() { Vec::from_iter(0..first_id.min(256) as u32) } else { ids })
        };
        let spellings = (first_id..after.size()).map(spelling).collect::<Result<_>>()?;
        Ok(Self { tokens: Vec::new(), first_id, spellings })
    }

    /// Those of the new rows.
    pub fn ids(&self) -> Range<u32> {
        self.first_id as u32..(self.first_id + self.spellings.len()) as u32
    }
}
