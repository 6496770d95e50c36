//! Rounding one vector into each narrow format, and widening it again.

use super::simd::{LANES, Simd, Vector};
use crate::fp8::{Format, NoiseKey};

const SIGN: u32 = 0x8000_0000;
const EXPONENT: u32 = 0x7F80_0000;
pub(super) const MIN_NORMAL_HALF: f32 = 1.0 / (1 << 14) as f32;
/// An f32 has 13 more mantissa bits than a half, so this much noise rounds it without bias.
const NOISE_BITS: i32 = 13;

/// The noise of one block, a vector at a time.
#[derive(Clone, Copy)]
pub(crate) struct Noise<const N: usize, S: Vector<N>> {
    next: S::U,
    stride: S::U,
}

impl<const N: usize, S: Vector<N>> Noise<N, S> {
    #[inline(always)]
    pub fn new(s: S, key: NoiseKey) -> Self {
        let (start, stride) = key.sequence();
        Self {
            next: s.splat_word(start)
                + s.words(std::array::from_fn(|lane| lane as u32)) * s.splat_word(stride),
            stride: s.splat_word(stride.wrapping_mul(N as u32)),
        }
    }

    #[inline(always)]
    pub fn draw(&mut self) -> S::U {
        let drawn = self.next;
        self.next = drawn + self.stride;
        drawn
    }
}

/// Encodes `x`, saturating. Rounds to nearest even, or stochastically when given noise.
///
/// NaN saturates too: callers find it by the maximum, and mark it in the scale.
#[inline(always)]
pub(crate) fn encode<S: Simd>(s: S, format: Format, x: S::F, noise: Option<S::U>) -> [u8; LANES] {
    let sign = s.splat_word(if format.signed { 0x80 } else { 0 });
    s.to_u8(unsigned_code(s, format, x, noise) | ((s.bits(x) >> 24) & sign))
}

/// [`encode`] to nearest for four vectors of a signed format, which pack faster together.
#[inline(always)]
pub(crate) fn encode_four<const N: usize, S: Vector<N>>(
    s: S,
    format: Format,
    x: [S::F; 4],
    scale: S::F,
) -> [[u8; N]; 4] {
    let mut codes = [s.splat_word(0); 4];
    for (code, x) in codes.iter_mut().zip(x) {
        *code = unsigned_code(s, format, x * scale, None);
    }
    s.to_signed_bytes(codes, x)
}

/// [`encode`] with noise for `values` times `scale`. Their number is a multiple of four.
#[inline(always)]
pub(crate) fn store_stochastic<const N: usize, S: Vector<N>>(
    s: S,
    format: Format,
    values: &[S::F],
    scale: f32,
    mut noise: Noise<N, S>,
    out: &mut [[u8; N]],
) {
    for (out, &four) in out.as_chunks_mut::<4>().0.iter_mut().zip(values.as_chunks::<4>().0) {
        let mut codes = [s.splat_word(0); 4];
        for (code, x) in codes.iter_mut().zip(four) {
            *code = unsigned_code(s, format, x * s.splat(scale), Some(noise.draw()));
        }
        *out = s.to_signed_bytes(codes, four);
    }
}

/// The code of `|x|`.
#[inline(always)]
pub(crate) fn unsigned_code<const N: usize, S: Vector<N>>(
    s: S,
    format: Format,
    x: S::F,
    noise: Option<S::U>,
) -> S::U {
    let magnitude = s.min(s.with_bits(s.magnitude(x)), s.splat(format.max));
    let dropped = 23 - format.mantissa_bits;
    match noise {
        // This moves the subnormals into the binade below the smallest normal, where they are
        // spaced as its values are. The code is then the f32's exponent and upper mantissa.
        Some(noise) => {
            let lowest = format.min_normal() / 2.0;
            let bits =
                s.bits(s.max(magnitude, s.mul_add(magnitude, s.splat(0.5), s.splat(lowest))));
            (bits - s.splat_word(lowest.to_bits()) + (noise >> (32 - dropped))) >> dropped
        }
        // Moving would round twice. Adding a number whose last bit is worth one step rounds once.
        None => {
            let min_normal = s.splat_word(format.min_normal().to_bits());
            let binade = s.max_word(s.bits(magnitude) & s.splat_word(EXPONENT), min_normal);
            let rounder = binade + s.splat_word((dropped as u32) << 23);
            let steps = s.bits(magnitude + s.with_bits(rounder)) - rounder;
            steps + ((binade - min_normal) >> dropped)
        }
    }
}

/// The values of finite codes divided by [`Format::half_factor`], which callers fold into their
/// scale.
#[inline(always)]
pub(crate) fn decode_finite<const N: usize, S: Vector<N>>(
    s: S,
    format: Format,
    codes: [u8; N],
) -> S::F {
    let (shift, mask) = format.half_bits();
    s.widen_bytes_as_half(codes, shift, mask)
}

/// The values of any codes, NaN included.
#[inline(always)]
pub(crate) fn decode<S: Simd>(s: S, format: Format, codes: [u8; LANES]) -> S::F {
    let x = decode_finite(s, format, codes) * s.splat(format.half_factor());
    let size = s.with_bits(s.magnitude(x));
    let reserved = s.if_less(size, s.splat(f32::INFINITY), s.splat(f32::NAN), x);
    s.if_less(s.splat(format.max), size, reserved, x)
}

/// Rounds to a half, away from zero with the probability of the part that is cut off. Saturates.
#[inline(always)]
pub(crate) fn half_stochastic<const N: usize, S: Vector<N>>(
    s: S,
    x: S::F,
    noise: S::U,
) -> [u16; N] {
    // Subnormals share one step. The unsigned maximum raises a small positive binade to it, and
    // the signed one a small negative binade.
    let smallest = MIN_NORMAL_HALF.to_bits();
    let binade = s.max_word(s.bits(x) & s.splat_word(SIGN | EXPONENT), s.splat_word(smallest));
    let f32_step = s.max_signed(binade, s.splat_word(SIGN | smallest)) - s.splat_word(23 << 23);
    let noise = s.int_to_float(noise >> (32 - NOISE_BITS));
    s.to_half_truncated(s.mul_add(noise, s.with_bits(f32_step), x))
}

/// [`half_stochastic`] for a value that is not negative, raised to the smallest normal half.
#[inline(always)]
pub(crate) fn positive_half_stochastic<const N: usize, S: Vector<N>>(
    s: S,
    x: S::F,
    noise: S::U,
) -> [u16; N] {
    let raised = s.bits(s.max(x, s.splat(MIN_NORMAL_HALF)));
    s.to_half_truncated(s.with_bits(raised + (noise >> (32 - NOISE_BITS))))
}

/// Rounds to a BF16: to nearest even, or stochastically when given noise. NaN stays NaN.
#[inline(always)]
pub(crate) fn bf16<S: Simd>(s: S, x: S::F, noise: Option<S::U>) -> [u16; LANES] {
    let offset = match noise {
        Some(noise) => noise >> 16,
        None => s.splat_word(0x7FFF) + ((s.bits(x) >> 16) & s.splat_word(1)),
    };
    let rounded = s.with_bits(s.bits(x) + offset);
    let size = s.with_bits(s.magnitude(x));
    s.to_u16(s.bits(s.if_less(size, s.splat(f32::INFINITY), rounded, x)) >> 16)
}

#[inline(always)]
pub(crate) fn widen_bf16<const N: usize, S: Vector<N>>(s: S, bits: [u16; N]) -> S::F {
    s.with_bits(s.raise_u16(bits))
}
