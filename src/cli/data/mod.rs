//! From a user's file to batches of tokens.

mod chat;
mod encode;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::path::Path;

use crate::models::IGNORE_INDEX;
use anyhow::{Result, anyhow, bail, ensure};
use candle_core::{Device, Tensor};
pub use encode::Encoder;
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use crate::cli::{records, text};

const BUILT_IN: &str = include_str!("lighthouse.txt");

/// Marks a token that is context only: predicting it adds nothing to the loss.
const UNSCORED: u32 = 1 << 31;

#[derive(Default)]
pub struct Dataset {
    tokens: Vec<u32>,
    /// Each holds from 2 to `seq_len + 1` tokens, because the targets are the inputs shifted by one.
    examples: Vec<Range<usize>>,
    /// Records longer than `seq_len`.
    pub cut: usize,
    /// Records left out, because nothing that is scored came before the cut.
    pub dropped: usize,
}

pub struct Batch {
    pub ids: Tensor,
    pub targets: Tensor,
    /// The positions that have a target.
    pub scored: usize,
}

impl Dataset {
    /// With no path, the built-in text.
    pub fn load(path: Option<&Path>, encoder: &Encoder, seq_len: usize) -> Result<Self> {
        let Some(path) = path else { return Self::from_text(BUILT_IN, encoder, seq_len) };
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        if matches!(extension.as_str(), "csv" | "tsv" | "parquet" | "arrow" | "xlsx" | "gz" | "zip")
        {
            bail!(
                "{}: a .{extension} file cannot be read; use plain text, JSON Lines or a JSON array",
                path.display()
            );
        }
        let text = text::read(path)?;
        if records::is_json(&extension, &text) {
            Self::from_records(&text, encoder, seq_len)
                .map_err(|error| anyhow!("{}:{error:#}", path.display()))
        } else {
            Self::from_text(&text, encoder, seq_len)
        }
    }

    /// Consecutive windows. Blank lines at either end are an accident of saving, and are dropped.
    fn from_text(text: &str, encoder: &Encoder, seq_len: usize) -> Result<Self> {
        let blank = &text[..text.len() - text.trim_start().len()];
        let tokens =
            encoder.document(text[blank.rfind('\n').map_or(0, |end| end + 1)..].trim_end())?;
        let starts = (0..tokens.len().saturating_sub(seq_len)).step_by(seq_len);
        Ok(Self {
            examples: starts.map(|start| start..start + seq_len + 1).collect(),
            tokens,
            ..Self::default()
        })
    }

    fn from_records(text: &str, encoder: &Encoder, seq_len: usize) -> Result<Self> {
        let mut data = Self::default();
        for group in records::split(text)?.chunks(256) {
            let encoded: Vec<_> =
                group.par_iter().map(|record| encoder.record(record, seq_len + 1)).collect();
            for (record, encoded) in group.iter().zip(encoded) {
                let (tokens, was_cut) =
                    encoded.map_err(|error| anyhow!("{}: {error:#}", record.line))?;
                data.cut += usize::from(was_cut);
                if tokens.iter().skip(1).all(|token| token & UNSCORED != 0) {
                    data.dropped += 1;
                } else {
                    data.examples.push(data.tokens.len()..data.tokens.len() + tokens.len());
                    data.tokens.extend(tokens);
                }
            }
        }
        Ok(data)
    }

    pub fn len(&self) -> usize {
        self.examples.len()
    }

    pub fn token_count(&self) -> usize {
        self.examples.iter().map(|example| example.len() - 1).sum()
    }

    pub fn longest(&self) -> usize {
        self.examples.iter().map(|example| example.len() - 1).max().unwrap_or(0)
    }

    fn example(&self, index: usize) -> &[u32] {
        &self.tokens[self.examples[index].clone()]
    }

    /// Moves the last `count` examples to a set of their own.
    pub fn split_off(&mut self, count: usize) -> Self {
        let mut held_out = Self::default();
        for example in self.examples.split_off(self.len() - count) {
            held_out.examples.push(held_out.tokens.len()..held_out.tokens.len() + example.len());
            held_out.tokens.extend(&self.tokens[example]);
        }
        held_out
    }

    pub fn check_vocabulary(&self, vocab_size: usize) -> Result<()> {
        let largest = self.tokens.iter().map(|token| token & !UNSCORED).max().unwrap_or(0);
        ensure!(
            (largest as usize) < vocab_size,
            "the tokenizer gives id {largest}, but the model has {vocab_size} tokens"
        );
        Ok(())
    }

    /// Tells a resumed run whether it has the same data.
    pub fn fingerprint(&self) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        for index in 0..self.len() {
            hasher.update(bytemuck::cast_slice(self.example(index)));
            hasher.update(&[0xFF; 4]);
        }
        hasher.finalize()
    }

    /// The start of the first example: its prompt if it has one, or else its first words.
    pub fn sample_prompt(&self) -> Vec<u32> {
        let example = self.example(0);
        let prompt = example.iter().take_while(|&token| token & UNSCORED != 0).count();
        example
            .iter()
            .take(if prompt > 1 { prompt } else { 16 })
            .map(|token| token & !UNSCORED)
            .collect()
    }

    /// Short examples are padded on the right, where causal attention hides the padding.
    pub fn batch(&self, indexes: &[usize]) -> Result<Batch> {
        let width = indexes.iter().map(|&index| self.example(index).len() - 1).max().unwrap_or(0);
        let (mut ids, mut targets) =
            (vec![0; indexes.len() * width], vec![IGNORE_INDEX; indexes.len() * width]);
        for (row, &index) in indexes.iter().enumerate() {
            for (position, pair) in (row * width..).zip(self.example(index).windows(2)) {
                ids[position] = pair[0] & !UNSCORED;
                targets[position] =
                    if pair[1] & UNSCORED == 0 { pair[1].into() } else { IGNORE_INDEX };
            }
        }
        let (scored, shape) = (
            targets.iter().filter(|&&target| target != IGNORE_INDEX).count(),
            (indexes.len(), width),
        );
        Ok(Batch {
            ids: Tensor::from_vec(ids, shape, &Device::Cpu)?,
            targets: Tensor::from_vec(targets, shape, &Device::Cpu)?,
            scored,
        })
    }
}

/// The order of the examples: a fresh shuffle each epoch, and a function of the seed alone, so that
/// a resumed run can start anywhere.
pub struct Shuffle {
    seed: u64,
    epoch: Option<usize>,
    order: Vec<usize>,
}

impl Shuffle {
    pub fn new(len: usize, seed: u64) -> Self {
        Self { seed, epoch: None, order: vec![0; len] }
    }

    pub fn at(&mut self, position: usize) -> usize {
        let (epoch, within) = (position / self.order.len(), position % self.order.len());
        if self.epoch.replace(epoch) != Some(epoch) {
            let mut generator = ChaCha8Rng::seed_from_u64(self.seed);
            generator.set_stream(epoch as u64);
            self.order = (0..self.order.len()).collect();
            self.order.shuffle(&mut generator);
        }
        self.order[within]
    }
}
