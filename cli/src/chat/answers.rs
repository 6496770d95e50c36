//! Where a conversation's answers lie in its text, and whether the template kept all of it.

use std::collections::HashSet;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use minijinja::Value;

use super::conversation::{field, reasoning, text_of, with};
use super::template::{PROBE, Rendered};
use super::{ChatTemplate, Conversation, message};

/// More than the empty think block that a template may put before a plain answer.
const LONGEST_OPENING: usize = 64;

#[derive(Default)]
pub struct Answers {
    /// In the text of the whole conversation.
    pub spans: Vec<Range<usize>>,
    /// An answer whose reasoning the template drops once others follow it. Each is in the text of the
    /// conversation up to there, as the model would have written it.
    pub apart: Vec<(String, Range<usize>)>,
    /// Whether some lie past the end that was asked for.
    pub has_more: bool,
}

fn shared_start(one: &str, other: &str) -> usize {
    one.floor_char_boundary(one.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count())
}

fn answers_among(messages: &[Value]) -> usize {
    messages.iter().filter(|own| text_of(own, "role") == "assistant").count()
}

impl ChatTemplate {
    /// The answers that start before `end` in `whole`, the text of `chat`.
    pub fn answers(&self, chat: &Conversation, whole: &Rendered, end: usize) -> Result<Answers> {
        self.require_nothing_dropped(chat)?;
        let (messages, mut found) = (&chat.messages[..], Answers::default());
        let is_plain = chat.answers.len() == answers_among(messages)
            && chat.answers.iter().all(|&index| reasoning(&messages[index]).is_none());
        // Tags around every message say nothing of the answers.
        if is_plain && ![0, messages.len()].contains(&whole.marked.len()) {
            return Ok(Answers { spans: whole.marked.clone(), ..found });
        }
        for &index in &chat.answers {
            let span = self.span(chat, messages, whole, index)?;
            if span.start >= end {
                found.has_more = true;
                break;
            }
            let thoughts = reasoning(&messages[index]).unwrap_or_default();
            if whole.text[span.clone()].contains(&thoughts) {
                found.spans.push(span);
                continue;
            }
            let own = self.render(chat, &messages[..=index], false)?;
            let span = self.span(chat, &messages[..=index], &own, index)?;
            ensure!(
                own.text[span.clone()].contains(&thoughts),
                "the chat template drops the reasoning of message {}: pass a --chat-template that keeps it",
                index + 1
            );
            found.apart.push((own.text, span));
        }
        Ok(found)
    }

    /// From the prompt for the answer at `index` to the end of its turn, in the text of `messages`.
    fn span(
        &self,
        chat: &Conversation,
        messages: &[Value],
        Rendered { text, marked }: &Rendered,
        index: usize,
    ) -> Result<Range<usize>> {
        if marked.len() == answers_among(messages) {
            return Ok(marked[answers_among(&messages[..index])].clone());
        }
        // Many templates fail on no messages, or on a chat that ends at this one.
        let prefix = |count: usize, prompts: bool| {
            let own = self.render(chat, &messages[..count], prompts).ok()?.text;
            text.starts_with(&own).then_some(own.len())
        };
        let span = match (prefix(index, true), prefix(index + 1, false)) {
            (Some(start), Some(end)) if index > 0 => Some(start..end),
            (start, _) => (self.probed_span(chat, messages, text, index))
                .map(|span| start.filter(|_| index > 0).unwrap_or(span.start)..span.end),
        };
        span.filter(|span| !span.is_empty()).with_context(|| {
            format!(
                "message {} cannot be found in the chat template's text: put {{% generation %}} \
                 tags around its answers",
                index + 1
            )
        })
    }

    /// Where `text` differs from that with a stand-in for the answer, and the closing of its turn.
    fn probed_span(
        &self,
        chat: &Conversation,
        messages: &[Value],
        text: &str,
        index: usize,
    ) -> Option<Range<usize>> {
        // The text before the stand-in and after it, where `later` follows.
        let around = |later: &[Value]| {
            let probed = [&messages[..index], &[message("assistant", PROBE)], later].concat();
            let own = self.render(chat, &probed, false).ok()?.text;
            let (head, tail) = own.split_once(PROBE)?;
            let start = shared_start(head, text);
            (head.len() - start <= LONGEST_OPENING).then(|| (start, tail.to_owned()))
        };
        let (later, end) = (&messages[index + 1..], self.inner_end.as_ref().map(|own| &own.1));
        let past_end = |part: &str| Some(part.find(end?)? + end?.len());
        let Some((start, tail)) = around(later) else {
            // A template may let only a call come before a tool's result.
            let results = later.iter().take_while(|own| text_of(own, "role") != "user").count();
            let (start, _) = around(&later[results..])?;
            return Some(start..start + past_end(&text[start..])?);
        };
        // The last turn of a chat may close in another way than the others.
        let as_last = around(&[]).map(|(_, last_tail)| shared_start(&tail, &last_tail));
        let as_inner =
            past_end(&tail).filter(|_| end.is_some_and(|end| tail.trim_start().starts_with(end)));
        Some(start..text.strip_suffix(&tail[as_last.max(as_inner)?..])?.len())
    }

    /// Tags every content and every tool call, and looks for each tag in the text.
    fn require_nothing_dropped(&self, chat: &Conversation) -> Result<()> {
        let mut tagged = Vec::new();
        let mut tag = |map: &Value, name: &str, what: &'static str, index: usize| {
            let text = text_of(map, name);
            if text.trim().is_empty() {
                return map.clone();
            }
            tagged.push((what, index));
            with(map, name, format!("{text}{PROBE}{}x", tagged.len() - 1))
        };
        let mut messages = Vec::new();
        for (index, own) in chat.messages.iter().enumerate() {
            let mut own = tag(own, "content", "the content", index);
            if field(&own, "tool_calls").is_true() {
                let calls = field(&own, "tool_calls").try_iter()?.map(|call| {
                    let function = tag(&field(&call, "function"), "name", "a tool call", index);
                    with(&with(&call, "name", field(&function, "name")), "function", function)
                });
                own = with(&own, "tool_calls", calls.collect::<Value>());
            }
            messages.push(own);
        }
        let text = self.render(chat, &messages, false)?.text;
        let seen: HashSet<usize> = text
            .split(PROBE)
            .skip(1)
            .filter_map(|rest| rest.split_once('x')?.0.parse().ok())
            .collect();
        for (number, (what, index)) in tagged.into_iter().enumerate() {
            ensure!(
                seen.contains(&number),
                "the chat template drops {what} of message {} ({}): pass a --chat-template that keeps it",
                index + 1,
                text_of(&messages[index], "role")
            );
        }
        Ok(())
    }
}
