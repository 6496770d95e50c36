//! What the data turned out to be, and what of them the model will not see.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::encode::{Encoded, Encoder};
use super::layout::Layout;
use super::store::{Dataset, unmarked};
use super::{Kind, UNSCORED};
use crate::chat::Defaults;
use crate::console::{counted, one_line, percent, say};
use crate::vocabulary::Vocabulary;

const MOST_KEYS: usize = 24;

#[derive(Default)]
pub struct Report {
    pub has_chats: bool,
    /// Whether there are prompts that go through no chat template.
    pub has_bare_prompts: bool,
    /// What all the chats have in common, once there is one.
    pub defaults: Option<Defaults>,
    /// The most positions of a record, and whether `--seq-len` has set that.
    limit: usize,
    is_limit_given: bool,
    longest: usize,
    window: usize,
    wants_prompts: bool,
    pub(super) text_tokens: usize,
    pub(super) leftover_tokens: usize,
    pub(super) mapped: BTreeSet<String>,
    pub(super) bad: usize,
    pub(super) first_bad: Option<String>,
    /// The records of each file format and layout, and whether they became chats.
    kinds: BTreeMap<(&'static str, Layout, bool), usize>,
    ignored: BTreeSet<String>,
    empty: usize,
    rejected: usize,
    /// How many records need each `--seq-len` above this run's.
    cut: BTreeMap<usize, usize>,
    /// Those among them with no answer before the cut.
    unanswered: usize,
    record_tokens: usize,
    lost_tokens: usize,
}

impl Report {
    pub(super) fn new(encoder: &Encoder) -> Self {
        let (limit, window) = (encoder.limit() - 1, encoder.window());
        let wants_prompts = encoder.columns.purpose.wants_prompts();
        Self {
            limit,
            window,
            wants_prompts,
            is_limit_given: encoder.flags.seq_len.is_some(),
            ..Self::default()
        }
    }

    /// The records that give no example.
    pub fn left_out(&self) -> usize {
        self.empty + self.rejected + self.bad + self.unanswered
    }

    pub(super) fn count(&mut self, format: &'static str, record: Encoded, is_kept: bool) {
        self.mapped.extend(record.mapped);
        let needed =
            record.examples.iter().map(|own| own.length.saturating_sub(1)).max().unwrap_or(0);
        let is_cut = needed > self.limit;
        self.longest = self.longest.max(needed);
        let Some(layout) = record.layout.filter(|_| is_kept || is_cut) else {
            *if record.is_rejected { &mut self.rejected } else { &mut self.empty } += 1;
            return;
        };
        *self.kinds.entry((format, layout, record.is_chat)).or_default() += 1;
        self.has_chats |= record.is_chat;
        self.has_bare_prompts |= record.has_prompt && !record.is_chat;
        if record.is_chat {
            let shared = self.defaults.take().map(|shared| shared.shared_with(&record.defaults));
            self.defaults = Some(shared.unwrap_or(record.defaults));
        }
        for key in record.ignored {
            if self.ignored.len() < MOST_KEYS {
                self.ignored.insert(one_line(&String::from_iter(key.chars().take(60))));
            }
        }
        for example in &record.examples {
            self.record_tokens += example.length;
            let kept = example.tokens.len() + usize::from(example.kind == Kind::Prompt);
            self.lost_tokens += example.length - if is_kept { kept } else { 0 };
        }
        if is_cut {
            *self.cut.entry(needed).or_default() += 1;
            self.unanswered += usize::from(!is_kept);
        }
    }

    pub fn is_text(&self) -> bool {
        self.kinds.is_empty()
    }

    pub fn has_pairs(&self) -> bool {
        self.kinds.keys().any(|(_, layout, _)| *layout == Layout::Preference)
    }

    pub(super) fn print(&self) {
        if self.text_tokens > 0 {
            let (tokens, seq_len, leftover) = (self.text_tokens, self.window, self.leftover_tokens);
            say!(
                "  layout: plain text, {tokens} tokens in windows of {seq_len}; the last {leftover} fill none"
            );
        }
        for ((format, layout, is_chat), &count) in &self.kinds {
            let way = if *is_chat { "through the chat template" } else { "with no chat template" };
            let read = match self.wants_prompts {
                true => format!("prompts in `{}`", layout.prompt_key()),
                false => layout.description().to_owned(),
            };
            say!("  layout: {} of {format}, as {read}, {way}", counted(count, "record"));
        }
        if !self.ignored.is_empty() {
            let more = if self.ignored.len() == MOST_KEYS { ", and perhaps more" } else { "" };
            say!(
                "  ignored keys: {}{more}",
                Vec::from_iter(self.ignored.iter().cloned()).join(", ")
            );
        }
        let left_out = [
            (self.empty, "with nothing to learn".to_owned()),
            (self.rejected, "whose `label` is false or 0; `--column label=` keeps them".to_owned()),
            (
                self.bad,
                format!("that cannot be used, first {}", self.first_bad.as_deref().unwrap_or("")),
            ),
        ];
        for (count, reason) in left_out.into_iter().filter(|(count, _)| *count > 0) {
            say!("  left out: {} {reason}", counted(count, "record"));
        }
        self.print_cut();
    }

    fn print_cut(&self) {
        let (records, cut) = (self.kinds.values().sum::<usize>(), self.cut.values().sum::<usize>());
        let (limit, longest) = (self.limit, self.longest);
        let cause = match self.is_limit_given {
            true => format!("--seq-len {limit}"),
            false => format!("the model's context of {limit} tokens"),
        };
        if cut == 0 {
            if records > 0 {
                say!("  {cause} cuts no record: the longest has {longest}");
            }
            return;
        }
        say!(
            "  {cause} cuts {cut} of {}, and {} of the tokens; {} left out, with no answer before the cut",
            counted(records, "record"),
            percent(self.lost_tokens, self.record_tokens),
            self.unanswered
        );
        let mut longer = cut;
        let fits_most = self.cut.iter().find(|(_, count)| {
            longer -= *count;
            longer <= records / 20
        });
        let most = match fits_most.filter(|(length, _)| cut > records / 20 && **length < longest) {
            Some((length, _)) => format!(", and {length} would fit 95%"),
            None => String::new(),
        };
        say!("  --seq-len {longest} would fit them all{most}");
    }
}

/// Prints the first `count` examples, with what the loss scores in brackets.
pub fn preview(data: &Dataset, vocabulary: &Vocabulary, count: usize) -> Result<()> {
    for index in 0..count.min(data.len()) {
        let (good, bad) = (data.has(index, Kind::Good), data.has(index, Kind::Bad));
        let labels = [
            (Kind::Good, if bad { " (chosen)" } else { "" }),
            (Kind::Bad, if good { " (rejected)" } else { " (bad)" }),
            (Kind::Prompt, " (prompt)"),
        ];
        for (kind, label) in labels {
            for example in data.sequences(index, kind)? {
                let (tokens, scored) = (example.0.len(), example.scored());
                say!(
                    "\n--- example {}{label}: {tokens} tokens, of which {scored} ⟦are scored⟧",
                    index + 1
                );
                say!("{}", with_marks(example.0, vocabulary)?);
            }
        }
    }
    Ok(())
}

pub(super) fn with_marks(mut example: Vec<u32>, vocabulary: &Vocabulary) -> Result<String> {
    // Nothing predicts the first token.
    example[0] |= UNSCORED;
    let ids: Vec<_> = unmarked(&example).collect();
    let (whole, mut shown) = (vocabulary.decode(&ids)?, String::new());
    let (mut tokens, mut start) = (0, 0);
    for run in example.chunk_by(|one, next| (one ^ next) & UNSCORED == 0) {
        tokens += run.len();
        // A run decoded alone could lose its leading space.
        let end = whole.floor_char_boundary(vocabulary.decode(&ids[..tokens])?.len()).max(start);
        let (open, close) = if run[0] & UNSCORED == 0 { ("⟦", "⟧") } else { ("", "") };
        shown.extend([open, &whole[std::mem::replace(&mut start, end)..end], close]);
    }
    Ok(shown)
}
