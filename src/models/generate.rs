use std::collections::HashSet;

use super::tokens::in_vocabulary;
use crate::autograd::modes::Generator;
use crate::fp8::NoiseKey;
use crate::{Error, Result};

/// How [`Decoder::generate`](super::Decoder::generate) continues a prompt.
///
/// The settings mean what transformers' do, and apply in its order: the penalty, the bans, the temperature,
/// `top_k`, `top_p`, and then `min_p`.
#[derive(Clone, Debug)]
pub struct Generation {
    max_new_tokens: usize,
    stop_tokens: Vec<u32>,
    temperature: f64,
    top_k: usize,
    top_p: f64,
    min_p: f64,
    repetition_penalty: f64,
    min_new_tokens: usize,
    banned: Vec<Vec<u32>>,
    banned_first: Vec<u32>,
    no_repeat_ngram_size: usize,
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
            min_p: 0.0,
            repetition_penalty: 1.0,
            min_new_tokens: 0,
            banned: Vec::new(),
            banned_first: Vec::new(),
            no_repeat_ngram_size: 0,
            seed: None,
        }
    }

    /// Replaces the limit that [`Self::new`] was given.
    pub fn max_new_tokens(self, count: usize) -> Self {
        Self { max_new_tokens: count, ..self }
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

    /// Draws only from the tokens that are at least `min_p` times as likely as the likeliest. It is in `[0, 1]`.
    pub fn min_p(self, min_p: f64) -> Self {
        Self { min_p, ..self }
    }

    /// Chooses no stop token until there are `count` new tokens.
    pub fn min_new_tokens(self, count: usize) -> Self {
        Self { min_new_tokens: count, ..self }
    }

    /// Never completes one of `sequences`, as transformers' `bad_words_ids`. One of a single token
    /// bans that token, as its `suppress_tokens` does.
    pub fn ban(self, sequences: impl IntoIterator<Item = Vec<u32>>) -> Self {
        Self { banned: sequences.into_iter().collect(), ..self }
    }

    /// Starts with none of `tokens`, as transformers' `begin_suppress_tokens`.
    pub fn ban_first(self, tokens: impl IntoIterator<Item = u32>) -> Self {
        Self { banned_first: tokens.into_iter().collect(), ..self }
    }

    /// Never repeats a run of `size` tokens, of the prompt or of the new ones. 0 allows all.
    pub fn no_repeat_ngram_size(self, size: usize) -> Self {
        Self { no_repeat_ngram_size: size, ..self }
    }

    /// Each draw is a function of `seed` and of its token's position. Without a seed, each answer draws anew.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Checks the settings for a model of `vocab_size` tokens, as generating does first.
    pub fn validate(&self, vocab_size: usize) -> Result<()> {
        for &token in &self.stop_tokens {
            in_vocabulary("a stop token", token.into(), vocab_size)?;
        }
        for &token in self.banned.iter().flatten().chain(&self.banned_first) {
            in_vocabulary("a banned token", token.into(), vocab_size)?;
        }
        if self.banned.iter().any(Vec::is_empty) {
            return Err(Error::invalid("a banned sequence's length", 0, "at least 1 token"));
        }
        if !(0.0..=1.0).contains(&self.min_p) {
            return Err(Error::invalid("min_p", self.min_p, "in [0, 1]"));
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

    pub(super) fn most_tokens(&self) -> usize {
        self.max_new_tokens
    }

    pub(super) fn stops_at(&self, token: u32) -> bool {
        self.stop_tokens.contains(&token)
    }

    /// The seed of one answer.
    pub(super) fn draw_seed(&self) -> u64 {
        self.seed.unwrap_or_else(|| Generator::random().seed)
    }

    /// The tokens that must not follow `sequence`, whose last `new` tokens were generated.
    fn forbidden(&self, sequence: &[u32], new: usize) -> Vec<u32> {
        let size = self.no_repeat_ngram_size;
        let seen = (size > 0).then(|| sequence.windows(size)).into_iter().flatten();
        let runs = self.banned.iter().map(Vec::as_slice).chain(seen);
        let mut tokens: Vec<_> = runs
            .filter_map(<[u32]>::split_last)
            .filter_map(|(&last, start)| sequence.ends_with(start).then_some(last))
            .collect();
        if new == 0 {
            tokens.extend(&self.banned_first);
        }
        if new < self.min_new_tokens {
            tokens.extend(&self.stop_tokens);
        }
        tokens
    }

    /// The token to follow `sequence`, whose last `new` tokens were generated.
    pub(super) fn choose(
        &self,
        mut logits: Vec<f64>,
        sequence: &[u32],
        new: usize,
        seed: u64,
    ) -> Result<u32> {
        if !logits.iter().fold(true, |are_finite, logit| are_finite & logit.is_finite()) {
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
        for token in self.forbidden(sequence, new) {
            logits[token as usize] = f64::NEG_INFINITY;
        }
        let draw = NoiseKey::new(seed).named("sample").child(sequence.len() as u64).uniform();
        let needs_order = self.temperature == 0.0 || self.top_k < logits.len() || self.top_p < 1.0;
        let count = if self.temperature > 0.0 && needs_order { self.top_k } else { 1 };
        let tokens = likeliest(&logits, count);
        if tokens.is_empty() {
            return Err(Error::invalid(
                "the number of tokens that the bans leave",
                0,
                "at least 1",
            ));
        }
        if !needs_order {
            return Ok(self.draw_from_all(logits, tokens[0], draw));
        }
        if tokens.len() == 1 {
            return Ok(tokens[0] as u32);
        }

        let odds = |token: usize| ((logits[token] - logits[tokens[0]]) / self.temperature).exp();
        let mut total = 0.0;
        let add = |&token: &usize| {
            total += odds(token);
            total
        };
        let sums: Vec<f64> = tokens.iter().map(add).collect();
        let reaching = |share: f64| sums.partition_point(|&sum| sum < share);
        let likely = tokens.partition_point(|&token| odds(token) >= self.min_p);
        let nucleus = sums[reaching(self.top_p * total).min(likely - 1)];
        Ok(tokens[reaching(draw * nucleus)] as u32)
    }

    /// Walks the tokens in the vocabulary's order, since sorting them would take longer than the model does.
    fn draw_from_all(&self, mut logits: Vec<f64>, likeliest: usize, draw: f64) -> u32 {
        let (largest, mut total) = (logits[likeliest], 0.0);
        for logit in &mut logits {
            let odds = f64::from((((*logit - largest) / self.temperature) as f32).exp());
            total += if odds >= self.min_p { odds } else { 0.0 };
            *logit = total;
        }
        let drawn = logits.partition_point(|&sum| sum <= draw * total);
        (if drawn < logits.len() { drawn } else { likeliest }) as u32
    }
}

/// The `count` likeliest tokens that have a finite logit, in their order. The earlier of two equal ones comes first.
fn likeliest(logits: &[f64], count: usize) -> Vec<usize> {
    const RUN: usize = 64;
    let likelier = |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]).then(a.cmp(b));
    let (mut tokens, mut bar) = (Vec::new(), f64::NEG_INFINITY);
    for (first, run) in (0..).step_by(RUN).zip(logits.chunks(RUN)) {
        // Most runs have no candidate, which this finds with no branch for each logit.
        if !run.iter().fold(false, |any, &logit| any | (logit > bar)) {
            continue;
        }
        let candidates = (first..).zip(run).filter(|(_, logit)| **logit > bar && logit.is_finite());
        tokens.extend(candidates.map(|(token, _)| token));
        if tokens.len() / 2 >= count {
            bar = logits[*tokens.select_nth_unstable_by(count - 1, likelier).1];
            tokens.truncate(count);
        }
    }
    tokens.sort_unstable_by(likelier);
    tokens.truncate(count);
    tokens
}
