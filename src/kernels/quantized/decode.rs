//! From codes to their values, which f32 holds exactly as llama.cpp computes them.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::span::{Factors, GROUP, SPAN, eight, with_layout};
use super::{Layout, QuantizedMatrix};
use crate::fp8::WeightFormat;
use crate::kernels::memory::{self, prefetch_ahead};
use crate::kernels::parallel::rows_per_task;
use crate::kernels::scratch::Buffer;
use crate::kernels::simd::{Isa, LANES, Simd, Vector, vectorised};

/// The values of one group.
type Group = [[f32; LANES]; GROUP / LANES];

/// Consecutive values of a [`QuantizedMatrix`].
#[derive(Clone, Copy)]
pub(crate) struct QuantizedValues<'a> {
    pub(super) matrix: &'a QuantizedMatrix,
    pub(super) start: usize,
    len: usize,
}

impl<'a> QuantizedValues<'a> {
    pub(super) fn all_of(matrix: &'a QuantizedMatrix) -> Self {
        Self { matrix, start: 0, len: matrix.dims[0] * matrix.dims[1] }
    }

    pub fn len(self) -> usize {
        self.len
    }

    pub fn part(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.len);
        Self { start: self.start + range.start, len: range.len(), ..self }
    }

    pub fn address(self) -> usize {
        self.matrix.words.as_ptr().addr() + self.start
    }

    /// The row of the first value, and its column.
    #[inline(always)]
    fn place(self) -> [usize; 2] {
        let cols = self.matrix.dims[1];
        [self.start / cols, self.start % cols]
    }

    /// Hints that `len` values of some `rows`, counted from the first value's, will be read soon.
    #[inline]
    pub fn prefetch_rows(self, rows: Range<usize>, len: usize) {
        let ([first, col], QuantizedMatrix { layout, stride, words, .. }) =
            (self.place(), self.matrix);
        let spans = col / SPAN..(col + len).div_ceil(SPAN);
        for row in rows {
            let start = (first + row) * stride + spans.start * layout.span_words();
            prefetch_ahead(
                words.as_ptr().wrapping_add(start).cast(),
                4 * spans.len() * layout.span_words(),
            );
        }
    }

    /// Decodes the first `out.len()` values.
    pub fn decode(mut self, isa: Isa, mut out: &mut [f32]) {
        let cols = self.matrix.dims[1];
        while !out.is_empty() {
            let ([row, col], part);
            [row, col] = self.place();
            (part, out) = out.split_at_mut(out.len().min(cols - col));
            if col.is_multiple_of(GROUP) && part.len().is_multiple_of(GROUP) {
                self.matrix.decode_groups(isa, row, col / GROUP..(col + part.len()) / GROUP, part);
            } else {
                part.copy_from_slice(
                    &self.decode_rows(isa, [1, part.len()], &mut Buffer::default()).0[..part.len()],
                );
            }
            self = self.part(part.len()..self.len);
        }
    }

    /// Decodes `len` values of each of `count` rows into `space`, and returns them with their stride.
    pub fn decode_rows(
        self,
        isa: Isa,
        [count, len]: [usize; 2],
        space: &mut Buffer,
    ) -> (&[f32], usize) {
        let [row, col] = self.place();
        let groups = col / GROUP..(col + len.max(1)).div_ceil(GROUP);
        let stride = groups.len() * GROUP;
        let values = space.take(count.max(1) * stride);
        self.matrix.decode_groups(isa, row, groups, &mut values[..count * stride]);
        (&values[col % GROUP..], stride)
    }
}

impl QuantizedMatrix {
    /// Fills `out` with the same `groups` of each row from `first` on.
    fn decode_groups(&self, isa: Isa, first: usize, groups: Range<usize>, out: &mut [f32]) {
        let rows = (first..).zip(cast_slice_mut::<_, Group>(out).chunks_mut(groups.len()));
        with_layout!(isa, self.format, |s, layout| for (row, out) in rows {
            let (row, mut out) = (self.row(row), out.iter_mut());
            for index in groups.start / LANES..groups.end.div_ceil(LANES) {
                let span = &row[index * layout.span_words()..];
                let (factors, first) = (Lines::new(s, layout.factors(s, span)), index * LANES);
                let own = groups.start.max(first) - first..LANES.min(groups.end - first);
                for (group, out) in own.zip(&mut out) {
                    for (out, x) in out.iter_mut().zip(factors.values(s, layout, span, group)) {
                        *out = s.to_floats(x);
                    }
                }
            }
        });
    }

    /// The values of the rows that `row_of` names for `0..count`. `None` gives zeros.
    pub fn values(
        &self,
        isa: Isa,
        count: usize,
        row_of: impl Fn(usize) -> Option<usize> + Sync,
    ) -> Vec<f32> {
        let cols = self.dims[1];
        let [values] =
            memory::generate(count * cols, rows_per_task(cols) * cols, |range, [out]| {
                for (index, out) in (range.start / cols..).zip(out.chunks_mut(cols)) {
                    if let Some(row) = row_of(index) {
                        self.decode_groups(isa, row, 0..cols / GROUP, out);
                    }
                }
            });
        values
    }
}

/// A span's [`Factors`] in memory, from where one group's are broadcast. Each array has the first halves, and
/// then the second ones.
pub(super) struct Lines {
    pub steps: [[f32; LANES]; 2],
    /// The value of the code 0.
    pub lowest: [[f32; LANES]; 2],
}

impl Lines {
    #[inline(always)]
    pub fn new<S: Simd>(s: S, Factors { steps, floors }: Factors<S>) -> Self {
        let zero = s.splat(0.0);
        Self {
            steps: [s.to_floats(steps[0]), s.to_floats(steps[1])],
            lowest: [s.to_floats(zero - floors[0]), s.to_floats(zero - floors[1])],
        }
    }

    #[inline(always)]
    fn values<S: Simd>(&self, s: S, layout: Layout, span: &[u32], group: usize) -> [S::F; 4] {
        let (codes, mut values) = (layout.codes(s, span, group), [s.splat(0.0); 4]);
        for (index, value) in values.iter_mut().enumerate() {
            let half = if layout.is_fine { index / 2 } else { 0 };
            let (step, lowest) =
                (s.splat(self.steps[half][group]), s.splat(self.lowest[half][group]));
            // The product is exact, so it does not matter whether it is rounded.
            *value = s.quick_mul_add(s.int_to_float(eight(s, codes, index)), step, lowest);
        }
        values
    }
}
