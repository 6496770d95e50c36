//! What a record teaches, from the names of its keys.

use std::cell::Cell;

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

use super::columns::Columns;
use super::{Purpose, tokenized};
use crate::chat::{Conversation, list, message, text_of, with_usual_keys};
use crate::input::entries;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Layout {
    Messages,
    Completion,
    Text,
    ShareGpt,
    Alpaca,
    Tokens,
    Preference,
}

impl Layout {
    /// The key that holds the prompt, if there is one apart, and the key that holds what is learned.
    pub(super) fn keys(self) -> (Option<&'static str>, &'static str) {
        match self {
            Self::Messages => (None, "messages"),
            Self::Completion => (Some("prompt"), "completion"),
            Self::Text => (None, "text"),
            Self::ShareGpt => (None, "conversations"),
            Self::Alpaca => (Some("instruction"), "output"),
            Self::Tokens => (None, "input_ids"),
            Self::Preference => (None, "chosen"),
        }
    }

    /// The key in which a record's prompt is, alone or with its answer.
    pub(super) fn prompt_key(self) -> &'static str {
        let (prompt, answer) = self.keys();
        prompt.unwrap_or(answer)
    }

    pub fn description(self) -> &'static str {
        match self {
            Self::Messages => "chats in `messages`",
            Self::Completion => "`prompt` and `completion`",
            Self::Text => "`text`",
            Self::ShareGpt => "ShareGPT `conversations`",
            Self::Alpaca => "Alpaca `instruction` and `output`",
            Self::Tokens => "`input_ids`",
            Self::Preference => "pairs of `chosen` and `rejected`",
        }
    }
}

pub enum Lesson {
    Continuation {
        prompt: String,
        answer: String,
    },
    Chat(Conversation),
    /// Marked where they are not scored.
    Tokens(Vec<u32>),
    /// The chosen answer, and the rejected one.
    Pair(Box<[Lesson; 2]>),
    /// The same as whole texts. What they start with in common is their prompt.
    TextPair([String; 2]),
    /// With the answer that the record expects, if it has one.
    Prompt(Prompt, Option<String>),
    Empty,
    /// Its `label` is false, and only what is good is learned.
    Rejected,
}

pub enum Prompt {
    Text(String),
    Chat(Conversation),
}

pub struct Reading {
    pub layout: Option<Layout>,
    pub lesson: Lesson,
    /// Whether its `label` says that it shows what not to say.
    pub is_bad: bool,
    pub ignored: Vec<String>,
    /// The keys of `--column` that the record used.
    pub mapped: Vec<String>,
}

impl Columns {
    pub fn read(&self, record: &Value) -> Result<Reading> {
        let all = entries(record).map(|(key, value)| Field { key, value, is_used: false.into() });
        let fields = Fields { columns: self, all: all.collect() };
        let has = |layout: &Layout| match layout {
            _ if self.purpose.wants_prompts() => fields.filled(layout.prompt_key()).is_some(),
            Layout::Preference => fields.is_pair(),
            _ => fields.filled(layout.keys().1).is_some(),
        };
        let layout = self.layouts.iter().copied().find(has);
        let is_labelled = !self.purpose.wants_prompts() && layout != Some(Layout::Preference);
        let is_good = is_labelled.then(|| fields.is_good(layout)).flatten();
        let lesson = match layout {
            _ if self.purpose.wants_prompts() => fields.prompt(layout)?,
            Some(layout) if is_labelled && self.purpose == Purpose::Labels => {
                fields.labelled(layout, is_good)?
            }
            _ if is_good == Some(false) && self.purpose != Purpose::Labels => Lesson::Rejected,
            Some(layout) => fields.lesson(layout)?,
            None => fields.require_empty().map(|()| Lesson::Empty)?,
        };
        // A reward's program is given all the keys.
        let may_ignore =
            self.purpose != Purpose::Records && !matches!(lesson, Lesson::Empty | Lesson::Rejected);
        let ignored = fields
            .all
            .iter()
            .filter(|own| may_ignore && !own.is_used.get() && !is_blank(&own.value));
        let is_used = |key: &&String| {
            fields
                .all
                .iter()
                .any(|own| own.is_used.get() && own.key.trim().eq_ignore_ascii_case(key))
        };
        Ok(Reading {
            layout,
            lesson,
            is_bad: is_good == Some(false),
            ignored: ignored.map(|own| own.key.clone()).collect(),
            mapped: self.given.iter().filter(is_used).cloned().collect(),
        })
    }
}

struct Field {
    key: String,
    value: Value,
    is_used: Cell<bool>,
}

pub(super) struct Fields<'a> {
    pub columns: &'a Columns,
    all: Vec<Field>,
}

fn is_blank(value: &Value) -> bool {
    match value.kind() {
        ValueKind::None => true,
        ValueKind::String => value.as_str().is_some_and(|text| text.trim().is_empty()),
        ValueKind::Seq | ValueKind::Map => !value.is_true(),
        _ => false,
    }
}

impl Fields<'_> {
    /// Whether the record has the key, even if blank.
    pub fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    /// Its first keys, for a message.
    pub fn keys(&self) -> Vec<&String> {
        self.all.iter().take(12).map(|own| &own.key).collect()
    }

    fn find(&self, name: &str) -> Option<&Field> {
        Some(&self.all[self.columns.position(name, self.all.iter().map(|own| own.key.as_str()))?])
    }

    pub fn filled(&self, name: &str) -> Option<&Value> {
        self.find(name).map(|own| &own.value).filter(|value| !is_blank(value))
    }

    /// [`Self::filled`], for a value that is then not ignored.
    pub fn take(&self, name: &str) -> Option<&Value> {
        self.find(name)?.is_used.set(true);
        self.filled(name)
    }

    pub fn string(&self, name: &str) -> Result<String> {
        let key = self.columns.key(name);
        let field = self.find(name).with_context(|| format!("`{key}` is missing"))?;
        field.is_used.set(true);
        // A table gives an answer of 42 as text, and JSON as a number.
        let is_strict = self.columns.format.reads_strictly();
        let is_class = is_strict && name != "text" && field.value.kind() == ValueKind::Bool;
        let is_text =
            field.value.as_str().is_some() || (field.value.is_integer() && name != "text");
        ensure!(is_text || is_class, "`{key}` must be a string");
        let text =
            if is_class { field.value.is_true().to_string() } else { field.value.to_string() };
        ensure!(
            !(is_strict && is_python_chat(&text)),
            "`{key}` holds messages as Python prints them: write them as JSON, with `json.dumps`"
        );
        Ok(text)
    }

    pub fn optional_string(&self, name: &str) -> Result<Option<String>> {
        self.take(name).map(|_| self.string(name)).transpose()
    }

    /// A `label` beside an answer says whether that is a good one.
    fn is_good(&self, layout: Option<Layout>) -> Option<bool> {
        let is_strict = self.columns.format.reads_strictly();
        let is_good = match self
            .filled("label")
            .map(|label| label.to_string().trim().to_lowercase())
            .as_deref()
        {
            _ if is_strict && matches!(layout, Some(Layout::Text | Layout::Tokens)) => None,
            Some("0" | "0.0") if is_strict => Some(false),
            Some("1" | "1.0") if is_strict => Some(true),
            label => label.and_then(|label| label.parse().ok()),
        };
        is_good.inspect(|_| _ = self.take("label"))
    }

    pub fn push(&self, chat: &mut Conversation, turn: &Value, is_scored: bool) -> Result<()> {
        match self.columns.format.reads_strictly() {
            true => chat.push(&with_usual_keys(turn), is_scored),
            false => chat.push(turn, is_scored),
        }
    }

    /// Fails unless the record has a place for an answer, or nothing at all.
    fn require_empty(&self) -> Result<()> {
        let keys: Vec<_> = self.columns.layouts.iter().map(|layout| layout.keys()).collect();
        let found = self.keys();
        let has_place =
            |layout: &Layout| *layout != Layout::Preference && self.has(layout.keys().1);
        if self.columns.layouts.contains(&Layout::Preference)
            && !self.columns.layouts.iter().any(has_place)
        {
            self.require_both_or_neither()?;
        }
        if self.all.is_empty() || keys.iter().any(|(_, answer)| self.find(answer).is_some()) {
            return Ok(());
        }
        if let Some((_, answer)) =
            keys.iter().find(|own| own.0.is_some_and(|own| self.find(own).is_some()))
        {
            let key =
                Some(self.columns.key(answer)).filter(|key| !key.is_empty()).unwrap_or(answer);
            bail!(
                "`{key}` is missing; this record has {found:?}: name one with --column {answer}=KEY"
            );
        }
        bail!(
            "a record needs `text`, `prompt` and `completion`, `messages`, `conversations`, `input_ids`, \
             `instruction` and `output`, or `chosen` and `rejected`; this one has {found:?}: map them with --column NAME=KEY"
        )
    }

    pub fn lesson(&self, layout: Layout) -> Result<Lesson> {
        let mut chat = Conversation::default();
        match layout {
            Layout::Tokens => {
                ensure!(
                    self.filled("label").is_none(),
                    "`input_ids` have a `label`. To read the record's text instead, pass --column \
                     input_ids=. To learn only the tokens, pass --column label="
                );
                return tokenized::marked(|name| self.take(name)).map(Lesson::Tokens);
            }
            Layout::Text => {
                let [text, label] = ["text", "label"].map(|name| self.columns.key(name));
                ensure!(
                    self.filled("label").is_none() || !self.columns.format.reads_strictly(),
                    "a `{text}` has a `{label}`. To learn the label as the answer, pass --column \
                     prompt={text} --column completion={label}. To learn only the text, pass --column label="
                );
                return Ok(Lesson::Continuation {
                    prompt: String::new(),
                    answer: self.string("text")?,
                });
            }
            Layout::Completion => return self.completion("completion"),
            Layout::Preference => return self.pair(),
            Layout::Messages | Layout::ShareGpt => {
                let name = layout.keys().1;
                let turns =
                    list(self.take(name).unwrap_or(&Value::UNDEFINED), self.columns.key(name))?;
                turns.iter().try_for_each(|turn| self.push(&mut chat, turn, true))?;
            }
            Layout::Alpaca => {
                self.alpaca_prompt(&mut chat, true)?;
                chat.push(&message("assistant", &self.string("output")?), true)?;
            }
        }
        self.chat_lesson(chat)
    }

    /// The `prompt`, and then the answer under `answer`.
    pub fn completion(&self, answer: &str) -> Result<Lesson> {
        let has_turns = self.has_turns(answer);
        if !has_turns && !self.columns.pairs.is_turn(&self.string("prompt")?) {
            return Ok(Lesson::Continuation {
                prompt: self.bare_prompt()?,
                answer: self.string(answer)?,
            });
        }
        let mut chat = Conversation::default();
        self.push_turns(&mut chat, "prompt", has_turns)?;
        let asked = chat.messages.len();
        self.push_turns(&mut chat, answer, has_turns)?;
        // A `chosen` that is mapped to the completion often holds the whole chat.
        if self.columns.format.reads_pairs()
            && chat.messages[asked..].starts_with(&chat.messages[..asked])
        {
            chat.messages.drain(..asked);
            chat.answers.retain(|&index| index >= 2 * asked);
            chat.answers.iter_mut().for_each(|index| *index -= asked);
        }
        self.chat_lesson(chat)
    }

    /// A `prompt` that goes through no template.
    pub fn bare_prompt(&self) -> Result<String> {
        ensure!(
            self.filled("system").is_none(),
            "a plain prompt has no place for `system`: pass a --chat-template to make \
             a chat of the record, or --column system= to pass it over"
        );
        self.string("prompt")
    }

    /// Adds the `prompt`, or an answer to learn. It is one message, unless it `may_be_turns` and is a list of them.
    pub fn push_turns(
        &self,
        chat: &mut Conversation,
        name: &str,
        may_be_turns: bool,
    ) -> Result<()> {
        let is_prompt = name == "prompt";
        let turns = match self.take(name).filter(|own| may_be_turns && are_turns(own)) {
            Some(turns) => list(turns, name)?,
            None => {
                let role = if is_prompt { "user" } else { "assistant" };
                vec![message(role, self.columns.pairs.content(&self.string(name)?, is_prompt))]
            }
        };
        turns.iter().try_for_each(|turn| self.push(chat, turn, !is_prompt))
    }

    pub fn chat_lesson(&self, mut chat: Conversation) -> Result<Lesson> {
        let has_answer = chat.messages.iter().any(|own| text_of(own, "role") == "assistant");
        ensure!(has_answer || chat.messages.is_empty(), "there is no assistant message to learn");
        self.set_up(&mut chat)?;
        Ok(if chat.answers.is_empty() { Lesson::Empty } else { Lesson::Chat(chat) })
    }

    /// Gives `chat` the record's system message, tools and variables.
    pub fn set_up(&self, chat: &mut Conversation) -> Result<()> {
        self.optional_string("system")?.map_or(Ok(()), |system| chat.open_with_system(&system))?;
        self.take("tools").map_or(Ok(()), |tools| chat.set_tools(tools))?;
        self.take("chat_template_kwargs").map_or(Ok(()), |own| chat.set_variables(own))
    }

    /// Whether the prompt or the `answer` is a list of messages. In strings, both must be: an
    /// answer alone may just be JSON.
    fn has_turns(&self, answer: &str) -> bool {
        let both = ["prompt", answer].map(|name| self.filled(name));
        both.iter().flatten().any(|own| own.kind() == ValueKind::Seq)
            || both.iter().all(|own| own.is_some_and(are_turns))
    }

    /// Adds the `history`, and the question of `instruction` and `input`.
    pub fn alpaca_prompt(&self, chat: &mut Conversation, learns_history: bool) -> Result<()> {
        let history = self.take("history").map(|pairs| list(pairs, "history")).transpose()?;
        for pair in history.unwrap_or_default() {
            let turns = list(&pair, "history")?;
            let [Some(question), Some(answer)] =
                turns.iter().map(Value::as_str).collect::<Vec<_>>()[..]
            else {
                bail!("`history` must be a list of pairs of a question and its answer");
            };
            chat.push(&message("user", question), false)?;
            chat.push(&message("assistant", answer), learns_history)?;
        }
        let parts = [Some(self.string("instruction")?), self.optional_string("input")?];
        let parts: Vec<_> =
            parts.into_iter().flatten().filter(|own| !own.trim().is_empty()).collect();
        chat.push(&message("user", &parts.join("\n\n")), false)
    }
}

pub(super) fn are_turns(value: &Value) -> bool {
    let is_turn = |turn: &Value| !text_of(turn, "role").is_empty();
    value.kind() == ValueKind::Seq
        || (value.as_str().is_some_and(|text| text.starts_with('['))
            && list(value, "").is_ok_and(|turns| turns.first().is_some_and(is_turn)))
}

/// As a table gets them from pandas.
fn is_python_chat(text: &str) -> bool {
    let has_role = |role: &&str| text.contains(&format!("'role': '{role}'"));
    text.trim_start().starts_with("[{'") && ["user", "assistant"].iter().any(has_role)
}
