//! The file of `msamp generate --prompts`, and the lines that answer it.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;
use serde::Serialize;

use crate::answering::Answer;
use crate::chat::{Conversation, list, message, text_of, with_usual_keys};
use crate::input::{self, Contents, Wanted, entries};

const KEYS: [&str; 5] = ["prompt", "messages", "system", "tools", "chat_template_kwargs"];

/// One prompt of the file.
pub struct Prompt {
    pub line: usize,
    /// As the file has it: a text, or a list of messages.
    pub given: Value,
    pub chat: Conversation,
}

impl Prompt {
    fn of_text(line: usize, text: &str) -> Self {
        let chat =
            Conversation { messages: vec![message("user", text)], ..Conversation::default() };
        Self { line, given: text.into(), chat }
    }

    fn of_record(line: usize, record: &Value) -> Result<Self> {
        let is_filled = |value: &Value| !value.is_none() && !value.to_string().trim().is_empty();
        let find =
            |name| entries(record).find(|(key, value)| is_key(key, name) && is_filled(value));
        let find = |name| find(name).map(|(_, value)| value);
        // Where a record has both, `finetune` learns its messages.
        let given = find("messages").or_else(|| find("prompt"));
        let mut prompt =
            match given.context("a record needs a `prompt` or `messages` that are not empty")? {
                messages if messages.kind() == ValueKind::Seq || find("messages").is_some() => {
                    Self::of_messages(line, messages)?
                }
                text if text.as_str().is_some() || text.is_integer() => {
                    Self::of_text(line, &text.to_string())
                }
                _ => bail!("`prompt` must be a string, or a list of messages"),
            };
        if let Some(system) = find("system") {
            let system = system.as_str().context("`system` must be a string")?;
            ensure!(!prompt.has_system(), "the record has both `system` and a system message");
            prompt.chat.open_with_system(system)?;
        }
        find("tools").map_or(Ok(()), |tools| prompt.chat.set_tools(&tools))?;
        find("chat_template_kwargs")
            .map_or(Ok(()), |variables| prompt.chat.set_variables(&variables))?;
        Ok(prompt)
    }

    /// An answer at the end is the one to generate, so it is left out.
    fn of_messages(line: usize, given: Value) -> Result<Self> {
        let mut chat = Conversation::default();
        list(&given, "messages")?
            .iter()
            .try_for_each(|turn| chat.push(&with_usual_keys(turn), false))?;
        chat.messages.pop_if(|last| text_of(last, "role") == "assistant");
        ensure!(!chat.messages.is_empty(), "there is no message to answer");
        Ok(Self { line, given, chat })
    }

    pub fn has_system(&self) -> bool {
        text_of(&self.chat.messages[0], "role") == "system"
    }

    /// The text to continue, where there is no chat template.
    pub fn bare_text(&self) -> Result<String> {
        let Conversation { messages, tools, variables, .. } = &self.chat;
        let is_bare = messages.len() == 1 && tools.is_none() && variables.is_empty();
        ensure!(
            is_bare,
            "this is a chat, which needs a template: pass --chat-template, and not --raw"
        );
        Ok(text_of(&messages[0], "content"))
    }

    /// A line of JSON, with no character that would command a terminal.
    pub fn line_with(&self, answer: &Answer) -> Result<String> {
        #[derive(Serialize)]
        struct Line<'a> {
            prompt: &'a Value,
            answer: &'a str,
            stopped: bool,
        }
        let line = Line { prompt: &self.given, answer: &answer.text, stopped: answer.has_stopped };
        let spelt =
            |c: char| if c.is_control() { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
        Ok(serde_json::to_string(&line)?.chars().map(spelt).chain(["\n".into()]).collect())
    }
}

fn is_key(key: &str, name: &str) -> bool {
    key.trim().eq_ignore_ascii_case(name)
}

/// The records of a file, or else each of its lines that is not blank.
pub fn read(path: &Path) -> Result<Vec<Prompt>> {
    let wanted = Wanted {
        is_header: &|names| {
            names.iter().any(|key| is_key(key, "prompt") || is_key(key, "messages"))
        },
        is_column: &|key| KEYS.iter().any(|name| is_key(key, name)),
        is_strict: true,
        advice: "Name the column of the prompts `prompt`",
    };
    let in_file = |error: anyhow::Error| anyhow::anyhow!("{}:{error:#}", path.display());
    let prompts: Vec<_> = match input::open(path, wanted)? {
        Contents::Text(mut text) => {
            while text.grow().map_err(in_file)? {}
            let lines = (text.line()..).zip(text.rest().lines());
            let filled = lines.filter(|(_, line)| !line.trim().is_empty());
            filled.map(|(number, line)| Prompt::of_text(number, line)).collect()
        }
        Contents::Records { records, .. } => {
            let prompt = |record: Result<input::Record>| {
                let record = record?;
                let prompt = record.value().and_then(|value| match value.as_str() {
                    Some(text) if !text.trim().is_empty() => Ok(Prompt::of_text(record.line, text)),
                    _ => Prompt::of_record(record.line, &value),
                });
                prompt.context(record.line)
            };
            records.map(prompt).collect::<Result<_>>().map_err(in_file)?
        }
    };
    ensure!(!prompts.is_empty(), "{} has no prompts", path.display());
    Ok(prompts)
}
