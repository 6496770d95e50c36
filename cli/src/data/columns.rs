//! Which key of a record means what.

use anyhow::{Context, Result, ensure};

use super::Purpose;
use super::layout::Layout;
use super::pairs::Pairs;
use crate::format::Format;

const NAMES: [&str; 13] = [
    "messages",
    "prompt",
    "completion",
    "text",
    "conversations",
    "instruction",
    "input",
    "output",
    "history",
    "system",
    "tools",
    "chat_template_kwargs",
    "label",
];
/// Those of a record that is tokenized already: the ids, and what says which of them count.
const TOKEN_NAMES: [&str; 5] =
    ["input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks"];

const PAIR_NAMES: [&str; 2] = ["chosen", "rejected"];
/// What `--reward exact-match` expects.
pub(super) const ANSWER: &str = "answer";

fn names() -> impl Iterator<Item = &'static str> {
    NAMES.into_iter().chain(PAIR_NAMES).chain([ANSWER]).chain(TOKEN_NAMES)
}

/// Checks a value of `--column`.
pub fn mapping(text: &str) -> Result<String> {
    let (name, key) =
        text.split_once('=').context("it must be NAME=KEY, such as prompt=question")?;
    let name = name.trim().to_lowercase();
    ensure!(
        names().any(|known| known == name),
        "NAME must be one of {}",
        Vec::from_iter(names()).join(", ")
    );
    Ok(format!("{name}={}", key.trim()))
}

pub struct Columns {
    /// Each name, with its key. An empty key matches none.
    keys: Vec<(&'static str, String)>,
    /// The keys that `--column` gave.
    pub given: Vec<String>,
    /// Those that `--column` speaks of come first.
    pub(super) layouts: Vec<Layout>,
    pub(super) pairs: Pairs,
    pub(super) format: Format,
    pub(super) purpose: Purpose,
}

impl Columns {
    pub fn new(
        mappings: &[String],
        strings: Pairs,
        format: Format,
        purpose: Purpose,
    ) -> Result<Self> {
        let pairs: Vec<_> = mappings.iter().filter_map(|pair| pair.split_once('=')).collect();
        for (index, (name, key)) in pairs.iter().enumerate() {
            let clashes = |own: &(&str, &str)| own.0 == *name || (own.1 == *key && !key.is_empty());
            ensure!(
                !pairs[..index].iter().any(clashes),
                "--column {name}={key} repeats a name or a key"
            );
        }
        let mapped = |name: &str| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1);
        let is_taken = |name: &str| pairs.iter().any(|pair| pair.1.eq_ignore_ascii_case(name));
        let key = |name| mapped(name).unwrap_or(if is_taken(name) { "" } else { name }).to_owned();
        let mut layouts = vec![
            Layout::Tokens,
            Layout::Messages,
            Layout::Completion,
            Layout::Text,
            Layout::ShareGpt,
            Layout::Alpaca,
        ];
        layouts.retain(|&layout| layout != Layout::Tokens || format.reads_strictly());
        let is_answer_named =
            layouts.iter().any(|layout| mapped(layout.keys().1).is_some_and(|key| !key.is_empty()));
        if purpose.wants_prompts() {
            layouts.retain(|layout| !matches!(layout, Layout::Text | Layout::Tokens));
            layouts.sort_by_key(|&layout| layout != Layout::Completion);
        } else if purpose != Purpose::Teaching && format.reads_pairs() && !is_answer_named {
            layouts.insert(0, Layout::Preference);
        }
        layouts.sort_by_key(|layout| {
            let (prompt, answer) = layout.keys();
            *layout != Layout::Preference
                && prompt.into_iter().chain([answer]).filter_map(mapped).all(str::is_empty)
        });
        let given =
            pairs.iter().map(|pair| pair.1.to_owned()).filter(|key| !key.is_empty()).collect();
        Ok(Self {
            keys: names().map(|name| (name, key(name))).collect(),
            given,
            layouts,
            pairs: strings,
            format,
            purpose,
        })
    }

    pub(super) fn key(&self, name: &str) -> &str {
        self.keys.iter().find(|own| own.0 == name).map_or("", |own| &own.1)
    }

    /// Where `name` is among `keys`. Letter case and stray spaces count only between two that match.
    pub(super) fn position<'a>(
        &self,
        name: &str,
        mut keys: impl Iterator<Item = &'a str> + Clone,
    ) -> Option<usize> {
        let wanted = Some(self.key(name)).filter(|key| !key.is_empty())?;
        let exact = keys.clone().position(|key| key == wanted);
        exact.or_else(|| keys.position(|key| key.trim().eq_ignore_ascii_case(wanted)))
    }

    pub fn is_header(&self, names: &[String]) -> bool {
        let has = |name: &str| self.position(name, names.iter().map(String::as_str)).is_some();
        self.layouts.iter().any(|layout| match layout.keys() {
            _ if self.purpose.wants_prompts() => has(layout.prompt_key()),
            (prompt, answer) => prompt.is_none_or(has) && has(answer),
        })
    }

    /// Whether any layout reads `key`.
    pub fn is_known(&self, key: &str) -> bool {
        let is_read = |name: &&str| match *name {
            ANSWER => self.purpose.wants_prompts(),
            _ if PAIR_NAMES.contains(name) => self.layouts.contains(&Layout::Preference),
            _ => self.format.reads_strictly() || !TOKEN_NAMES.contains(name),
        };
        self.purpose == Purpose::Records
            || names().filter(is_read).any(|name| self.position(name, [key].into_iter()).is_some())
    }
}
