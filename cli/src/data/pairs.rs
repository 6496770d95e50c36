//! What becomes of a prompt and a completion that are strings.

use anyhow::Result;

use crate::chat::{ChatTemplate, NO_TEMPLATE, Sources};
use crate::format::Format;
use crate::model::Model;
use crate::vocabulary::Vocabulary;

#[derive(Default)]
pub struct Pairs {
    /// Whether they are a turn each. Otherwise the one just follows the other.
    are_turns: bool,
    /// What the template puts after a question.
    answer_opening: Option<String>,
    turn_tokens: Vec<String>,
    /// The text of the token that starts a text, and of those that end an answer.
    start: Option<String>,
    ends: Vec<String>,
}

impl Pairs {
    /// `choice` is that of `--chat-template`.
    pub fn new(
        choice: Option<&str>,
        model: &Model,
        template: Option<&ChatTemplate>,
        vocabulary: &Vocabulary,
        format: Format,
    ) -> Result<Self> {
        let are_turns = match choice {
            Some(choice) => choice != NO_TEMPLATE,
            None => format.teaches_as_asked() && Sources::for_chats(model.text_files())?.is_some(),
        };
        let Some(template) = template.filter(|_| format.teaches_as_asked()) else {
            return Ok(Self { are_turns, ..Self::default() });
        };
        let ends = [vocabulary.end_of_text, template.turn_end(vocabulary).ok().flatten()];
        Ok(Self {
            are_turns,
            answer_opening: template.answer_opening(),
            turn_tokens: template.turn_tokens.iter().map(|(_, text)| text.clone()).collect(),
            start: vocabulary.named.get("bos_token").cloned(),
            ends: ends
                .into_iter()
                .flatten()
                .filter_map(|id| Some(vocabulary.added_text(id)?.to_owned()))
                .collect(),
        })
    }

    pub fn has_answer_opening(&self, text: &str) -> bool {
        self.answer_opening.as_ref().is_some_and(|opening| text.contains(opening.trim()))
    }

    /// Whether `prompt` has been through the template already.
    pub fn is_templated(&self, prompt: &str) -> bool {
        let opens_turn = self.turn_tokens.iter().any(|token| prompt.starts_with(token));
        let ends_in = |opening: &String| prompt.trim_end().ends_with(opening.trim());
        self.answer_opening.as_ref().is_some_and(ends_in)
            || opens_turn && self.has_answer_opening(prompt)
    }

    pub fn is_turn(&self, prompt: &str) -> bool {
        self.are_turns && !self.is_templated(prompt)
    }

    /// A prompt without a start token before it, or an answer without an end token after it, which the template
    /// adds. With both in `text`, they are markup, as HTML's `<s>` and `</s>` are.
    pub fn content<'a>(&self, text: &'a str, is_prompt: bool) -> &'a str {
        let start =
            self.start.as_ref().filter(|start| text.contains(*start) && !self.ends.contains(start));
        let has_end = self.ends.iter().any(|end| text.contains(end));
        let bare = match start {
            Some(start) if is_prompt && !has_end => text.strip_prefix(start),
            None if !is_prompt => {
                self.ends.iter().find_map(|end| text.trim_end().strip_suffix(end))
            }
            _ => None,
        };
        bare.unwrap_or(text)
    }
}
