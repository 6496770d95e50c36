//! Tokenized examples. Past a few million tokens they wait in a temporary file, and not in memory.

use std::collections::BTreeSet;
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use tempfile::SpooledTempFile;

use super::{Batch, Details, Sequence, UNSCORED};
use crate::lock;

const IN_MEMORY: usize = 16 << 20;
const CANNOT_SPOOL: &str =
    "cannot keep the tokens in a temporary file: set TMPDIR to a disk with room";
const MOST_HELD_OUT: usize = 32;

/// What an example is to its record.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// An answer to learn or to prefer, or a text.
    Good,
    /// An answer that is rejected, or labelled as bad.
    Bad,
    /// A prompt with no answer.
    Prompt,
    /// No tokens, but the [`Details`] of a prompt.
    Details,
}

/// An example's place in the file, in eight bytes. From the top: its start, its length, its kind, and whether
/// it comes from the same record as the one before.
#[derive(Clone, Copy)]
struct Span(u64);

impl Span {
    /// An example has at most 2^24 positions.
    const LENGTH_BITS: u32 = 25;

    fn new(start: u64, length: usize, kind: Kind, continues: bool) -> Self {
        Self(
            ((start << Self::LENGTH_BITS | length as u64) << 2 | kind as u64) << 1
                | u64::from(continues),
        )
    }

    fn start(self) -> u64 {
        self.0 >> (Self::LENGTH_BITS + 3)
    }

    fn length(self) -> usize {
        (self.0 >> 3) as usize & ((1 << Self::LENGTH_BITS) - 1)
    }

    fn kind(self) -> Kind {
        [Kind::Good, Kind::Bad, Kind::Prompt, Kind::Details][(self.0 >> 1) as usize & 3]
    }

    /// What it takes in a batch. An answer's last token is only a target.
    fn positions(self) -> usize {
        match self.kind() {
            Kind::Good | Kind::Bad => self.length() - 1,
            Kind::Prompt => self.length(),
            Kind::Details => 0,
        }
    }

    fn opens_record(self) -> bool {
        self.0 & 1 == 0
    }
}

pub struct Builder {
    file: BufWriter<SpooledTempFile>,
    spans: Vec<Span>,
    tokens: u64,
    vocab_size: usize,
}

impl Builder {
    pub fn new(vocab_size: usize) -> Self {
        let file = BufWriter::new(SpooledTempFile::new(IN_MEMORY));
        Self { file, spans: Vec::new(), tokens: 0, vocab_size }
    }

    /// `continues` says that the example before it came from the same record.
    pub fn push(&mut self, example: &[u32], kind: Kind, continues: bool) -> Result<()> {
        let (largest, vocab_size) = (unmarked(example).max().unwrap_or(0), self.vocab_size);
        ensure!(
            (largest as usize) < vocab_size,
            "the tokenizer gives id {largest}, but the model has {vocab_size} tokens"
        );
        self.write(example, kind, continues)
    }

    /// Adds them to the record of the example before.
    pub fn push_details(&mut self, details: &Details) -> Result<()> {
        let mut json = serde_json::to_vec(details)?;
        json.resize(json.len().next_multiple_of(4), b' ');
        ensure!(json.len() / 4 < 1 << Span::LENGTH_BITS, "the record is too large as JSON");
        self.write(&bytemuck::pod_collect_to_vec(&json), Kind::Details, true)
    }

    fn write(&mut self, example: &[u32], kind: Kind, continues: bool) -> Result<()> {
        ensure!(self.spans.len() < u32::MAX as usize, "there are more than 2^32 examples");
        self.file.write_all(bytemuck::cast_slice(example)).context(CANNOT_SPOOL)?;
        self.spans.push(Span::new(self.tokens, example.len(), kind, continues));
        self.tokens += example.len() as u64;
        Ok(())
    }

    /// With `is_grouped`, the examples of a record stay together.
    pub fn finish(self, is_grouped: bool) -> Result<Dataset> {
        let file =
            self.file.into_inner().map_err(|error| error.into_error()).context(CANNOT_SPOOL)?;
        Ok(Dataset::new(Arc::new(file.into()), self.spans, is_grouped))
    }
}

pub fn unmarked(tokens: &[u32]) -> impl Iterator<Item = u32> {
    tokens.iter().map(|token| token & !UNSCORED)
}

/// What an index names, and a batch counts, is an item: one example, or all those of a record if they are grouped.
pub struct Dataset {
    file: Arc<Mutex<SpooledTempFile>>,
    spans: Vec<Span>,
    /// The first span of each group.
    groups: Option<Vec<u32>>,
}

/// The tokens before an answer, and those of the answer.
pub struct Question {
    pub prompt: Vec<u32>,
    pub expected: Vec<u32>,
}

impl Dataset {
    fn new(file: Arc<Mutex<SpooledTempFile>>, spans: Vec<Span>, is_grouped: bool) -> Self {
        let firsts = (0..spans.len() as u32).filter(|&at| spans[at as usize].opens_record());
        Self { groups: is_grouped.then(|| firsts.collect()), file, spans }
    }

    pub fn len(&self) -> usize {
        self.groups.as_ref().map_or(self.spans.len(), Vec::len)
    }

    fn members(&self, index: usize) -> Range<usize> {
        let Some(groups) = &self.groups else { return index..index + 1 };
        groups[index] as usize
            ..groups.get(index + 1).map_or(self.spans.len(), |&next| next as usize)
    }

    fn spans_of(&self, index: usize) -> impl Iterator<Item = Span> + Clone {
        self.spans[self.members(index)].iter().copied()
    }

    /// Whether an item has an example of `kind`.
    pub fn has(&self, index: usize, kind: Kind) -> bool {
        self.spans_of(index).any(|span| span.kind() == kind)
    }

    /// The good answers, each an item of its own.
    pub fn good_answers(mut self) -> Self {
        self.spans.retain(|span| span.kind() == Kind::Good);
        Self::new(self.file, self.spans, false)
    }

    pub fn records(&self) -> usize {
        self.spans.iter().filter(|span| span.opens_record()).count()
    }

    /// The positions that an item takes in a batch.
    pub fn positions(&self, index: usize) -> usize {
        self.spans_of(index).map(Span::positions).sum()
    }

    pub fn token_count(&self) -> usize {
        (0..self.len()).map(|index| self.positions(index)).sum()
    }

    /// The positions of the longest example.
    pub fn longest(&self) -> usize {
        self.spans.iter().map(|span| span.positions()).max().unwrap_or(0)
    }

    /// The first one of an item.
    pub(super) fn example(&self, index: usize) -> Result<Vec<u32>> {
        self.read(self.spans[self.members(index).start])
    }

    /// The examples of an item that are of `kind`.
    pub fn sequences(&self, index: usize, kind: Kind) -> Result<Vec<Sequence>> {
        let spans = self.spans_of(index).filter(|span| span.kind() == kind);
        spans.map(|span| self.read(span).map(Sequence)).collect()
    }

    /// The ids of an item that is a prompt.
    pub fn prompt(&self, index: usize) -> Result<Vec<u32>> {
        Ok(unmarked(&self.example(index)?).collect())
    }

    pub fn details(&self, index: usize) -> Result<Details> {
        let Some(span) = self.spans_of(index).find(|span| span.kind() == Kind::Details) else {
            return Ok(Details::default());
        };
        Ok(serde_json::from_slice(bytemuck::cast_slice(&self.read(span)?))?)
    }

    fn read(&self, span: Span) -> Result<Vec<u32>> {
        let mut file = lock(&self.file);
        let mut tokens = vec![0; span.length()];
        file.seek(SeekFrom::Start(4 * span.start()))?;
        file.read_exact(bytemuck::cast_slice_mut(&mut tokens))?;
        Ok(tokens)
    }

    /// Moves the last tenth of the items, or `most` of them, to a set of their own.
    pub fn split_tail(&mut self, most: usize) -> Self {
        let count = self.len().div_ceil(10).min(most);
        let tail = self.spans.split_off(self.members(self.len() - count).start);
        self.parted_from(tail)
    }

    /// The set of `spans`, which have been taken out of this one.
    fn parted_from(&mut self, spans: Vec<Span>) -> Self {
        let is_grouped = self.groups.is_some();
        *self = Self::new(self.file.clone(), std::mem::take(&mut self.spans), is_grouped);
        Self::new(self.file.clone(), spans, is_grouped)
    }

    /// Holds out the end of a text, whose windows overlap in subject, or else a fixed draw of records.
    pub fn split(&mut self, is_text: bool) -> Self {
        if is_text {
            return self.split_tail(MOST_HELD_OUT);
        }
        let (records, mut generator) = (self.records(), ChaCha8Rng::seed_from_u64(0));
        let count = records.div_ceil(10).min(MOST_HELD_OUT);
        let drawn: BTreeSet<_> =
            rand::seq::index::sample(&mut generator, records, count).into_iter().collect();
        let mut opened = 0;
        let is_drawn = |span: &mut Span| {
            opened += usize::from(span.opens_record());
            drawn.contains(&(opened - 1))
        };
        let spans = self.spans.extract_if(.., is_drawn).collect();
        self.parted_from(spans)
    }

    /// Tells a resumed run whether it has the same data.
    pub fn fingerprint(&self) -> Result<u32> {
        let mut hasher = crc32fast::Hasher::new();
        for &span in &self.spans {
            hasher.update(bytemuck::cast_slice(&self.read(span)?));
            hasher.update(&[0xFF - span.kind() as u8; 4]);
        }
        Ok(hasher.finalize())
    }

    /// One for each answer of an example. A text has none: only the `opening` tokens come before it.
    pub fn questions(&self, index: usize, opening: usize) -> Result<Vec<Question>> {
        let (example, mut questions, mut start) = (self.example(index)?, Vec::new(), 0);
        for run in example.chunk_by(|one, next| (one ^ next) & UNSCORED == 0) {
            if run[0] & UNSCORED == 0 && start > opening {
                questions.push(Question {
                    prompt: unmarked(&example[..start]).collect(),
                    expected: run.to_vec(),
                });
            }
            start += run.len();
        }
        Ok(questions)
    }

    /// The first `count` tokens of an example, or half of them, with the rest as their answer.
    pub fn continuation(&self, index: usize, count: usize) -> Result<Question> {
        let mut prompt = Vec::from_iter(unmarked(&self.example(index)?));
        Ok(Question { expected: prompt.split_off(count.min(prompt.len() / 2)), prompt })
    }

    /// Those of `ids` that occur in the [spread](Self::spread).
    pub fn tokens_among(&self, ids: &[u32]) -> Result<Vec<u32>> {
        let mut found = BTreeSet::new();
        for index in self.spread() {
            found.extend(unmarked(&self.example(index)?).filter(|id| ids.contains(id)));
        }
        Ok(Vec::from_iter(found))
    }

    /// The indexes of at most a thousand items, evenly spread.
    pub fn spread(&self) -> impl ExactSizeIterator<Item = usize> + Clone + use<> {
        (0..self.len()).step_by(self.len().div_ceil(1000).max(1))
    }

    /// How many positions of the items' good answers have a target.
    pub fn scored(&self, indexes: impl IntoIterator<Item = usize>) -> Result<usize> {
        let of_one = |index| {
            Ok(self.sequences(index, Kind::Good)?.iter().map(Sequence::scored).sum::<usize>())
        };
        indexes.into_iter().map(of_one).sum()
    }

    /// The good answers of some items.
    pub fn batch(&self, indexes: &[usize]) -> Result<Batch> {
        let all = indexes.iter().map(|&index| self.sequences(index, Kind::Good));
        Batch::of(all.collect::<Result<Vec<_>>>()?.iter().flatten())
    }

    /// The indexes of all the items in order, `size` at a time.
    pub fn chunks(&self, size: usize) -> impl Iterator<Item = Vec<usize>> + use<> {
        let len = self.len();
        (0..len).step_by(size).map(move |first| Vec::from_iter(first..len.min(first + size)))
    }
}
