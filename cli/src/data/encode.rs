//! Turning a record into the token ids that transformers would give.

use std::ops::Range;

use anyhow::{Result, anyhow, bail};

use super::columns::Columns;
use super::layout::{Layout, Lesson};
use super::pairs::Pairs;
use super::pieces::{Token, start_of};
use super::store::unmarked;
use super::{DataFlags, UNSCORED};
use crate::chat::{ChatTemplate, Conversation, Defaults, NO_TEMPLATE};
use crate::flags::LARGEST_COUNT;
use crate::format::Format;
use crate::input::{Record, entries};
use crate::model::Model;
use crate::vocabulary::Vocabulary;

/// The tokens in a window of plain text, without `--seq-len`.
const WINDOW: usize = 128;

pub struct Encoder {
    pub vocabulary: Vocabulary,
    /// An error here matters only to chats.
    pub template: Result<ChatTemplate>,
    pub(super) columns: Columns,
    pub(super) flags: DataFlags,
    pub(super) vocab_size: usize,
    /// The longest sequence that the model was made for.
    context: usize,
    pub(super) format: Format,
}

pub(super) struct Example {
    /// At most [`Encoder::limit`], marked where they are not scored.
    pub tokens: Vec<u32>,
    /// Before the cut.
    pub length: usize,
}

#[derive(Default)]
pub(super) struct Encoded {
    pub examples: Vec<Example>,
    pub layout: Option<Layout>,
    pub is_chat: bool,
    /// Whether what is learned follows a prompt that is a string, or tokens.
    pub has_prompt: bool,
    /// Of a chat.
    pub defaults: Defaults,
    pub is_rejected: bool,
    pub ignored: Vec<String>,
    pub mapped: Vec<String>,
}

impl Encoder {
    pub fn new(model: &Model, flags: &DataFlags, format: Format) -> Result<Self> {
        Self::over(format.vocabulary(model)?, model, flags, format)
    }

    pub fn over(
        vocabulary: Vocabulary,
        model: &Model,
        flags: &DataFlags,
        format: Format,
    ) -> Result<Self> {
        let choice = flags.chat_template.as_deref();
        let template = ChatTemplate::open(choice, model, &vocabulary, format);
        let template = if choice.is_some_and(|choice| choice != NO_TEMPLATE) {
            Ok(template?)
        } else {
            template
        };
        let pairs = Pairs::new(choice, model, template.as_ref().ok(), &vocabulary, format)?;
        Ok(Self {
            template,
            vocabulary,
            columns: Columns::new(&flags.column, pairs, format)?,
            context: model.config.max_position_embeddings().clamp(1, LARGEST_COUNT),
            flags: flags.clone(),
            vocab_size: model.config.vocab_size(),
            format,
        })
    }

    /// From now on, a chat gets `defaults` wherever it has nothing in their place.
    pub fn assume(&mut self, defaults: &Defaults) -> Result<()> {
        self.template = Ok(self.template()?.assuming(defaults, &self.vocabulary)?);
        Ok(())
    }

    pub(super) fn template(&self) -> Result<&ChatTemplate> {
        self.template.as_ref().map_err(|error| anyhow!("{error:#}"))
    }

    /// The most tokens of a record's example. The last is only a target.
    pub(super) fn limit(&self) -> usize {
        self.flags.seq_len.unwrap_or(self.context) + 1
    }

    /// The positions of an example of plain text.
    pub(super) fn window(&self) -> usize {
        self.flags.seq_len.unwrap_or(self.context.min(WINDOW))
    }

    pub(super) fn record(&self, record: &Record) -> Result<Encoded> {
        if !self.format.reads_all_layouts() {
            return self.record_of_format_1(&record.fields()?);
        }
        let reading = self.columns.read(&record.fields()?)?;
        let (layout, ignored, mapped) = (reading.layout, reading.ignored, reading.mapped);
        let mut encoded = Encoded { layout, ignored, mapped, ..Encoded::default() };
        match reading.lesson {
            Lesson::Continuation { prompt, answer } => {
                encoded.is_chat = self.columns.pairs.is_templated(&prompt);
                encoded.has_prompt = layout == Some(Layout::Completion);
                let end = self.vocabulary.named.get("eos_token");
                let has_end = end.is_some_and(|end| answer.trim_end().ends_with(end));
                encoded.examples.push(
                    self.continuation(&prompt, if has_end { answer.trim_end() } else { &answer })?,
                );
            }
            Lesson::Tokens(mut tokens) => {
                if let Some(id) = unmarked(&tokens).find(|&id| id as usize >= self.vocab_size) {
                    bail!("`input_ids` has {id}, but the model has {} tokens", self.vocab_size);
                }
                encoded.is_chat = self.has_turns(&tokens);
                let after_start = tokens.get(self.vocabulary.opening.len().max(1));
                encoded.has_prompt = after_start.is_some_and(|token| token & UNSCORED != 0);
                let length = tokens.len();
                tokens.truncate(self.limit());
                encoded.examples.push(Example { tokens, length });
            }
            Lesson::Chat(chat) => {
                let template = self.template()?;
                encoded.defaults = Defaults::of(&chat, template);
                let chat = template.prepared(chat)?;
                (encoded.examples, encoded.is_chat) = (self.conversation(&chat)?, true);
                encoded.ignored.extend(unread_keys(&chat, template));
            }
            Lesson::Rejected => encoded.is_rejected = true,
            Lesson::Empty => {}
        }
        Ok(encoded)
    }

    /// Whether `tokens` have been through the chat template.
    fn has_turns(&self, tokens: &[u32]) -> bool {
        let text = self.vocabulary.decode(&Vec::from_iter(unmarked(tokens)));
        text.is_ok_and(|text| self.columns.pairs.has_answer_opening(&text))
    }

    /// The end-of-text token follows the answer, so that the model learns to stop.
    pub(super) fn continuation(&self, prompt: &str, answer: &str) -> Result<Example> {
        let (vocabulary, text) = (&self.vocabulary, format!("{prompt}{answer}"));
        let (body, count) = start_of(vocabulary, &text, None, self.limit())?;
        let ids =
            || body.iter().map(|token| token.id).filter(|_| !self.format.repeats_special_tokens());
        let opening = vocabulary.opening_for(ids()).iter().map(|id| id | UNSCORED);
        let answer = prompt.len()..text.len();
        let mut tokens: Vec<_> =
            opening.chain(marked(&body, std::slice::from_ref(&answer))).collect();
        if self.format.repeats_special_tokens() || !tokens.ends_with(&vocabulary.closing) {
            tokens.extend(&vocabulary.closing);
        }
        tokens.extend(vocabulary.end_of_text.filter(|end| tokens.last() != Some(end)));
        let length = tokens.len() + count - body.len();
        tokens.truncate(self.limit());
        Ok(Example { tokens, length })
    }

    fn conversation(&self, chat: &Conversation) -> Result<Vec<Example>> {
        let template = self.template()?;
        let whole = template.render(chat, &chat.messages, false)?;
        let (tokens, length) = start_of(&self.vocabulary, &whole.text, chat.breaker, self.limit())?;
        let end =
            tokens.last().filter(|_| length > tokens.len()).map_or(usize::MAX, |last| last.end);
        let answers = template.answers(chat, &whole, end)?;
        let mut examples = Vec::new();
        for (text, span) in &answers.apart {
            let (tokens, length) = start_of(&self.vocabulary, text, chat.breaker, self.limit())?;
            examples.push(Example { tokens: marked(&tokens, std::slice::from_ref(span)), length });
        }
        if answers.has_more || !answers.spans.is_empty() {
            examples.push(Example { tokens: marked(&tokens, &answers.spans), length });
        }
        Ok(examples)
    }
}

fn unread_keys(chat: &Conversation, template: &ChatTemplate) -> Vec<String> {
    let of_messages = chat.messages.iter().flat_map(entries).map(|(key, _)| ("a message's ", key));
    let variables = chat.variables.iter().map(|(key, _)| ("chat_template_kwargs.", key.clone()));
    let all =
        of_messages.chain(variables).chain(chat.tools.iter().map(|_| ("", "tools".to_owned())));
    all.filter(|(_, key)| key != "role" && key != "content" && !template.mentions(key))
        .map(|(owner, key)| format!("{owner}{key}"))
        .collect()
}

/// A token is scored if its last byte lies in an answer.
pub(super) fn marked(tokens: &[Token], answers: &[Range<usize>]) -> Vec<u32> {
    let scored = |end: usize| answers.iter().any(|answer| answer.contains(&end.saturating_sub(1)));
    tokens
        .iter()
        .map(|token| if scored(token.end) { token.id } else { token.id | UNSCORED })
        .collect()
}
