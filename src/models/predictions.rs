//! A decoder's predictions, precise enough to compare with another model's.

use candle_core::Tensor;

use super::{Decoder, IGNORE_INDEX};
use crate::nn::loss::{Divergence, linear_kl_divergence, linear_log_probs};
use crate::{Error, Result, nn};

impl Decoder {
    /// The log-probability of each target, as `[batch, tokens]` with gradients. It is zero at [`IGNORE_INDEX`], so a
    /// row's sum is that of its answer.
    ///
    /// `targets` are as for [`Self::loss`]. The logits never exist whole. The forward is
    /// [precise](nn::precise_forward), so after `initialize` a value is still about 0.001 from f32's, and no
    /// other sequence moves it. What a sequence shares with the start of the one before it is computed once, so put the
    /// answers to one prompt side by side.
    ///
    /// # Errors
    /// Those of [`Self::loss`], and [`Error::ShardedInFullPrecision`].
    pub fn token_log_probs(&self, ids: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.log_probs_of(ids, targets, None)
    }

    /// [`Self::token_log_probs`] of sequences that lie side by side, as in [`Self::packed_loss`].
    /// [`nn::loss::sequence_sums`] gives the sum of each.
    pub fn packed_token_log_probs(
        &self,
        ids: &Tensor,
        targets: &Tensor,
        lengths: &[usize],
    ) -> Result<Tensor> {
        self.log_probs_of(ids, targets, Some(lengths))
    }

    fn log_probs_of(
        &self,
        ids: &Tensor,
        targets: &Tensor,
        lengths: Option<&[usize]>,
    ) -> Result<Tensor> {
        let tokens = self.tokens_to_score(ids, targets, lengths)?;
        let states = nn::precise_forward(|| self.states_of(&tokens))?;
        Ok(linear_log_probs(&self.head, &states, targets, Some(IGNORE_INDEX))?)
    }

    /// The mean of KL(`teacher` ‖ this model) over the positions whose target is not [`IGNORE_INDEX`]. Only this model
    /// gets gradients, and neither's logits exist whole.
    ///
    /// Both forwards are [precise](nn::precise_forward). For a temperature or the other direction, call
    /// [`linear_kl_divergence`] with the [heads](Self::head) and the [hidden states](Self::hidden_states).
    ///
    /// # Errors
    /// Those of [`Self::token_log_probs`], and [`Error::Mismatch`] for a teacher with another number of tokens.
    pub fn kl_divergence(&self, teacher: &Self, ids: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.divergence_of(teacher, ids, targets, None)
    }

    /// [`Self::kl_divergence`] of sequences that lie side by side, as in [`Self::packed_loss`].
    pub fn packed_kl_divergence(
        &self,
        teacher: &Self,
        ids: &Tensor,
        targets: &Tensor,
        lengths: &[usize],
    ) -> Result<Tensor> {
        self.divergence_of(teacher, ids, targets, Some(lengths))
    }

    fn divergence_of(
        &self,
        teacher: &Self,
        ids: &Tensor,
        targets: &Tensor,
        lengths: Option<&[usize]>,
    ) -> Result<Tensor> {
        let (own, other) = (self.config().vocab_size(), teacher.config().vocab_size());
        if own != other {
            return Err(Error::mismatch(
                "teacher",
                format!("has {other} tokens, and the student {own}"),
            ));
        }
        let tokens = self.tokens_to_score(ids, targets, lengths)?;
        let mask = targets.to_dtype(candle_core::DType::I64)?.ne(IGNORE_INDEX)?;
        nn::precise_forward(|| {
            let taught = nn::no_grad(|| teacher.states_of(&tokens))?;
            let (student, teacher) =
                ((&self.head, &self.states_of(&tokens)?), (&teacher.head, &taught));
            Ok(linear_kl_divergence(student, teacher, Some(&mask), Divergence::default())?)
        })
    }
}
