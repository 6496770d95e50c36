//! Summing again, in f32, the outputs that the integer engine's rounding may have spoilt.
//!
//! That rounding is relative to a lane's norm. It is far below FP8's own unless an outlier makes up
//! the norm and its partner is about zero, and then the output is small beside the norms. So the
//! check needs only a finished tile and the lanes' steps.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::engine::{Buffer, Engine, PANEL};
use super::matrix::Matrix;
use super::{Tile, slabs};
use crate::kernels::cast::Elements;
use crate::kernels::round::decode_finite;
use crate::kernels::simd::{At, Avx2, Isa, LANES, Simd, Vector, each_vector};

/// Rounding adds about 2^13 to an integer sum, so one of this size is within 2%.
const TRUSTED: f32 = (1 << 19) as f32;

/// Up to this many outputs of a block are summed one by one.
const FEW: usize = 8;

/// For each panel of an operand, what one integer step of each lane is worth over the whole depth.
pub(super) type Steps<'a> = &'a [[f32; PANEL]];

/// Mends `tile`, the product of `a` and `b`. An output stands if the rounding that it may have is
/// small beside the largest output of both its row and its column, in its block of 16 by 16.
pub(super) fn mend(
    s: Avx2,
    isa: Isa,
    [(a, a_steps), (b, b_steps)]: [(Matrix, Steps); 2],
    tile: &mut Tile,
) {
    s.enable(
        #[inline(always)]
        || {
            let mut b_largest = Vec::with_capacity(b_steps.len());
            for steps in b_steps {
                b_largest.push(largest(s, steps));
            }
            for (i, a_steps) in a_steps.iter().enumerate() {
                let a_largest = largest(s, a_steps);
                for (j, (b_steps, &b_largest)) in b_steps.iter().zip(&b_largest).enumerate() {
                    let corner = &mut tile.values[(i * tile.stride + j) * PANEL..];
                    let rows = (a.lanes - i * PANEL).min(PANEL);
                    let limits = [(a_steps, b_largest), (b_steps, a_largest)];
                    if !is_sound(s, corner, (rows, tile.stride), limits) {
                        let (a, b) = (
                            a.lanes(i * PANEL..(i + 1) * PANEL),
                            b.lanes(j * PANEL..(j + 1) * PANEL),
                        );
                        mend_block(s, isa, [(a, a_steps), (b, b_steps)], corner, tile.stride);
                    }
                }
            }
        },
    );
}

#[inline(always)]
fn halves(s: Avx2, line: &[f32]) -> [<Avx2 as Vector<LANES>>::U; 2] {
    let halves: [[f32; LANES]; 2] = cast(line[..PANEL].as_chunks::<PANEL>().0[0]);
    [s.magnitude(s.floats(halves[0])), s.magnitude(s.floats(halves[1]))]
}

#[inline(always)]
fn largest(s: Avx2, steps: &[f32; PANEL]) -> f32 {
    let [left, right] = halves(s, steps);
    s.largest(s.max_word(left, right))
}

/// Whether every row and column reaches its step times the other operand's largest, times [`TRUSTED`].
#[inline(always)]
fn is_sound(
    s: Avx2,
    corner: &[f32],
    (rows, stride): (usize, usize),
    [(a_steps, b_largest), (b_steps, a_largest)]: [(&[f32; PANEL], f32); 2],
) -> bool {
    // One bit for each lane that is below its limit. NaN is not.
    let below = |sizes, limits| {
        let [sizes, limits]: [__m256; 2] = cast([s.to_words(sizes), s.to_words(s.bits(limits))]);
        // SAFETY: `s` proves that the processor has AVX.
        unsafe { _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(sizes, limits)) }
    };
    let (mut columns, mut has_small_row) = ([s.splat_word(0); 2], false);
    let row_factor = s.splat(b_largest * TRUSTED);
    for (row, &step) in a_steps[..rows].iter().enumerate() {
        let [left, right] = halves(s, &corner[row * stride..]);
        columns = [s.max_word(columns[0], left), s.max_word(columns[1], right)];
        has_small_row |= below(s.max_word(left, right), s.splat(step) * row_factor) == 0xFF;
    }
    let ([left, right], column_factor) = (halves(s, b_steps), s.splat(a_largest * TRUSTED));
    let small_columns = below(columns[0], s.with_bits(left) * column_factor)
        | below(columns[1], s.with_bits(right) * column_factor);
    !has_small_row && small_columns == 0
}

#[cold]
fn mend_block(
    s: Avx2,
    isa: Isa,
    [(a, a_steps), (b, b_steps)]: [(Matrix, &[f32; PANEL]); 2],
    corner: &mut [f32],
    stride: usize,
) {
    let (mut rows, mut columns) = ([0f32; PANEL], [0f32; PANEL]);
    let cells = || (0..a.lanes).flat_map(|i| (0..b.lanes).map(move |j| (i, j)));
    for (i, j) in cells() {
        let size = corner[i * stride + j].abs();
        (rows[i], columns[j]) = (rows[i].max(size), columns[j].max(size));
    }
    let is_doubtful =
        |&(i, j): &(usize, usize)| rows[i].min(columns[j]) < a_steps[i] * TRUSTED * b_steps[j];
    let doubtful: Vec<_> = cells().filter(is_doubtful).collect();
    if doubtful.len() <= FEW {
        for (i, j) in doubtful {
            corner[i * stride + j] = dot(s, a.lanes(i..i + 1), b.lanes(j..j + 1));
        }
        return;
    }
    let (engine, mut block) = (Engine::exact(isa), [0.0; PANEL * PANEL]);
    let mut buffers: [Buffer; 2] = Default::default();
    for (a, b) in slabs(engine, a).zip(slabs(engine, b)) {
        let [left, right] = buffers.each_mut().map(|buffer| buffer.take(engine.panel_len(a.depth)));
        engine.pack(a, left);
        engine.pack(b, right);
        engine.multiply(left, right, a.depth, &mut block, true);
    }
    cells().for_each(|(i, j)| corner[i * stride + j] = block[i * PANEL + j]);
}

/// The product of two single lanes.
fn dot(s: Avx2, a: Matrix, b: Matrix) -> f32 {
    let (Elements::Fp8(a_codes, a_format, a_decode), Elements::Fp8(b_codes, b_format, b_decode)) =
        (a.elements, b.elements)
    else {
        unreachable!("the int16 engine is only chosen for FP8 operands");
    };
    let sum = s.enable(
        #[inline(always)]
        || {
            let mut sum = s.splat(0.0);
            each_vector!(a.depth, |at| {
                let x = decode_finite(s, a_format, along(a, a_codes, at));
                sum = s.mul_add(x, decode_finite(s, b_format, along(b, b_codes, at)), sum);
            });
            s.sum(sum)
        },
    );
    sum * (a_decode * a_format.half_factor()) * (b_decode * b_format.half_factor())
}

/// Some codes of a matrix's first lane.
#[inline(always)]
fn along(matrix: Matrix, codes: &[u8], at: At) -> [u8; LANES] {
    if !matrix.transposed {
        return at.read(codes);
    }
    std::array::from_fn(
        |lane| if lane < at.len { codes[(at.start + lane) * matrix.stride] } else { 0 },
    )
}
