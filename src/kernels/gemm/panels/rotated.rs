//! Panels of int8, from operands of any format.
//!
//! Each 32 depths of a row go through a Hadamard transform. It is orthogonal, so a product does not
//! change, and it spreads an outlier over all 32. Each row of a slab is then scaled so that its largest
//! value is 127, and rounded. The integer sums are exact, so every micro-kernel gives the same bits.
//!
//! A panel is three lines, which [`SPREADS`], [`FACTORS`] and [`OFFSETS`] name, and then the codes.

use bytemuck::cast_slice_mut;

use super::{Line, floats};
use crate::kernels::gemm::matrix::Matrix;
use crate::kernels::gemm::micro::PANEL;
use crate::kernels::simd::Vector;

pub(crate) const SLAB: usize = 256;

/// The geometric mean of a row's step and its norm. A product of two gives an output's rounding.
const SPREADS: usize = 0;
/// The integers that undo [`Codes::Unsigned`] in the other operand.
pub(crate) const OFFSETS: usize = 1;
/// What one step of each row is worth.
pub(crate) const FACTORS: usize = 2;
pub(crate) const HEADER: usize = 3;

const POINTS: usize = 32;

/// A bit for each depth that is negated first, so that a row's mean does not end up in one value.
const SIGNS: u32 = 0x1D4B_8E27;

/// Panels gathered together, so that a transposed operand is read in whole cache lines.
const GROUP: usize = 3;

/// Adding this leaves the nearest integer in the low mantissa bits.
const SHIFTER: f32 = 12_582_912.0;

/// What a word of a line holds.
#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only x86 needs the others"))]
pub(crate) enum Codes {
    /// Four values.
    Signed,
    /// Four values, each plus 128.
    Unsigned,
    /// Two values of 16 bits.
    Widened,
}

impl Codes {
    pub fn panel_len(self, depth: usize) -> usize {
        let per_word = if self == Self::Widened { 2 } else { 4 };
        PANEL * (HEADER + depth.next_multiple_of(POINTS) / per_word)
    }
}

/// `SIDES` vectors of `s` make a line.
pub(crate) fn pack<const N: usize, const SIDES: usize>(
    s: impl Vector<N>,
    slab: Matrix,
    codes: Codes,
    panels: &mut [f32],
) {
    #[repr(align(64))]
    struct Gathered([Line; GROUP * SLAB]);
    thread_local! {
        static GATHERED: std::cell::RefCell<Box<Gathered>> =
            Box::new(Gathered([[0.0; PANEL]; GROUP * SLAB])).into();
    }
    let (len, padded) = (codes.panel_len(slab.depth), slab.depth.next_multiple_of(POINTS));
    let group = if slab.transposed { GROUP } else { 1 };
    GATHERED.with_borrow_mut(|gathered| {
        for (index, panels) in panels.chunks_mut(group * len).enumerate() {
            let lines = &mut gathered.0[..panels.len() / len * padded];
            let part = slab.rows(index * group * PANEL..(index + 1) * group * PANEL);
            floats::pack(s, part, padded, lines.as_flattened_mut());
            for (lines, panel) in lines.chunks_mut(padded).zip(panels.chunks_mut(len)) {
                s.enable(
                    #[inline(always)]
                    || {
                        for side in 0..SIDES {
                            let lines = cast_slice_mut(lines);
                            let largest = rotate::<N, SIDES, _>(s, lines, side);
                            round(s, lines, side, largest, codes, cast_slice_mut(panel));
                        }
                    },
                );
            }
        }
    });
}

/// A Hadamard transform of `COUNT` values, times the root of that.
#[inline(always)]
fn butterflies<const N: usize, const COUNT: usize, S: Vector<N>>(x: &mut [S::F; COUNT]) {
    for stage in 0..COUNT.ilog2() {
        for low in 0..COUNT {
            let high = low | 1 << stage;
            if high != low {
                (x[low], x[high]) = (x[low] + x[high], x[low] - x[high]);
            }
        }
    }
}

/// Transforms one side of `lines` in two rounds, whose values fit any processor's registers, and
/// returns each row's largest magnitude.
#[inline(always)]
fn rotate<const N: usize, const SIDES: usize, S: Vector<N>>(
    s: S,
    lines: &mut [[[f32; N]; SIDES]],
    side: usize,
) -> S::F {
    let mut largest = s.splat_word(0);
    for block in lines.as_chunks_mut::<POINTS>().0 {
        first_round::<N, SIDES, 0, S>(s, block, side);
        first_round::<N, SIDES, 8, S>(s, block, side);
        first_round::<N, SIDES, 16, S>(s, block, side);
        first_round::<N, SIDES, 24, S>(s, block, side);
        for first in 0..8 {
            let mut four = [s.splat(0.0); 4];
            for (k, x) in four.iter_mut().enumerate() {
                *x = s.floats(block[first + 8 * k][side]);
            }
            butterflies::<N, 4, S>(&mut four);
            for (k, x) in four.into_iter().enumerate() {
                largest = s.max_word(largest, s.magnitude(x));
                block[first + 8 * k][side] = s.to_floats(x);
            }
        }
    }
    s.with_bits(largest)
}

#[inline(always)]
fn first_round<const N: usize, const SIDES: usize, const FIRST: usize, S: Vector<N>>(
    s: S,
    block: &mut [[[f32; N]; SIDES]; POINTS],
    side: usize,
) {
    let mut eight = [s.splat(0.0); 8];
    for (k, x) in eight.iter_mut().enumerate() {
        let sign = if SIGNS >> (FIRST + k) & 1 == 1 { -1.0 } else { 1.0 };
        *x = s.floats(block[FIRST + k][side]) * s.splat(sign);
    }
    butterflies::<N, 8, S>(&mut eight);
    for (k, x) in eight.into_iter().enumerate() {
        block[FIRST + k][side] = s.to_floats(x);
    }
}

/// A row that holds NaN or infinity gets a factor that is not finite.
#[inline(always)]
fn round<const N: usize, const SIDES: usize, S: Vector<N>>(
    s: S,
    lines: &[[[f32; N]; SIDES]],
    side: usize,
    largest: S::F,
    codes: Codes,
    panel: &mut [[[u32; N]; SIDES]],
) {
    let (header, words) = panel.split_at_mut(HEADER);
    // The floor serves a row of zeros.
    let largest = s.max(s.splat(1e-35), largest);
    let (scale, shifter) = (s.splat(127.0) / largest, s.splat(SHIFTER));
    // This takes the shifters' bits out of a word, and makes each of its bytes unsigned.
    let bias = 0x8080_8080u32.wrapping_sub(SHIFTER.to_bits().wrapping_mul(0x0101_0101));
    let flip = s.splat_word(if codes == Codes::Signed { 0x8080_8080 } else { 0 });
    let (mut sums, mut squares) = ([s.splat(0.0); 2], [s.splat(0.0); 4]);
    for (index, four) in lines.as_chunks::<4>().0.iter().enumerate() {
        let mut bits = [s.splat_word(0); 4];
        for k in 0..4 {
            let shifted = s.mul_add(s.floats(four[k][side]), scale, shifter);
            let code = shifted - shifter;
            (sums[k % 2], squares[k]) = (sums[k % 2] + code, s.mul_add(code, code, squares[k]));
            bits[k] = s.bits(shifted);
        }
        let [a, b, c, d] = bits;
        if codes == Codes::Widened {
            words[2 * index][side] = s.to_words((a & s.splat_word(0xFFFF)) | (b << 16));
            words[2 * index + 1][side] = s.to_words((c & s.splat_word(0xFFFF)) | (d << 16));
        } else {
            let unsigned = a + (b << 8) + (c << 16) + (d << 24) + s.splat_word(bias);
            words[index][side] = s.to_words(unsigned ^ flip);
        }
    }
    let factor = largest * s.splat(1.0 / (127.0 * (POINTS as f32).sqrt()));
    let norm = s.sqrt((squares[0] + squares[1]) + (squares[2] + squares[3]));
    header[SPREADS][side] = s.to_words(s.bits(factor * s.sqrt(norm)));
    header[OFFSETS][side] = s.to_words(s.round_to_int((sums[0] + sums[1]) * s.splat(-128.0)));
    header[FACTORS][side] = s.to_words(s.bits(factor));
}
