//! Records that say which answers are good: by a pair of `chosen` and `rejected`, or by a `label`.

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

use super::encode::Example;
use super::layout::{Fields, Layout, Lesson, are_turns};
use super::{Kind, UNSCORED};
use crate::chat::{Conversation, text_of};

const SIDES: [&str; 2] = ["chosen", "rejected"];
/// Other names that data sets give a prompt.
const USUAL_PROMPTS: [&str; 5] = ["question", "input", "query", "problem", "context"];
const NO_PROMPT: &str = "name its key with --column prompt=KEY";

fn is_answer(turn: &Value) -> bool {
    text_of(turn, "role") == "assistant"
}

impl Fields<'_> {
    /// A `chosen` that is true or false is no answer, and nor is a number beside another layout's answer.
    pub fn is_pair(&self) -> bool {
        let is_other = |layout: &Layout| {
            *layout != Layout::Preference && self.filled(layout.keys().1).is_some()
        };
        let is_answer = |value: &Value| match value.kind() {
            ValueKind::Bool => false,
            ValueKind::Number => !self.columns.layouts.iter().any(is_other),
            _ => true,
        };
        SIDES.iter().all(|name| self.has(name))
            && SIDES.iter().any(|name| self.filled(name).is_some_and(is_answer))
    }

    pub fn require_both_or_neither(&self) -> Result<()> {
        let missing = Vec::from_iter(SIDES.into_iter().filter(|name| !self.has(name)));
        let [name] = missing[..] else { return Ok(()) };
        bail!(
            "`{name}` is missing; this record has {:?}: name it with --column {name}=KEY",
            self.keys()
        )
    }

    /// The answer that a `label` judges, which in a chat is the last.
    pub fn labelled(&self, layout: Layout, is_good: Option<bool>) -> Result<Lesson> {
        ensure!(
            !matches!(layout, Layout::Text | Layout::Tokens),
            "KTO needs a `prompt` and a `completion`, or a chat, and this record has {}",
            layout.description()
        );
        ensure!(
            is_good.is_some(),
            "KTO needs a `label` that is true or false, or 1 or 0, and this record has {}",
            self.filled("label")
                .map_or("none: name it with --column label=KEY".to_owned(), |own| format!(
                    "{own:?}"
                ))
        );
        let mut lesson = self.lesson(layout)?;
        if let Lesson::Chat(chat) = &mut lesson
            && layout != Layout::Completion
        {
            let last = chat.messages.iter().rposition(is_answer);
            chat.answers.retain(|&index| Some(index) == last);
            if chat.answers.is_empty() {
                return Ok(Lesson::Empty);
            }
        }
        Ok(lesson)
    }

    pub fn pair(&self) -> Result<Lesson> {
        let [Some(chosen), Some(rejected)] = SIDES.map(|name| self.take(name)) else {
            return Ok(Lesson::Empty);
        };
        let is_structured = |own: &Value| matches!(own.kind(), ValueKind::Seq | ValueKind::Map);
        let has_turns = [chosen, rejected].into_iter().any(is_structured)
            || [chosen, rejected].into_iter().all(are_turns);
        let has_chat =
            ["messages", "conversations", "instruction"].map(|name| self.filled(name).is_some());
        let both = match self.filled("prompt") {
            Some(prompt) if !has_turns && !are_turns(prompt) => {
                [self.completion(SIDES[0])?, self.completion(SIDES[1])?]
            }
            None if !has_turns && !has_chat.contains(&true) => {
                self.require_no_other_prompt()?;
                return Ok(Lesson::TextPair([self.string(SIDES[0])?, self.string(SIDES[1])?]));
            }
            _ => self.pair_of_chats(has_turns)?,
        };
        let is_whole = !both.iter().any(|lesson| matches!(lesson, Lesson::Empty));
        Ok(if is_whole { Lesson::Pair(both.into()) } else { Lesson::Empty })
    }

    /// Two answers that happen to start with the same word must not pass for whole texts.
    fn require_no_other_prompt(&self) -> Result<()> {
        let is_likely = |key: &&String| USUAL_PROMPTS.contains(&key.trim().to_lowercase().as_str());
        match self.keys().into_iter().find(is_likely) {
            Some(key) if !self.columns.key("prompt").is_empty() => bail!(
                "the record has no `prompt`, but it has `{key}`: pass --column prompt={key}. If `chosen` and \
                 `rejected` start with their prompt, pass --column prompt="
            ),
            _ => Ok(()),
        }
    }

    /// The messages under `name`, as a chat of their own.
    fn side(&self, name: &str, has_turns: bool) -> Result<Conversation> {
        let (mut chat, value) =
            (Conversation::default(), self.take(name).unwrap_or(&Value::UNDEFINED));
        match value.kind() {
            ValueKind::Map => self.push(&mut chat, value, true),
            _ => self.push_turns(&mut chat, name, has_turns),
        }
        .with_context(|| format!("`{}`", self.columns.key(name)))?;
        Ok(chat)
    }

    fn pair_of_chats(&self, has_turns: bool) -> Result<[Lesson; 2]> {
        let mut sides = [self.side(SIDES[0], has_turns)?, self.side(SIDES[1], has_turns)?];
        let [chosen, rejected] = sides.each_ref().map(|side| &side.messages);
        let most = chosen.len().min(rejected.len()).saturating_sub(1);
        let shared =
            chosen.iter().zip(rejected).take(most).take_while(|(own, other)| own == other).count();
        let is_asked = chosen[..shared].iter().any(|turn| text_of(turn, "role") == "user");
        let are_answers = [chosen, rejected].iter().all(|own| own.first().is_none_or(is_answer));
        let (prompt, shared) = if are_answers && !is_asked {
            (self.prompt_apart()?, 0)
        } else {
            ensure!(
                shared > 0 && is_answer(&chosen[shared]) && is_answer(&rejected[shared]),
                "`chosen` and `rejected` must first differ at an answer, and they part at message {}",
                shared + 1
            );
            (self.prompt_before(&chosen[..shared])?, shared)
        };
        for side in &mut sides {
            side.answers.retain(|&index| index >= shared);
            side.answers.iter_mut().for_each(|index| *index += prompt.len());
            side.messages.splice(..0, prompt.iter().cloned());
        }
        let [chosen, rejected] = sides;
        Ok([self.chat_lesson(chosen)?, self.chat_lesson(rejected)?])
    }

    /// The messages that both answers follow.
    fn prompt_apart(&self) -> Result<Vec<Value>> {
        let layouts = [Layout::Completion, Layout::Messages, Layout::ShareGpt, Layout::Alpaca];
        let layout = layouts.into_iter().find(|layout| self.filled(layout.prompt_key()).is_some());
        let layout = layout.with_context(|| format!("the pair has no prompt: {NO_PROMPT}"))?;
        let messages = self.prompt_messages(layout)?.messages;
        ensure!(
            !messages.last().is_some_and(is_answer),
            "`{}` ends with an answer, so it cannot be the prompt of `chosen` and `rejected`",
            self.columns.key(layout.prompt_key())
        );
        Ok(messages)
    }

    /// What must go before the `shared` messages of two whole chats. A `prompt` usually only repeats them.
    fn prompt_before(&self, shared: &[Value]) -> Result<Vec<Value>> {
        let Some(prompt) = self.filled("prompt") else { return Ok(Vec::new()) };
        if are_turns(prompt) {
            let mut given = self.prompt_messages(Layout::Completion)?.messages;
            given.retain(|turn| !shared.contains(turn));
            return Ok(given);
        }
        let text = prompt.to_string();
        if shared.iter().any(|turn| text_of(turn, "content").contains(text.trim())) {
            self.take("prompt");
        } else if is_answer(&shared[0]) {
            return Ok(self.prompt_messages(Layout::Completion)?.messages);
        }
        Ok(Vec::new())
    }
}

/// Makes a prompt of the tokens that two whole texts share. `opening` of them start every text.
pub fn leave_out_common_start(both: &mut [Example], opening: usize) -> Result<()> {
    let pairs = both[0].tokens.iter().zip(&both[1].tokens);
    let shared = pairs.take_while(|(own, other)| own == other).count();
    ensure!(
        shared > opening,
        "the record has no `prompt`, and `chosen` and `rejected` do not start with one: {NO_PROMPT}"
    );
    both.iter_mut().flat_map(|own| &mut own.tokens[..shared]).for_each(|token| *token |= UNSCORED);
    Ok(())
}

/// Whether the examples of a pair hold two answers that differ.
pub fn is_contrast(examples: &[&Example]) -> bool {
    let [chosen, rejected] = [Kind::Good, Kind::Bad].map(|kind| {
        Vec::from_iter(examples.iter().filter(|own| own.kind == kind).map(|own| &own.tokens))
    });
    !chosen.is_empty() && !rejected.is_empty() && chosen != rejected
}
