//! Turning a document or a record into the token ids that transformers would give.

use std::ops::Range;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rayon::prelude::*;
use serde_json::{Map, Value};
use tokenizers::{Encoding, Tokenizer};

use super::UNSCORED;
use super::chat::{ChatTemplate, Conversation};
use crate::cli::hub::ModelFiles;
use crate::cli::records::Record;

/// The tokenizer needs about a hundred times its input in memory, so long text goes in pieces.
const PIECE: usize = if cfg!(test) { 512 } else { 64 << 10 };
/// The text on each side of a piece, which makes the tokens at its edges those of the whole.
const OVERLAP: usize = PIECE / 16;

pub struct Encoder {
    pub tokenizer: Tokenizer,
    pub end_of_text: Option<u32>,
    /// The special tokens that the tokenizer puts before and after a text.
    frame: [Vec<u32>; 2],
    /// An error here matters only to `messages` records.
    chat: Result<ChatTemplate>,
}

fn encode(tokenizer: &Tokenizer, text: &str, framed: bool) -> Result<Encoding> {
    tokenizer.encode(text, framed).map_err(|error| anyhow!("the tokenizer failed: {error}"))
}

impl Encoder {
    pub fn new(files: &ModelFiles) -> Result<Self> {
        let tokenizer = files.tokenizer()?;
        let settings = match files.find("tokenizer_config.json")? {
            Some(_) => files.json("tokenizer_config.json")?,
            None => Value::Null,
        };
        let probe = encode(&tokenizer, "a", true)?;
        let added = |index: &usize| probe.get_special_tokens_mask()[*index] == 1;
        let before = (0..probe.len()).take_while(added).count();
        let after = (before..probe.len()).rev().take_while(added).count();
        let frame =
            [probe.get_ids()[..before].to_vec(), probe.get_ids()[probe.len() - after..].to_vec()];
        let end_of_text = super::chat::special_token(&settings["eos_token"])
            .and_then(|token| tokenizer.token_to_id(token));
        Ok(Self { chat: ChatTemplate::new(files, &settings), tokenizer, end_of_text, frame })
    }

    /// The id and the end of each token that starts in the piece of `text` at `start`.
    fn piece(&self, text: &str, start: usize) -> Result<Vec<(u32, usize)>> {
        // Cutting before a space keeps a word, and so its merges, in one piece.
        let cut = |near: usize| {
            let near = text.ceil_char_boundary(near);
            let space =
                text.as_bytes()[near..].iter().take(PIECE / 2).position(u8::is_ascii_whitespace);
            if near == 0 { 0 } else { near + space.unwrap_or(0) }
        };
        let (start, end) = (cut(start), cut(start + PIECE));
        let first = text.floor_char_boundary(start.saturating_sub(OVERLAP));
        let encoding =
            encode(&self.tokenizer, &text[first..text.ceil_char_boundary(end + OVERLAP)], false)?;
        let own =
            |offset: usize| offset >= start && (offset < end || end == text.len() && start < end);
        let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
        Ok(tokens
            .filter(|(_, offsets)| own(first + offsets.0))
            .map(|(&id, offsets)| (id, first + offsets.1))
            .collect())
    }

    /// The tokens of `text` and a final line end.
    pub fn document(&self, text: &str) -> Result<Vec<u32>> {
        let text = format!("{text}\n");
        let starts: Vec<_> = (0..text.len()).step_by(PIECE).collect();
        let mut tokens = self.frame[0].clone();
        for group in starts.chunks(32) {
            let pieces = group
                .par_iter()
                .map(|&start| self.piece(&text, start))
                .collect::<Result<Vec<_>>>()?;
            tokens.extend(pieces.into_iter().flatten().map(|(id, _)| id));
        }
        tokens.extend(&self.frame[1]);
        Ok(tokens)
    }

    /// Tokens from the start of `text`, at least `limit + 1` of them if it has so many.
    fn start_of(&self, text: &str, limit: usize) -> Result<Vec<(u32, usize)>> {
        let mut tokens = Vec::new();
        for start in (0..text.len()).step_by(PIECE) {
            if tokens.len() <= limit {
                tokens.extend(self.piece(text, start)?);
            }
        }
        Ok(tokens)
    }

    /// At most `limit` tokens, marked where they are not scored, and whether there were more.
    pub fn record(&self, record: &Record, limit: usize) -> Result<(Vec<u32>, bool)> {
        let fields = record.fields()?;
        let has = |field: &str| fields.get(field).is_some_and(|value| !value.is_null());
        let mut tokens = if has("messages") || fields.get("completion").is_some_and(Value::is_array)
        {
            self.conversation(&Conversation::parse(record.source)?, limit)?
        } else if has("completion") || has("prompt") && !has("text") {
            self.continuation(string(&fields, "prompt")?, string(&fields, "completion")?, limit)?
        } else if has("text") {
            self.continuation("", string(&fields, "text")?, limit)?
        } else {
            let found: Vec<_> = fields.keys().take(8).collect();
            bail!(
                "a record needs `text`, `prompt` and `completion`, or `messages`; this one has {found:?}"
            )
        };
        let was_cut = tokens.len() > limit;
        tokens.truncate(limit);
        Ok((tokens, was_cut))
    }

    /// The end-of-text token follows the answer, so that the model learns to stop.
    fn continuation(&self, prompt: &str, answer: &str, limit: usize) -> Result<Vec<u32>> {
        ensure!(!answer.trim().is_empty(), "the text to learn is empty");
        let text = format!("{prompt}{answer}");
        let body =
            marked(self.start_of(&text, limit)?, std::slice::from_ref(&(prompt.len()..text.len())));
        let mut tokens: Vec<_> = self.frame[0]
            .iter()
            .map(|id| id | UNSCORED)
            .chain(body)
            .chain(self.frame[1].clone())
            .collect();
        tokens.extend(self.end_of_text.filter(|end| tokens.last() != Some(end)));
        Ok(tokens)
    }

    fn conversation(&self, conversation: &Conversation, limit: usize) -> Result<Vec<u32>> {
        let template = self.chat.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        let text = template.render(conversation)?;
        let tokens = self.start_of(&text, limit)?;
        let needed = tokens.get(limit).map_or(text.len(), |&(_, end)| end);
        Ok(marked(tokens, &template.answers(conversation, &text, needed)?))
    }
}

fn string<'a>(fields: &'a Map<String, Value>, field: &str) -> Result<&'a str> {
    fields
        .get(field)
        .with_context(|| format!("`{field}` is missing"))?
        .as_str()
        .with_context(|| format!("`{field}` must be a string"))
}

/// A token is scored if its last byte lies in an answer.
fn marked(tokens: Vec<(u32, usize)>, answers: &[Range<usize>]) -> Vec<u32> {
    let scored = |end: usize| answers.iter().any(|answer| answer.contains(&end.saturating_sub(1)));
    tokens.into_iter().map(|(id, end)| if scored(end) { id } else { id | UNSCORED }).collect()
}
