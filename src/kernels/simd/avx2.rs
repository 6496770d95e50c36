//! Vectors on AVX2, FMA and F16C.

use std::arch::x86_64::*;
use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Shl, Shr, Sub};

use bytemuck::cast;

use super::intrinsics::{intrinsics, operator};
use super::{LANES, Simd, Symbol, Vector};

/// Proof that the processor has AVX2, FMA and F16C: only [`Avx2::detect`] makes one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Floats(__m256);

#[derive(Clone, Copy)]
pub(crate) struct Words(__m256i);

operator!(Floats, Add, add, _mm256_add_ps);
operator!(Floats, Sub, sub, _mm256_sub_ps);
operator!(Floats, Mul, mul, _mm256_mul_ps);
operator!(Floats, Div, div, _mm256_div_ps);
operator!(Words, Add, add, _mm256_add_epi32);
operator!(Words, Sub, sub, _mm256_sub_epi32);
operator!(Words, BitAnd, bitand, _mm256_and_si256);
operator!(Words, BitOr, bitor, _mm256_or_si256);
operator!(Words, BitXor, bitxor, _mm256_xor_si256);
operator!(Words, Mul, mul, _mm256_mullo_epi32);

impl Shl<i32> for Words {
    type Output = Self;
    intrinsics! {
        fn shl(self, count: i32) -> Self { Self(_mm256_sll_epi32(self.0, _mm_cvtsi32_si128(count))) }
    }
}

impl Shr<i32> for Words {
    type Output = Self;
    intrinsics! {
        fn shr(self, count: i32) -> Self { Self(_mm256_srl_epi32(self.0, _mm_cvtsi32_si128(count))) }
    }
}

impl Vector<LANES> for Avx2 {
    type F = Floats;
    type U = Words;

    #[inline(always)]
    fn enable<Kernel: Symbol, R>(self, _: Kernel, work: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the processor has the extensions.
        unsafe { Kernel::avx2(work) }
    }

    #[inline(always)]
    fn floats(self, lanes: [f32; LANES]) -> Floats {
        Floats(cast(lanes))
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
    fn words(self, lanes: [u32; LANES]) -> Words {
        Words(cast(lanes))
    }

    #[inline(always)]
    fn prefetch_after(self, bytes: &[u8], distance: usize) {
        for offset in (0..bytes.len()).step_by(64) {
            // SAFETY: a prefetch reads nothing and never faults, whatever its address.
            unsafe {
                _mm_prefetch::<_MM_HINT_T0>(bytes.as_ptr().wrapping_add(offset + distance).cast())
            };
        }
    }

    intrinsics! {
        fn to_signed_bytes(self, x: [Words; 4], signs: [Floats; 4]) -> [[u8; LANES]; 4] {
            // Packing saturates, so it keeps each sign. It also interleaves the vectors' halves.
            let [a, b, c, d]: [__m256i; 4] = cast([signs[0].0, signs[1].0, signs[2].0, signs[3].0]);
            let signs = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
            let (low, high) = (_mm256_packs_epi32(x[0].0, x[1].0), _mm256_packs_epi32(x[2].0, x[3].0));
            let signs = _mm256_and_si256(signs, _mm256_set1_epi8(i8::MIN));
            let bytes = _mm256_or_si256(_mm256_packs_epi16(low, high), signs);
            cast(_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)))
        }
        fn transpose_floats(self, square: [[f32; LANES]; LANES]) -> [[f32; LANES]; LANES] {
            let rows: [__m256; LANES] = cast(square);
            let mut quads = rows;
            for half in [0, 4] {
                let [a, b, c, d] = [rows[half], rows[half + 1], rows[half + 2], rows[half + 3]];
                let (low_ac, low_bd) = (_mm256_unpacklo_ps(a, c), _mm256_unpacklo_ps(b, d));
                let (high_ac, high_bd) = (_mm256_unpackhi_ps(a, c), _mm256_unpackhi_ps(b, d));
                quads[half] = _mm256_unpacklo_ps(low_ac, low_bd);
                quads[half + 1] = _mm256_unpackhi_ps(low_ac, low_bd);
                quads[half + 2] = _mm256_unpacklo_ps(high_ac, high_bd);
                quads[half + 3] = _mm256_unpackhi_ps(high_ac, high_bd);
            }
            let mut columns = quads;
            for k in 0..4 {
                columns[k] = _mm256_permute2f128_ps::<0x20>(quads[k], quads[k + 4]);
                columns[k + 4] = _mm256_permute2f128_ps::<0x31>(quads[k], quads[k + 4]);
            }
            cast(columns)
        }
        // The broadcast is only a load, so this takes one vector instruction and not two.
        fn raise_u16(self, lanes: [u16; LANES]) -> Words {
            const PLACES: [u32; LANES] = [0x0100, 0x0302, 0x0504, 0x0706, 0x0908, 0x0B0A, 0x0D0C, 0x0F0E];
            let order = _mm256_or_si256(_mm256_slli_epi32::<16>(cast(PLACES)), _mm256_set1_epi32(0xFFFF));
            Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(lanes)), order))
        }
        fn widen_half(self, bits: [u16; LANES]) -> Floats { Floats(_mm256_cvtph_ps(cast(bits))) }
        fn widen_bytes_as_half(self, bytes: [u8; LANES], shift: i32, mask: u16) -> Floats {
            let extended = _mm_cvtepi8_epi16(_mm_cvtsi64_si128(i64::from_le_bytes(bytes)));
            let shifted = _mm_sll_epi16(extended, _mm_cvtsi32_si128(shift));
            Floats(_mm256_cvtph_ps(_mm_and_si128(shifted, _mm_set1_epi16(mask as i16))))
        }
        fn to_half_truncated(self, x: Floats) -> [u16; LANES] {
            cast(_mm256_cvtps_ph::<_MM_FROUND_TO_ZERO>(x.0))
        }
        fn bits(self, x: Floats) -> Words { Words(_mm256_castps_si256(x.0)) }
        fn with_bits(self, x: Words) -> Floats { Floats(_mm256_castsi256_ps(x.0)) }
        fn int_to_float(self, x: Words) -> Floats { Floats(_mm256_cvtepi32_ps(x.0)) }
        fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
            Floats(_mm256_fmadd_ps(a.0, b.0, c.0))
        }
        fn sqrt(self, x: Floats) -> Floats { Floats(_mm256_sqrt_ps(x.0)) }
        fn min(self, a: Floats, b: Floats) -> Floats { Floats(_mm256_min_ps(a.0, b.0)) }
        fn max(self, a: Floats, b: Floats) -> Floats { Floats(_mm256_max_ps(a.0, b.0)) }
        fn if_less(self, a: Floats, b: Floats, then: Floats, otherwise: Floats) -> Floats {
            Floats(_mm256_blendv_ps(otherwise.0, then.0, _mm256_cmp_ps::<_CMP_LT_OQ>(a.0, b.0)))
        }
        fn max_word(self, a: Words, b: Words) -> Words { Words(_mm256_max_epu32(a.0, b.0)) }
        fn max_signed(self, a: Words, b: Words) -> Words { Words(_mm256_max_epi32(a.0, b.0)) }
        fn largest_word(self, x: Words) -> u32 {
            let four = _mm_max_epu32(_mm256_castsi256_si128(x.0), _mm256_extracti128_si256::<1>(x.0));
            let two = _mm_max_epu32(four, _mm_shuffle_epi32::<0b1110>(four));
            _mm_cvtsi128_si32(_mm_max_epu32(two, _mm_shuffle_epi32::<1>(two))) as u32
        }
    }
}

impl Simd for Avx2 {
    intrinsics! {
        fn to_u16(self, x: Words) -> [u16; LANES] {
            cast(_mm_packus_epi32(_mm256_castsi256_si128(x.0), _mm256_extracti128_si256::<1>(x.0)))
        }
        fn to_u8(self, x: Words) -> [u8; LANES] {
            let halves = cast(self.to_u16(x));
            _mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)).to_le_bytes()
        }
        fn to_half_nearest(self, x: Floats) -> [u16; LANES] {
            cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x.0))
        }
        fn dot_pairs(self, a: Words, b: Words) -> Words { Words(_mm256_madd_epi16(a.0, b.0)) }
        fn high_bytes(self, x: Words) -> Words { Words(_mm256_srli_epi16::<8>(x.0)) }
        fn widen_i8(self, bytes: [u8; LANES]) -> Words {
            Words(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(i64::from_le_bytes(bytes))))
        }
        fn less_mask(self, a: Floats, b: Floats) -> u8 {
            _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(a.0, b.0)) as u8
        }
    }
}

impl Avx2 {
    intrinsics! {
        /// Adds to each int16 of `sums`, wrapping, the products of its two bytes, whose sum saturates.
        pub fn add_byte_products(self, sums: Words, unsigned: Words, signed: Words) -> Words {
            Words(_mm256_add_epi16(sums.0, _mm256_maddubs_epi16(unsigned.0, signed.0)))
        }
        pub fn transpose_bytes(self, square: [[u8; 16]; 16]) -> [[u8; 16]; 16] {
            // Interleaving row `i` with row `i + 8` rotates the bits of each byte's position by
            // one, so four rounds swap its row and column.
            let mut rows: [__m128i; 16] = cast(square);
            for _ in 0..4 {
                let before = rows;
                for i in 0..8 {
                    rows[2 * i] = _mm_unpacklo_epi8(before[i], before[i + 8]);
                    rows[2 * i + 1] = _mm_unpackhi_epi8(before[i], before[i + 8]);
                }
            }
            cast(rows)
        }
    }
}
