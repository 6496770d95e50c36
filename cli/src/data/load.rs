//! Reading all of a run's files into examples.

use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use rayon::prelude::*;

use super::encode::{Encoded, Encoder};
use super::layout::Layout;
use super::preferences::is_contrast;
use super::report::Report;
use super::store::{Builder, Dataset};
use super::{Kind, Purpose, Selection, pieces};
use crate::chat::NO_TEMPLATE;
use crate::console::{counted, one_line};
use crate::input::{self, Contents, Record};
use crate::text::Text;

pub(super) const BUILT_IN: &str = include_str!("lighthouse.txt");

/// How much of a file's records the threads share at a time.
const GROUP_BYTES: usize = 1 << 20;
const GROUP_RECORDS: usize = 4096;

const ONLY_PAIRS: &str = "DPO needs `chosen` and `rejected` in all the data. To learn only the chosen answers, pass \
                          --column completion=chosen, or messages=chosen if that is a whole chat";

pub struct Loaded {
    pub examples: Dataset,
    pub report: Report,
}

struct Loader<'a> {
    encoder: &'a Encoder,
    examples: Builder,
    report: Report,
    /// The end of the plain text so far, which does not yet fill a window.
    window: Vec<u32>,
    spinner: ProgressBar,
}

impl Encoder {
    /// Reads the files, and prints under `label` what they are. It fails unless they give `needed` records or windows.
    pub fn load(&self, selection: &Selection, label: &str, needed: usize) -> Result<Loaded> {
        selection.print(label);
        let mut loader = Loader {
            encoder: self,
            examples: Builder::new(self.vocab_size),
            report: Report::new(self),
            window: Vec::new(),
            spinner: ProgressBar::new_spinner()
                .with_style(ProgressStyle::with_template("reading: {human_pos} tokens")?),
        };
        if selection.paths().next().is_none() {
            loader.text(Text::new(BUILT_IN.as_bytes()))?;
        }
        selection.paths().try_for_each(|file| loader.file(file))?;
        loader.spinner.finish_and_clear();
        loader.report.leftover_tokens = loader.window.len().saturating_sub(1);
        loader.report.print();
        let is_grouped = loader.report.has_pairs() || self.columns.purpose != Purpose::Answers;
        let examples = loader.examples.finish(is_grouped)?;
        ensure!(
            examples.records() >= needed,
            "{} is too little data: it gives {}, and the least is {needed}{}",
            selection.name(),
            counted(examples.records(), "example"),
            if loader.report.text_tokens > 0 { ". A shorter --seq-len gives more" } else { "" }
        );
        Ok(Loaded { examples, report: loader.report })
    }

    pub(super) fn open(&self, path: &Path) -> Result<Contents> {
        let wanted = input::Wanted {
            is_header: &|names| self.format.reads_all_layouts() && self.columns.is_header(names),
            is_column: &|key| self.columns.is_known(key),
            is_strict: self.format.reads_strictly(),
            advice: "Map them with --column NAME=KEY",
        };
        input::open(path, wanted)
    }

    /// Fails if a flag found nothing to act on in these data.
    pub fn require_flags_used(&self, all: &[&Report], has_hub: bool) -> Result<()> {
        let is_used = |key: &&String| all.iter().any(|report| report.mapped.contains(*key));
        if let Some(key) = self.columns.given.iter().find(|key| !is_used(key)) {
            bail!(
                "--column names `{key}`, which no record has, or which their layout does not read"
            );
        }
        ensure!(
            self.flags.chat_template.as_ref().is_none_or(|choice| choice == NO_TEMPLATE)
                || all.iter().any(|report| report.has_chats),
            "--chat-template is for chats, or prompts and completions, and the data have none"
        );
        let of_hub = [
            ("subset", &self.flags.subset),
            ("split", &self.flags.split),
            ("data-revision", &self.flags.data_revision),
        ];
        if let Some((flag, _)) = of_hub.iter().find(|(_, value)| value.is_some() && !has_hub) {
            bail!("--{flag} is for a data set on the Hub, and the data are files");
        }
        Ok(())
    }
}

impl Loader<'_> {
    fn file(&mut self, path: &Path) -> Result<()> {
        let outcome = match self.encoder.open(path)? {
            Contents::Text(text) => self.text(text),
            Contents::Records { format, records } => self.records(path, format, records),
        };
        outcome.map_err(|error| anyhow!("{}:{error:#}", path.display()))
    }

    /// All plain text makes one run of windows, with an end-of-text token between files.
    fn text(&mut self, file: Text) -> Result<()> {
        let (encoder, vocabulary) = (self.encoder, &self.encoder.vocabulary);
        let purpose = encoder.columns.purpose;
        ensure!(
            matches!(purpose, Purpose::Answers | Purpose::Teaching),
            "1: this is plain text, and the run needs records with {}",
            if purpose == Purpose::Labels {
                "a `prompt`, a `completion` and a `label`"
            } else {
                "a `prompt`"
            }
        );
        ensure!(!self.report.has_pairs(), "1: this is plain text, and {ONLY_PAIRS}");
        let mut is_open = false;
        pieces::document(vocabulary, file, |ids| {
            if !std::mem::replace(&mut is_open, true) {
                let lacks_end = |end: &u32| {
                    !self.window.is_empty()
                        && !self.window.iter().rev().take(2).any(|own| own == end)
                };
                self.extend(vocabulary.end_of_text.filter(lacks_end).as_slice())?;
                self.extend(vocabulary.opening_for(
                    ids.iter().copied().filter(|_| !encoder.format.repeats_special_tokens()),
                ))?;
            }
            self.extend(&ids)
        })?;
        if is_open { self.extend(&vocabulary.closing) } else { Ok(()) }
    }

    fn extend(&mut self, ids: &[u32]) -> Result<()> {
        self.spinner.inc(ids.len() as u64);
        self.report.text_tokens += ids.len();
        for &id in ids {
            self.window.push(id);
            if self.window.len() > self.encoder.window() {
                self.examples
                    .push(&self.window, Kind::Good, false)
                    .map_err(|error| anyhow!(" {error:#}"))?;
                self.window = vec![id];
            }
        }
        Ok(())
    }

    fn records(
        &mut self,
        path: &Path,
        format: &'static str,
        mut records: impl Iterator<Item = Result<Record>>,
    ) -> Result<()> {
        loop {
            let (mut group, mut bytes, mut failure) = (Vec::new(), 0, None);
            while bytes < GROUP_BYTES && group.len() < GROUP_RECORDS && failure.is_none() {
                match records.next() {
                    Some(Ok(record)) => {
                        bytes += record.bytes;
                        group.push(record);
                    }
                    Some(Err(error)) => failure = Some(error),
                    None if group.is_empty() => return Ok(()),
                    None => break,
                }
            }
            let encoded: Vec<_> = group.par_iter().map(|own| self.encoder.record(own)).collect();
            for (Record { line, .. }, encoded) in group.iter().zip(encoded) {
                match encoded {
                    Ok(encoded) => {
                        self.add(format, encoded).map_err(|error| anyhow!("{line}: {error:#}"))?
                    }
                    Err(error) if self.encoder.flags.skip_bad_records => {
                        self.report.bad += 1;
                        self.report.first_bad.get_or_insert_with(|| {
                            one_line(&format!("{}:{line}: {error:#}", path.display()))
                        });
                    }
                    Err(error) => bail!(
                        "{line}: {error:#}\n(--skip-bad-records counts such records and goes on)"
                    ),
                }
            }
            failure.map_or(Ok(()), Err)?;
        }
    }

    fn add(&mut self, format: &'static str, encoded: Encoded) -> Result<()> {
        let is_pair = encoded.layout == Some(Layout::Preference);
        if self.encoder.columns.purpose == Purpose::Answers && !encoded.examples.is_empty() {
            let is_first = self.report.is_text() && self.report.text_tokens == 0;
            let [now, before] = if is_pair { ["a", "not"] } else { ["no", "pairs"] };
            ensure!(
                is_first || is_pair == self.report.has_pairs(),
                "this record is {now} pair, and the data before it are {before}: {ONLY_PAIRS}"
            );
        }
        self.spinner.inc(encoded.examples.iter().map(|example| example.length as u64).sum());
        let usable = Vec::from_iter(encoded.examples.iter().filter(|example| example.is_usable()));
        let is_kept = if is_pair { is_contrast(&usable) } else { !usable.is_empty() };
        if is_kept {
            for (index, example) in usable.into_iter().enumerate() {
                self.examples.push(&example.tokens, example.kind, index > 0)?;
            }
            encoded.details.iter().try_for_each(|details| self.examples.push_details(details))?;
        }
        self.report.count(format, encoded, is_kept);
        Ok(())
    }
}
