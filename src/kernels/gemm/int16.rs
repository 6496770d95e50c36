//! The integer engine on AVX2, which does twice the multiplications of FMA in an instruction.
//!
//! Each lane of a slab is scaled by the power of two that brings its L2 norm just under 2^15, and
//! rounded to int16. By Cauchy-Schwarz no int32 sum of products can then overflow. FP8 has four
//! significant bits, so only values below 2^-11 of their lane's norm are rounded at all.
//! Where that still matters, `mend` sums the output again.
//!
//! A panel is one line of 16 decoding factors, then a line of 16 int16 pairs for each two depths.

use std::arch::x86_64::*;

use bytemuck::{cast, cast_slice_mut};

use super::engine::PANEL;
use super::matrix::Matrix;
use crate::fp8::Format;
use crate::kernels::cast::Elements;
use crate::kernels::round::decode_finite;
use crate::kernels::simd::{Avx2, Avx512, LANES, Vector};

pub(super) const SLAB: usize = 256;

/// Panels gathered together, so that a transposed operand is read in whole cache lines.
const GROUP: usize = 4;

/// The codes of one panel: 16 lanes side by side for each depth.
type Codes = [[u8; PANEL]; SLAB];

pub(super) fn panel_len(depth: usize) -> usize {
    PANEL * (1 + depth.div_ceil(2))
}

pub(super) fn pack(s: Avx2, wide: Option<Avx512>, slab: Matrix, panels: &mut [f32]) {
    let Elements::Fp8(codes, format, decode) = slab.elements else {
        unreachable!("the int16 engine is only chosen for FP8 operands");
    };
    let len = panel_len(slab.depth);
    let mut gathered = [[[0; PANEL]; SLAB]; GROUP];
    s.enable(
        #[inline(always)]
        || {
            for (group, panels) in panels.chunks_mut(GROUP * len).enumerate() {
                let first = group * GROUP * PANEL;
                let lanes = (slab.lanes - first).min(GROUP * PANEL);
                if slab.transposed {
                    gather_across(s, &codes[first..], slab, lanes, &mut gathered);
                } else {
                    gather_along(s, &codes[first * slab.stride..], slab, lanes, &mut gathered);
                }
                for (codes, panel) in gathered.iter().zip(panels.chunks_mut(len)) {
                    let codes = &codes[..slab.depth.next_multiple_of(2)];
                    match wide {
                        Some(s) => s.enable(
                            #[inline(always)]
                            || {
                                in_either_format::<{ Avx512::LANES }, 1, _>(
                                    s, codes, format, decode, panel,
                                )
                            },
                        ),
                        None => in_either_format::<LANES, 2, _>(s, codes, format, decode, panel),
                    }
                }
            }
        },
    );
}

#[inline(always)]
fn padded(codes: &[u8], len: usize) -> [u8; PANEL] {
    match codes.first_chunk() {
        Some(&line) if len >= PANEL => line,
        _ => {
            let mut line = [0; PANEL];
            line[..len].copy_from_slice(&codes[..len]);
            line
        }
    }
}

#[inline(always)]
fn gather_across(s: Avx2, codes: &[u8], slab: Matrix, lanes: usize, gathered: &mut [Codes; GROUP]) {
    for k in 0..slab.depth {
        let row = &codes[k * slab.stride..][..lanes];
        s.prefetch_after(row, 16 * slab.stride);
        if let Some(row) = row.first_chunk::<{ GROUP * PANEL }>() {
            for (panel, &line) in gathered.iter_mut().zip(row.as_chunks().0) {
                panel[k] = line;
            }
        } else {
            for (panel, line) in gathered.iter_mut().zip(row.chunks(PANEL)) {
                panel[k] = padded(line, line.len());
            }
        }
    }
}

#[inline(always)]
fn gather_along(s: Avx2, codes: &[u8], slab: Matrix, lanes: usize, gathered: &mut [Codes; GROUP]) {
    for (first, panel) in (0..lanes).step_by(PANEL).zip(gathered) {
        let (codes, lanes) = (&codes[first * slab.stride..], lanes - first);
        for (k, out) in (0..slab.depth).step_by(PANEL).zip(panel.as_chunks_mut().0) {
            let mut square = [[0; PANEL]; PANEL];
            if lanes >= PANEL && k + PANEL <= slab.depth {
                for (lane, line) in square.iter_mut().enumerate() {
                    line.copy_from_slice(&codes[lane * slab.stride + k..][..PANEL]);
                }
                *out = transpose(s, square);
            } else {
                for (lane, line) in square.iter_mut().enumerate().take(lanes) {
                    *line = padded(&codes[lane * slab.stride + k..], slab.depth - k);
                }
                *out = transpose(s, square);
            }
        }
    }
}

/// Interleaving row `i` with row `i + 8` rotates the bits of each byte's position by one, so four
/// rounds swap its row and column.
#[inline(always)]
fn transpose(_: Avx2, square: [[u8; PANEL]; PANEL]) -> [[u8; PANEL]; PANEL] {
    let mut rows: [__m128i; PANEL] = cast(square);
    for _ in 0..4 {
        let before = rows;
        for i in 0..PANEL / 2 {
            // SAFETY: every x86-64 processor has SSE2.
            unsafe {
                rows[2 * i] = _mm_unpacklo_epi8(before[i], before[i + 8]);
                rows[2 * i + 1] = _mm_unpackhi_epi8(before[i], before[i + 8]);
            }
        }
    }
    cast(rows)
}

/// Naming the formats lets their constants fold into the loops.
#[inline(always)]
fn in_either_format<const N: usize, const SIDES: usize, S: Vector<N>>(
    s: S,
    codes: &[[u8; PANEL]],
    format: Format,
    decode: f32,
    panel: &mut [f32],
) {
    if format == Format::E4M3 {
        to_integers::<N, SIDES, S>(s, codes, Format::E4M3, decode, panel);
    } else {
        to_integers::<N, SIDES, S>(s, codes, Format::E5M2, decode, panel);
    }
}

/// `SIDES` vectors make a line of the panel.
#[inline(always)]
fn to_integers<const N: usize, const SIDES: usize, S: Vector<N>>(
    s: S,
    codes: &[[u8; PANEL]],
    format: Format,
    decode: f32,
    panel: &mut [f32],
) {
    let pairs: &[[[[u8; N]; SIDES]; 2]] =
        codes.as_flattened().as_chunks().0.as_chunks().0.as_chunks().0;
    let mut squares = [[s.splat(0.0); SIDES]; 2];
    for pair in pairs {
        for (depth, squares) in pair.iter().zip(&mut squares) {
            for (&codes, sum) in depth.iter().zip(squares) {
                let x = decode_finite(s, format, codes);
                *sum = s.mul_add(x, x, *sum);
            }
        }
    }
    let (factors, lines) = panel.split_at_mut(PANEL);
    let mut scales = [s.splat(0.0); SIDES];
    for (side, factors) in factors.as_chunks_mut().0.iter_mut().enumerate() {
        // The margin covers the rounding of the norm; the floor serves a lane of zeros.
        let squares = squares[0][side] + squares[1][side];
        let norm = s.mul_add(s.sqrt(squares), s.splat(1.0001), s.splat(1e-12));
        let binade = s.with_bits(s.bits(norm) & s.splat_word(0x7F80_0000));
        scales[side] = s.splat(16384.0) / binade;
        // Such a lane's factor is zero, which tells `mend` that nothing in it was rounded.
        let is_used = s.min(squares * s.splat(1e30), s.splat(1.0));
        *factors = s.to_floats(s.splat(decode * format.half_factor()) / scales[side] * is_used);
    }
    let lines: &mut [[[u32; N]; SIDES]] = cast_slice_mut(lines).as_chunks_mut().0.as_chunks_mut().0;
    for ([even, odd], line) in pairs.iter().zip(lines) {
        for side in 0..SIDES {
            let even = s.round_to_int(decode_finite(s, format, even[side]) * scales[side]);
            let odd = s.round_to_int(decode_finite(s, format, odd[side]) * scales[side]);
            line[side] = s.to_words((even & s.splat_word(0xFFFF)) | (odd << 16));
        }
    }
}

/// Multiplies two panels into the 16 x 16 corner of `tile`.
pub(super) fn multiply(s: Avx2, a: &[f32], b: &[f32], tile: &mut [f32], stride: usize, add: bool) {
    let (a, b) = (a.as_chunks().0, b.as_chunks().0);
    s.enable(
        #[inline(always)]
        || {
            rows::<0, 6>(s, a, b, tile, stride, add);
            rows::<6, 5>(s, a, b, tile, stride, add);
            rows::<11, 5>(s, a, b, tile, stride, add);
        },
    );
}

/// At most six rows fit the sixteen registers.
#[inline(always)]
fn rows<const FIRST: usize, const ROWS: usize>(
    s: Avx2,
    a: &[[f32; PANEL]],
    b: &[[f32; PANEL]],
    tile: &mut [f32],
    stride: usize,
    add: bool,
) {
    let mut sums = [[s.splat_word(0); 2]; ROWS];
    for (a, &b) in a[1..].iter().zip(&b[1..]) {
        let b: [__m256i; 2] = cast(b);
        for (row, sums) in sums.iter_mut().enumerate() {
            let a = cast([a[FIRST + row]; LANES]);
            for (sum, b) in sums.iter_mut().zip(b) {
                // SAFETY: `s` proves that the processor has AVX2.
                *sum = *sum + s.words(cast(unsafe { _mm256_madd_epi16(a, b) }));
            }
        }
    }
    let column_factors: [[f32; LANES]; 2] = cast(b[0]);
    for (row, sums) in sums.into_iter().enumerate() {
        let row_factor = s.splat(a[0][FIRST + row]);
        let out = tile[(FIRST + row) * stride..][..PANEL].as_chunks_mut().0;
        for ((out, sum), factors) in out.iter_mut().zip(sums).zip(column_factors) {
            let before = if add { s.floats(*out) } else { s.splat(0.0) };
            let sum = s.int_to_float(sum) * s.floats(factors);
            *out = s.to_floats(s.mul_add(sum, row_factor, before));
        }
    }
}
