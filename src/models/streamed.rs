//! A model's loss with one of its blocks in memory at a time.

use candle_core::{DType, Tensor};

use super::block::Block;
use super::tokens::Tokens;
use super::{Decoder, DecoderConfig, Lora};
use crate::Result;
use crate::nn::{self, VarBuilder};

/// The arguments of [`Decoder::packed_loss`].
pub(crate) struct Packed {
    pub ids: Tensor,
    pub targets: Tensor,
    pub lengths: Vec<usize>,
}

/// The loss of each batch, under the weights of `base` and any adapters. Each weight is read once.
/// `frozen` is a model of the same base, whose embeddings are shared if they have its dtype.
pub(crate) fn streamed_losses(
    config: &DecoderConfig,
    base: &VarBuilder,
    adapters: Option<(&Lora, &VarBuilder)>,
    frozen: Option<&Decoder>,
    batches: &[&Packed],
) -> Result<Vec<f64>> {
    let table = frozen
        .map(|model| model.embedding.embeddings())
        .filter(|table| table.dtype() == base.dtype());
    // A view is another tensor, so a head tied to it does not follow the frozen model's recipe.
    let table = table.map(|table| table.reshape(table.shape())).transpose()?;
    nn::no_grad(|| {
        let ends = Decoder::without_blocks(config, base, table)?;
        let mut states = Vec::new();
        for batch in batches {
            let mut tokens = Tokens::read(&batch.ids, config.vocab_size())?;
            tokens.divide(&batch.lengths)?;
            states.push((ends.embedded(&tokens)?, tokens));
        }
        for index in 0..config.num_hidden_layers() {
            let mut block = Block::new(config, index, base)?;
            if let Some((lora, vb)) = adapters {
                lora.attach(&mut block, vb)?;
            }
            for (x, tokens) in &mut states {
                *x = block.forward(x, &ends.positions(&block, tokens, 0)?)?;
            }
        }
        let loss = |((hidden, _), batch): (&(Tensor, Tokens), &&Packed)| {
            Ok(ends
                .head_loss(hidden, &batch.targets)?
                .to_dtype(DType::F32)?
                .to_scalar::<f32>()?
                .into())
        };
        states.iter().zip(batches).map(loss).collect()
    })
}
