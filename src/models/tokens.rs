//! Checked token ids and targets.

use candle_core::{DType, Device, Tensor};

use crate::backend::HOST;
use crate::backend::tensors::{require_integers, uploaded};
use crate::nn::Overlap;
use crate::nn::attention::require_total;
use crate::{Error, Result};

/// The target of a position that has no loss, as in transformers. It needs signed targets: I64.
pub const IGNORE_INDEX: i64 = -100;

/// `batch` rows of `length` ids, at least one, and all in the vocabulary.
pub(super) struct Tokens {
    ids: Vec<u32>,
    pub batch: usize,
    pub length: usize,
    /// The shape in which they came, before any [`Self::divide`].
    pub given_dims: [usize; 2],
    /// Of the sequences, where they are not the rows.
    pub lengths: Option<Vec<usize>>,
    /// If there is any, the ids are one row of the sequences' distinct tokens.
    pub overlap: Option<Overlap>,
}

impl Tokens {
    pub fn read(ids: &Tensor, vocab_size: usize) -> Result<Self> {
        require_integers("`ids`", ids)?;
        if ids.rank() != 2 || ids.elem_count() == 0 {
            return Err(Error::shape(
                "`ids`",
                ids.dims(),
                "[batch, tokens], with at least one token",
            ));
        }
        let (batch, length) = ids.dims2()?;
        let ids = integers(ids)?.into_iter().map(|id| in_vocabulary("a token id", id, vocab_size));
        Ok(Self {
            ids: ids.collect::<Result<_>>()?,
            batch,
            length,
            given_dims: [batch, length],
            lengths: None,
            overlap: None,
        })
    }

    /// Makes sequences of `lengths` out of the rows. Equal ones become rows again, which cost less.
    pub fn divide(&mut self, lengths: &[usize]) -> Result<()> {
        require_total(lengths, self.ids.len())?;
        if lengths.iter().all(|&length| length == lengths[0]) {
            (self.batch, self.length) = (lengths.len(), lengths[0]);
        } else {
            self.lengths = Some(lengths.to_vec());
        }
        Ok(())
    }

    fn sequence_lengths(&self) -> Vec<usize> {
        self.lengths.clone().unwrap_or_else(|| vec![self.length; self.batch])
    }

    /// These sequences without the tokens that each shares with the start of the one before, if that saves work.
    pub fn without_repeats(&self, device: &Device) -> Result<Option<Self>> {
        let lengths = self.sequence_lengths();
        Ok(Overlap::find(&self.ids, &lengths, device)?.map(|(overlap, ids)| Self {
            given_dims: self.given_dims,
            lengths: Some(lengths),
            overlap: Some(overlap),
            ..Self::in_a_row(ids)
        }))
    }

    pub fn longest(&self) -> usize {
        self.lengths.iter().flatten().copied().max().unwrap_or(self.length)
    }

    /// One row of ids that have been checked.
    pub fn in_a_row(ids: Vec<u32>) -> Self {
        Self {
            batch: 1,
            length: ids.len(),
            given_dims: [1, ids.len()],
            ids,
            lengths: None,
            overlap: None,
        }
    }

    pub fn rows(&self) -> impl Iterator<Item = &[u32]> {
        self.ids.chunks(self.length)
    }

    pub fn tensor(&self, device: &Device) -> Result<Tensor> {
        uploaded(&Tensor::from_slice(&self.ids, (self.batch, self.length), &HOST)?, device)
    }

    /// One target for each of these ids, with `None` for [`IGNORE_INDEX`].
    pub fn read_targets(&self, targets: &Tensor, vocab_size: usize) -> Result<Vec<Option<u32>>> {
        let dims = [self.batch, self.length];
        require_integers("`targets`", targets)?;
        if targets.dims() != dims {
            return Err(Error::shape(
                "`targets`",
                targets.dims(),
                format_args!("that of the ids, {dims:?}"),
            ));
        }
        let check = |target| match target {
            IGNORE_INDEX => Ok(None),
            _ => in_vocabulary("a target", target, vocab_size).map(Some),
        };
        integers(targets)?.into_iter().map(check).collect()
    }

    /// Whether every target is its own position's id. A run of one token is not evidence, because
    /// its next tokens look the same, and neither is a single target.
    pub fn are_copied_by(&self, targets: &[Option<u32>]) -> bool {
        let (mut differs_from_next, mut start) = (false, 0);
        for length in self.sequence_lengths() {
            let ids = &self.ids[start..start + length];
            for (position, &target) in targets[start..start + length].iter().enumerate() {
                let Some(target) = target else { continue };
                if target != ids[position] {
                    return false;
                }
                differs_from_next |= ids.get(position + 1).is_some_and(|&next| next != target);
            }
            start += length;
        }
        differs_from_next && targets.iter().flatten().count() > 1
    }
}

pub(super) fn in_vocabulary(name: &str, id: i64, vocab_size: usize) -> Result<u32> {
    match u32::try_from(id) {
        Ok(id) if (id as usize) < vocab_size => Ok(id),
        _ => Err(Error::out_of_range(name, id, vocab_size)),
    }
}

fn integers(tensor: &Tensor) -> Result<Vec<i64>> {
    Ok(tensor.flatten_all()?.to_dtype(DType::I64)?.to_vec1()?)
}
