//! Reading all of a run's files into examples.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use rayon::prelude::*;

use super::encode::{Encoded, Encoder};
use super::report::Report;
use super::store::{Builder, Dataset};
use super::{UNSCORED, pieces};
use crate::input::{self, Contents, Record};
use crate::text::Text;

pub(super) const BUILT_IN: &str = include_str!("lighthouse.txt");

/// How much of a file's records the threads share at a time.
const GROUP_BYTES: usize = 1 << 20;
const GROUP_RECORDS: usize = 4096;

pub struct Loaded {
    pub examples: Dataset,
    pub report: Report,
}

impl Loaded {
    /// Prints what was found under `label`, and fails unless there are `needed` records or windows.
    pub fn reported(self, label: &str, needed: usize) -> Result<Self> {
        self.report.print(label);
        let (name, found, seq_len) =
            (&self.report.name, self.examples.records(), self.report.seq_len);
        ensure!(
            found >= needed,
            "{name} is too little data: it gives {found} example(s) at --seq-len {seq_len}, and {needed} are needed"
        );
        Ok(self)
    }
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
    /// With no paths, the built-in text.
    pub fn load(&self, paths: &[PathBuf]) -> Result<Loaded> {
        let mut loader = Loader {
            encoder: self,
            examples: Builder::new(self.vocab_size),
            report: Report::new(paths, self.flags.seq_len),
            window: Vec::new(),
            spinner: ProgressBar::new_spinner()
                .with_style(ProgressStyle::with_template("reading: {human_pos} tokens")?),
        };
        if paths.is_empty() {
            loader.text(Text::new(BUILT_IN.as_bytes()))?;
        }
        for path in paths {
            input::files(path)?.iter().try_for_each(|file| loader.file(file))?;
        }
        loader.spinner.finish_and_clear();
        loader.report.leftover_tokens = loader.window.len().saturating_sub(1);
        Ok(Loaded { examples: loader.examples.finish()?, report: loader.report })
    }

    /// Fails if a flag found nothing to act on in these data.
    pub fn require_flags_used(&self, all: &[&Report]) -> Result<()> {
        let is_used = |key: &&String| all.iter().any(|report| report.mapped.contains(*key));
        if let Some(key) = self.columns.given.iter().find(|key| !is_used(key)) {
            bail!(
                "--column names `{key}`, which no record has, or which their layout does not read"
            );
        }
        ensure!(
            self.flags.chat_template.is_none() || all.iter().any(|report| report.has_chats),
            "--chat-template is for chats, or prompts and completions, and the data have none"
        );
        Ok(())
    }
}

impl Loader<'_> {
    fn file(&mut self, path: &Path) -> Result<()> {
        let encoder = self.encoder;
        let is_header = |names: &[String]| {
            encoder.format.reads_all_layouts() && encoder.columns.is_header(names)
        };
        let contents = input::open(
            path,
            input::Wanted { is_header: &is_header, advice: "Map them with --column NAME=KEY" },
        )?;
        self.report.files += 1;
        let outcome = match contents {
            Contents::Text(text) => self.text(text),
            Contents::Records { format, records } => self.records(path, format, records),
        };
        outcome.map_err(|error| anyhow!("{}:{error:#}", path.display()))
    }

    /// All plain text makes one run of windows, with an end-of-text token between files.
    fn text(&mut self, file: Text) -> Result<()> {
        let (encoder, vocabulary) = (self.encoder, &self.encoder.vocabulary);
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
            if self.window.len() == self.encoder.limit() {
                self.examples.push(&self.window, false).map_err(|error| anyhow!(" {error:#}"))?;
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
                        self.report
                            .first_bad
                            .get_or_insert_with(|| format!("{}:{line}: {error:#}", path.display()));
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
        let mut is_kept = false;
        for example in &encoded.examples {
            self.spinner.inc(example.length as u64);
            if example.tokens.iter().skip(1).any(|token| token & UNSCORED == 0) {
                self.examples.push(&example.tokens, std::mem::replace(&mut is_kept, true))?;
            }
        }
        self.report.count(format, encoded, is_kept);
        Ok(())
    }
}
