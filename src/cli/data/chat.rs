//! A model's own chat template, rendered as transformers renders it.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, anyhow, bail, ensure};
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, ErrorKind, Value, context};
use serde::Deserialize;

use crate::cli::hub::ModelFiles;

const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];

pub struct Conversation {
    messages: Vec<Value>,
    /// Assistant messages before this one belong to the prompt.
    first_scored: usize,
    tools: Value,
}

fn role(message: &Value) -> String {
    message
        .get_attr("role")
        .ok()
        .and_then(|role| role.as_str().map(str::to_owned))
        .unwrap_or_default()
}

impl Conversation {
    /// From `messages`, or from a `prompt` and a `completion` that are lists of messages.
    pub fn parse(record: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Fields {
            messages: Option<Value>,
            prompt: Option<Value>,
            completion: Option<Value>,
            tools: Option<Value>,
        }
        let list = |value: Option<Value>, field: &str| match value {
            Some(list) if list.kind() == ValueKind::Seq => Ok(list.try_iter()?.collect::<Vec<_>>()),
            _ => bail!("`{field}` must be a list of messages"),
        };
        let fields: Fields = serde_json::from_str(record)?;
        let (prompt, scored) = match fields.messages {
            None => (list(fields.prompt, "prompt")?, list(fields.completion, "completion")?),
            messages => (Vec::new(), list(messages, "messages")?),
        };
        let (first_scored, messages) = (prompt.len(), [prompt, scored].concat());
        for (message, number) in messages.iter().zip(1..) {
            let field = |name: &str| message.get_attr(name).unwrap_or_default();
            ensure!(
                ROLES.contains(&role(message).as_str()),
                "message {number} needs a `role` from: {}",
                ROLES.join(", ")
            );
            let has_content = field("content").as_str().is_some() || field("tool_calls").is_true();
            ensure!(has_content, "the `content` of message {number} must be a string");
        }
        ensure!(
            messages[first_scored..].iter().any(|message| role(message) == "assistant"),
            "there is no assistant message to learn"
        );
        Ok(Self { messages, first_scored, tools: fields.tools.unwrap_or(Value::from(())) })
    }
}

/// A special token's text, from either way that `tokenizer_config.json` may spell it.
pub fn special_token(entry: &serde_json::Value) -> Option<&str> {
    entry.as_str().or(entry["content"].as_str())
}

pub struct ChatTemplate {
    environment: Environment<'static>,
}

impl ChatTemplate {
    pub fn new(files: &ModelFiles, settings: &serde_json::Value) -> Result<Self> {
        let inline = &settings["chat_template"];
        let named =
            inline.as_array().and_then(|all| all.iter().find(|entry| entry["name"] == "default"));
        let source = match (
            files.find("chat_template.jinja")?,
            named.map_or(inline, |entry| &entry["template"]).as_str(),
        ) {
            (Some(path), _) => crate::cli::text::read(&path)?,
            (_, Some(source)) => source.to_owned(),
            _ => bail!(
                "{} has no chat template for `messages`: use `text`, or `prompt` and `completion`",
                files.name
            ),
        };
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter(
            "tojson",
            |value: Value, options: Kwargs| -> Result<String, minijinja::Error> {
                let indent = options.get("indent")?;
                options.assert_all_used()?;
                Ok(python_json(&value, indent, 0))
            },
        );
        environment.add_function(
            "raise_exception",
            |message: String| -> Result<(), minijinja::Error> {
                Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
            },
        );
        let entries: BTreeMap<_, _> = settings.as_object().into_iter().flatten().collect();
        for (name, entry) in entries.into_iter().filter(|(name, _)| name.ends_with("_token")) {
            special_token(entry)
                .into_iter()
                .for_each(|token| environment.add_global(name.clone(), token));
        }
        environment
            .add_template_owned("chat", without_generation_tags(&source))
            .context("the chat template is invalid")?;
        Ok(Self { environment })
    }

    pub fn render(&self, conversation: &Conversation) -> Result<String> {
        self.render_first(conversation, conversation.messages.len(), false)
    }

    fn render_first(
        &self,
        conversation: &Conversation,
        count: usize,
        add_generation_prompt: bool,
    ) -> Result<String> {
        let variables = context! { messages => conversation.messages[..count], tools => conversation.tools, add_generation_prompt };
        self.environment
            .get_template("chat")?
            .render(variables)
            .map_err(|error| anyhow!("the chat template failed: {error}"))
    }

    /// Where in `text`, the whole conversation, the answers that start before `end` lie: from the
    /// prompt for each to the end of its turn.
    pub fn answers(
        &self,
        conversation: &Conversation,
        text: &str,
        end: usize,
    ) -> Result<Vec<Range<usize>>> {
        let mut answers = Vec::new();
        let scored = conversation.messages.iter().enumerate().skip(conversation.first_scored);
        for (index, _) in scored.filter(|(_, message)| role(message) == "assistant") {
            let (before, through) = (
                self.render_first(conversation, index, true)?,
                self.render_first(conversation, index + 1, false)?,
            );
            if before.len() >= end {
                break;
            }
            ensure!(
                text.starts_with(&through) && through.starts_with(&before),
                "the chat template writes message {} differently once others follow, so its answer cannot be found",
                index + 1
            );
            answers.push(before.len()..through.len());
        }
        Ok(answers)
    }
}

/// transformers' `generation` block only marks text, so a true `if` renders the same.
fn without_generation_tags(source: &str) -> String {
    let tag = |part: &str| match part
        .split_once("%}")
        .map(|(tag, _)| tag.trim_matches(['-', '+', ' ']))
    {
        Some("generation") => part.replacen("generation", "if true", 1),
        Some("endgeneration") => part.replacen("endgeneration", "endif", 1),
        _ => part.to_owned(),
    };
    source.split("{%").map(tag).collect::<Vec<_>>().join("{%")
}

/// The spacing of Python's `json.dumps`, which changes the tokens.
fn python_json(value: &Value, indent: Option<usize>, depth: usize) -> String {
    let inner = |value: &Value| python_json(value, indent, depth + 1);
    let items = value.try_iter().into_iter().flatten();
    let (open, close, items): (char, char, Vec<String>) = match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            ('[', ']', items.map(|item| inner(&item)).collect())
        }
        ValueKind::Map => {
            let entry = |key: Value| {
                format!("{}: {}", inner(&key), inner(&value.get_item(&key).unwrap_or_default()))
            };
            ('{', '}', items.map(entry).collect())
        }
        _ => return serde_json::to_string(value).unwrap_or_default(),
    };
    match indent.filter(|_| !items.is_empty()) {
        Some(width) => {
            let [outer, within] =
                [depth, depth + 1].map(|depth| format!("\n{}", " ".repeat(width.min(64) * depth)));
            format!("{open}{within}{}{outer}{close}", items.join(&format!(",{within}")))
        }
        None => format!("{open}{}{close}", items.join(", ")),
    }
}
