//! Panels of int16, of which an instruction multiplies twice as many as of f32.
//!
//! Each row of a slab is scaled by the power of two that brings its L2 norm just under 2^15, and
//! rounded to int16. By Cauchy-Schwarz no int32 sum of products can then overflow. FP8 has four
//! significant bits, so only values below 2^-11 of their row's norm are rounded at all.
//! Where that still matters, `mend` sums the output again. Any other format is scaled to that norm
//! exactly, which leaves an error of about 2^-13 of a typical value.
//!
//! A panel is one line of 16 decoding factors, then a line of 16 int16 pairs for each two depths.

use bytemuck::{cast_slice, cast_slice_mut};

use super::floats;
use crate::fp8::Format;
use crate::kernels::cast::Elements;
use crate::kernels::gemm::matrix::Matrix;
use crate::kernels::gemm::micro::PANEL;
use crate::kernels::memory::prefetch_ahead;
use crate::kernels::round::decode_finite;
use crate::kernels::simd::{Avx2, SHIFTER, Vector, enabled};

pub(crate) const SLAB: usize = 256;

/// Panels gathered together, so that a transposed operand is read in whole cache lines.
const GROUP: usize = 4;

/// The codes of one panel: 16 rows side by side for each depth.
type Codes = [[u8; PANEL]; SLAB];

pub(crate) fn panel_len(depth: usize) -> usize {
    PANEL * (1 + depth.div_ceil(2))
}

/// `s` gathers the codes, and `wide`, of which `SIDES` vectors make a line, converts them.
pub(crate) fn pack<const N: usize, const SIDES: usize>(
    s: Avx2,
    wide: impl Vector<N>,
    slab: Matrix,
    panels: &mut [f32],
) {
    let Elements::Fp8(codes, format, decode) = slab.elements else {
        return pack_floats::<N, SIDES, _>(wide, slab, panels);
    };
    let len = panel_len(slab.depth);
    let mut gathered = [[[0; PANEL]; SLAB]; GROUP];
    for (group, panels) in panels.chunks_mut(GROUP * len).enumerate() {
        let first = group * GROUP * PANEL;
        let rows = (slab.rows - first).min(GROUP * PANEL);
        enabled!(s, {
            if slab.transposed {
                gather_across(&codes[first..], slab, rows, &mut gathered);
            } else {
                gather_along(s, &codes[first * slab.stride..], slab, rows, &mut gathered);
            }
        });
        for (codes, panel) in gathered.iter().zip(panels.chunks_mut(len)) {
            let codes = &codes[..slab.depth.next_multiple_of(2)];
            in_either_format::<N, SIDES, _>(wide, codes, format, decode, panel);
        }
    }
}

fn pack_floats<const N: usize, const SIDES: usize, S: Vector<N>>(
    s: S,
    slab: Matrix,
    panels: &mut [f32],
) {
    /// Rounding adds at most 8 to a norm.
    const NORM: f32 = 32750.0;
    let mut gathered = [[0.0; PANEL]; SLAB];
    for (index, panel) in panels.chunks_mut(panel_len(slab.depth)).enumerate() {
        let rows = slab.rows(index * PANEL..(index + 1) * PANEL);
        floats::pack(s, rows, gathered[..slab.depth].as_flattened_mut());
        let pairs: &[[[[f32; N]; SIDES]; 2]] =
            cast_slice(&gathered[..slab.depth.next_multiple_of(2)]);
        enabled!(
            s,
            to_integers(
                s,
                pairs,
                #[inline(always)]
                |lanes| s.floats(lanes),
                #[inline(always)]
                |norm| s.splat(NORM) / norm,
                1.0,
                panel,
            )
        );
    }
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
fn gather_across(codes: &[u8], slab: Matrix, rows: usize, gathered: &mut [Codes; GROUP]) {
    for k in 0..slab.depth {
        let stored = &codes[k * slab.stride..][..rows];
        prefetch_ahead(stored.as_ptr().wrapping_add(32 * slab.stride), rows);
        if let Some(stored) = stored.first_chunk::<{ GROUP * PANEL }>() {
            for (panel, &line) in gathered.iter_mut().zip(stored.as_chunks().0) {
                panel[k] = line;
            }
        } else {
            for (panel, line) in gathered.iter_mut().zip(stored.chunks(PANEL)) {
                panel[k] = padded(line, line.len());
            }
        }
    }
}

#[inline(always)]
fn gather_along(s: Avx2, codes: &[u8], slab: Matrix, rows: usize, gathered: &mut [Codes; GROUP]) {
    for (first, panel) in (0..rows).step_by(PANEL).zip(gathered) {
        let (codes, rows) = (&codes[first * slab.stride..], rows - first);
        for (k, out) in (0..slab.depth).step_by(PANEL).zip(panel.as_chunks_mut().0) {
            let mut square = [[0; PANEL]; PANEL];
            if rows >= PANEL && k + PANEL <= slab.depth {
                for (row, line) in square.iter_mut().enumerate() {
                    line.copy_from_slice(&codes[row * slab.stride + k..][..PANEL]);
                }
                *out = s.transpose_bytes(square);
            } else {
                for (row, line) in square.iter_mut().enumerate().take(rows) {
                    *line = padded(&codes[row * slab.stride + k..], slab.depth - k);
                }
                *out = s.transpose_bytes(square);
            }
        }
    }
}

/// Naming the formats lets their constants fold into the loops.
fn in_either_format<const N: usize, const SIDES: usize, S: Vector<N>>(
    s: S,
    codes: &[[u8; PANEL]],
    format: Format,
    decode: f32,
    panel: &mut [f32],
) {
    enabled!(s, {
        if format == Format::E4M3 {
            from_codes::<N, SIDES, S>(s, codes, Format::E4M3, decode, panel);
        } else {
            from_codes::<N, SIDES, S>(s, codes, Format::E5M2, decode, panel);
        }
    });
}

#[inline(always)]
fn from_codes<const N: usize, const SIDES: usize, S: Vector<N>>(
    s: S,
    codes: &[[u8; PANEL]],
    format: Format,
    decode: f32,
    panel: &mut [f32],
) {
    let pairs: &[[[[u8; N]; SIDES]; 2]] = cast_slice(codes);
    to_integers(
        s,
        pairs,
        #[inline(always)]
        |codes| decode_finite(s, format, codes),
        #[inline(always)]
        |norm| s.splat(16384.0) / s.with_bits(s.bits(norm) & s.splat_word(0x7F80_0000)),
        decode * format.half_factor(),
        panel,
    );
}

/// `pairs` are the rows' values at two depths each, which are worth `unit` times what `widen` makes of them.
#[inline(always)]
fn to_integers<const N: usize, const SIDES: usize, T: Copy, S: Vector<N>>(
    s: S,
    pairs: &[[[[T; N]; SIDES]; 2]],
    widen: impl Fn([T; N]) -> S::F,
    scale_for_norm: impl Fn(S::F) -> S::F,
    unit: f32,
    panel: &mut [f32],
) {
    let mut squares = [[s.splat(0.0); SIDES]; 2];
    for pair in pairs {
        for (depth, squares) in pair.iter().zip(&mut squares) {
            for (&lanes, sum) in depth.iter().zip(squares) {
                let x = widen(lanes);
                *sum = s.mul_add(x, x, *sum);
            }
        }
    }
    let (factors, lines) = panel.split_at_mut(PANEL);
    let mut scales = [s.splat(0.0); SIDES];
    for (side, factors) in factors.as_chunks_mut().0.iter_mut().enumerate() {
        // The margin covers the rounding of the norm; the floor serves a row of zeros.
        let squares = squares[0][side] + squares[1][side];
        let norm = s.mul_add(s.sqrt(squares), s.splat(1.0001), s.splat(1e-12));
        scales[side] = scale_for_norm(norm);
        // Such a row's factor is zero, which tells `mend` that nothing in it was rounded.
        let is_used = s.min(squares * s.splat(1e30), s.splat(1.0));
        *factors = s.to_floats(s.splat(unit) / scales[side] * is_used);
    }
    let lines: &mut [[[u32; N]; SIDES]] = cast_slice_mut(lines);
    for ([even, odd], line) in pairs.iter().zip(lines) {
        for side in 0..SIDES {
            let even = s.bits(s.mul_add(widen(even[side]), scales[side], s.splat(SHIFTER)));
            let odd = s.bits(s.mul_add(widen(odd[side]), scales[side], s.splat(SHIFTER)));
            line[side] = s.to_words((even & s.splat_word(0xFFFF)) | (odd << 16));
        }
    }
}
