//! A tile of queries against its keys.
//!
//! The scores have a line for each key, with the queries side by side. So a query's softmax stays in
//! its own lane, which gives the same bits at every vector width, and keys and values need no packing.

use std::ops::Range;

use super::product::{PADDING, Product};
use crate::kernels::cast::{Elements, with_loader};
use crate::kernels::scratch::Buffer;
use crate::kernels::simd::{Isa, Simd, Vector, each_vector, vectorised};

pub(super) const QUERIES: usize = 64;

/// Keys that are taken together, while their scores are in the first-level cache.
const KEYS: usize = 64;

/// A score this far below the largest has no weight. Its products could be subnormal, which is slow.
const FLOOR: f32 = -60.0;

/// One value for each query.
type Line = [f32; QUERIES];

/// One row for each token, with zeros up to [`PADDING`] in both dimensions.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    values: &'a [f32],
    pub count: usize,
    stride: usize,
}

impl<'a> Rows<'a> {
    pub fn len(count: usize, width: usize) -> usize {
        count.next_multiple_of(PADDING) * width.next_multiple_of(PADDING)
    }

    pub fn new(values: &'a [f32], count: usize, width: usize) -> Self {
        Self { values, count, stride: width.next_multiple_of(PADDING) }
    }

    pub fn read<'b>(
        isa: Isa,
        rows: impl ExactSizeIterator<Item = Elements<'b>>,
        width: usize,
        factor: f32,
        buffer: &'a mut Buffer,
    ) -> Self {
        let (count, stride) = (rows.len(), width.next_multiple_of(PADDING));
        let values = buffer.take(Self::len(count, width));
        values[if stride == width { count * stride } else { 0 }..].fill(0.0);
        vectorised!(isa, |s| for (row, out) in rows.zip(values.chunks_mut(stride)) {
            with_loader!(s, row, |load| each_vector!(width, |at| {
                s.store(out, at, load(at) * s.splat(factor));
            }));
        });
        Self { values, count, stride }
    }

    #[inline(always)]
    pub fn row(self, index: usize) -> &'a [f32] {
        &self.values[index * self.stride..][..self.stride]
    }

    fn padded_count(self) -> usize {
        self.count.next_multiple_of(PADDING)
    }

    /// A line for each column.
    fn to_lines(self, isa: Isa, buffer: &mut Buffer) -> &[f32] {
        let lines = buffer.take(self.stride * QUERIES);
        transpose(
            isa,
            (self.values, self.stride),
            [self.padded_count(), self.stride],
            (lines, QUERIES),
        );
        lines
    }
}

/// Each slice comes with its stride.
fn transpose(isa: Isa, from: (&[f32], usize), [rows, cols]: [usize; 2], to: (&mut [f32], usize)) {
    vectorised!(isa, dividing PADDING, |s| for i in (0..rows).step_by(s.lanes()) {
        for j in (0..cols).step_by(s.lanes()) {
            let mut square = [s.to_floats(s.splat(0.0)); _];
            for (row, lanes) in square.iter_mut().enumerate() {
                lanes.copy_from_slice(&from.0[(i + row) * from.1 + j..][..s.lanes()]);
            }
            for (col, lanes) in s.transpose_floats(square).iter().enumerate() {
                to.0[(j + col) * to.1 + i..][..s.lanes()].copy_from_slice(lanes);
            }
        }
    });
}

#[derive(Default)]
pub(super) struct Workspace {
    operand_lines: Buffer,
    weights: Buffer,
    weight_gradients: Buffer,
    result_lines: Buffer,
    result: Buffer,
}

pub(super) struct Tile<'a> {
    pub isa: Isa,
    /// Already scaled.
    pub q: Rows<'a>,
    pub k: Rows<'a>,
    pub v: Rows<'a>,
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

    /// The keys that any query sees, widened to whole paddings.
    fn keys(&self) -> Range<usize> {
        let [least, greatest] = self.distances;
        let [start, end] = [least, greatest + self.q.count as i64]
            .map(|key| key.clamp(0, self.k.count as i64) as usize);
        if start < end { start / PADDING * PADDING..end.next_multiple_of(PADDING) } else { 0..0 }
    }

    /// A line for each of [`Self::keys`], in blocks with their first keys.
    fn blocks<'b>(&self, buffer: &'b mut Buffer) -> impl Iterator<Item = (usize, &'b mut [Line])> {
        let lines = buffer.take(self.keys().len() * QUERIES).as_chunks_mut().0;
        self.keys().step_by(KEYS).zip(lines.chunks_mut(KEYS))
    }

    /// Fills `block` with the dot products of `rows`, from `first` on, and the queries' `lines`.
    fn dot(&self, rows: Rows, first: usize, lines: &[f32], block: &mut [Line]) {
        let a = (&rows.values[first * rows.stride..], [rows.stride, 1]);
        let dims = [block.len(), self.lanes(), rows.stride];
        Product { a, b: (lines, QUERIES), dims }.run(self.isa, block.as_flattened_mut(), false);
    }

    /// Adds to `lines` each query's sum of `rows`, from `first` on, under its weights in `block`.
    fn mix(&self, rows: Rows, first: usize, block: &[Line], lines: &mut [f32]) {
        let a = (&rows.values[first * rows.stride..], [1, rows.stride]);
        let dims = [rows.stride, self.lanes(), block.len()];
        Product { a, b: (block.as_flattened(), QUERIES), dims }.run(self.isa, lines, true);
    }

    /// Adds to `sums`, from row `first` on, each key's sum of the queries' `rows` under its line.
    fn spread(&self, block: &[Line], rows: Rows, first: usize, sums: &mut [f32]) {
        let (a, b) = ((block.as_flattened(), [QUERIES, 1]), (rows.values, rows.stride));
        let dims = [block.len(), rows.stride, rows.count];
        Product { a, b, dims }.run(self.isa, &mut sums[first * rows.stride..], true);
    }

    /// Adds the bias to a key's scores, and hides it from the queries that do not see it.
    fn mask(&self, key: usize, line: &mut Line) {
        if key >= self.k.count {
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
        let q = self.q.to_lines(self.isa, &mut space.operand_lines);
        let mut largest = [f32::MIN; QUERIES];
        for (first, block) in self.blocks(&mut space.weights) {
            self.dot(self.k, first, q, block);
            (first..).zip(&mut *block).for_each(|(key, line)| self.mask(key, line));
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
                let weight = s.exp_above(get(s, line, at) - shift, FLOOR);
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
        let output = space.result_lines.take(self.v.stride * QUERIES);
        output.fill(0.0);
        for (first, block) in self.blocks(&mut space.weights) {
            self.exponentiate(block, &largest, &mut sums);
            self.mix(self.v, first, block, output);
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
        let dy_lines = dy.to_lines(self.isa, &mut space.operand_lines);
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
        let (shares, dq) = (sums.map(reciprocal), space.result_lines.take(self.k.stride * QUERIES));
        dq.fill(0.0);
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
            self.spread(weights, dy, first, dv);
            self.spread(gradients, self.q, first, dk);
            self.mix(self.k, first, gradients, dq);
        }
        self.rows_of(dq, &[scale; QUERIES], &mut space.result)
    }
}

/// Zero for a query that sees no key.
fn reciprocal(sum: f32) -> f32 {
    if sum == 0.0 { 0.0 } else { 1.0 / sum }
}
