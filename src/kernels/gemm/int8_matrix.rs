//! A constant weight that is rotated and rounded once, to the codes that the int8 micro-kernels multiply.
//!
//! Real weights have weak columns, which meet the outliers of their inputs. One step for a row would bury
//! them, and no product could mend that. So each column is first divided by its size, and a product
//! multiplies its input by those sizes instead.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::matrix::Matrix;
use super::micro::PANEL;
use super::panels::rotated::rounding::{GAIN, Limits, rotate_back};
use super::panels::rotated::{self, Codes, FACTORS, GROUP, HEADER, SLAB};
use super::sums::Term;
use crate::kernels::cast::{Elements, with_loader};
use crate::kernels::memory;
use crate::kernels::parallel::{self, rows_per_task};
use crate::kernels::scratch::Buffer;
use crate::kernels::simd::{Isa, LANES, Simd, Vector, each_vector, vectorised};

/// What is added to each stored code.
pub(super) const STORED_OFFSET: u32 = 64;

pub(crate) struct Int8Matrix {
    pub dims: [usize; 2],
    /// Row-major, with each row's words in the order of a panel's lines.
    words: Vec<u32>,
    /// For each slab of each row, as in a panel.
    factors: Vec<f32>,
    /// The root mean square of each column.
    sizes: Vec<f32>,
}

impl Int8Matrix {
    /// `None` unless the rows are whole groups, and there are some.
    pub fn new(isa: Isa, values: Elements, dims @ [rows, cols]: [usize; 2]) -> Option<Self> {
        if rows * cols == 0 || !cols.is_multiple_of(GROUP) {
            return None;
        }
        let (sizes, slabs) = (column_sizes(isa, values, dims), cols.div_ceil(SLAB));
        let (mut words, mut factors) = (memory::zeroed(rows * cols / 4), vec![0.0; rows * slabs]);
        let tasks = words.chunks_mut(PANEL * cols / 4).zip(factors.chunks_mut(PANEL * slabs));
        let scratch = <[Buffer; 2]>::default;
        parallel::for_each_with(
            tasks.enumerate(),
            scratch,
            |[even, panel], (index, (words, factors))| {
                let even = even.take(4 * words.len());
                values.exact(index * PANEL * cols, even.len()).widen(isa, even);
                for row in even.chunks_mut(cols) {
                    row.iter_mut()
                        .zip(&sizes)
                        .for_each(|(x, size)| *x /= size.max(f32::MIN_POSITIVE));
                }
                let even = Matrix::new(Elements::F32(even), factors.len() / slabs, cols);
                for slab in 0..slabs {
                    let part = even.depths(slab * SLAB..(slab + 1) * SLAB);
                    let panel = panel.take(rotated::panel_len(part.depth));
                    vectorised!(isa, |s| {
                        rotated::pack_under(s, part, Limits::STORED, Codes::BoundedUnsigned, panel);
                    });
                    let lines: &[[u32; PANEL]] = cast_slice(panel);
                    for (row, words) in words.chunks_mut(cols / 4).enumerate() {
                        factors[row * slabs + slab] = f32::from_bits(lines[FACTORS][row]);
                        let own = words[slab * SLAB / 4..].iter_mut().zip(&lines[HEADER..]);
                        own.for_each(|(word, line)| *word = line[row]);
                    }
                }
            },
        );
        Some(Self { dims, words, factors, sizes })
    }

    pub fn matrix(&self) -> Matrix<'_> {
        let [rows, cols] = self.dims;
        let values = Int8Values { matrix: self, start: 0, len: rows * cols, is_sized: true };
        Matrix::new(Elements::Int8(values), rows, cols)
    }

    pub fn bytes(&self) -> [&[u8]; 3] {
        [cast_slice(&self.words), cast_slice(&self.factors), cast_slice(&self.sizes)]
    }
}

fn column_sizes(isa: Isa, values: Elements, [rows, cols]: [usize; 2]) -> Vec<f32> {
    let (mut squares, mut row) = (vec![0.0; cols], vec![0.0; cols]);
    for index in 0..rows {
        values.exact(index * cols, cols).widen(isa, &mut row);
        squares.iter_mut().zip(&row).for_each(|(sum, &x)| *sum += f64::from(x) * f64::from(x));
    }
    squares.into_iter().map(|sum: f64| (sum / rows as f64).sqrt() as f32).collect()
}

/// Consecutive values of an [`Int8Matrix`].
#[derive(Clone, Copy)]
pub(crate) struct Int8Values<'a> {
    matrix: &'a Int8Matrix,
    start: usize,
    len: usize,
    /// Whether they have their columns' sizes. If not, they are what the codes stand for.
    is_sized: bool,
}

impl<'a> Int8Values<'a> {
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

    /// The words from the first value on, which starts a group.
    pub fn words(self) -> &'a [u32] {
        &self.matrix.words[self.start / 4..]
    }

    /// That of the slab in which value `index` lies.
    #[inline(always)]
    pub(super) fn factor_at(self, index: usize) -> f32 {
        let (at, cols) = (self.start + index, self.matrix.dims[1]);
        self.matrix.factors[at / cols * cols.div_ceil(SLAB) + at % cols / SLAB]
    }

    /// Decodes the first `out.len()` values.
    pub fn decode(self, isa: Isa, mut out: &mut [f32]) {
        let (cols, mut space, mut rest) = (self.matrix.dims[1], Buffer::default(), self);
        while let Some(own) = out
            .split_off_mut(..out.len().min(cols - rest.start % cols))
            .filter(|own| !own.is_empty())
        {
            own.copy_from_slice(&rest.decode_rows(isa, [1, own.len()], &mut space).0[..own.len()]);
            rest = rest.part(own.len()..rest.len);
        }
    }

    /// Decodes `len` values of each of `count` rows into `space`, and returns them with their stride.
    pub(super) fn decode_rows(
        self,
        isa: Isa,
        [count, len]: [usize; 2],
        space: &mut Buffer,
    ) -> (&[f32], usize) {
        let Int8Matrix { dims: [_, cols], words, factors, sizes } = self.matrix;
        let (first_row, col) = (self.start / cols, self.start % cols);
        let groups = col / GROUP..(col + len).div_ceil(GROUP).max(col / GROUP + 1);
        let values = space.take(count.max(1) * groups.len() * GROUP);
        let (words, sizes): (&[[[u32; LANES]; 2]], &[Values]) =
            (cast_slice(words), cast_slice(sizes));
        let rows = cast_slice_mut::<_, Values>(values).chunks_mut(groups.len()).take(count);
        vectorised!(isa, |s| for (row, out) in (first_row..).zip(rows) {
            let (words, factors) =
                (&words[row * sizes.len()..], &factors[row * cols.div_ceil(SLAB)..]);
            for (group, out) in groups.clone().zip(out) {
                let (factor, mut x) = (factors[group * GROUP / SLAB] / GAIN, [s.splat(0.0); LANES]);
                let zero = s.splat(-(STORED_OFFSET as f32) * factor);
                for (index, x) in x.iter_mut().enumerate() {
                    let code = s.words(words[group][index / 4]) >> (8 * (index % 4) as i32);
                    *x =
                        s.mul_add(s.int_to_float(code & s.splat_word(0xFF)), s.splat(factor), zero);
                }
                for ((out, x), &sizes) in out.iter_mut().zip(rotate_back(s, x)).zip(&sizes[group]) {
                    *out = s.to_floats(if self.is_sized { x * s.floats(sizes) } else { x });
                }
            }
        });
        (&values[col % GROUP..], groups.len() * GROUP)
    }
}

/// The values of one group.
type Values = [[f32; LANES]; LANES];

/// The codes of `slab`, if they are stored as a panel needs them.
pub(super) fn stored_codes(slab: Matrix<'_>) -> Option<Int8Values<'_>> {
    let Elements::Int8(values) = slab.elements else { return None };
    let starts_a_slab = (values.start % slab.stride).is_multiple_of(SLAB);
    let fits = starts_a_slab && slab.depth.is_multiple_of(GROUP);
    (fits && !values.is_sized && !slab.transposed).then_some(values)
}

/// If `term` can multiply by stored codes: its `a` times their columns' sizes, and its `b` without those.
pub(super) fn input_for_codes<'a>(term: &Term<'a>) -> Option<(Vec<f32>, Matrix<'a>)> {
    let Term { gemm, a, b } = *term;
    let Elements::Int8(values) = b.elements else { return None };
    let sizes = &values.matrix.sizes[..];
    let is_plain = !a.transposed && a.row_scales.is_empty() && !b.transposed;
    if !gemm.is_int8() || !is_plain || b.depth != sizes.len() {
        return None;
    }
    let [sized] =
        memory::generate(a.rows * a.depth, rows_per_task(a.depth) * a.depth, |range, [out]| {
            vectorised!(gemm.isa, |s| for (row, out) in
                (range.start / a.depth..).zip(out.chunks_mut(a.depth))
            {
                with_loader!(s, a.elements.exact(row * a.stride, a.depth), |load| each_vector!(
                    a.depth,
                    |at| {
                        s.store(out, at, load(at) * s.load(sizes, at));
                    }
                ));
            });
        });
    Some((
        sized,
        Matrix { elements: Elements::Int8(Int8Values { is_sized: false, ..values }), ..b },
    ))
}
