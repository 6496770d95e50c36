//! The loss of data under weights as they are stored, with none of FP8's rounding.

use anyhow::Result;
use candle_core::Device;
use msamp::models::DecoderWeights;

use super::data::Batch;

/// The tokens whose states go through the blocks together.
const GROUP_TOKENS: usize = 16 << 10;

#[derive(Default)]
pub struct Score {
    pub sum: f64,
    pub tokens: usize,
}

impl Score {
    pub fn add(&mut self, mean_loss: f64, batch: &Batch) {
        self.sum += mean_loss * batch.scored as f64;
        self.tokens += batch.scored;
    }

    /// It has one block in memory at a time.
    pub fn of(
        weights: &DecoderWeights,
        device: &Device,
        batches: impl Iterator<Item = Result<Batch>>,
    ) -> Result<Self> {
        let (mut batches, mut score) = (batches.peekable(), Self::default());
        while batches.peek().is_some() {
            let (mut group, mut tokens) = (Vec::new(), 0);
            while let Some(batch) = batches.next_if(|_| tokens < GROUP_TOKENS).transpose()? {
                tokens += batch.packed.ids.elem_count();
                group.push(batch);
            }
            let losses = weights.losses(group.iter().map(|batch| &batch.packed), device)?;
            losses.into_iter().zip(&group).for_each(|(loss, batch)| score.add(loss, batch));
        }
        Ok(score)
    }
}
