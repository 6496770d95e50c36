//! A model's hidden states and its loss, with one of its blocks in memory at a time.

use candle_core::{DType, Device, Tensor};

use super::block::Block;
use super::{Decoder, DecoderConfig, DecoderWeights, IGNORE_INDEX};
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
    /// The mean loss of each batch, from [`Self::hidden_states`].
    pub fn losses<'a>(
        &self,
        batches: impl IntoIterator<Item = &'a PackedBatch>,
        device: &Device,
    ) -> Result<Vec<f64>> {
        let batches = Vec::from_iter(batches);
        let (head, states) = self.hidden_states(batches.iter().copied(), device)?;
        let loss = |(states, batch): (&Tensor, &PackedBatch)| {
            let loss =
                nn::loss::linear_cross_entropy(&head, states, &batch.targets, Some(IGNORE_INDEX))?;
            Ok(loss.to_scalar::<f32>()?.into())
        };
        states.iter().zip(batches).map(loss).collect()
    }

    /// The head, and [what it reads](Decoder::hidden_states) for each batch, computed in f32 on `device`.
    ///
    /// Each block is read once, run on all the batches, and dropped. So this needs the memory of
    /// [`DecoderConfig::streaming_bytes`], and that of the results.
    pub fn hidden_states<'a>(
        &self,
        batches: impl IntoIterator<Item = &'a PackedBatch>,
        device: &Device,
    ) -> Result<(nn::Linear, Vec<Tensor>)> {
        let merged = self.merged();
        let (config, vb) = (merged.config.clone(), merged.into_builder(DType::F32, device));
        nn::no_grad(|| {
            let (ends, mut states) = (Decoder::without_blocks(&config, &vb)?, Vec::new());
            for batch in batches {
                let tokens =
                    ends.tokens_to_score(&batch.ids, &batch.targets, Some(&batch.lengths))?;
                states.push((ends.embedded(&tokens)?, tokens));
            }
            for index in 0..config.num_hidden_layers() {
                let block = Block::new(&config, index, &vb)?;
                for (hidden, tokens) in &mut states {
                    *hidden = block.forward(hidden, &ends.positions(&block, tokens)?)?;
                }
            }
            let states = states.into_iter().map(|(hidden, tokens)| ends.normed(&hidden, &tokens));
            Ok((ends.head.clone(), states.collect::<Result<_>>()?))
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
