//! A tile of queries against its keys.
//!
//! The scores have a line for each key, with the queries side by side. So a query's softmax stays in
//! its own lane, which gives the same bits at every vector width, and keys and values need no packing.

use std::f32::consts::{LN_2, LOG2_E};
use std::ops::Range;

use super::pairs::Operand;
use super::product::{PADDING, Product};
use super::rows::{KEYS, Keys, Rows, transpose};
use crate::kernels::scratch::Buffer;
use crate::kernels::simd::{Isa, SHIFTER, Vector, vectorised};

pub(super) const QUERIES: usize = 64;

/// A score this far below the largest has no weight. Its products could be subnormal, which is slow.
const FLOOR: f32 = -60.0;

/// One value for each query.
type Line = [f32; QUERIES];

#[derive(Default)]
pub(super) struct Workspace {
    operand_lines: Buffer,
    weights: Buffer,
    weight_gradients: Buffer,
    result_lines: Buffer,
    result: Buffer,
    /// For the queries, for their gradients, and for the block that is being multiplied.
    pairs: [Buffer; 3],
}

pub(super) struct Tile<'a> {
    pub isa: Isa,
    /// Whether the products are of int16.
    pub rounds: bool,
    /// Already scaled.
    pub q: Rows<'a>,
    pub k: Keys<'a>,
    pub v: Keys<'a>,
    /// The least and the greatest `key - query` that is seen.
    pub distances: [i64; 2],
    /// From the first query's first key on, with the stride of the queries.
    pub bias: Option<(&'a [f32], usize)>,
}

/// Runs `$body` for each vector of the first `$lanes` queries, which `$at` reads and writes in a line.
macro_rules! each_lane {
    ($tile:expr, |$s:ident, $at:ident| $body:block) => {
        vectorised!($tile.isa, dividing PADDING, |$s| {
            for $at in (0..$tile.lanes()).step_by($s.lanes()) $body
        })
    };
}

#[inline(always)]
fn get<const N: usize, S: Vector<N>>(s: S, line: &Line, at: usize) -> S::F {
    s.floats(line.as_chunks().0[at / N])
}

#[inline(always)]
fn set<const N: usize, S: Vector<N>>(s: S, line: &mut Line, at: usize, x: S::F) {
    line.as_chunks_mut().0[at / N] = s.to_floats(x);
}

impl Tile<'_> {
    #[inline(always)]
    fn lanes(&self) -> usize {
        self.q.padded_count()
    }

    /// The keys that any query sees, from the start of a block to the end of a padding.
    fn keys(&self) -> Range<usize> {
        let [least, greatest] = self.distances;
        let [start, end] = [least, greatest + self.q.count as i64]
            .map(|key| key.clamp(0, self.k.rows.count as i64) as usize);
        if start < end { start / KEYS * KEYS..end.next_multiple_of(PADDING) } else { 0..0 }
    }

    /// A line for each of [`Self::keys`], in blocks with their first keys.
    fn blocks<'b>(&self, buffer: &'b mut Buffer) -> impl Iterator<Item = (usize, &'b mut [Line])> {
        let lines = buffer.take(self.keys().len() * QUERIES).as_chunks_mut().0;
        self.keys().step_by(KEYS).zip(lines.chunks_mut(KEYS))
    }

    /// The first `depth` runs of `plain`, for sums down each of their first `lanes` places.
    fn across<'b>(
        &self,
        plain: Operand<'b>,
        [depth, lanes]: [usize; 2],
        pairs: &'b mut Buffer,
    ) -> Operand<'b> {
        if !self.rounds {
            return plain;
        }
        let words = pairs.take(plain.len_across(depth));
        plain.round_across(self.isa, [depth, lanes], words);
        Operand::rounded_across(words, plain.stride)
    }

    /// A line for each column of the queries' `rows`.
    fn lines<'b>(&self, rows: Rows, buffer: &'b mut Buffer, pairs: &'b mut Buffer) -> Operand<'b> {
        let lines = buffer.take(rows.stride * QUERIES);
        transpose(
            self.isa,
            (rows.values, rows.stride),
            [self.lanes(), rows.stride],
            (lines, QUERIES),
        );
        self.across(Operand::plain(lines, QUERIES), [rows.stride, self.lanes()], pairs)
    }

    /// Fills `block` with the dot products of `keys`, from `first` on, and the queries' `lines`.
    fn dot(&self, keys: Keys, first: usize, lines: Operand, block: &mut [Line]) {
        let (a, dims) = (keys.along.skip(first), [block.len(), self.lanes(), keys.rows.stride]);
        Product { a, is_turned: false, b: lines, dims }.run(
            self.isa,
            block.as_flattened_mut(),
            false,
        );
    }

    /// Adds to `lines` each query's sum of `keys`, from `first` on, under its weights in `block`.
    fn mix(&self, keys: Keys, first: usize, block: &[Line], lines: &mut [f32], pairs: &mut Buffer) {
        let weights = Operand::plain(block.as_flattened(), QUERIES);
        let b = self.across(weights, [block.len(), self.lanes()], pairs);
        let dims = [keys.rows.stride, self.lanes(), block.len()];
        Product { a: keys.across(first), is_turned: true, b, dims }.run(self.isa, lines, true);
    }

    /// Adds to `sums`, from row `first` on, each key's sum of the queries' `rows` under its line.
    fn spread(
        &self,
        block: &[Line],
        rows: Operand,
        first: usize,
        sums: &mut [f32],
        pairs: &mut Buffer,
    ) {
        let (mut a, mut depth) = (Operand::plain(block.as_flattened(), QUERIES), self.q.count);
        if self.rounds {
            depth = self.lanes();
            a = a.round_along(self.isa, [block.len(), depth], pairs);
        }
        let product =
            Product { a, is_turned: false, b: rows, dims: [block.len(), rows.stride, depth] };
        product.run(self.isa, &mut sums[first * rows.stride..], true);
    }

    /// Whether [`Self::mask`] would leave the scores of all these `keys` as they are.
    fn sees_all(&self, keys: Range<usize>) -> bool {
        let [least, greatest] = self.distances;
        let is_in_reach =
            keys.start as i64 >= least + QUERIES as i64 - 1 && keys.end as i64 <= greatest + 1;
        is_in_reach && keys.end <= self.k.rows.count && self.bias.is_none()
    }

    /// Adds the bias to a key's scores, and hides it from the queries that do not see it.
    fn mask(&self, key: usize, line: &mut Line) {
        if key >= self.k.rows.count {
            return line.fill(f32::NEG_INFINITY);
        }
        if let Some((values, stride)) = self.bias {
            for (query, score) in line[..self.q.count].iter_mut().enumerate() {
                *score += values[query * stride + key];
            }
        }
        let [least, greatest] = self.distances;
        let [start, end] = [key as i64 - greatest, key as i64 - least + 1]
            .map(|query| query.clamp(0, QUERIES as i64) as usize);
        line[..start].fill(f32::NEG_INFINITY);
        line[end..].fill(f32::NEG_INFINITY);
    }

    /// Puts the scores in `space.weights`, and returns each query's largest.
    fn scores(&self, space: &mut Workspace) -> Line {
        let q = self.lines(self.q, &mut space.operand_lines, &mut space.pairs[0]);
        let mut largest = [f32::MIN; QUERIES];
        for (first, block) in self.blocks(&mut space.weights) {
            self.dot(self.k, first, q, block);
            if !self.sees_all(first..first + block.len()) {
                (first..).zip(&mut *block).for_each(|(key, line)| self.mask(key, line));
            }
            each_lane!(self, |s, at| {
                let mut max = [get(s, &largest, at); 2];
                for [even, odd] in block.as_chunks().0 {
                    max = [s.max(get(s, even, at), max[0]), s.max(get(s, odd, at), max[1])];
                }
                set(s, &mut largest, at, s.max(max[0], max[1]));
            });
        }
        largest
    }

    /// Turns scores into weights that have yet to be divided by their `sums`.
    fn exponentiate(&self, block: &mut [Line], largest: &Line, sums: &mut Line) {
        each_lane!(self, |s, at| {
            let (shift, mut sum) = (get(s, largest, at), s.splat(0.0));
            for line in &mut *block {
                let score = get(s, line, at) - shift;
                let weight =
                    if self.rounds { rough_exp(s, score) } else { s.exp_above(score, FLOOR) };
                set(s, line, at, weight);
                sum = sum + weight;
            }
            set(s, sums, at, get(s, sums, at) + sum);
        });
    }

    /// `lines` times each query's factor, as a row for each query.
    fn rows_of<'b>(&self, lines: &mut [f32], factors: &Line, buffer: &'b mut Buffer) -> Rows<'b> {
        each_lane!(self, |s, at| {
            for line in lines.as_chunks_mut().0 {
                set(s, line, at, get(s, line, at) * get(s, factors, at));
            }
        });
        let width = lines.len() / QUERIES;
        let values = buffer.take(self.lanes() * width);
        transpose(self.isa, (lines, QUERIES), [width, self.lanes()], (values, width));
        Rows::new(values, self.q.count, width)
    }

    pub fn forward<'b>(&self, space: &'b mut Workspace) -> Rows<'b> {
        let (largest, mut sums) = (self.scores(space), [0.0; QUERIES]);
        let output = space.result_lines.take(self.v.rows.stride * QUERIES);
        output.fill(0.0);
        for (first, block) in self.blocks(&mut space.weights) {
            self.exponentiate(block, &largest, &mut sums);
            self.mix(self.v, first, block, output, &mut space.pairs[2]);
        }
        self.rows_of(output, &sums.map(reciprocal), &mut space.result)
    }

    /// Returns the gradient of the queries before `scale`, and adds to those of the keys and values.
    pub fn backward<'b>(
        &self,
        dy: Rows,
        scale: f32,
        [dk, dv]: [&mut [f32]; 2],
        space: &'b mut Workspace,
    ) -> Rows<'b> {
        let (largest, mut sums, mut means) = (self.scores(space), [0.0; QUERIES], [0.0; QUERIES]);
        let dy_lines = self.lines(dy, &mut space.operand_lines, &mut space.pairs[1]);
        let blocks = self.blocks(&mut space.weights).zip(self.blocks(&mut space.weight_gradients));
        let mut blocks: Vec<_> = blocks.collect();
        for ((first, weights), (_, gradients)) in &mut blocks {
            self.exponentiate(weights, &largest, &mut sums);
            self.dot(self.v, *first, dy_lines, gradients);
            each_lane!(self, |s, at| {
                let mut sum = s.splat(0.0);
                for (weight, gradient) in weights.iter().zip(&**gradients) {
                    sum = sum + get(s, weight, at) * get(s, gradient, at);
                }
                let sum = get(s, &means, at) + sum;
                set(s, &mut means, at, sum);
            });
        }
        let (shares, dq) =
            (sums.map(reciprocal), space.result_lines.take(self.k.rows.stride * QUERIES));
        dq.fill(0.0);
        let [for_q, for_dy, pairs] = &mut space.pairs;
        let q = self.across(self.q.operand(), [self.lanes(), self.q.stride], for_q);
        let dy = self.across(dy.operand(), [self.lanes(), dy.stride], for_dy);
        for ((first, weights), (_, gradients)) in blocks {
            each_lane!(self, |s, at| {
                let share = get(s, &shares, at);
                let mean = get(s, &means, at) * share;
                for (weights, gradients) in weights.iter_mut().zip(&mut *gradients) {
                    let weight = get(s, weights, at) * share;
                    set(s, weights, at, weight);
                    set(s, gradients, at, weight * (get(s, gradients, at) - mean));
                }
            });
            self.spread(weights, dy, first, dv, pairs);
            self.spread(gradients, q, first, dk, pairs);
            self.mix(self.k, first, gradients, dq, pairs);
        }
        self.rows_of(dq, &[scale; QUERIES], &mut space.result)
    }
}

/// `e^x` within 6e-5, which is about the rounding to int16, for `x` up to zero. It is zero below [`FLOOR`].
#[inline(always)]
fn rough_exp<const N: usize, S: Vector<N>>(s: S, x: S::F) -> S::F {
    let shifted = s.mul_add(x, s.splat(LOG2_E), s.splat(SHIFTER));
    let rest = s.mul_add(shifted - s.splat(SHIFTER), s.splat(-LN_2), x);
    let mut series = s.splat(1.0 / 24.0);
    for factorial in [6.0, 2.0, 1.0, 1.0] {
        series = s.mul_add(series, rest, s.splat(1.0 / factorial));
    }
    let power = s.with_bits(s.bits(series) + (s.bits(shifted) << 23));
    s.if_less(x, s.splat(FLOOR), s.splat(0.0), power)
}

/// Zero for a query that sees no key.
fn reciprocal(sum: f32) -> f32 {
    if sum == 0.0 { 0.0 } else { 1.0 / sum }
}
