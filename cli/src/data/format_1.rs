//! Records as runs of format 1 read them, which those runs need in order to resume. Keys are exact,
//! messages go to the template as they are, and an answer is what it adds to the text before it.

use anyhow::{Context, Result, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

use super::encode::{Encoded, Encoder, Example, marked};
use super::layout::Layout;
use super::pieces::start_of;
use crate::chat::{Conversation, list, text_of};

impl Encoder {
    pub(super) fn record_of_format_1(&self, record: &Value) -> Result<Encoded> {
        let get = |name: &str| {
            record.get_attr(name).ok().filter(|own| !own.is_none() && !own.is_undefined())
        };
        let turns = |name: &str| list(&get(name).unwrap_or_default(), name);
        let string = |name: &str| {
            let text = get(name).and_then(|own| own.as_str().map(str::to_owned));
            text.with_context(|| format!("`{name}` must be a string"))
        };
        let chat = |prompt: Vec<Value>, scored: Vec<Value>| {
            let (first, messages) = (prompt.len(), [prompt, scored].concat());
            let answers = (first..messages.len())
                .filter(|&own| text_of(&messages[own], "role") == "assistant");
            let answers = answers.collect();
            self.chat_of_format_1(&Conversation {
                messages,
                answers,
                tools: get("tools"),
                ..Conversation::default()
            })
        };
        let (layout, is_chat, example) = match get("completion") {
            _ if get("messages").is_some() => {
                (Layout::Messages, true, chat(Vec::new(), turns("messages")?))
            }
            Some(own) if own.kind() == ValueKind::Seq => {
                (Layout::Completion, true, chat(turns("prompt")?, turns("completion")?))
            }
            Some(_) => (
                Layout::Completion,
                false,
                self.continuation(&string("prompt")?, &string("completion")?),
            ),
            None => (Layout::Text, false, self.continuation("", &string("text")?)),
        };
        Ok(Encoded {
            examples: vec![example?],
            layout: Some(layout),
            is_chat,
            ..Encoded::default()
        })
    }

    fn chat_of_format_1(&self, chat: &Conversation) -> Result<Example> {
        let template = self.template()?;
        let first = |count: usize, prompts| {
            Ok::<_, anyhow::Error>(template.render(chat, &chat.messages[..count], prompts)?.text)
        };
        let text = first(chat.messages.len(), false)?;
        let (mut tokens, length) = start_of(&self.vocabulary, &text, None, self.limit() + 1)?;
        let end = tokens.get(self.limit()).map_or(text.len(), |token| token.end);
        let mut answers = Vec::new();
        for &index in &chat.answers {
            let (before, through) = (first(index, true)?, first(index + 1, false)?);
            if before.len() >= end {
                break;
            }
            ensure!(
                text.starts_with(&through) && through.starts_with(&before),
                "the chat template writes message {} differently once others follow",
                index + 1
            );
            answers.push(before.len()..through.len());
        }
        tokens.truncate(self.limit());
        Ok(Example::good(marked(&tokens, &answers), length))
    }
}
