//! Panels of int8, from operands of any format.
//!
//! A row is taken in groups of 64 depths. Each eight values that lie eight apart go through a Hadamard
//! transform. It is orthogonal, so a product does not change, and it spreads an outlier over all eight.
//! Each row of a slab is then scaled and rounded.
//!
//! A panel is a header, whose lines [`SPREADS`], [`OFFSETS`] and [`FACTORS`] name, and then a line for
//! each word of four codes. A group has the words of its first four results, and then those of the others.

mod across;
mod along;
mod rounding;

use bytemuck::cast_slice_mut;

use crate::kernels::gemm::matrix::Matrix;
use crate::kernels::gemm::micro::PANEL;
use crate::kernels::simd::{LANES, Simd, enabled};

pub(crate) const SLAB: usize = 256;
/// The depths over which bounded codes can be summed in 16 bits.
pub(crate) const RUN: usize = 128;
/// The depths that are rotated together.
pub(crate) const GROUP: usize = LANES * LANES;

/// The geometric mean of a row's step and its norm. A product of two gives an output's rounding.
const SPREADS: usize = 0;
/// For signed codes, the integers that undo the other operand's offset. Bounded ones have a line for
/// each run, with an int16 for each half of a word.
pub(crate) const OFFSETS: usize = 1;
/// What one step of each row is worth.
pub(crate) const FACTORS: usize = 3;
pub(crate) const HEADER: usize = 4;

/// A line, as the words of eight rows at a time.
type Sides = [[u32; LANES]; 2];

/// What a word's four bytes hold.
#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(
    not(any(test, target_arch = "x86_64")),
    expect(dead_code, reason = "only x86 needs them all")
)]
pub(crate) enum Codes {
    /// Values within 127.
    Signed,
    /// The same, each plus 128.
    Unsigned,
    /// Values within 127. In each run, those in the low halves of the words have a norm of at most 181,
    /// and so have the others. So a product of two such halves fits an int16, by Cauchy-Schwarz.
    BoundedSigned,
    /// Values within 64 that have such norms, each plus 64.
    BoundedUnsigned,
}

impl Codes {
    /// What is added to each value as it is rounded. Signed ones lose it afterwards.
    fn offset(self) -> u32 {
        if self == Self::BoundedUnsigned { 64 } else { 128 }
    }
}

pub(crate) fn panel_len(depth: usize) -> usize {
    PANEL * (HEADER + depth.next_multiple_of(GROUP) / 4)
}

pub(crate) fn pack(s: impl Simd, slab: Matrix, codes: Codes, panels: &mut [f32]) {
    let (panels, lines): (&mut [Sides], _) =
        (cast_slice_mut(panels), panel_len(slab.depth) / PANEL);
    let target = Target { limits: rounding::Limits::of(codes), offset: codes.offset(), lines };
    if slab.transposed {
        across::pack(s, slab, target, panels);
    } else {
        along::pack(s, slab, target, panels);
    }
    if matches!(codes, Codes::Signed | Codes::BoundedSigned) {
        panels.chunks_mut(lines).for_each(|panel| make_signed(s, codes, panel));
    }
}

/// How the panels of one slab are written.
#[derive(Clone, Copy)]
struct Target {
    limits: rounding::Limits,
    offset: u32,
    /// In a panel.
    lines: usize,
}

/// Takes 128 off each code of `panel`, and fills in its [`OFFSETS`].
fn make_signed(s: impl Simd, codes: Codes, panel: &mut [Sides]) {
    let (header, lines) = panel.split_at_mut(HEADER);
    enabled!(
        s,
        for side in 0..2 {
            let [zero, bytes, low] =
                [s.splat_word(0), s.splat_word(0x00FF_00FF), s.splat_word(0xFFFF)];
            let mut total = zero - s.splat_word(4 * 128 * lines.len() as u32);
            for (run, lines) in lines.chunks_mut(RUN / 4).enumerate() {
                // The sum of the bytes in each half of a word.
                let mut halves = zero;
                for line in lines {
                    let word = s.words(line[side]);
                    halves = halves + (word & bytes) + ((word >> 8) & bytes);
                    line[side] = s.to_words(word ^ s.splat_word(0x8080_8080));
                }
                total = total + (halves & low) + (halves >> 16);
                // Times 64, the 128s of whole groups add up to a multiple of 2^16.
                let negated = ((zero - (halves << 6)) & low) | (zero - (halves >> 16 << 22));
                header[OFFSETS + run][side] = s.to_words(negated);
            }
            if codes == Codes::Signed {
                header[OFFSETS][side] = s.to_words(zero - (total << 7));
            }
        }
    );
}
