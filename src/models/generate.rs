use std::collections::HashSet;

use candle_core::{DType, Tensor};

use super::tokens::in_vocabulary;
use super::{Cache, Decoder};
use crate::autograd::modes::Generator;
use crate::backend::HOST;
use crate::fp8::NoiseKey;
use crate::{Error, Result};

/// How [`Decoder::generate`] continues a prompt.
///
/// The settings mean what transformers' do, and apply in its order: the penalty, the temperature,
/// `top_k`, and then `top_p`.
#[derive(Clone, Debug)]
pub struct Generation {
    max_new_tokens: usize,
    stop_tokens: Vec<u32>,
    temperature: f64,
    top_k: usize,
    top_p: f64,
    repetition_penalty: f64,
    seed: Option<u64>,
}

impl Generation {
    /// The most likely token each time, `max_new_tokens` times.
    pub fn new(max_new_tokens: usize) -> Self {
        Self {
            max_new_tokens,
            stop_tokens: Vec::new(),
            temperature: 0.0,
            top_k: usize::MAX,
            top_p: 1.0,
            repetition_penalty: 1.0,
            seed: None,
        }
    }

    /// Ends early at any of `tokens`, which is left out of the result.
    pub fn stop_tokens(self, tokens: impl IntoIterator<Item = u32>) -> Self {
        Self { stop_tokens: tokens.into_iter().collect(), ..self }
    }

    /// Draws each token from the softmax of the logits over `temperature`. Zero takes the most likely.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature, ..self }
    }

    /// Draws only from the `top_k` most likely tokens.
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// Draws only from the fewest likely tokens whose probabilities come to `top_p`, in `(0, 1]`.
    pub fn top_p(self, top_p: f64) -> Self {
        Self { top_p, ..self }
    }

    /// Divides the positive logits of the tokens seen so far by `penalty`, and multiplies the others.
    pub fn repetition_penalty(self, penalty: f64) -> Self {
        Self { repetition_penalty: penalty, ..self }
    }

    /// Each draw is a function of `seed` and of its token's position. Without a seed, each call of
    /// [`Decoder::generate`] or [`Decoder::stream`] draws anew.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Checks the settings for a model of `vocab_size` tokens, as generating does first.
    pub fn validate(&self, vocab_size: usize) -> Result<()> {
        for &token in &self.stop_tokens {
            in_vocabulary("a stop token", token.into(), vocab_size)?;
        }
        let Self { temperature, top_k, top_p, repetition_penalty: penalty, .. } = *self;
        if !(0.0..f64::INFINITY).contains(&temperature) {
            return Err(Error::invalid("the temperature", temperature, "finite, and 0 or more"));
        }
        if top_k == 0 {
            return Err(Error::invalid("top_k", top_k, "at least 1"));
        }
        if !(top_p > 0.0 && top_p <= 1.0) {
            return Err(Error::invalid("top_p", top_p, "in (0, 1]"));
        }
        if !(penalty > 0.0 && penalty.is_finite()) {
            return Err(Error::invalid("the repetition penalty", penalty, "finite and positive"));
        }
        Ok(())
    }

    /// The token to follow `sequence`.
    fn choose(&self, mut logits: Vec<f64>, sequence: &[u32], seed: u64) -> Result<u32> {
        if logits.iter().any(|logit| !logit.is_finite()) {
            return Err(Error::not_finite("a logit of the model"));
        }
        for &token in sequence.iter().collect::<HashSet<_>>() {
            let logit = &mut logits[token as usize];
            *logit *= if *logit > 0.0 {
                self.repetition_penalty.recip()
            } else {
                self.repetition_penalty
            };
        }
        let kept = if self.temperature == 0.0 { 1 } else { self.top_k.min(logits.len()) };
        let likelier = |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]).then(a.cmp(b));
        let mut tokens: Vec<usize> = (0..logits.len()).collect();
        tokens.select_nth_unstable_by(kept - 1, likelier);
        tokens.truncate(kept);
        tokens.sort_unstable_by(likelier);
        if kept == 1 {
            return Ok(tokens[0] as u32);
        }

        let mut total = 0.0;
        let add = |&token: &usize| {
            total += ((logits[token] - logits[tokens[0]]) / self.temperature).exp();
            total
        };
        let sums: Vec<f64> = tokens.iter().map(add).collect();
        let reaching = |share: f64| sums.partition_point(|&sum| sum < share);
        let nucleus = sums[reaching(self.top_p * total)];
        let draw = NoiseKey::new(seed).named("sample").child(sequence.len() as u64).uniform();
        Ok(tokens[reaching(draw * nucleus)] as u32)
    }
}

impl Decoder {
    /// The tokens that follow `prompt`, computed with a [`Cache`]. For a batch, or to choose the
    /// tokens yourself, call [`Self::next_logits`], which also says how precise they are.
    pub fn generate(&self, prompt: &[u32], generation: &Generation) -> Result<Vec<u32>> {
        self.stream(prompt, generation, &mut Cache::new())?.collect()
    }

    /// [`Self::generate`], a token at a time. It ends after an error.
    ///
    /// `prompt` is the whole sequence. What it shares with the start of `cache` is not computed
    /// again, so a chat can pass the same cache at every turn.
    pub fn stream<'a>(
        &'a self,
        prompt: &[u32],
        generation: &'a Generation,
        cache: &'a mut Cache,
    ) -> Result<impl Iterator<Item = Result<u32>> + use<'a>> {
        let Some((_, before_last)) = prompt.split_last() else {
            return Err(Error::invalid("the prompt's length", 0, "at least 1 token"));
        };
        for &token in prompt {
            in_vocabulary("a token id", token.into(), self.config().vocab_size())?;
        }
        generation.validate(self.config().vocab_size())?;
        let (mut seen, mut sequence) =
            (cache.keep_start_of(self.id, before_last)?, prompt.to_vec());
        let seed = generation.seed.unwrap_or_else(|| Generator::random().seed);
        let mut next = move || -> Result<u32> {
            let unseen = Tensor::new(&sequence[seen..], &HOST)?.unsqueeze(0)?;
            let logits = self.next_logits(&unseen, cache)?.squeeze(0)?.to_device(&HOST)?;
            let token =
                generation.choose(logits.to_dtype(DType::F64)?.to_vec1()?, &sequence, seed)?;
            seen = sequence.len();
            sequence.push(token);
            Ok(token)
        };
        let mut left = generation.max_new_tokens;
        Ok(std::iter::from_fn(move || {
            left = left.checked_sub(1)?;
            let token = next();
            let stops = token.as_ref().is_ok_and(|token| generation.stop_tokens.contains(token));
            if stops || token.is_err() {
                left = 0;
            }
            (!stops).then_some(token)
        }))
    }
}
