use std::ops::Range;

use candle_core::Tensor;

use crate::{Error, Result, sync};

/// The keys and values of the tokens that [`Decoder::next_logits`](super::Decoder::next_logits)
/// has seen.
///
/// It belongs to the model and the batch size of its first use. After a step, a load or a switch of
/// adapters, the next call computes them again. A clone copies no tensor, and goes on independently.
#[derive(Clone, Debug, Default)]
pub struct Cache {
    model: Option<ModelId>,
    /// Of consecutive rows.
    prefixes: Vec<Prefix>,
}

impl Cache {
    /// An empty cache.
    pub fn new() -> Self {
        Self::default()
    }

    /// A copy of what `model` has seen, to extend by rows of `lengths` and then [`Self::store`]. The rows
    /// of each prefix have one length.
    pub(super) fn prefixes(&self, model: ModelId, lengths: &[usize]) -> Result<Vec<Prefix>> {
        let empty = [Prefix { batch: lengths.len(), ..Prefix::default() }];
        let known = match self.model {
            None => &empty[..],
            Some(own) if own == model => &self.prefixes,
            Some(_) => return Err(Error::mismatch("cache", "was filled by another model")),
        };
        let batch: usize = known.iter().map(|prefix| prefix.batch).sum();
        if batch != lengths.len() {
            let reason = format!("holds {batch} sequence(s), but the ids have {}", lengths.len());
            return Err(Error::mismatch("cache", reason));
        }
        let (mut prefixes, mut rest) = (Vec::new(), lengths);
        for prefix in known {
            let (own, mut first) = (rest.split_off(..prefix.batch).unwrap_or_default(), 0);
            for run in own.chunk_by(|a, b| a == b) {
                prefixes.push(prefix.part(first..first + run.len(), prefix.tokens())?);
                first += run.len();
            }
        }
        Ok(prefixes)
    }

    pub(super) fn store(&mut self, model: ModelId, prefixes: Vec<Prefix>) {
        (self.model, self.prefixes) = (Some(model), prefixes);
    }

    /// Forgets all but the start that its one sequence shares with `ids`, and gives that length.
    pub(super) fn keep_start_of(&mut self, model: ModelId, ids: &[u32]) -> Result<usize> {
        let prefix = self.prefixes(model, &[ids.len()])?.remove(0);
        let shared = prefix.ids.iter().zip(ids).take_while(|(own, id)| own == id).count();
        match shared {
            0 => *self = Self::new(),
            _ => self.store(model, vec![prefix.part(0..1, shared)?]),
        }
        Ok(shared)
    }
}

/// Sequences of one length.
#[derive(Clone, Debug, Default)]
pub(super) struct Prefix {
    pub batch: usize,
    /// A position at a time.
    pub ids: Vec<u32>,
    /// That of the weights which made the blocks.
    pub version: Option<u32>,
    pub blocks: Vec<KeysValues>,
}

impl Prefix {
    /// In each sequence.
    pub fn tokens(&self) -> usize {
        self.ids.len() / self.batch
    }

    /// The first `tokens` of some rows.
    fn part(&self, rows: Range<usize>, tokens: usize) -> Result<Self> {
        let positions = self.ids.chunks(self.batch).take(tokens);
        let ids = positions.flat_map(|position| &position[rows.clone()]).copied().collect();
        let mut blocks = self.blocks.clone();
        for (keys, values) in blocks.iter_mut().flat_map(|block| &mut block.0) {
            let part = |all: &Tensor| all.narrow(0, rows.start, rows.len())?.narrow(1, 0, tokens);
            (*keys, *values) = (part(keys)?, part(values)?);
        }
        Ok(Self { batch: rows.len(), ids, version: self.version, blocks })
    }
}

/// Tells models apart, even those of one shape.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ModelId(u64);

impl ModelId {
    pub fn unique() -> Self {
        Self(sync::tick())
    }
}

/// One block's keys and values, each `[batch, tokens, heads, head_dim]`. No tensor is written in
/// place, so that clones can share them.
#[derive(Clone, Debug, Default)]
pub(super) struct KeysValues(Option<(Tensor, Tensor)>);

impl KeysValues {
    /// Returns all the keys and values, old and new.
    pub fn append(
        &mut self,
        keys: Tensor,
        values: Tensor,
    ) -> candle_core::Result<(Tensor, Tensor)> {
        let all = match &self.0 {
            None => (keys, values),
            Some((old_keys, old_values)) => {
                // A block's dtype follows `full_precision`.
                let join =
                    |old: &Tensor, new: Tensor| Tensor::cat(&[old.to_dtype(new.dtype())?, new], 1);
                (join(old_keys, keys)?, join(old_values, values)?)
            }
        };
        self.0 = Some(all.clone());
        Ok(all)
    }
}
