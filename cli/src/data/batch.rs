//! Sequences of tokens, and the batches in which they lie side by side.

use anyhow::Result;
use candle_core::{Device, Tensor};
use msamp::models::{IGNORE_INDEX, PackedBatch};

use super::UNSCORED;

/// Tokens, marked where they are not scored. There is one more than it has positions, because the targets are the
/// inputs shifted by one.
pub struct Sequence(pub(super) Vec<u32>);

impl Sequence {
    /// Only the `answer` is scored.
    pub fn answering(prompt: &[u32], answer: &[u32]) -> Self {
        Self(prompt.iter().map(|id| id | UNSCORED).chain(answer.iter().copied()).collect())
    }

    /// This one's prompt and then the answer of `other`, of which at most `limit` tokens are kept.
    pub fn with_answer_of(&self, other: &Self, limit: usize) -> Self {
        let (prompt, answer) = (&self.0[..self.prompt_length()], &other.0[other.prompt_length()..]);
        Self(prompt.iter().chain(answer).copied().take(limit).collect())
    }

    /// Nothing predicts the first token, so that counts as a prompt.
    fn prompt_length(&self) -> usize {
        1 + self.0[1..].iter().take_while(|&token| token & UNSCORED != 0).count()
    }

    pub fn positions(&self) -> usize {
        self.0.len() - 1
    }

    /// How many positions have a target.
    pub fn scored(&self) -> usize {
        self.0[1..].iter().filter(|&token| token & UNSCORED == 0).count()
    }
}

pub struct Batch {
    pub packed: PackedBatch,
    /// The positions that have a target.
    pub scored: usize,
}

impl Batch {
    /// The sequences in one row, with no padding.
    pub fn of<'a>(sequences: impl IntoIterator<Item = &'a Sequence>) -> Result<Self> {
        let (mut ids, mut targets, mut lengths) = (Vec::new(), Vec::new(), Vec::new());
        for sequence in sequences {
            lengths.push(sequence.positions());
            for pair in sequence.0.windows(2) {
                ids.push(pair[0] & !UNSCORED);
                targets.push(if pair[1] & UNSCORED == 0 { pair[1].into() } else { IGNORE_INDEX });
            }
        }
        let (scored, shape) =
            (targets.iter().filter(|&&own| own != IGNORE_INDEX).count(), (1, ids.len()));
        let packed = PackedBatch {
            ids: Tensor::from_vec(ids, shape, &Device::Cpu)?,
            targets: Tensor::from_vec(targets, shape, &Device::Cpu)?,
            lengths,
        };
        Ok(Self { packed, scored })
    }

    pub fn positions(&self) -> usize {
        self.packed.ids.elem_count()
    }

    /// Not zero where a position has a target.
    pub fn mask(&self) -> Result<Tensor> {
        Ok(self.packed.targets.ne(IGNORE_INDEX)?)
    }
}

impl AsRef<Self> for Batch {
    fn as_ref(&self) -> &Self {
        self
    }
}
