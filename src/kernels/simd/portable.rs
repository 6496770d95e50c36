//! Vectors as arrays: runs on any processor, and defines what each operation means.

use std::array::from_fn;
use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Shl, Shr, Sub};

use half::f16;

use super::{LANES, Simd, Vector};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

#[derive(Clone, Copy)]
pub(crate) struct Lanes<T>([T; LANES]);

macro_rules! operator {
    ($lane:ty, $trait:ident, $method:ident, $op:expr) => {
        impl $trait for Lanes<$lane> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(from_fn(|i| $op(self.0[i], other.0[i])))
            }
        }
    };
}
operator!(f32, Add, add, f32::add);
operator!(f32, Sub, sub, f32::sub);
operator!(f32, Mul, mul, f32::mul);
operator!(f32, Div, div, f32::div);
operator!(u32, Add, add, u32::wrapping_add);
operator!(u32, Sub, sub, u32::wrapping_sub);
operator!(u32, BitAnd, bitand, u32::bitand);
operator!(u32, BitOr, bitor, u32::bitor);
operator!(u32, BitXor, bitxor, u32::bitxor);
operator!(u32, Mul, mul, u32::wrapping_mul);

impl Shl<i32> for Lanes<u32> {
    type Output = Self;
    #[inline(always)]
    fn shl(self, count: i32) -> Self {
        Self(self.0.map(|x| x << count))
    }
}

impl Shr<i32> for Lanes<u32> {
    type Output = Self;
    #[inline(always)]
    fn shr(self, count: i32) -> Self {
        Self(self.0.map(|x| x >> count))
    }
}

#[inline(always)]
fn truncate_to_half(x: f32) -> u16 {
    let nearest = f16::from_f32(x);
    nearest.to_bits() - u16::from(nearest.to_f32().abs() > x.abs())
}

impl Vector<LANES> for Portable {
    type F = Lanes<f32>;
    type U = Lanes<u32>;

    #[inline(always)]
    fn floats(self, lanes: [f32; LANES]) -> Self::F {
        Lanes(lanes)
    }
    #[inline(always)]
    fn words(self, lanes: [u32; LANES]) -> Self::U {
        Lanes(lanes)
    }
    #[inline(always)]
    fn to_floats(self, x: Self::F) -> [f32; LANES] {
        x.0
    }
    #[inline(always)]
    fn to_words(self, x: Self::U) -> [u32; LANES] {
        x.0
    }
    #[inline(always)]
    fn to_signed_bytes(self, x: [Self::U; 4], signs: [Self::F; 4]) -> [[u8; LANES]; 4] {
        from_fn(|v| from_fn(|i| x[v].0[i] as u8 | u8::from(signs[v].0[i].is_sign_negative()) << 7))
    }
    #[inline(always)]
    fn raise_u16(self, lanes: [u16; LANES]) -> Self::U {
        Lanes(lanes.map(|lane| u32::from(lane) << 16))
    }
    #[inline(always)]
    fn transpose_floats(self, square: [[f32; LANES]; LANES]) -> [[f32; LANES]; LANES] {
        from_fn(|row| from_fn(|col| square[col][row]))
    }
    #[inline(always)]
    fn widen_half(self, bits: [u16; LANES]) -> Self::F {
        Lanes(bits.map(|bits| f16::from_bits(bits).to_f32()))
    }
    #[inline(always)]
    fn widen_bytes_as_half(self, bytes: [u8; LANES], shift: i32, mask: u16) -> Self::F {
        self.widen_half(bytes.map(|byte| ((byte as i8 as u16) << shift) & mask))
    }
    #[inline(always)]
    fn to_half_truncated(self, x: Self::F) -> [u16; LANES] {
        x.0.map(truncate_to_half)
    }
    #[inline(always)]
    fn bits(self, x: Self::F) -> Self::U {
        Lanes(x.0.map(f32::to_bits))
    }
    #[inline(always)]
    fn with_bits(self, x: Self::U) -> Self::F {
        Lanes(x.0.map(f32::from_bits))
    }
    #[inline(always)]
    fn int_to_float(self, x: Self::U) -> Self::F {
        Lanes(x.0.map(|x| x as i32 as f32))
    }
    #[inline(always)]
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F {
        Lanes(from_fn(|i| a.0[i].mul_add(b.0[i], c.0[i])))
    }
    #[inline(always)]
    fn sqrt(self, x: Self::F) -> Self::F {
        Lanes(x.0.map(f32::sqrt))
    }
    #[inline(always)]
    fn min(self, a: Self::F, b: Self::F) -> Self::F {
        self.if_less(a, b, a, b)
    }
    #[inline(always)]
    fn max(self, a: Self::F, b: Self::F) -> Self::F {
        self.if_less(b, a, a, b)
    }
    #[inline(always)]
    fn if_less(self, a: Self::F, b: Self::F, then: Self::F, otherwise: Self::F) -> Self::F {
        Lanes(from_fn(|i| if a.0[i] < b.0[i] { then.0[i] } else { otherwise.0[i] }))
    }
    #[inline(always)]
    fn max_word(self, a: Self::U, b: Self::U) -> Self::U {
        Lanes(from_fn(|i| a.0[i].max(b.0[i])))
    }
    #[inline(always)]
    fn max_signed(self, a: Self::U, b: Self::U) -> Self::U {
        Lanes(from_fn(|i| (a.0[i] as i32).max(b.0[i] as i32) as u32))
    }
    #[inline(always)]
    fn largest_word(self, x: Self::U) -> u32 {
        x.0.into_iter().fold(0, u32::max)
    }
}

impl Simd for Portable {
    #[inline(always)]
    fn quick_mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F {
        a * b + c
    }
    #[inline(always)]
    fn to_u16(self, x: Self::U) -> [u16; LANES] {
        x.0.map(|x| x as u16)
    }
    #[inline(always)]
    fn to_u8(self, x: Self::U) -> [u8; LANES] {
        x.0.map(|x| x as u8)
    }
    #[inline(always)]
    fn to_half_nearest(self, x: Self::F) -> [u16; LANES] {
        x.0.map(|x| f16::from_f32(x).to_bits())
    }
    #[inline(always)]
    fn dot_pairs(self, a: Self::U, b: Self::U) -> Self::U {
        let product = |a: u32, b: u32| (i32::from(a as i16) * i32::from(b as i16)) as u32;
        Lanes(from_fn(|i| {
            product(a.0[i], b.0[i]).wrapping_add(product(a.0[i] >> 16, b.0[i] >> 16))
        }))
    }
    #[inline(always)]
    fn widen_i8(self, bytes: [u8; LANES]) -> Self::U {
        Lanes(bytes.map(|byte| byte as i8 as u32))
    }
    #[inline(always)]
    fn less_mask(self, a: Self::F, b: Self::F) -> u8 {
        (0..LANES).map(|i| u8::from(a.0[i] < b.0[i]) << i).sum()
    }
}
