//! Records whose prompts the model answers itself.

use anyhow::{Result, ensure};
use minijinja::Value;
use serde::{Deserialize, Serialize};

use super::Purpose;
use super::columns::ANSWER;
use super::layout::{Fields, Layout, Lesson, Prompt, are_turns};
use crate::chat::{Conversation, list, text_of};

/// What a record has beside its prompt.
#[derive(Default, Serialize, Deserialize)]
pub struct Details {
    pub expected: Option<String>,
    /// All its fields as JSON, if a program is to read them.
    pub record: Option<String>,
}

impl Fields<'_> {
    /// `layout` is `None` if the record has no prompt.
    pub fn prompt(&self, layout: Option<Layout>) -> Result<Lesson> {
        let Some(layout) = layout else {
            let has_place = self.columns.layouts.iter().any(|own| self.has(own.prompt_key()));
            ensure!(
                has_place || self.keys().is_empty(),
                "a record needs a `prompt`, `messages`, `conversations` or an `instruction` to answer; this one \
                 has {:?}: name one with --column prompt=KEY",
                self.keys()
            );
            return Ok(Lesson::Empty);
        };
        let is_text = layout == Layout::Completion
            && !self.filled("prompt").is_some_and(are_turns)
            && !self.columns.pairs.is_turn(&self.string("prompt")?);
        if is_text {
            return Ok(Lesson::Prompt(Prompt::Text(self.bare_prompt()?), self.expected(None)?));
        }
        let (mut chat, mut answer) = (self.prompt_messages(layout)?, None);
        if let Some(last) = chat.messages.pop_if(|last| text_of(last, "role") == "assistant") {
            ensure!(layout != Layout::Completion, "`prompt` ends with an answer");
            answer = Some(text_of(&last, "content"));
        }
        let is_asked =
            chat.messages.last().is_some_and(|last| text_of(last, "role") != "assistant");
        ensure!(is_asked, "the chat has no message to answer");
        self.set_up(&mut chat)?;
        Ok(Lesson::Prompt(Prompt::Chat(chat), self.expected(answer)?))
    }

    /// All the messages under the layout's key for a prompt. None of them is learned.
    pub fn prompt_messages(&self, layout: Layout) -> Result<Conversation> {
        let (mut chat, name) = (Conversation::default(), layout.prompt_key());
        match layout {
            Layout::Completion => self.push_turns(&mut chat, name, true)?,
            Layout::Alpaca => self.alpaca_prompt(&mut chat, false)?,
            _ => {
                let turns =
                    list(self.take(name).unwrap_or(&Value::UNDEFINED), self.columns.key(name))?;
                turns.iter().try_for_each(|turn| self.push(&mut chat, turn, false))?;
            }
        }
        Ok(chat)
    }

    /// The record's own answer, or else the `last` one of its chat.
    fn expected(&self, last: Option<String>) -> Result<Option<String>> {
        let name =
            [ANSWER, "completion", "output"].into_iter().find(|name| self.filled(name).is_some());
        let read = |name| match self.take(name) {
            // A table has the same number as text.
            Some(number) if number.is_number() => Ok(number.to_string()),
            Some(turns) if are_turns(turns) => {
                let mut chat = Conversation::default();
                self.push_turns(&mut chat, name, true)?;
                Ok(chat.messages.last().map(|last| text_of(last, "content")).unwrap_or_default())
            }
            _ => self.string(name),
        };
        if self.columns.purpose != Purpose::Questions {
            // It is only shown, and a program may expect any kind of answer.
            return Ok(name.and_then(|name| read(name).ok()).or(last));
        }
        let expected = name.map(read).transpose()?.or(last);
        ensure!(
            expected.is_some(),
            "--reward exact-match needs an `answer` or a `completion`; this record has {:?}: name one with \
             --column answer=KEY",
            self.keys()
        );
        Ok(expected)
    }
}
