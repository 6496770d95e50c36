//! A chat template, rendered as transformers renders it.

use std::fmt::Write;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use chrono::{NaiveDate, NaiveTime};
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value};

use super::python::{self, Dumps};
use super::{Conversation, message};
use crate::cli::folder::{CHAT_TEMPLATE, TOKENIZER_CONFIG};
use crate::cli::hub::ModelFiles;
use crate::cli::text;
use crate::cli::vocabulary::Vocabulary;

const CHATML: &str = r"{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}";

/// It needs no token beyond the end of a text.
const PLAIN: &str = r"{%- for message in messages %}
{{- '### ' + message.role | capitalize + ':\n' + message.content }}
{{- eos_token + '\n' if message.role == 'assistant' else '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '### Assistant:\n' }}{% endif %}";

/// Stands for a message's content, and passes unchanged through JSON.
pub(super) const PROBE: &str = "Qz7probe";
/// Put around the text of a `generation` block. It is made of characters that are never assigned.
const MARK: &str = "\u{FDD0}\u{FDEF}\u{FDD0}";

pub struct ChatTemplate {
    pub source: String,
    environment: Environment<'static>,
}

pub struct Rendered {
    pub text: String,
    /// Where the template's `generation` blocks lie.
    pub(super) marked: Vec<Range<usize>>,
}

fn source_of(files: &ModelFiles) -> Result<String> {
    ChatTemplate::source_in(files)?.with_context(|| {
        format!(
            "{} has no chat template: pass --chat-template chatml, plain, a file, or another model",
            files.name
        )
    })
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

impl ChatTemplate {
    pub fn source_in(files: &ModelFiles) -> Result<Option<String>> {
        if let Some(path) = files.find(CHAT_TEMPLATE)? {
            return text::read(&path).map(Some);
        }
        let inline = &files.settings(TOKENIZER_CONFIG)?["chat_template"];
        let named =
            inline.as_array().and_then(|all| all.iter().find(|own| own["name"] == "default"));
        Ok(named.map_or(inline, |entry| &entry["template"]).as_str().map(str::to_owned))
    }

    /// The template that `--chat-template` names, or else that of `files`. Runs of format 1 have no
    /// date, and write values in Rust's way.
    pub fn open(
        choice: Option<&str>,
        files: &ModelFiles,
        vocabulary: &Vocabulary,
        date: Option<NaiveDate>,
    ) -> Result<Self> {
        let opening = vocabulary.decode(&vocabulary.opening)?;
        let start = if vocabulary.named.get("bos_token") == Some(&opening) {
            "{{- bos_token }}\n"
        } else {
            ""
        };
        let source = match choice {
            None | Some("model") => return Self::new(source_of(files)?, vocabulary, date),
            Some("chatml") => format!("{start}{CHATML}"),
            Some("plain") => format!("{start}{PLAIN}"),
            Some(path) if Path::new(path).is_file() || path.ends_with(".jinja") => text::read(path.as_ref())?,
            Some(model) => ModelFiles::open(model).and_then(|other| source_of(&other)).context(
                "--chat-template must be chatml, plain, model, a Jinja file, or a model that has one",
            )?,
        };
        let template = Self::new(source, vocabulary, date)?;
        ensure!(
            template.turn_end(vocabulary)?.is_some(),
            "the chat template ends an answer with no special token of {}, so the model would \
             never stop: try --chat-template plain",
            files.name
        );
        Ok(template)
    }

    pub fn new(source: String, vocabulary: &Vocabulary, date: Option<NaiveDate>) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", move |value: Value, options: Kwargs| {
            let mut dumps = Dumps::new(&options)?;
            dumps.keeps_rust_floats = date.is_none();
            Ok::<_, Error>(dumps.write(&value, 0))
        });
        environment.add_filter("marked", |text: String| format!("{MARK}{text}{MARK}"));
        environment
            .add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        if let Some(date) = date {
            environment.add_filter("string", |value: Value| python::string(&value));
            environment.set_formatter(|out, _, value| Ok(out.write_str(&python::string(value))?));
            environment.add_function("strftime_now", move |format: String| {
                let mut text = String::new();
                let written = write!(text, "{}", date.and_time(NaiveTime::MIN).format(&format));
                written.map(|()| text).map_err(|_| invalid(format!("`{format}` is no date format")))
            });
        }
        for (name, text) in &vocabulary.named {
            environment.add_global(name.clone(), text.clone());
        }
        environment
            .add_template_owned(
                "chat",
                replace_generation_tags(&source, "filter marked", "endfilter"),
            )
            .map_err(|error| anyhow!("the chat template is invalid: {error}"))?;
        Ok(Self { source, environment })
    }

    /// Whether the template could read a variable or a key of this name.
    pub fn mentions(&self, name: &str) -> bool {
        let is_word = |c: char| c.is_alphanumeric() || c == '_';
        self.source.match_indices(name).any(|(at, _)| {
            !self.source[..at].ends_with(is_word)
                && !self.source[at + name.len()..].starts_with(is_word)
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
        let whole =
            (self.environment.get_template("chat")?.render(others.chain(own).collect::<Value>()))
                .map_err(|error| anyhow!("the chat template failed: {error}"))?;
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
        let messages = [message("user", "Hello"), message("assistant", PROBE)];
        let text = self.render(&Conversation::default(), &messages, false)?.text;
        let closing = vocabulary.encode(text.split_once(PROBE).unwrap_or_default().1)?;
        // Some tokenizers list runs of white space among their added tokens.
        let is_visible =
            |id: u32| vocabulary.decode(&[id]).is_ok_and(|text| !text.trim().is_empty());
        Ok(closing.get_ids().iter().copied().find(|&id| vocabulary.is_added(id) && is_visible(id)))
    }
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
