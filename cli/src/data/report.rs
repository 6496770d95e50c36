//! What the data turned out to be, and what of them the model will not see.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::Result;

use super::UNSCORED;
use super::encode::Encoded;
use super::layout::Layout;
use super::store::{Dataset, unmarked};
use crate::console::{counted, percent, say};
use crate::vocabulary::Vocabulary;

const MOST_KEYS: usize = 24;

#[derive(Default)]
pub struct Report {
    pub name: String,
    pub has_chats: bool,
    pub(super) seq_len: usize,
    pub(super) files: usize,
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
    pub(super) fn new(paths: &[PathBuf], seq_len: usize) -> Self {
        let name = match paths {
            [] => "the built-in text".to_owned(),
            [only] => only.display().to_string(),
            [first, rest @ ..] => format!("{} and {} more", first.display(), rest.len()),
        };
        Self { name, seq_len, ..Self::default() }
    }

    pub(super) fn count(&mut self, format: &'static str, record: Encoded, is_kept: bool) {
        self.mapped.extend(record.mapped);
        let needed =
            record.examples.iter().map(|own| own.length.saturating_sub(1)).max().unwrap_or(0);
        let is_cut = needed > self.seq_len;
        let Some(layout) = record.layout.filter(|_| is_kept || is_cut) else {
            *if record.is_rejected { &mut self.rejected } else { &mut self.empty } += 1;
            return;
        };
        *self.kinds.entry((format, layout, record.is_chat)).or_default() += 1;
        self.has_chats |= record.is_chat;
        for key in record.ignored {
            if self.ignored.len() < MOST_KEYS {
                self.ignored.insert(key.chars().take(60).collect());
            }
        }
        for example in &record.examples {
            self.record_tokens += example.length;
            self.lost_tokens += example.length - if is_kept { example.tokens.len() } else { 0 };
        }
        if is_cut {
            *self.cut.entry(needed).or_default() += 1;
            self.unanswered += usize::from(!is_kept);
        }
    }

    pub fn is_text(&self) -> bool {
        self.kinds.is_empty()
    }

    /// `label` says whose data they are.
    pub fn print(&self, label: &str) {
        let files = if self.files > 1 { format!(" ({} files)", self.files) } else { String::new() };
        say!("{label}: {}{files}", self.name);
        if self.text_tokens > 0 {
            let (tokens, seq_len, leftover) =
                (self.text_tokens, self.seq_len, self.leftover_tokens);
            say!(
                "  layout: plain text, {tokens} tokens in windows of {seq_len}; the last {leftover} fill none"
            );
        }
        for ((format, layout, is_chat), &count) in &self.kinds {
            let way = if *is_chat { "through the chat template" } else { "with no chat template" };
            say!(
                "  layout: {} of {format}, as {}, {way}",
                counted(count, "record"),
                layout.description()
            );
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
            (self.rejected, "whose `label` is false; `--column label=` keeps them".to_owned()),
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
        let Some(&longest) = self.cut.keys().next_back() else {
            if records > 0 {
                say!("  --seq-len {} cuts no record", self.seq_len);
            }
            return;
        };
        say!(
            "  --seq-len {} cuts {cut} of {}, and {} of the tokens; {} left out, with no answer before the cut",
            self.seq_len,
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
        let example = data.example(index)?;
        let scored = example.iter().skip(1).filter(|&token| token & UNSCORED == 0).count();
        say!(
            "\n--- example {}: {} tokens, of which {scored} ⟦are scored⟧",
            index + 1,
            example.len()
        );
        say!("{}", with_marks(example, vocabulary)?);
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
