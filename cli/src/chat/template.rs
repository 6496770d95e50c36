//! A chat template, rendered as transformers renders it.

use std::fmt::Write;
use std::ops::Range;

use anyhow::{Result, anyhow, ensure};
use chrono::NaiveTime;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

use super::python::{self, Dumps};
use super::{Conversation, Sources, message};
use crate::format::Format;
use crate::hub::ModelFiles;
use crate::vocabulary::Vocabulary;

/// Stands for a message's content, and passes unchanged through JSON.
pub(super) const PROBE: &str = "Qz7probe";
/// Put around the text of a `generation` block. It is made of characters that are never assigned.
const MARK: &str = "\u{FDD0}\u{FDEF}\u{FDD0}";

pub struct ChatTemplate {
    pub sources: Sources,
    /// The special token right after an answer that more turns follow, with its text.
    pub inner_end: Option<(u32, String)>,
    /// The prompt for another answer, if the template adds it unasked. It is no part of a chat.
    stray_prompt: String,
    environment: Environment<'static>,
}

pub struct Rendered {
    pub text: String,
    /// Where the template's `generation` blocks lie.
    pub(super) marked: Vec<Range<usize>>,
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

impl ChatTemplate {
    /// The template that `--chat-template` names, or else that of `files`.
    pub fn open(
        choice: Option<&str>,
        files: &ModelFiles,
        vocabulary: &Vocabulary,
        format: Format,
    ) -> Result<Self> {
        let Some(choice) = choice.filter(|&own| own != "model") else {
            return Self::new(Sources::of(files)?, vocabulary, format);
        };
        let template = Self::new(Sources::chosen(choice, vocabulary)?, vocabulary, format)?;
        ensure!(
            template.turn_end(vocabulary)?.is_some(),
            "the chat template ends an answer with no special token of {}, so the model would \
             never stop: try --chat-template plain",
            files.name
        );
        Ok(template)
    }

    fn new(mut sources: Sources, vocabulary: &Vocabulary, format: Format) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", move |value: Value, options: Kwargs| {
            let mut dumps = Dumps::new(&options)?;
            dumps.keeps_rust_floats = format.python_date().is_none();
            Ok::<_, Error>(dumps.write(&value, 0))
        });
        environment.add_filter("marked", |text: String| format!("{MARK}{text}{MARK}"));
        environment
            .add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        if let Some(date) = format.python_date() {
            // Jinja's own tests, which minijinja's differ from.
            let has_items = |value: Value| {
                use ValueKind::{Iterable, Map, Seq, String, Undefined};
                matches!(value.kind(), Iterable | Map | Seq | String | Undefined)
            };
            environment.add_test("iterable", has_items);
            environment.add_test("sequence", has_items);
            environment.add_filter("string", |value: Value| python::string(&value));
            environment.set_formatter(|out, _, value| Ok(out.write_str(&python::string(value))?));
            environment.add_function("strftime_now", move |format: String| {
                let mut text = String::new();
                let written = write!(text, "{}", date.and_time(NaiveTime::MIN).format(&format));
                written.map(|()| text).map_err(|_| invalid(format!("`{format}` is no date format")))
            });
        } else {
            sources.tool_use = None;
        }
        for (name, text) in &vocabulary.named {
            environment.add_global(name.clone(), text.clone());
        }
        for (name, source) in ["chat", "tool_use"].into_iter().zip(sources.all()) {
            let source = replace_generation_tags(source, "filter marked", "endfilter");
            (environment.add_template_owned(name, source))
                .map_err(|error| anyhow!("the chat template is invalid: {error}"))?;
        }
        let mut template =
            Self { sources, inner_end: None, stray_prompt: String::new(), environment };
        if format.python_date().is_some() {
            template.stray_prompt = template.find_stray_prompt(vocabulary).unwrap_or_default();
            template.inner_end = template.find_inner_end(vocabulary);
        }
        Ok(template)
    }

    /// The text after each turn of a chat of `count` turns.
    fn after_turns(&self, count: usize) -> Result<Vec<String>> {
        let roles = ["user", "assistant"].into_iter().cycle().take(count);
        let messages: Vec<_> = roles.map(|role| message(role, PROBE)).collect();
        let text = self.render(&Conversation::default(), &messages, false)?.text;
        Ok(text.split(PROBE).skip(1).map(str::to_owned).collect())
    }

    fn find_stray_prompt(&self, vocabulary: &Vocabulary) -> Option<String> {
        let [question, answer] = &self.after_turns(2).ok()?[..] else { return None };
        let (_, end) = first_special(answer, vocabulary).ok()??;
        let rest = answer.split_once(&end)?.1.trim_start();
        question.ends_with(rest).then(|| rest.to_owned())
    }

    fn find_inner_end(&self, vocabulary: &Vocabulary) -> Option<(u32, String)> {
        let [_, answer, _] = &self.after_turns(3).ok()?[..] else { return None };
        first_special(answer, vocabulary)
            .ok()?
            .filter(|(_, end)| answer.trim_start().starts_with(end))
    }

    /// Whether the template could read a variable or a key of this name.
    pub fn mentions(&self, name: &str) -> bool {
        let is_word = |c: char| c.is_alphanumeric() || c == '_';
        self.sources.all().any(|source| {
            source.match_indices(name).any(|(at, _)| {
                !source[..at].ends_with(is_word) && !source[at + name.len()..].starts_with(is_word)
            })
        })
    }

    /// `messages`, with the tools and the variables of `chat`.
    pub fn render(
        &self,
        chat: &Conversation,
        messages: &[Value],
        prompts: bool,
    ) -> Result<Rendered> {
        let own = [
            ("messages", messages.to_vec().into()),
            ("tools", chat.tools.clone().unwrap_or(().into())),
            ("add_generation_prompt", prompts.into()),
        ];
        let others = chat.variables.iter().map(|(name, value)| (name.as_str(), value.clone()));
        let has_own = chat.tools.is_some() && self.sources.tool_use.is_some();
        let whole = (self
            .environment
            .get_template(if has_own { "tool_use" } else { "chat" })?
            .render(others.chain(own).collect::<Value>()))
        .map_err(|error| anyhow!("the chat template failed: {error}"))?;
        let whole = whole.strip_suffix(&self.stray_prompt).filter(|_| !prompts).unwrap_or(&whole);
        let mut rendered =
            Rendered { text: String::with_capacity(whole.len()), marked: Vec::new() };
        for (index, part) in whole.split(MARK).enumerate() {
            let start = rendered.text.len();
            rendered.text.push_str(part);
            rendered.marked.extend((index % 2 == 1).then_some(start..rendered.text.len()));
        }
        Ok(rendered)
    }

    /// The special token that follows an answer, at which generation must stop.
    pub fn turn_end(&self, vocabulary: &Vocabulary) -> Result<Option<u32>> {
        let closing = self.after_turns(2)?.pop().unwrap_or_default();
        Ok(first_special(&closing, vocabulary)?.map(|(id, _)| id))
    }
}

fn first_special(text: &str, vocabulary: &Vocabulary) -> Result<Option<(u32, String)>> {
    let encoding = vocabulary.encode(text)?;
    let added = encoding.get_ids().iter().filter(|&&id| vocabulary.is_added(id));
    let mut all = added.filter_map(|&id| Some((id, vocabulary.decode(&[id]).ok()?)));
    // Some tokenizers list runs of white space among their added tokens.
    Ok(all.find(|(_, text)| !text.trim().is_empty()))
}

/// For a renderer that lacks transformers' `generation` block, which only marks text.
pub fn without_generation_tags(source: &str) -> String {
    replace_generation_tags(source, "if true", "endif")
}

fn replace_generation_tags(source: &str, open: &str, close: &str) -> String {
    let tag = |part: &str| match part
        .split_once("%}")
        .map(|(tag, _)| tag.trim_matches(['-', '+', ' ']))
    {
        Some("generation") => part.replacen("generation", open, 1),
        Some("endgeneration") => part.replacen("endgeneration", close, 1),
        _ => part.to_owned(),
    };
    source.split("{%").map(tag).collect::<Vec<_>>().join("{%")
}
