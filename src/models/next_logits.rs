//! The logits of the next token, on top of a cache.

use std::hash::Hash;

use candle_core::{DType, Module, Tensor};

use super::cache::Prefix;
use super::tokens::Tokens;
use super::{Cache, Decoder};
use crate::backend::{Weight, tensors};
use crate::nn::{self, Linear, adapter};
use crate::{Error, Result};

impl Decoder {
    /// The logits of the token after each row, as `[batch, vocab_size]`, with no graph.
    ///
    /// `ids` follow the tokens in `cache`, and join them. Every id counts as a token: for rows of different
    /// lengths, use [`Self::next_logits_padded`]. A call that fails leaves the cache unchanged.
    ///
    /// The layers multiply by their master weights, as under [`nn::full_precision`]. Only those that have
    /// none, because they are sharded or frozen as FP8, use their FP8 weights.
    pub fn next_logits(&self, ids: &Tensor, cache: &mut Cache) -> Result<Tensor> {
        let tokens = Tokens::read(ids, self.config().vocab_size())?;
        self.continued(&tokens, &vec![tokens.length; tokens.batch], cache)
    }

    /// [`Self::next_logits`] of a batch that is padded on the right: row `i` has `lengths[i]` tokens, at
    /// least one. The padding does not join the cache, so later calls continue each row from its own end.
    pub fn next_logits_padded(
        &self,
        ids: &Tensor,
        lengths: &[usize],
        cache: &mut Cache,
    ) -> Result<Tensor> {
        let tokens = Tokens::read(ids, self.config().vocab_size())?;
        if lengths.len() != tokens.batch
            || !lengths.iter().all(|own| (1..=tokens.length).contains(own))
        {
            let expected = format!("{} lengths, each from 1 to {}", tokens.batch, tokens.length);
            return Err(Error::invalid("`lengths`", format!("{lengths:?}"), expected));
        }
        self.continued(&tokens, lengths, cache)
    }

    fn continued(&self, tokens: &Tokens, lengths: &[usize], cache: &mut Cache) -> Result<Tensor> {
        let version = self.version()?;
        let (mut prefixes, mut logits, mut row) =
            (cache.prefixes(self.id, lengths)?, Vec::new(), 0);
        for prefix in &mut prefixes {
            let new = tokens.part(row..row + prefix.batch, lengths[row]);
            logits.push(self.unrounded(|| self.extend(prefix, &new, version))?);
            row += prefix.batch;
        }
        let logits = Tensor::cat(&logits, 0)?;
        cache.store(self.id, prefixes);
        Ok(logits)
    }

    /// Adds `new` to `prefix`, whose keys and values are made again if they are of another `version`.
    fn extend(&self, prefix: &mut Prefix, new: &Tokens, version: u32) -> Result<Tensor> {
        let mut start = prefix.tokens();
        if prefix.version != Some(version) {
            (prefix.blocks, start) = (vec![Default::default(); self.blocks.len()], 0);
        }
        prefix.version = Some(version);
        prefix.ids.extend(new.by_position());
        let tokens = Tokens::from_positions(&prefix.ids[start * prefix.batch..], prefix.batch);
        let mut x = self.embedded(&tokens)?;
        for (block, seen) in self.blocks.iter().zip(&mut prefix.blocks) {
            x = block.extend(&x, &self.positions(block, &tokens, start)?, seen)?;
        }
        let last = x.get_on_dim(1, tokens.length - 1)?.contiguous()?;
        Ok(self.head.forward(&self.norm.forward(&last)?)?)
    }

    /// The layers of the blocks, with the adapters that are switched on.
    fn block_layers(&self) -> impl Iterator<Item = Linear> {
        let projections = self.blocks.iter().flat_map(|block| block.projections());
        projections.flat_map(|(_, projection)| projection.layers())
    }

    fn unrounded<R>(&self, work: impl FnOnce() -> R) -> R {
        let is_sharded =
            self.block_layers().chain([self.head.clone()]).any(|layer| layer.slot.is_sharded());
        nn::no_grad(|| if is_sharded { work() } else { nn::full_precision(work) })
    }

    /// A checksum that changes with the weights behind the keys and values. A variable has no version, so
    /// this takes msamp's count of its own writes, and for those of others a few values of each.
    fn version(&self) -> Result<u32> {
        const VALUES: usize = 64;
        let layers: Vec<_> = self.block_layers().collect();
        let embedding = self.embedding.in_use();
        let of_embedding = embedding.adapter().map(|adapter| adapter.layers()).unwrap_or_default();
        let slots =
            layers.iter().chain(&of_embedding).map(|layer| &layer.slot).chain([&embedding.slot]);
        let (mut hasher, mut weights) = (crc32fast::Hasher::new(), Vec::new());
        for slot in slots {
            (slot.id, slot.writes()).hash(&mut hasher);
            if let Weight::Tensor(weight) = slot.weight() {
                weights.push(weight);
            }
        }
        let gains = self
            .blocks
            .iter()
            .flat_map(|block| &block.gains)
            .map(|(_, gain)| adapter::in_use(gain));
        let adapters = layers.iter().filter_map(Linear::adapter).chain(embedding.adapter());
        weights.extend(gains.chain(adapters.filter_map(|adapter| adapter.magnitude().cloned())));
        let all = weights.iter().chain(layers.iter().filter_map(Linear::bias));
        let few = |weight: &Tensor| {
            let len = VALUES.min(weight.elem_count());
            let middle =
                weight.detach().flatten_all()?.narrow(0, (weight.elem_count() - len) / 2, len)?;
            middle.to_dtype(DType::F32)
        };
        let samples = all.filter(|weight| weight.is_variable()).map(few);
        let samples = samples.collect::<candle_core::Result<Vec<_>>>()?;
        if !samples.is_empty() {
            tensors::with_bytes(&Tensor::cat(&samples, 0)?, |bytes| hasher.update(bytes))?;
        }
        Ok(hasher.finalize())
    }
}
