//! Attention of one new token in each sequence, over keys and values that are read where they lie.

use crate::kernels::memory::prefetch_ahead;
use crate::kernels::simd::{Isa, LANES, Simd, Vector, each_vector, vectorised};
use crate::kernels::{parallel, softmax};

/// The keys of a task. It orders a sum, so it follows neither the threads nor the other sequences.
const KEYS: usize = 256;

/// The keys and the values that one token sees, each `[tokens, key_heads, width]`. There are some.
pub(crate) type Seen<'a> = [&'a [f32]; 2];

pub(crate) struct CachedAttention {
    pub isa: Isa,
    pub heads: usize,
    /// They divide `heads`.
    pub key_heads: usize,
    pub width: usize,
    pub scale: f32,
}

/// What some keys give each head of a token.
#[derive(Default)]
struct Part {
    /// The largest score, and the sum of the weights under it.
    totals: Vec<[f32; 2]>,
    sums: Vec<f32>,
}

impl CachedAttention {
    /// `queries` and the result are `[sequences, heads, width]`.
    pub fn forward(&self, queries: &[f32], sequences: &[Seen]) -> Vec<f32> {
        let (token, len) = (self.heads * self.width, KEYS * self.key_heads * self.width);
        let mut tasks = Vec::new();
        for (query, [keys, values]) in queries.chunks(token).zip(sequences) {
            tasks.extend(keys.chunks(len).zip(values.chunks(len)).map(|seen| (query, seen.into())));
        }
        let parts = parallel::map(tasks.into_iter(), |(query, seen)| self.part(query, seen));
        let (mut output, mut rest) = (vec![0.0; queries.len()], &parts[..]);
        for (output, [keys, _]) in output.chunks_mut(token).zip(sequences) {
            let own;
            (own, rest) = rest.split_at(keys.len().div_ceil(len));
            self.combine(own, output);
        }
        output
    }

    /// Hints at one head's share of the eight tokens that lie some way after `first`, so that fetching and
    /// multiplying overlap. The values follow the keys.
    #[inline(always)]
    fn prefetch(&self, [all, then]: [&[f32]; 2], first: usize, head: usize) {
        let eight = LANES * self.key_heads * self.width;
        let (start, len) =
            ((first / LANES + 2) * eight + head * (eight / self.heads), eight / self.heads);
        let from = all.get(start..).or_else(|| then.get(start - all.len()..)).unwrap_or_default();
        prefetch_ahead(from.as_ptr().cast(), 4 * len.min(from.len()));
    }

    /// The next eight tokens of `all`. The last stands for any that are missing.
    #[inline(always)]
    fn eight<'a>(&self, all: &'a [f32], first: usize) -> [&'a [f32]; LANES] {
        let token = self.key_heads * self.width;
        let mut tokens = [all; LANES];
        for (index, own) in (first..).zip(&mut tokens) {
            *own = &all[(index * token).min(all.len() - token)..][..token];
        }
        tokens
    }

    fn part(&self, query: &[f32], [keys, values]: Seen) -> Part {
        let Self { heads, key_heads, width, .. } = *self;
        let count = keys.len() / (key_heads * width);
        let mut scores = vec![[[0.0; LANES]; KEYS / LANES]; heads];
        let mut part = Part { totals: Vec::with_capacity(heads), sums: vec![0.0; heads * width] };
        let starts: Vec<_> = (0..heads).map(|head| head / (heads / key_heads) * width).collect();
        vectorised!(self.isa, |s| {
            for first in (0..count).step_by(LANES) {
                let tokens = self.eight(keys, first);
                for (head, (query, scores)) in
                    query.chunks_exact(width).zip(&mut scores).enumerate()
                {
                    self.prefetch([keys, values], first, head);
                    let (keys, mut sums) =
                        (of_head(tokens, starts[head], width), [s.splat(0.0); LANES]);
                    each_vector!(width, |at| {
                        for (sum, key) in sums.iter_mut().zip(keys) {
                            *sum = s.quick_mul_add(s.load(query, at), s.load(key, at), *sum);
                        }
                    });
                    scores[first / LANES] = s.to_floats(s.sums(sums) * s.splat(self.scale));
                }
            }
            for scores in &mut scores {
                let (seen, missing) = scores.as_flattened_mut().split_at_mut(count);
                let largest = softmax::row_max(s, seen);
                part.totals.push([largest, softmax::exponentiate(s, seen, largest)]);
                missing.fill(0.0);
            }
            for first in (0..count).step_by(LANES) {
                let tokens = self.eight(values, first);
                for (head, (sums, weights)) in
                    part.sums.chunks_exact_mut(width).zip(&scores).enumerate()
                {
                    self.prefetch([values, &[]], first, head);
                    let (values, weights) =
                        (of_head(tokens, starts[head], width), weights[first / LANES]);
                    each_vector!(width, |at| {
                        let mut sum = s.load(sums, at);
                        for (value, weight) in values.into_iter().zip(weights) {
                            sum = s.quick_mul_add(s.load(value, at), s.splat(weight), sum);
                        }
                        s.store(sums, at, sum);
                    });
                }
            }
        });
        part
    }

    fn combine(&self, parts: &[Part], output: &mut [f32]) {
        for (head, output) in output.chunks_mut(self.width).enumerate() {
            let largest = parts.iter().map(|part| part.totals[head][0]).fold(f32::MIN, f32::max);
            let mut total = 0.0;
            for Part { totals, sums } in parts {
                let share = (totals[head][0] - largest).exp();
                total += share * totals[head][1];
                output
                    .iter_mut()
                    .zip(&sums[head * self.width..])
                    .for_each(|(out, sum)| *out += share * sum);
            }
            output.iter_mut().for_each(|out| *out /= total);
        }
    }
}

#[inline(always)]
fn of_head(mut tokens: [&[f32]; LANES], start: usize, width: usize) -> [&[f32]; LANES] {
    for token in &mut tokens {
        *token = &token[start..][..width];
    }
    tokens
}
