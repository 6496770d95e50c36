use candle_core::Tensor;

use super::tokens::in_vocabulary;
use super::{Cache, Decoder};
use crate::{Error, Result};

/// How [`Decoder::generate`] continues a prompt.
#[derive(Clone, Debug)]
pub struct Generation {
    max_new_tokens: usize,
    stop_tokens: Vec<u32>,
}

impl Generation {
    /// The most likely token each time, `max_new_tokens` times.
    pub fn new(max_new_tokens: usize) -> Self {
        Self { max_new_tokens, stop_tokens: Vec::new() }
    }

    /// Ends early at any of `tokens`, which is left out of the result.
    pub fn stop_tokens(self, tokens: impl IntoIterator<Item = u32>) -> Self {
        Self { stop_tokens: tokens.into_iter().collect(), ..self }
    }
}

impl Decoder {
    /// The tokens that follow `prompt`, computed with a [`Cache`]. For a batch, or to choose the
    /// tokens yourself, call [`Self::next_logits`].
    pub fn generate(&self, prompt: &[u32], generation: &Generation) -> Result<Vec<u32>> {
        if prompt.is_empty() {
            return Err(Error::invalid("the prompt", "empty", "at least one token"));
        }
        for &token in &generation.stop_tokens {
            in_vocabulary("a stop token", token.into(), self.config().vocab_size())?;
        }
        let (mut cache, mut generated) = (Cache::new(), Vec::new());
        let mut unseen = Tensor::new(prompt, self.device())?;
        while generated.len() < generation.max_new_tokens {
            unseen = self.next_logits(&unseen.unsqueeze(0)?, &mut cache)?.argmax(1)?;
            let token: u32 = unseen.squeeze(0)?.to_scalar()?;
            if generation.stop_tokens.contains(&token) {
                break;
            }
            generated.push(token);
        }
        Ok(generated)
    }
}
