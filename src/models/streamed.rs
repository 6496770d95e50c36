//! A model's loss with one of its blocks in memory at a time.

use candle_core::{DType, Device, Tensor};

use super::block::Block;
use super::tokens::Tokens;
use super::{Decoder, DecoderConfig, DecoderWeights};
use crate::backend::device::OWN_MAPPING;
use crate::{Result, nn};

/// Sequences that lie side by side: the arguments of [`Decoder::packed_loss`].
#[derive(Clone, Debug)]
pub struct PackedBatch {
    /// Integers of shape `[batch, tokens]`.
    pub ids: Tensor,
    /// The token that follows each position, or [`IGNORE_INDEX`](super::IGNORE_INDEX).
    pub targets: Tensor,
    /// They divide all the ids into sequences.
    pub lengths: Vec<usize>,
}

impl DecoderWeights {
    /// The mean loss of each batch, computed in f32 on `device`.
    ///
    /// Each block is read once, run on all the batches, and dropped. So this needs the memory of
    /// [`DecoderConfig::streaming_bytes`], and that of the batches' hidden states.
    pub fn losses<'a>(
        &self,
        batches: impl IntoIterator<Item = &'a PackedBatch>,
        device: &Device,
    ) -> Result<Vec<f64>> {
        let merged = self.merged();
        let (config, vb) = (merged.config.clone(), merged.into_builder(DType::F32, device));
        nn::no_grad(|| {
            let (ends, mut states) = (Decoder::without_blocks(&config, &vb)?, Vec::new());
            for batch in batches {
                let tokens =
                    ends.tokens_to_score(&batch.ids, &batch.targets, Some(&batch.lengths))?;
                states.push((ends.embedded(&tokens)?, tokens, &batch.targets));
            }
            for index in 0..config.num_hidden_layers() {
                let block = Block::new(&config, index, &vb)?;
                for (hidden, tokens, _) in &mut states {
                    *hidden = block.forward(hidden, &ends.positions(&block, tokens)?)?;
                }
            }
            let loss = |(hidden, _, targets): &(Tensor, Tokens, &Tensor)| {
                Ok(ends.head_loss(hidden, targets)?.to_scalar::<f32>()?.into())
            };
            states.iter().map(loss).collect()
        })
    }
}

impl DecoderConfig {
    /// An estimate of what [`DecoderWeights::losses`] adds to the memory of a training run, from files in 16 bits.
    /// Its small buffers fit in the heap that the steps have left, and do not count.
    pub fn streaming_bytes(&self) -> u64 {
        let in_f32 = self.projections().map(|shape| 4 * shape.inputs * shape.outputs);
        let largest = in_f32.into_iter().max().unwrap_or(0);
        let table = 2 * self.vocab_size() * self.hidden_size();
        let tables = [table, if self.tie_word_embeddings() { 0 } else { table }];
        // A block, and the two terms of its largest sum of a weight and an adapter.
        let buffers = in_f32.into_iter().chain([largest; 2]).chain(tables);
        buffers.filter(|&bytes| bytes >= OWN_MAPPING).sum::<usize>() as u64
    }
}
