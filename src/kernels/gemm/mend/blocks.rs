//! Summing again, in f32, the outputs that rounding to int16 may have spoilt.
//!
//! That rounding is relative to a row's norm. It is far below FP8's own unless an outlier makes up
//! the norm and its partner is about zero, and then the output is small beside the norms. So the
//! check needs only a finished tile and the rows' steps.

use bytemuck::cast;

use super::{Beside, Rounded};
use crate::kernels::cast::Elements;
use crate::kernels::gemm::matrix::Matrix;
use crate::kernels::gemm::micro::{Gemm, PANEL, Side};
use crate::kernels::gemm::tile::Tile;
use crate::kernels::round::decode_finite;
use crate::kernels::scratch::Buffer;
use crate::kernels::simd::{At, Isa, LANES, Simd, Vector, each_vector, vectorised};

/// Rounding adds about 2^13 to an integer sum, so one of this size is within 2%.
const TRUSTED: f32 = (1 << 19) as f32;

/// Up to this many outputs of a block are summed one by one.
const FEW: usize = 8;

/// The steps of one panel.
#[derive(Clone, Copy)]
struct Steps<'a> {
    each: &'a [f32; PANEL],
    largest: f32,
}

impl<'a> Steps<'a> {
    #[inline(always)]
    fn new<S: Simd>(s: S, each: &'a [f32; PANEL]) -> Self {
        let [left, right] = halves(s, each);
        Self { each, largest: s.largest(s.max_word(left, right)) }
    }
}

/// An output's rounding must be small beside the largest outputs in its block of 16 by 16.
pub(super) fn mend(isa: Isa, a: Rounded, b: Rounded, beside: Beside, tile: &mut Tile) {
    vectorised!(isa, |s| {
        let mut b_panels = Vec::with_capacity(b.steps.len());
        for steps in b.steps {
            b_panels.push(Steps::new(s, steps));
        }
        for (i, a_steps) in a.steps.iter().enumerate() {
            let (a_steps, rows) = (Steps::new(s, a_steps), (a.matrix.rows - i * PANEL).min(PANEL));
            for (j, &b_steps) in b_panels.iter().enumerate() {
                let corner = tile.corner(i, j);
                if !is_sound(s, &corner, rows, a_steps, b_steps, beside) {
                    let a = a.matrix.rows(i * PANEL..(i + 1) * PANEL);
                    let b = b.matrix.rows(j * PANEL..(j + 1) * PANEL);
                    mend_block(isa, [a, b], [a_steps, b_steps], beside, corner);
                }
            }
        }
    });
}

/// The magnitudes of the first 16 values.
#[inline(always)]
fn halves<S: Simd>(s: S, line: &[f32]) -> [S::U; 2] {
    let halves: [[f32; LANES]; 2] = cast(line[..PANEL].as_chunks::<PANEL>().0[0]);
    [s.magnitude(s.floats(halves[0])), s.magnitude(s.floats(halves[1]))]
}

/// Whether every row and column reaches its step times the other operand's largest, times [`TRUSTED`].
/// NaN does.
#[inline(always)]
fn is_sound<S: Simd>(s: S, corner: &Tile, rows: usize, a: Steps, b: Steps, beside: Beside) -> bool {
    let (mut columns, mut has_small_row) = ([s.splat_word(0); 2], false);
    let row_factor = s.splat(b.largest * TRUSTED);
    for (row, &step) in a.each[..rows].iter().enumerate() {
        let [left, right] = halves(s, &corner.values[row * corner.stride..]);
        columns = [s.max_word(columns[0], left), s.max_word(columns[1], right)];
        let sizes = s.with_bits(s.max_word(left, right));
        has_small_row |= s.less_mask(sizes, s.splat(step) * row_factor) == u8::MAX;
    }
    let (mut small_columns, column_factor) = (0, s.splat(a.largest * TRUSTED));
    for (sizes, steps) in columns.into_iter().zip(halves(s, b.each)) {
        small_columns |= s.less_mask(s.with_bits(sizes), s.with_bits(steps) * column_factor);
    }
    !has_small_row && (small_columns == 0 || beside == Beside::Row)
}

#[cold]
fn mend_block(
    isa: Isa,
    [a, b]: [Matrix; 2],
    [a_steps, b_steps]: [Steps; 2],
    beside: Beside,
    corner: Tile,
) {
    let Tile { values, stride } = corner;
    let (mut rows, mut columns) = ([0f32; PANEL], [0f32; PANEL]);
    let cells = || (0..a.rows).flat_map(|i| (0..b.rows).map(move |j| (i, j)));
    for (i, j) in cells() {
        let size = values[i * stride + j].abs();
        (rows[i], columns[j]) = (rows[i].max(size), columns[j].max(size));
    }
    let is_doubtful = |&(i, j): &(usize, usize)| {
        let largest = if beside == Beside::Row { rows[i] } else { rows[i].min(columns[j]) };
        largest < a_steps.each[i] * TRUSTED * b_steps.each[j]
    };
    let doubtful: Vec<_> = cells().filter(is_doubtful).collect();
    if doubtful.is_empty() {
        return;
    }
    let scaled = |sum: f32, i: usize, j: usize| sum * b.scale_of_row(j) * a.scale_of_row(i);
    // How an output is summed may follow the number of doubtful ones only if rows may meet.
    let few = if beside == Beside::Row { 0 } else { FEW };
    if doubtful.len() <= few {
        for (i, j) in doubtful {
            values[i * stride + j] = scaled(dot(isa, a.rows(i..i + 1), b.rows(j..j + 1)), i, j);
        }
        return;
    }
    let redone = if beside == Beside::Row { doubtful } else { cells().collect() };
    let block = exact_block(isa, a, b);
    for (i, j) in redone {
        values[i * stride + j] = scaled(block[i * PANEL + j], i, j);
    }
}

/// The product of two panels, without their rows' scales.
fn exact_block(isa: Isa, a: Matrix, b: Matrix) -> [f32; PANEL * PANEL] {
    let (gemm, mut block) = (Gemm::exact(isa), [0.0; PANEL * PANEL]);
    let mut tile = Tile { values: &mut block, stride: PANEL };
    let mut buffers: [Buffer; 2] = Default::default();
    for (a, b) in gemm.slabs(a).zip(gemm.slabs(b)) {
        let len = gemm.kernel.panel_len(a.depth);
        let [left, right] = buffers.each_mut().map(|buffer| buffer.take(len));
        gemm.pack(a, Side::A, left);
        gemm.pack(b, Side::B, right);
        gemm.kernel.multiply(left, right, a.depth, &mut tile, true);
    }
    block
}

/// The same for two single rows.
fn dot(isa: Isa, a: Matrix, b: Matrix) -> f32 {
    let (Elements::Fp8(a_codes, a_format, a_decode), Elements::Fp8(b_codes, b_format, b_decode)) =
        (a.elements, b.elements)
    else {
        unreachable!("other operands are mended by row, which takes whole blocks");
    };
    let sum = vectorised!(isa, |s| {
        let mut sum = s.splat(0.0);
        each_vector!(a.depth, |at| {
            let x = decode_finite(s, a_format, along(a, a_codes, at));
            sum = s.mul_add(x, decode_finite(s, b_format, along(b, b_codes, at)), sum);
        });
        s.sum(sum)
    });
    sum * (a_decode * a_format.half_factor()) * (b_decode * b_format.half_factor())
}

/// Some codes of a matrix's first row.
#[inline(always)]
fn along(matrix: Matrix, codes: &[u8], at: At) -> [u8; LANES] {
    if !matrix.transposed {
        return at.read(codes);
    }
    std::array::from_fn(
        |lane| if lane < at.len { codes[(at.start + lane) * matrix.stride] } else { 0 },
    )
}
