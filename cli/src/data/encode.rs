//! Turning a record into the token ids that transformers would give.

use std::ops::Range;

use anyhow::{Result, anyhow, bail, ensure};

use super::columns::Columns;
use super::layout::{Layout, Lesson, Prompt};
use super::pairs::Pairs;
use super::pieces::{Token, start_of};
use super::preferences::leave_out_common_start;
use super::store::unmarked;
use super::{DataFlags, Details, Kind, Purpose, UNSCORED};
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
    pub kind: Kind,
}

impl Example {
    pub fn good(tokens: Vec<u32>, length: usize) -> Self {
        Self { tokens, length, kind: Kind::Good }
    }

    /// Whether the cut has left it something to learn, or room for an answer.
    pub fn is_usable(&self) -> bool {
        match self.kind {
            Kind::Prompt => self.length == self.tokens.len() + 1,
            _ => self.tokens.iter().skip(1).any(|token| token & UNSCORED == 0),
        }
    }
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
    /// Of a prompt.
    pub details: Option<Details>,
    pub ignored: Vec<String>,
    pub mapped: Vec<String>,
}

impl Encoder {
    pub fn new(model: &Model, flags: &DataFlags, format: Format, purpose: Purpose) -> Result<Self> {
        Self::over(format.vocabulary(model)?, model, flags, format, purpose)
    }

    pub fn over(
        vocabulary: Vocabulary,
        model: &Model,
        flags: &DataFlags,
        format: Format,
        purpose: Purpose,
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
            columns: Columns::new(&flags.column, pairs, format, purpose)?,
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
    pub fn limit(&self) -> usize {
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
        let fields = record.fields()?;
        let reading = self.columns.read(&fields)?;
        let (layout, ignored, mapped) = (reading.layout, reading.ignored, reading.mapped);
        let mut encoded = Encoded { layout, ignored, mapped, ..Encoded::default() };
        self.add(reading.lesson, &mut encoded)?;
        if reading.is_bad {
            encoded.examples.iter_mut().for_each(|example| example.kind = Kind::Bad);
        }
        if let Some(details) =
            encoded.details.as_mut().filter(|_| self.columns.purpose == Purpose::Records)
        {
            details.record = Some(serde_json::to_string(&fields)?);
        }
        Ok(encoded)
    }

    fn add(&self, lesson: Lesson, encoded: &mut Encoded) -> Result<()> {
        match lesson {
            Lesson::Continuation { prompt, answer } => {
                encoded.is_chat = self.columns.pairs.is_templated(&prompt);
                encoded.has_prompt =
                    matches!(encoded.layout, Some(Layout::Completion | Layout::Preference));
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
                encoded.examples.push(Example::good(tokens, length));
            }
            Lesson::Chat(chat) => {
                let chat = self.prepared(chat, encoded)?;
                encoded.examples.extend(self.conversation(&chat)?);
            }
            Lesson::Pair(both) => self.add_pair(*both, encoded)?,
            Lesson::TextPair(both) => {
                let text = |answer| Lesson::Continuation { prompt: String::new(), answer };
                self.add_pair(both.map(text), encoded)?;
                leave_out_common_start(&mut encoded.examples, self.vocabulary.opening.len())?;
                (encoded.is_chat, encoded.has_prompt) =
                    (self.has_turns(&encoded.examples[0].tokens), false);
            }
            Lesson::Prompt(prompt, expected) => {
                self.add_prompt(prompt, encoded)?;
                encoded.details = Some(Details { expected, record: None });
            }
            Lesson::Rejected => encoded.is_rejected = true,
            Lesson::Empty => {}
        }
        Ok(())
    }

    /// `chat` as the template takes it.
    fn prepared(&self, chat: Conversation, encoded: &mut Encoded) -> Result<Conversation> {
        let template = self.template()?;
        (encoded.defaults, encoded.is_chat) = (Defaults::of(&chat, template), true);
        let chat = template.prepared(chat)?;
        encoded.ignored.extend(unread_keys(&chat, template));
        Ok(chat)
    }

    fn add_pair(&self, [chosen, rejected]: [Lesson; 2], encoded: &mut Encoded) -> Result<()> {
        self.add(chosen, encoded)?;
        let count = encoded.examples.len();
        self.add(rejected, encoded)?;
        encoded.examples[count..].iter_mut().for_each(|example| example.kind = Kind::Bad);
        Ok(())
    }

    /// Its length counts the first token of an answer.
    fn add_prompt(&self, prompt: Prompt, encoded: &mut Encoded) -> Result<()> {
        let (is_text, most) = (matches!(prompt, Prompt::Text(_)), self.limit() - 1);
        let (body, count) = match prompt {
            Prompt::Text(text) => {
                (encoded.is_chat, encoded.has_prompt) =
                    (self.columns.pairs.is_templated(&text), true);
                start_of(&self.vocabulary, &text, None, most)?
            }
            Prompt::Chat(chat) => {
                let chat = self.prepared(chat, encoded)?;
                let text = self.template()?.render(&chat, &chat.messages, true)?.text;
                start_of(&self.vocabulary, &text, chat.breaker, most)?
            }
        };
        let ids = || body.iter().map(|token| token.id);
        let opening = if is_text { self.vocabulary.opening_for(ids()) } else { &[] };
        let tokens =
            Vec::from_iter(opening.iter().copied().chain(ids()).take(most).map(|id| id | UNSCORED));
        ensure!(!tokens.is_empty(), "the prompt has no tokens");
        encoded.examples.push(Example {
            tokens,
            length: opening.len() + count + 1,
            kind: Kind::Prompt,
        });
        Ok(())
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
        Ok(Example::good(tokens, length))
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
            examples.push(Example::good(marked(&tokens, std::slice::from_ref(span)), length));
        }
        if answers.has_more || !answers.spans.is_empty() {
            examples.push(Example::good(marked(&tokens, &answers.spans), length));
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
