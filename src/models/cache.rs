use std::sync::atomic::{AtomicU64, Ordering};

use candle_core::Tensor;

use crate::{Error, Result};

/// The keys and values of the tokens that [`Decoder::next_logits`](super::Decoder::next_logits)
/// has seen.
///
/// It belongs to the model and the batch size of its first use. It does not follow the weights, so
/// start a new one after they change. A clone copies no tensor, and goes on independently.
#[derive(Clone, Debug, Default)]
pub struct Cache {
    prefix: Option<Prefix>,
}

impl Cache {
    /// An empty cache.
    pub fn new() -> Self {
        Self::default()
    }

    /// A copy of what `model` has seen of `batch` sequences, to extend and then [`Self::store`].
    pub(super) fn prefix(&self, model: ModelId, batch: usize, blocks: usize) -> Result<Prefix> {
        let Some(prefix) = &self.prefix else {
            let blocks = vec![KeysValues::default(); blocks];
            return Ok(Prefix { model, batch, ids: Vec::new(), blocks });
        };
        if prefix.model != model {
            return Err(Error::mismatch("cache", "another model filled it"));
        }
        if prefix.batch != batch {
            let reason = format!("it holds {} sequence(s), and the ids have {batch}", prefix.batch);
            return Err(Error::mismatch("cache", reason));
        }
        Ok(prefix.clone())
    }

    pub(super) fn store(&mut self, prefix: Prefix) {
        self.prefix = Some(prefix);
    }

    /// Forgets all but the start that its one sequence shares with `ids`, and gives that length.
    pub(super) fn keep_start_of(&mut self, model: ModelId, ids: &[u32]) -> Result<usize> {
        let mut prefix = self.prefix(model, 1, 0)?;
        let shared = prefix.ids.iter().zip(ids).take_while(|(own, id)| own == id).count();
        prefix.ids.truncate(shared);
        for (keys, values) in prefix.blocks.iter_mut().flat_map(|block| &mut block.0) {
            (*keys, *values) = (keys.narrow(1, 0, shared)?, values.narrow(1, 0, shared)?);
        }
        self.prefix = (shared > 0).then_some(prefix);
        Ok(shared)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Prefix {
    model: ModelId,
    batch: usize,
    /// A position at a time.
    pub ids: Vec<u32>,
    pub blocks: Vec<KeysValues>,
}

impl Prefix {
    /// In each sequence.
    pub fn tokens(&self) -> usize {
        self.ids.len() / self.batch
    }
}

/// Tells models apart, even those of one shape.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ModelId(u64);

impl ModelId {
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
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
