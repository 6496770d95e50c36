//! Vectors on NEON, as pairs of its four-lane registers. Every 64-bit Arm processor has it.

use std::arch::aarch64::*;
use std::arch::asm;
use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Shl, Shr, Sub};

use bytemuck::cast;

use super::intrinsics::intrinsics;
use super::{LANES, Simd, Vector};

/// Proof that the processor has NEON: only [`Neon::detect`] makes one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("neon").then_some(Self(()))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Floats([float32x4_t; 2]);

#[derive(Clone, Copy)]
pub(crate) struct Words([uint32x4_t; 2]);

/// `$body` for both halves of each vector that it names.
macro_rules! halves {
    ($($x:ident),+ => $body:expr) => {
        [{ $(let $x = $x.0[0];)+ $body }, { $(let $x = $x.0[1];)+ $body }]
    };
}

macro_rules! operators {
    ($($vector:ident: $trait:ident, $method:ident, $intrinsic:ident;)*) => {$(
        impl $trait for $vector {
            type Output = Self;
            intrinsics! {
                fn $method(self, b: Self) -> Self {
                    let a = self;
                    Self(halves!(a, b => $intrinsic(a, b)))
                }
            }
        }
    )*};
}
operators! {
    Floats: Add, add, vaddq_f32;
    Floats: Sub, sub, vsubq_f32;
    Floats: Mul, mul, vmulq_f32;
    Floats: Div, div, vdivq_f32;
    Words: Add, add, vaddq_u32;
    Words: Sub, sub, vsubq_u32;
    Words: BitAnd, bitand, vandq_u32;
    Words: BitOr, bitor, vorrq_u32;
    Words: BitXor, bitxor, veorq_u32;
    Words: Mul, mul, vmulq_u32;
}

impl Shl<i32> for Words {
    type Output = Self;
    intrinsics! {
        fn shl(self, count: i32) -> Self {
            let x = self;
            Self(halves!(x => vshlq_u32(x, vdupq_n_s32(count))))
        }
    }
}

impl Shr<i32> for Words {
    type Output = Self;
    intrinsics! {
        fn shr(self, count: i32) -> Self {
            let x = self;
            Self(halves!(x => vshlq_u32(x, vdupq_n_s32(-count))))
        }
    }
}

/// Conversions of halves, whose intrinsics ask for an extension that the instructions do not need.
impl Neon {
    intrinsics! {
        fn widened(self, halves: uint16x8_t) -> Floats {
            let (low, high);
            asm!(
                "fcvtl {low:v}.4s, {halves:v}.4h",
                "fcvtl2 {high:v}.4s, {halves:v}.8h",
                low = out(vreg) low,
                high = lateout(vreg) high,
                halves = in(vreg) halves,
                options(pure, nomem, nostack),
            );
            Floats([low, high])
        }
        fn nearest_halves(self, x: Floats) -> uint16x8_t {
            let halves;
            asm!(
                "fcvtn {halves:v}.4h, {low:v}.4s",
                "fcvtn2 {halves:v}.8h, {high:v}.4s",
                halves = out(vreg) halves,
                low = in(vreg) x.0[0],
                high = in(vreg) x.0[1],
                options(pure, nomem, nostack),
            );
            halves
        }
        fn narrowed(self, x: Words) -> uint16x8_t { vuzp1q_u16(cast(x.0[0]), cast(x.0[1])) }
    }
}

impl Vector<LANES> for Neon {
    type F = Floats;
    type U = Words;

    #[inline(always)]
    fn floats(self, lanes: [f32; LANES]) -> Floats {
        Floats(cast(lanes))
    }
    #[inline(always)]
    fn words(self, lanes: [u32; LANES]) -> Words {
        Words(cast(lanes))
    }
    #[inline(always)]
    fn to_floats(self, x: Floats) -> [f32; LANES] {
        cast(x.0)
    }
    #[inline(always)]
    fn to_words(self, x: Words) -> [u32; LANES] {
        cast(x.0)
    }
    #[inline(always)]
    fn bits(self, x: Floats) -> Words {
        Words(cast(x.0))
    }
    #[inline(always)]
    fn with_bits(self, x: Words) -> Floats {
        Floats(cast(x.0))
    }
    #[inline(always)]
    fn to_signed_bytes(self, x: [Words; 4], signs: [Floats; 4]) -> [[u8; LANES]; 4] {
        let signed = |v: usize| x[v] | (self.bits(signs[v]) >> 24) & self.splat_word(0x80);
        [self.to_u8(signed(0)), self.to_u8(signed(1)), self.to_u8(signed(2)), self.to_u8(signed(3))]
    }
    #[inline(always)]
    fn widen_half(self, bits: [u16; LANES]) -> Floats {
        self.widened(cast(bits))
    }
    // NEON's own minimum and maximum treat NaN and the zeros otherwise.
    #[inline(always)]
    fn min(self, a: Floats, b: Floats) -> Floats {
        self.if_less(a, b, a, b)
    }
    #[inline(always)]
    fn max(self, a: Floats, b: Floats) -> Floats {
        self.if_less(b, a, a, b)
    }

    intrinsics! {
        fn transpose_floats(self, square: [[f32; LANES]; LANES]) -> [[f32; LANES]; LANES] {
            // Interleaving row `i` with row `i + 4` rotates the bits of each value's position by one,
            // so three rounds swap its row and column.
            let mut quads: [float32x4_t; 16] = cast(square);
            for _ in 0..3 {
                let before = quads;
                for i in 0..8 {
                    quads[2 * i] = vzip1q_f32(before[i], before[i + 8]);
                    quads[2 * i + 1] = vzip2q_f32(before[i], before[i + 8]);
                }
            }
            cast(quads)
        }
        fn raise_u16(self, lanes: [u16; LANES]) -> Words {
            Words([vmovl_u16(vget_low_u16(cast(lanes))), vmovl_high_u16(cast(lanes))]) << 16
        }
        fn widen_bytes_as_half(self, bytes: [u8; LANES], shift: i32, mask: u16) -> Floats {
            let shifted = vshlq_s16(vmovl_s8(cast(bytes)), vdupq_n_s16(shift as i16));
            self.widened(vandq_u16(cast(shifted), vdupq_n_u16(mask)))
        }
        fn to_half_truncated(self, x: Floats) -> [u16; LANES] {
            // Where the nearest is larger in magnitude, the mask adds -1 to its bits.
            let nearest = self.nearest_halves(x);
            let back = self.widened(nearest);
            cast(vaddq_u16(nearest, self.narrowed(Words(halves!(back, x => vcagtq_f32(back, x))))))
        }
        fn int_to_float(self, x: Words) -> Floats { Floats(halves!(x => vcvtq_f32_s32(cast(x)))) }
        fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
            Floats(halves!(a, b, c => vfmaq_f32(c, a, b)))
        }
        fn sqrt(self, x: Floats) -> Floats { Floats(halves!(x => vsqrtq_f32(x))) }
        fn if_less(self, a: Floats, b: Floats, then: Floats, otherwise: Floats) -> Floats {
            Floats(halves!(a, b, then, otherwise => vbslq_f32(vcltq_f32(a, b), then, otherwise)))
        }
        fn max_word(self, a: Words, b: Words) -> Words { Words(halves!(a, b => vmaxq_u32(a, b))) }
        fn max_signed(self, a: Words, b: Words) -> Words {
            Words(halves!(a, b => cast(vmaxq_s32(cast(a), cast(b)))))
        }
        fn largest_word(self, x: Words) -> u32 { vmaxvq_u32(vmaxq_u32(x.0[0], x.0[1])) }
    }
}

impl Simd for Neon {
    #[inline(always)]
    fn to_u16(self, x: Words) -> [u16; LANES] {
        cast(self.narrowed(x))
    }
    #[inline(always)]
    fn to_half_nearest(self, x: Floats) -> [u16; LANES] {
        cast(self.nearest_halves(x))
    }

    intrinsics! {
        fn to_u8(self, x: Words) -> [u8; LANES] { cast(vmovn_u16(self.narrowed(x))) }
        fn dot_pairs(self, a: Words, b: Words) -> Words {
            Words(halves!(a, b => {
                let (a, b) = (vreinterpretq_s16_u32(a), vreinterpretq_s16_u32(b));
                let low = vmull_s16(vget_low_s16(a), vget_low_s16(b));
                vreinterpretq_u32_s32(vpaddq_s32(low, vmull_high_s16(a, b)))
            }))
        }
        fn widen_i8(self, bytes: [u8; LANES]) -> Words {
            let halves = vmovl_s8(cast(bytes));
            Words(cast([vmovl_s16(vget_low_s16(halves)), vmovl_high_s16(halves)]))
        }
        fn less_mask(self, a: Floats, b: Floats) -> u8 {
            let less = self.narrowed(Words(halves!(a, b => vcltq_f32(a, b))));
            vaddvq_u16(vandq_u16(less, cast([1u16, 2, 4, 8, 16, 32, 64, 128]))) as u8
        }
    }
}
