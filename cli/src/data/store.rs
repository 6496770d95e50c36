//! Tokenized examples. Past a few million tokens they wait in a temporary file, and not in memory.

use std::collections::BTreeSet;
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use tempfile::SpooledTempFile;

use super::UNSCORED;
use crate::lock;
use msamp::models::IGNORE_INDEX;
use msamp::models::PackedBatch;

const IN_MEMORY: usize = 16 << 20;
const CANNOT_SPOOL: &str =
    "cannot keep the tokens in a temporary file: set TMPDIR to a disk with room";
const MOST_HELD_OUT: usize = 32;

/// An example's place in the file, in eight bytes. From the top: its start, its length, and whether
/// it comes from the same record as the one before.
#[derive(Clone, Copy)]
struct Span(u64);

impl Span {
    /// An example has at most 2^24 positions.
    const LENGTH_BITS: u32 = 25;

    fn new(start: u64, length: usize, continues: bool) -> Self {
        Self((start << Self::LENGTH_BITS | length as u64) << 1 | u64::from(continues))
    }

    fn start(self) -> u64 {
        self.0 >> (Self::LENGTH_BITS + 1)
    }

    fn length(self) -> usize {
        (self.0 >> 1) as usize & ((1 << Self::LENGTH_BITS) - 1)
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
    pub fn push(&mut self, example: &[u32], continues: bool) -> Result<()> {
        let (largest, vocab_size) = (unmarked(example).max().unwrap_or(0), self.vocab_size);
        ensure!(
            (largest as usize) < vocab_size,
            "the tokenizer gives id {largest}, but the model has {vocab_size} tokens"
        );
        ensure!(self.spans.len() < u32::MAX as usize, "there are more than 2^32 examples");
        self.file.write_all(bytemuck::cast_slice(example)).context(CANNOT_SPOOL)?;
        self.spans.push(Span::new(self.tokens, example.len(), continues));
        self.tokens += example.len() as u64;
        Ok(())
    }

    pub fn finish(self) -> Result<Dataset> {
        let file =
            self.file.into_inner().map_err(|error| error.into_error()).context(CANNOT_SPOOL)?;
        Ok(Dataset { file: Arc::new(file.into()), spans: self.spans })
    }
}

pub fn unmarked(tokens: &[u32]) -> impl Iterator<Item = u32> {
    tokens.iter().map(|token| token & !UNSCORED)
}

/// Each example holds one more token than it has positions, because the targets are the inputs shifted by one.
pub struct Dataset {
    file: Arc<Mutex<SpooledTempFile>>,
    spans: Vec<Span>,
}

pub struct Batch {
    pub packed: PackedBatch,
    /// The positions that have a target.
    pub scored: usize,
}

/// The tokens before an answer, and those of the answer.
pub struct Question {
    pub prompt: Vec<u32>,
    pub expected: Vec<u32>,
}

impl Dataset {
    pub fn len(&self) -> usize {
        self.spans.len()
    }

    pub fn records(&self) -> usize {
        self.spans.iter().filter(|span| span.opens_record()).count()
    }

    /// The positions that an example takes in a batch.
    pub fn positions(&self, index: usize) -> usize {
        self.spans[index].length() - 1
    }

    pub fn token_count(&self) -> usize {
        (0..self.len()).map(|index| self.positions(index)).sum()
    }

    pub fn longest(&self) -> usize {
        (0..self.len()).map(|index| self.positions(index)).max().unwrap_or(0)
    }

    pub(super) fn example(&self, index: usize) -> Result<Vec<u32>> {
        let (span, mut file) = (self.spans[index], lock(&self.file));
        let mut tokens = vec![0; span.length()];
        file.seek(SeekFrom::Start(4 * span.start()))?;
        file.read_exact(bytemuck::cast_slice_mut(&mut tokens))?;
        Ok(tokens)
    }

    /// Moves the last tenth of the examples, or `most` of them, to a set of their own.
    pub fn split_tail(&mut self, most: usize) -> Self {
        let count = self.len().div_ceil(10).min(most);
        Self { file: self.file.clone(), spans: self.spans.split_off(self.len() - count) }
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
        Self { file: self.file.clone(), spans: self.spans.extract_if(.., is_drawn).collect() }
    }

    /// Tells a resumed run whether it has the same data.
    pub fn fingerprint(&self) -> Result<u32> {
        let mut hasher = crc32fast::Hasher::new();
        for index in 0..self.len() {
            hasher.update(bytemuck::cast_slice(&self.example(index)?));
            hasher.update(&[0xFF; 4]);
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

    /// The indexes of at most a thousand examples, evenly spread.
    pub fn spread(&self) -> impl ExactSizeIterator<Item = usize> + Clone + use<> {
        (0..self.len()).step_by(self.len().div_ceil(1000).max(1))
    }

    /// How many positions of the examples have a target.
    pub fn scored(&self, indexes: impl IntoIterator<Item = usize>) -> Result<usize> {
        let of_one = |index| {
            Ok(self.example(index)?.iter().skip(1).filter(|&token| token & UNSCORED == 0).count())
        };
        indexes.into_iter().map(of_one).sum()
    }

    /// The examples side by side in one row, with no padding.
    pub fn batch(&self, indexes: &[usize]) -> Result<Batch> {
        let (mut ids, mut targets) = (Vec::new(), Vec::new());
        for &index in indexes {
            for pair in self.example(index)?.windows(2) {
                ids.push(pair[0] & !UNSCORED);
                targets.push(if pair[1] & UNSCORED == 0 { pair[1].into() } else { IGNORE_INDEX });
            }
        }
        let (scored, shape) =
            (targets.iter().filter(|&&own| own != IGNORE_INDEX).count(), (1, ids.len()));
        let packed = PackedBatch {
            ids: Tensor::from_vec(ids, shape, &Device::Cpu)?,
            targets: Tensor::from_vec(targets, shape, &Device::Cpu)?,
            lengths: indexes.iter().map(|&index| self.positions(index)).collect(),
        };
        Ok(Batch { packed, scored })
    }

    /// All the examples in order, `size` at a time.
    pub fn batches(&self, size: usize) -> impl Iterator<Item = Result<Batch>> {
        let batch =
            move |first: usize| self.batch(&Vec::from_iter(first..self.len().min(first + size)));
        (0..self.len()).step_by(size).map(batch)
    }
}
