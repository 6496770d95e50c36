//! Rounding one vector into each narrow format, and widening it again.

use super::simd::{LANES, Simd};
use crate::fp8::{Format, NoiseKey};

const SIGN: u32 = 0x8000_0000;
const EXPONENT: u32 = 0x7F80_0000;
/// An f32 has 13 more mantissa bits than a half, so this much noise rounds it without bias.
const NOISE_BITS: i32 = 13;
const NOISE_UNIT: f32 = 1.0 / (1 << NOISE_BITS) as f32;

/// The noise of one block, a vector at a time.
pub(crate) struct Noise<S: Simd> {
    next: S::U,
    stride: S::U,
}

impl<S: Simd> Noise<S> {
    #[inline(always)]
    pub fn new(s: S, key: NoiseKey) -> Self {
        let (start, stride) = key.sequence();
        let mut lanes = [start; LANES];
        for (index, lane) in lanes.iter_mut().enumerate() {
            *lane = start.wrapping_add(stride.wrapping_mul(index as u32));
        }
        Self { next: s.words(lanes), stride: s.splat_word(stride.wrapping_mul(LANES as u32)) }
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
    let min_normal = s.splat_word(format.min_normal().to_bits());
    let magnitude = s.min(s.with_bits(s.magnitude(x)), s.splat(format.max));
    let binade = s.max_word(s.bits(magnitude) & s.splat_word(EXPONENT), min_normal);
    let per_step = s.with_bits(s.splat_word(((254 + format.mantissa_bits) as u32) << 23) - binade);
    let steps = magnitude * per_step;
    let steps = match noise {
        None => s.round_to_int(steps),
        Some(noise) => {
            let noise = s.int_to_float(noise >> (32 - NOISE_BITS));
            s.truncate_to_int(s.mul_add(noise, s.splat(NOISE_UNIT), steps))
        }
    };
    // A carry out of the mantissa lands in the exponent, which is the next code up.
    let code = steps + ((binade - min_normal) >> (23 - format.mantissa_bits));
    if format.signed {
        s.to_u8(code | ((s.bits(x) >> 24) & s.splat_word(0x80)))
    } else {
        s.to_u8(code)
    }
}

/// The values of finite codes divided by [`Format::half_factor`], which callers fold into their
/// scale.
#[inline(always)]
pub(crate) fn decode_finite<S: Simd>(s: S, format: Format, codes: [u8; LANES]) -> S::F {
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
pub(crate) fn half_stochastic<S: Simd>(s: S, x: S::F, noise: S::U) -> [u16; LANES] {
    const MIN_NORMAL_HALF: u32 = (127 - 14) << 23;
    let binade = s.max_word(s.bits(x) & s.splat_word(EXPONENT), s.splat_word(MIN_NORMAL_HALF));
    let f32_step = (binade - s.splat_word(23 << 23)) | (s.bits(x) & s.splat_word(SIGN));
    let noise = s.int_to_float(noise >> (32 - NOISE_BITS));
    s.to_half_truncated(s.mul_add(noise, s.with_bits(f32_step), x))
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
pub(crate) fn widen_bf16<S: Simd>(s: S, bits: [u16; LANES]) -> S::F {
    s.with_bits(s.widen_u16(bits) << 16)
}
