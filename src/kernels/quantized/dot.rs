//! Products of a few inputs with the codes as they lie, as in generation.
//!
//! Each group of an input is rounded to int16, which is within 2^-16 of its largest value, and its product with
//! a group of codes is an exact integer. An output's bits depend on no other input.

use super::span::{GROUP, SPAN, with_layout};
use super::{Layout, QuantizedValues};
use crate::kernels::memory::prefetch_line;
use crate::kernels::simd::{Isa, LANES, SHIFTER, Simd, vectorised};

/// How far ahead of its use the weight is fetched, in words.
const AHEAD: usize = 512;

/// One span of an input.
#[derive(Clone, Copy, Default)]
#[repr(align(32))]
struct Span {
    /// Each half of each group, as pairs of int16 in the order of the codes.
    words: [[[u32; LANES]; 2]; LANES],
    steps: [f32; LANES],
    /// Of the rounded values of the groups' first halves, of their second ones, and of both.
    sums: [[f32; LANES]; 3],
}

/// Rounded inputs, one after another.
pub(crate) struct Inputs {
    spans: Vec<Span>,
    depth: usize,
}

impl Inputs {
    /// `x` has rows of `depth`, which is whole groups.
    pub fn new(isa: Isa, x: &[f32], depth: usize) -> Self {
        let mut spans = vec![Span::default(); x.len() / depth * depth.div_ceil(SPAN)];
        let parts = x.chunks(depth).flat_map(|row| row.chunks(SPAN));
        vectorised!(isa, |s| for (span, values) in spans.iter_mut().zip(parts) {
            span.round(s, values.as_chunks().0.as_chunks().0);
        });
        Self { spans, depth }
    }
}

impl Span {
    #[inline(always)]
    fn round<S: Simd>(&mut self, s: S, groups: &[[[f32; LANES]; GROUP / LANES]]) {
        let mut sums = [[s.splat(0.0); LANES]; 2];
        for (group, values) in groups.iter().enumerate() {
            let mut largest = s.splat_word(0);
            for &lanes in values {
                largest = s.max_word(largest, s.magnitude(s.floats(lanes)));
            }
            // The sum keeps a NaN, and serves a group of zeros.
            self.steps[group] = s.largest(largest) / 32767.0 + 1e-37;
            let (scale, shifter) = (s.splat(1.0 / self.steps[group]), s.splat(SHIFTER));
            for (half, &[low, high]) in values.as_chunks().0.iter().enumerate() {
                let (low, high) =
                    (s.floats(low) * scale + shifter, s.floats(high) * scale + shifter);
                self.words[group][half] =
                    s.to_words((s.bits(low) & s.splat_word(0xFFFF)) | (s.bits(high) << 16));
                sums[half][group] = (low - shifter) + (high - shifter);
            }
        }
        let (first, second, steps) = (s.sums(sums[0]), s.sums(sums[1]), s.floats(self.steps));
        self.sums = [
            s.to_floats(first * steps),
            s.to_floats(second * steps),
            s.to_floats((first + second) * steps),
        ];
    }
}

impl QuantizedValues<'_> {
    /// Adds to `out`, which has a row for each of `inputs`, its products with the whole rows from the first value on.
    pub fn add_products(self, isa: Isa, inputs: &Inputs, out: &mut [f32]) {
        /// The rows of the weight that stay in the cache while all inputs pass.
        const BLOCK: usize = 8;
        let (matrix, depth) = (self.matrix, inputs.depth);
        assert!(depth == matrix.dims[1] && self.start.is_multiple_of(depth));
        let per_row = depth.div_ceil(SPAN);
        let (count, first_row) = (inputs.spans.len() / per_row, self.start / depth);
        let width = out.len() / count;
        let input = |index: usize| &inputs.spans[index.min(count - 1) * per_row..][..per_row];
        vectorised!(isa, |s| with_layout!(matrix.format, |layout| {
            for first in (0..width).step_by(BLOCK) {
                for row in (0..count).step_by(4) {
                    for col in first..width.min(first + BLOCK) {
                        let weights = matrix.row(first_row + col);
                        if row + 1 == count {
                            out[row * width + col] +=
                                dot(s, layout, weights, [input(row)], depth)[0];
                            continue;
                        }
                        let x = [input(row), input(row + 1), input(row + 2), input(row + 3)];
                        for (row, sum) in (row..count).zip(dot(s, layout, weights, x, depth)) {
                            out[row * width + col] += sum;
                        }
                    }
                }
            }
        }));
    }
}

#[inline(always)]
fn dot<const ROWS: usize, S: Simd>(
    s: S,
    layout: Layout,
    weights: &[u32],
    x: [&[Span]; ROWS],
    depth: usize,
) -> [f32; ROWS] {
    // Taking two sums in turn halves the wait for each.
    let (mut sums, mut totals) = ([[s.splat(0.0); 2]; ROWS], [0.0; ROWS]);
    for (index, span) in weights.chunks_exact(layout.span_words()).take(depth / SPAN).enumerate() {
        add_span(s, layout, span, (&x, index), LANES, &mut sums);
    }
    if !depth.is_multiple_of(SPAN) {
        let span = &weights[depth / SPAN * layout.span_words()..];
        add_span(s, layout, span, (&x, depth / SPAN), depth % SPAN / GROUP, &mut sums);
    }
    for (total, [even, odd]) in totals.iter_mut().zip(sums) {
        *total = s.sum(even + odd);
    }
    totals
}

/// Adds the products of the first `groups` of a span, which is the one of `index` in each input.
#[inline(always)]
fn add_span<const ROWS: usize, S: Simd>(
    s: S,
    layout: Layout,
    span: &[u32],
    (inputs, index): (&[&[Span]; ROWS], usize),
    groups: usize,
    sums: &mut [[S::F; 2]; ROWS],
) {
    for line in 0..layout.span_words().div_ceil(16) {
        prefetch_line::<true>(span.as_ptr().wrapping_add(AHEAD + 16 * line).cast());
    }
    let (factors, mut steps, mut x) =
        (layout.factors(s, span), [[[0.0; LANES]; 2]; ROWS], [&inputs[0][index]; ROWS]);
    for row in 0..ROWS {
        x[row] = &inputs[row][index];
        for half in 0..layout.halves() {
            steps[row][half] = s.to_floats(factors.steps[half] * s.floats(x[row].steps));
            let of_input = s.floats(x[row].sums[if layout.is_fine { half } else { 2 }]);
            sums[row][half] = sums[row][half] - factors.floors[half] * of_input;
        }
    }
    // From memory a broadcast is only a load, and from a register it would be a slow shuffle.
    let steps = std::hint::black_box(&steps);
    each_group(
        groups,
        #[inline(always)]
        |group: usize| {
            let (codes, bytes) = (layout.codes(s, span, group), s.splat_word(0x00FF_00FF));
            let halves = [codes & bytes, (codes >> 8) & bytes];
            for ((sums, x), steps) in sums.iter_mut().zip(x).zip(steps) {
                let first = s.dot_pairs(halves[0], s.words(x.words[group][0]));
                let second = s.dot_pairs(halves[1], s.words(x.words[group][1]));
                if layout.is_fine {
                    sums[0] =
                        s.quick_mul_add(s.int_to_float(first), s.splat(steps[0][group]), sums[0]);
                    sums[1] =
                        s.quick_mul_add(s.int_to_float(second), s.splat(steps[1][group]), sums[1]);
                } else {
                    let both = s.int_to_float(first + second);
                    *sums = [sums[1], s.quick_mul_add(both, s.splat(steps[0][group]), sums[0])];
                }
            }
        },
    );
}

/// Written out, so that each group's shifts are constants.
#[inline(always)]
fn each_group(count: usize, mut work: impl FnMut(usize)) {
    macro_rules! each {
        ($($group:literal)+) => {$(if $group < count { work($group) })+};
    }
    each!(0 1 2 3 4 5 6 7);
}
