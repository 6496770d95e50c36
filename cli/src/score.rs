//! Running a model on data under its weights as they are stored, with none of FP8's rounding.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use msamp::models::{Decoder, DecoderWeights, IGNORE_INDEX, PackedBatch};
use msamp::nn::{self, Linear, loss};

use super::data::Batch;

/// The tokens whose states go through the blocks together.
const GROUP_TOKENS: usize = 16 << 10;

pub enum Weights<'a> {
    InMemory(&'a Decoder),
    /// One block is in memory at a time.
    Streamed(Box<DecoderWeights>, &'a Device),
}

impl Weights<'_> {
    /// Gives `take` each batch with the head and its input, in full precision and with no graph.
    pub fn run<B: AsRef<Batch>>(
        &self,
        mut batches: impl Iterator<Item = Result<B>>,
        mut take: impl FnMut(B, &Linear, &Tensor) -> Result<()>,
    ) -> Result<()> {
        let mut run = || match self {
            Self::InMemory(model) => batches.try_for_each(|batch| {
                let batch = batch?;
                let PackedBatch { ids, lengths, .. } = &batch.as_ref().packed;
                let states = model.packed_hidden_states(ids, lengths)?;
                take(batch, model.head(), &states)
            }),
            Self::Streamed(weights, device) => in_groups(&mut batches, |group| {
                let packed = group.iter().map(|batch| &batch.as_ref().packed);
                let (head, states) = weights.hidden_states(packed, device)?;
                group
                    .into_iter()
                    .zip(states)
                    .try_for_each(|(batch, states)| take(batch, &head, &states))
            }),
        };
        nn::no_grad(|| nn::full_precision(&mut run))
    }
}

/// Gives `take` as many batches at a time as a streamed model should run.
pub fn in_groups<B: AsRef<Batch>>(
    batches: impl Iterator<Item = Result<B>>,
    mut take: impl FnMut(Vec<B>) -> Result<()>,
) -> Result<()> {
    let mut batches = batches.peekable();
    while batches.peek().is_some() {
        let (mut group, mut tokens) = (Vec::new(), 0);
        while let Some(batch) = batches.next_if(|_| tokens < GROUP_TOKENS).transpose()? {
            tokens += batch.as_ref().positions();
            group.push(batch);
        }
        take(group)?;
    }
    Ok(())
}

/// The cross-entropy of some tokens.
#[derive(Default)]
pub struct Score {
    pub sum: f64,
    pub tokens: usize,
}

impl Score {
    pub fn of(weights: &Weights, batches: impl Iterator<Item = Result<Batch>>) -> Result<Self> {
        let mut score = Self::default();
        weights.run(batches, |batch, head, states| {
            let mean = loss::linear_cross_entropy(
                head,
                states,
                &batch.packed.targets,
                Some(IGNORE_INDEX),
            )?;
            score.sum +=
                f64::from(mean.to_dtype(DType::F32)?.to_scalar::<f32>()?) * batch.scored as f64;
            score.tokens += batch.scored;
            Ok(())
        })?;
        Ok(score)
    }
}
