//! The operations on vectors.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Shl, Shr, Sub};

use super::{At, LANES, SHIFTER};

/// One kernel's own functions, so that a profile shows it by name. `enabled!` declares them.
pub(crate) trait Symbol {
    /// # Safety
    /// The processor has AVX2, FMA and F16C.
    #[cfg(target_arch = "x86_64")]
    unsafe fn avx2<R>(work: impl FnOnce() -> R) -> R;

    /// # Safety
    /// The processor has AVX-512 F and BW.
    #[cfg(target_arch = "x86_64")]
    unsafe fn avx512<R>(work: impl FnOnce() -> R) -> R;
}

/// What vectors of any width have: enough for a cast, packing, attention and the O2 step.
pub(crate) trait Vector<const N: usize>: Copy {
    type F: Copy
        + Add<Output = Self::F>
        + Sub<Output = Self::F>
        + Mul<Output = Self::F>
        + Div<Output = Self::F>;
    /// Unsigned 32-bit lanes; arithmetic wraps.
    type U: Copy
        + Add<Output = Self::U>
        + Sub<Output = Self::U>
        + BitAnd<Output = Self::U>
        + BitOr<Output = Self::U>
        + BitXor<Output = Self::U>
        + Mul<Output = Self::U>
        + Shl<i32, Output = Self::U>
        + Shr<i32, Output = Self::U>;

    /// Runs `work` in the function of `Kernel` that is compiled with this instruction set.
    #[inline(always)]
    fn enable<Kernel: Symbol, R>(self, _: Kernel, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn lanes(self) -> usize {
        N
    }

    fn floats(self, lanes: [f32; N]) -> Self::F;
    fn words(self, lanes: [u32; N]) -> Self::U;

    fn to_floats(self, x: Self::F) -> [f32; N];
    fn to_words(self, x: Self::U) -> [u32; N];
    /// Four vectors of values below 2^7 as bytes, each with the sign bit of its lane of `signs`.
    fn to_signed_bytes(self, x: [Self::U; 4], signs: [Self::F; 4]) -> [[u8; N]; 4];

    fn transpose_floats(self, square: [[f32; N]; N]) -> [[f32; N]; N];

    /// Each in the upper half of a word.
    fn raise_u16(self, lanes: [u16; N]) -> Self::U;
    fn widen_half(self, bits: [u16; N]) -> Self::F;
    /// Reads `(sign_extend(byte) << shift) & mask` as a half.
    fn widen_bytes_as_half(self, bytes: [u8; N], shift: i32, mask: u16) -> Self::F;
    /// Rounds toward zero, so a finite value stays finite.
    fn to_half_truncated(self, x: Self::F) -> [u16; N];

    fn bits(self, x: Self::F) -> Self::U;
    fn with_bits(self, x: Self::U) -> Self::F;
    /// Reads the lanes as `i32`.
    fn int_to_float(self, x: Self::U) -> Self::F;

    /// Hints that the memory `distance` bytes further on than `bytes` will be read soon.
    #[inline(always)]
    fn prefetch_after(self, _bytes: &[u8], _distance: usize) {}

    /// `a * b + c`, rounded once.
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    fn sqrt(self, x: Self::F) -> Self::F;
    /// `b` where either is NaN.
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    /// `b` where either is NaN.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// `if a < b { then } else { otherwise }`.
    fn if_less(self, a: Self::F, b: Self::F, then: Self::F, otherwise: Self::F) -> Self::F;
    fn max_word(self, a: Self::U, b: Self::U) -> Self::U;
    /// Reads the lanes as `i32`.
    fn max_signed(self, a: Self::U, b: Self::U) -> Self::U;
    fn largest_word(self, x: Self::U) -> u32;

    #[inline(always)]
    fn splat(self, x: f32) -> Self::F {
        self.floats([x; N])
    }

    #[inline(always)]
    fn splat_word(self, x: u32) -> Self::U {
        self.words([x; N])
    }

    /// The bits of `|x|`. They order as the values do, with NaN above infinity.
    #[inline(always)]
    fn magnitude(self, x: Self::F) -> Self::U {
        self.bits(x) & self.splat_word(0x7FFF_FFFF)
    }

    /// The largest of the lanes' [`Self::magnitude`]s.
    #[inline(always)]
    fn largest(self, magnitudes: Self::U) -> f32 {
        f32::from_bits(self.largest_word(magnitudes))
    }

    /// `e^x` within 2e-7 relative, for `x` up to 88; zero below -87. NaN stays NaN.
    #[inline(always)]
    fn exp(self, x: Self::F) -> Self::F {
        self.exp_above(x, -87.0)
    }

    /// [`Self::exp`], with zero below a `floor` of at least -87.
    #[inline(always)]
    fn exp_above(self, x: Self::F, floor: f32) -> Self::F {
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
        let floor = self.splat(floor);
        let clamped = self.min(self.splat(88.0), self.max(floor, x));
        let shifted =
            self.mul_add(clamped, self.splat(std::f32::consts::LOG2_E), self.splat(SHIFTER));
        let n = shifted - self.splat(SHIFTER);
        let r = self.mul_add(n, self.splat(-LN_2_HIGH), clamped);
        let r = self.mul_add(n, self.splat(-LN_2_LOW), r);
        let mut series = self.splat(1.0 / 5040.0);
        for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
            series = self.mul_add(series, r, self.splat(1.0 / factorial));
        }
        let power = self.with_bits((self.bits(shifted) + self.splat_word(127)) << 23);
        self.if_less(x, floor, self.splat(0.0), series * power)
    }
}

/// What the other kernels need too. Their sums run over eight lanes on every processor.
///
/// The bound is a literal, because rustc does not see through [`LANES`] in a type that holds such vectors.
pub(crate) trait Simd: Vector<8> {
    /// Lanes must be below 2^16.
    fn to_u16(self, x: Self::U) -> [u16; LANES];
    /// Lanes must be below 2^8.
    fn to_u8(self, x: Self::U) -> [u8; LANES];
    fn to_half_nearest(self, x: Self::F) -> [u16; LANES];
    /// One bit for each lane in which `a < b`, the first lane's lowest.
    fn less_mask(self, a: Self::F, b: Self::F) -> u8;

    /// Each word holds two int16. It becomes the sum of their products with those of the other.
    fn dot_pairs(self, a: Self::U, b: Self::U) -> Self::U;
    /// Reads each byte as signed.
    fn widen_i8(self, bytes: [u8; LANES]) -> Self::U;

    /// Each word holds two int16. Each becomes its own upper byte.
    #[inline(always)]
    fn high_bytes(self, x: Self::U) -> Self::U {
        (x >> 8) & self.splat_word(0x00FF_00FF)
    }

    /// `a * b + c`, rounded twice where rounding once would be slow.
    #[inline(always)]
    fn quick_mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F {
        self.mul_add(a, b, c)
    }

    /// Lanes past the end read as zero.
    #[inline(always)]
    fn load(self, source: &[f32], at: At) -> Self::F {
        self.floats(at.read(source))
    }

    #[inline(always)]
    fn store(self, target: &mut [f32], at: At, x: Self::F) {
        at.write(target, self.to_floats(x));
    }

    #[inline(always)]
    fn sum(self, x: Self::F) -> f32 {
        let [a, b, c, d, e, f, g, h] = self.to_floats(x);
        ((a + e) + (c + g)) + ((b + f) + (d + h))
    }

    /// Lane `i` of vector `j` becomes lane `j` of vector `i`.
    #[inline(always)]
    fn transpose(self, vectors: [Self::F; LANES]) -> [Self::F; LANES] {
        let (mut square, mut turned) = ([[0.0; LANES]; LANES], vectors);
        for (lanes, vector) in square.iter_mut().zip(vectors) {
            *lanes = self.to_floats(vector);
        }
        for (vector, lanes) in turned.iter_mut().zip(self.transpose_floats(square)) {
            *vector = self.floats(lanes);
        }
        turned
    }

    /// The sum of each vector, in the lane of its index.
    #[inline(always)]
    fn sums(self, vectors: [Self::F; LANES]) -> Self::F {
        let [a, b, c, d, e, f, g, h] = self.transpose(vectors);
        ((a + e) + (c + g)) + ((b + f) + (d + h))
    }
}
