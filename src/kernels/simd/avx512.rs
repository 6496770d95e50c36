//! Sixteen-lane vectors on AVX-512.

use std::arch::x86_64::*;
use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Shl, Shr, Sub};

use bytemuck::cast;

use super::intrinsics::{intrinsics, operator};
use super::{Avx2, Symbol, Vector};

const N: usize = 16;

/// Proof that the processor has AVX-512 F, BW and VNNI: only [`Avx512::detect`] makes one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(Avx2);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vnni");
        Avx2::detect().filter(|_| present).map(Self)
    }

    pub fn avx2(self) -> Avx2 {
        self.0
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Floats(__m512);

#[derive(Clone, Copy)]
pub(crate) struct Words(__m512i);

operator!(Floats, Add, add, _mm512_add_ps);
operator!(Floats, Sub, sub, _mm512_sub_ps);
operator!(Floats, Mul, mul, _mm512_mul_ps);
operator!(Floats, Div, div, _mm512_div_ps);
operator!(Words, Add, add, _mm512_add_epi32);
operator!(Words, Sub, sub, _mm512_sub_epi32);
operator!(Words, BitAnd, bitand, _mm512_and_si512);
operator!(Words, BitOr, bitor, _mm512_or_si512);
operator!(Words, BitXor, bitxor, _mm512_xor_si512);
operator!(Words, Mul, mul, _mm512_mullo_epi32);

impl Shl<i32> for Words {
    type Output = Self;
    intrinsics! {
        fn shl(self, count: i32) -> Self { Self(_mm512_sll_epi32(self.0, _mm_cvtsi32_si128(count))) }
    }
}

impl Shr<i32> for Words {
    type Output = Self;
    intrinsics! {
        fn shr(self, count: i32) -> Self { Self(_mm512_srl_epi32(self.0, _mm_cvtsi32_si128(count))) }
    }
}

impl Vector<N> for Avx512 {
    type F = Floats;
    type U = Words;

    #[inline(always)]
    fn enable<Kernel: Symbol, R>(self, _: Kernel, work: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the processor has the extensions.
        unsafe { Kernel::avx512(work) }
    }

    #[inline(always)]
    fn floats(self, lanes: [f32; N]) -> Floats {
        Floats(cast(lanes))
    }
    #[inline(always)]
    fn words(self, lanes: [u32; N]) -> Words {
        Words(cast(lanes))
    }
    #[inline(always)]
    fn to_floats(self, x: Floats) -> [f32; N] {
        cast(x.0)
    }
    #[inline(always)]
    fn to_words(self, x: Words) -> [u32; N] {
        cast(x.0)
    }
    #[inline(always)]
    fn prefetch_after(self, bytes: &[u8], distance: usize) {
        self.0.prefetch_after(bytes, distance);
    }

    intrinsics! {
        fn to_signed_bytes(self, x: [Words; 4], signs: [Floats; 4]) -> [[u8; N]; 4] {
            // Packing saturates, so it keeps each sign. It also interleaves the vectors' quarters.
            let [a, b, c, d]: [__m512i; 4] = cast([signs[0].0, signs[1].0, signs[2].0, signs[3].0]);
            let signs = _mm512_packs_epi16(_mm512_packs_epi32(a, b), _mm512_packs_epi32(c, d));
            let (low, high) = (_mm512_packs_epi32(x[0].0, x[1].0), _mm512_packs_epi32(x[2].0, x[3].0));
            let signs = _mm512_and_si512(signs, _mm512_set1_epi8(i8::MIN));
            let bytes = _mm512_or_si512(_mm512_packs_epi16(low, high), signs);
            let order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
            cast(_mm512_permutexvar_epi32(order, bytes))
        }
        fn transpose_floats(self, square: [[f32; N]; N]) -> [[f32; N]; N] {
            // Interleaving row `i` with row `i + 8` rotates the bits of each value's position by one,
            // so four rounds swap its row and column.
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            let mut rows: [__m512; N] = cast(square);
            for _ in 0..4 {
                let before = rows;
                for i in 0..8 {
                    rows[2 * i] = _mm512_permutex2var_ps(before[i], low, before[i + 8]);
                    rows[2 * i + 1] = _mm512_permutex2var_ps(before[i], high, before[i + 8]);
                }
            }
            cast(rows)
        }
        fn raise_u16(self, lanes: [u16; N]) -> Words { Words(_mm512_cvtepu16_epi32(cast(lanes))) << 16 }
        fn widen_half(self, bits: [u16; N]) -> Floats { Floats(_mm512_cvtph_ps(cast(bits))) }
        fn widen_bytes_as_half(self, bytes: [u8; N], shift: i32, mask: u16) -> Floats {
            let shifted = _mm256_sll_epi16(_mm256_cvtepi8_epi16(cast(bytes)), _mm_cvtsi32_si128(shift));
            Floats(_mm512_cvtph_ps(_mm256_and_si256(shifted, _mm256_set1_epi16(mask as i16))))
        }
        fn to_half_truncated(self, x: Floats) -> [u16; N] {
            cast(_mm512_cvtps_ph::<_MM_FROUND_TO_ZERO>(x.0))
        }
        fn bits(self, x: Floats) -> Words { Words(_mm512_castps_si512(x.0)) }
        fn with_bits(self, x: Words) -> Floats { Floats(_mm512_castsi512_ps(x.0)) }
        fn int_to_float(self, x: Words) -> Floats { Floats(_mm512_cvtepi32_ps(x.0)) }
        fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
            Floats(_mm512_fmadd_ps(a.0, b.0, c.0))
        }
        fn sqrt(self, x: Floats) -> Floats { Floats(_mm512_sqrt_ps(x.0)) }
        fn min(self, a: Floats, b: Floats) -> Floats { Floats(_mm512_min_ps(a.0, b.0)) }
        fn max(self, a: Floats, b: Floats) -> Floats { Floats(_mm512_max_ps(a.0, b.0)) }
        fn if_less(self, a: Floats, b: Floats, then: Floats, otherwise: Floats) -> Floats {
            Floats(_mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a.0, b.0), otherwise.0, then.0))
        }
        fn max_word(self, a: Words, b: Words) -> Words { Words(_mm512_max_epu32(a.0, b.0)) }
        fn max_signed(self, a: Words, b: Words) -> Words { Words(_mm512_max_epi32(a.0, b.0)) }
        fn largest_word(self, x: Words) -> u32 { _mm512_reduce_max_epu32(x.0) }
    }
}
