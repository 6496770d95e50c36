//! Keeping a message's text from becoming the tokens that start and end a turn.
//!
//! Where the text spells such a token, a character that the chat lacks goes inside the spelling. The tokenizer
//! then finds no token there, and drops that character before it splits the text.

use std::ops::RangeInclusive;

use anyhow::{Context, Result};
use minijinja::Value;
use minijinja::value::ValueKind;

use super::{ChatTemplate, Conversation};
use crate::input::entries;

/// Unicode never assigns these.
pub(super) const BREAKERS: RangeInclusive<char> = '\u{FDD0}'..='\u{FDEF}';

fn any_text(value: &Value, test: &impl Fn(&str) -> bool) -> bool {
    match value.kind() {
        ValueKind::Seq => value.try_iter().into_iter().flatten().any(|item| any_text(&item, test)),
        ValueKind::Map => entries(value).any(|(key, item)| test(&key) || any_text(&item, test)),
        _ => value.as_str().is_some_and(test),
    }
}

fn with_texts(value: &Value, change: &impl Fn(&str) -> String) -> Value {
    match value.kind() {
        ValueKind::Seq => {
            value.try_iter().into_iter().flatten().map(|item| with_texts(&item, change)).collect()
        }
        ValueKind::Map => {
            entries(value).map(|(key, item)| (change(&key), with_texts(&item, change))).collect()
        }
        _ => value.as_str().map_or_else(|| value.clone(), |text| change(text).into()),
    }
}

impl ChatTemplate {
    /// Whether `text` spells a token that starts or ends a turn.
    pub fn spells_turn_token(&self, text: &str) -> bool {
        self.turn_tokens.iter().any(|(_, token)| text.contains(token))
    }

    /// `chat`, with its breaker set if it needs one.
    pub fn literal(&self, chat: &Conversation) -> Result<Conversation> {
        let mut chat = chat.clone();
        let mut values: Vec<_> = chat.messages.iter_mut().chain(&mut chat.tools).collect();
        if !values.iter().any(|value| any_text(value, &|text| self.spells_turn_token(text))) {
            return Ok(chat);
        }
        let is_free = |&breaker: &char| {
            !values.iter().any(|value| any_text(value, &|text| text.contains(breaker)))
        };
        let breaker = BREAKERS
            .clone()
            .find(is_free)
            .context("the chat has every character from U+FDD0 to U+FDEF")?;
        let broken = |text: &str| {
            self.turn_tokens.iter().fold(text.to_owned(), |text, (_, token)| {
                let (first, rest) = token.split_at(token.ceil_char_boundary(1));
                text.replace(token, &format!("{first}{breaker}{rest}"))
            })
        };
        values.iter_mut().for_each(|value| **value = with_texts(value, &broken));
        chat.breaker = Some(breaker);
        Ok(chat)
    }
}
