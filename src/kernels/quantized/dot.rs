//! Products of a few inputs with the codes as they lie, as in generation.
//!
//! Each group of an input is rounded to int16, which is within 2^-16 of its largest value, and its product with
//! a group of codes is an exact integer. An output's bits depend on no other input.

use super::span::{GROUP, SPAN, with_layout};
use super::{Layout, QuantizedValues};
use crate::fp8::WeightFormat;
use crate::kernels::simd::{Isa, LANES, SHIFTER, Simd, vectorised};

/// One span of an input.
#[derive(Clone, Copy, Default)]
#[repr(align(32))]
struct Span {
    /// Each half of each group, as pairs of int16 in the order of the codes.
    words: [[[u32; LANES]; 2]; LANES],
    steps: [f32; LANES],
    /// Of the rounded values of the groups' first halves, of their second ones, and of both.
    negated_sums: [[f32; LANES]; 3],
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
        let (first, second) = (s.sums(sums[0]), s.sums(sums[1]));
        let steps = s.splat(0.0) - s.floats(self.steps);
        self.negated_sums = [
            s.to_floats(first * steps),
            s.to_floats(second * steps),
            s.to_floats((first + second) * steps),
        ];
    }

    /// `sum`, plus the product of one of its groups with `codes`.
    #[inline(always)]
    fn add_group<S: Simd>(
        &self,
        s: S,
        layout: Layout,
        (codes, group): ([S::U; 2], usize),
        steps: &[[f32; LANES]; 2],
        sum: S::F,
    ) -> S::F {
        let first = s.dot_pairs(codes[0], s.words(self.words[group][0]));
        let second = s.dot_pairs(codes[1], s.words(self.words[group][1]));
        if !layout.is_fine {
            return s.quick_mul_add(s.int_to_float(first + second), s.splat(steps[0][group]), sum);
        }
        let sum = s.quick_mul_add(s.int_to_float(first), s.splat(steps[0][group]), sum);
        s.quick_mul_add(s.int_to_float(second), s.splat(steps[1][group]), sum)
    }
}

impl QuantizedValues<'_> {
    /// Adds to `out`, which has a row for each of `inputs`, its products with the whole rows from the first value on.
    pub fn add_products(self, isa: Isa, inputs: &Inputs, out: &mut [f32]) {
        let (matrix, depth) = (self.matrix, inputs.depth);
        assert!(depth == matrix.dims[1] && self.start.is_multiple_of(depth));
        let (spans, first) = (depth.div_ceil(SPAN), self.start / depth);
        let count = inputs.spans.len() / spans;
        let width = out.len() / count;
        // Where there are too few of either, the last is repeated.
        let input = |index: usize| &inputs.spans[index.min(count - 1) * spans..][..spans];
        let weight = |index: usize| matrix.row(first + index.min(width - 1));
        if count == 1 {
            // The memory is fastest when it is read in a few long runs.
            let apart = width.div_ceil(4);
            return with_layout!(isa, matrix.format, |s, layout| for col in 0..apart {
                let rows = [
                    weight(col),
                    weight(col + apart),
                    weight(col + 2 * apart),
                    weight(col + 3 * apart),
                ];
                let [sums] = products(s, layout, [input(0)], rows, depth);
                out[col..]
                    .iter_mut()
                    .step_by(apart)
                    .zip(sums)
                    .for_each(|(out, sum)| *out += s.sum(sum));
            });
        }
        with_layout!(isa, matrix.format, |s, layout| for col in (0..width).step_by(2) {
            for row in (0..count).step_by(4) {
                let x = [input(row), input(row + 1), input(row + 2), input(row + 3)];
                let sums = products(s, layout, x, [weight(col), weight(col + 1)], depth);
                for (out, sums) in out[row * width..].chunks_mut(width).zip(sums) {
                    for (out, sum) in out[col..].iter_mut().zip(sums) {
                        *out += s.sum(sum);
                    }
                }
            }
        });
    }
}

/// The eight lanes of each input's product with each row of `weights`.
#[inline(always)]
fn products<const ROWS: usize, const COLS: usize, S: Simd>(
    s: S,
    layout: Layout,
    inputs: [&[Span]; ROWS],
    weights: [&[u32]; COLS],
    depth: usize,
) -> [[S::F; COLS]; ROWS] {
    let mut sums = [[s.splat(0.0); COLS]; ROWS];
    // Whole spans have code of their own, with no bounds to check and constant shifts.
    for index in 0..depth / SPAN {
        add_span(s, layout, inputs, weights, (index, LANES), &mut sums);
    }
    if !depth.is_multiple_of(SPAN) {
        add_span(s, layout, inputs, weights, (depth / SPAN, depth % SPAN / GROUP), &mut sums);
    }
    sums
}

/// Adds the products of the spans at `index`, which have `groups`.
#[inline(always)]
fn add_span<const ROWS: usize, const COLS: usize, S: Simd>(
    s: S,
    layout: Layout,
    inputs: [&[Span]; ROWS],
    mut spans: [&[u32]; COLS],
    (index, groups): (usize, usize),
    sums: &mut [[S::F; COLS]; ROWS],
) {
    let mut x = [&inputs[0][index]; ROWS];
    x.iter_mut().zip(inputs).for_each(|(x, spans)| *x = &spans[index]);
    let unlifted = s.floats(std::array::from_fn(|group| 1.0 / (1 << layout.lift(group)) as f32));
    // The steps of each pair, multiplied, for each half of each group.
    let mut steps = [[[[0.0; LANES]; 2]; COLS]; ROWS];
    for (col, span) in spans.iter_mut().enumerate() {
        *span = &span[index * layout.span_words()..][..layout.words_of(groups)];
        let factors = layout.factors(s, span);
        for ((x, sums), steps) in x.iter().zip(&mut *sums).zip(&mut steps) {
            for (half, steps) in steps[col].iter_mut().enumerate().take(layout.halves()) {
                *steps = s.to_floats(factors.steps[half] * (s.floats(x.steps) * unlifted));
                let of_input = s.floats(x.negated_sums[if layout.is_fine { half } else { 2 }]);
                sums[col] = s.quick_mul_add(factors.floors[half], of_input, sums[col]);
            }
        }
    }
    // A vector of the low plane at a time, so that its masks are constants. An input has zeros past its end.
    let per_vector = 8 / layout.low_bits;
    for vector in 0..groups.div_ceil(per_vector) {
        for within in 0..per_vector {
            let group = (vector * per_vector + within) % LANES;
            for (col, span) in spans.into_iter().enumerate() {
                let codes = layout.lifted_codes(s, span, group);
                for ((x, sums), steps) in x.iter().zip(&mut *sums).zip(&steps) {
                    sums[col] = x.add_group(s, layout, (codes, group), &steps[col], sums[col]);
                }
            }
        }
    }
}
