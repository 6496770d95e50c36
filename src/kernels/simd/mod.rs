//! Eight-lane vectors. Kernels are written once over [`Simd`], and [`vectorised!`] compiles them
//! for each instruction set. Every operation gives the same bits on all of them.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Shl, Shr, Sub};
use std::sync::OnceLock;

#[cfg(target_arch = "x86_64")]
pub(crate) use avx2::Avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) use avx512::Avx512;
pub(crate) use portable::Portable;

use crate::error::{Error, Result};

pub(crate) const LANES: usize = 8;

const OVERRIDE: &str = "MSAMP_KERNELS";

/// An instruction set that this processor is known to have.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Isa {
    Portable,
    /// With AVX-512 for the GEMMs, or without.
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2, Option<Avx512>),
}

impl Isa {
    /// Every path that this processor can run, the fastest last.
    pub fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = Avx2::detect() {
            let wide = Avx512::detect().map(|avx512| Self::Avx2(avx2, Some(avx512)));
            return [Self::Portable, Self::Avx2(avx2, None)].into_iter().chain(wide).collect();
        }
        vec![Self::Portable]
    }

    /// The path that `MSAMP_KERNELS` names, or else the fastest.
    pub fn selected() -> Result<Self> {
        static SELECTED: OnceLock<Result<Isa, String>> = OnceLock::new();
        let selected = SELECTED.get_or_init(|| {
            let wanted = std::env::var_os(OVERRIDE).unwrap_or_default();
            let mut paths = Self::available().into_iter();
            paths
                .rfind(|isa| wanted.is_empty() || wanted.eq_ignore_ascii_case(isa.name()))
                .ok_or_else(|| wanted.to_string_lossy().into_owned())
        });
        selected.clone().map_err(|wanted| {
            let names: Vec<_> = Self::available().into_iter().map(Self::name).collect();
            let hint = format!("unset or, on this processor, one of: {}", names.join(", "));
            Error::invalid(OVERRIDE, wanted, hint)
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_, None) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_, Some(_)) => "avx512",
        }
    }
}

/// Evaluates `$body` with `$s` bound to the [`Simd`] of `$isa`. Functions and closures that the
/// body calls with vectors must be `#[inline(always)]`, or they compile without the instructions.
macro_rules! vectorised {
    ($isa:expr, |$s:ident| $body:expr) => {
        match $isa {
            $crate::kernels::simd::Isa::Portable => {
                let $s = $crate::kernels::simd::Portable;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::kernels::simd::Isa::Avx2($s, _) => $s.enable(
                #[inline(always)]
                || $body,
            ),
        }
    };
}
pub(crate) use vectorised;

/// Runs `$body` for each [`At`] that covers `0..$len`: whole vectors, then a partial one.
macro_rules! each_vector {
    ($len:expr, |$at:ident| $body:block) => {{
        use $crate::kernels::simd::LANES;
        let len: usize = $len;
        for index in 0..len / LANES {
            let $at = $crate::kernels::simd::At { start: index * LANES, len: LANES };
            $body
        }
        if len % LANES != 0 {
            let $at = $crate::kernels::simd::At { start: len - len % LANES, len: len % LANES };
            $body
        }
    }};
}
pub(crate) use each_vector;

/// Up to [`LANES`] consecutive elements of a slice.
#[derive(Clone, Copy)]
pub(crate) struct At {
    pub start: usize,
    pub len: usize,
}

impl At {
    #[inline(always)]
    pub fn read_or<T: Copy>(self, source: &[T], padding: T) -> [T; LANES] {
        let mut lanes = [padding; LANES];
        lanes[..self.len].copy_from_slice(&source[self.start..self.start + self.len]);
        lanes
    }

    #[inline(always)]
    pub fn read<T: Copy + Default>(self, source: &[T]) -> [T; LANES] {
        self.read_or(source, T::default())
    }

    #[inline(always)]
    pub fn write<T: Copy>(self, target: &mut [T], lanes: [T; LANES]) {
        target[self.start..self.start + self.len].copy_from_slice(&lanes[..self.len]);
    }
}

pub(crate) trait Simd: Copy {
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

    fn floats(self, lanes: [f32; LANES]) -> Self::F;
    fn words(self, lanes: [u32; LANES]) -> Self::U;
    fn to_floats(self, x: Self::F) -> [f32; LANES];
    fn to_words(self, x: Self::U) -> [u32; LANES];
    fn widen_u16(self, lanes: [u16; LANES]) -> Self::U;
    /// Lanes must be below 2^16.
    fn to_u16(self, x: Self::U) -> [u16; LANES];
    /// Lanes must be below 2^8.
    fn to_u8(self, x: Self::U) -> [u8; LANES];

    /// Four vectors of values below 2^7 as bytes, each with the sign bit of its lane of `signs`.
    fn to_signed_bytes(self, x: [Self::U; 4], signs: [Self::F; 4]) -> [u8; 4 * LANES];

    fn widen_half(self, bits: [u16; LANES]) -> Self::F;
    /// Reads `(sign_extend(byte) << shift) & mask` as a half.
    fn widen_bytes_as_half(self, bytes: [u8; LANES], shift: i32, mask: u16) -> Self::F;
    fn to_half_nearest(self, x: Self::F) -> [u16; LANES];
    /// Rounds toward zero, so a finite value stays finite.
    fn to_half_truncated(self, x: Self::F) -> [u16; LANES];

    fn bits(self, x: Self::F) -> Self::U;
    fn with_bits(self, x: Self::U) -> Self::F;
    /// Reads the lanes as `i32`.
    fn int_to_float(self, x: Self::U) -> Self::F;
    /// To the nearest `i32`, ties to even. Lanes must be in its range.
    fn round_to_int(self, x: Self::F) -> Self::U;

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
    fn max_word(self, a: Self::U, b: Self::U) -> Self::U;
    /// Reads the lanes as `i32`.
    fn max_signed(self, a: Self::U, b: Self::U) -> Self::U;
    fn largest_word(self, x: Self::U) -> u32;
    /// `if a < b { then } else { otherwise }`.
    fn if_less(self, a: Self::F, b: Self::F, then: Self::F, otherwise: Self::F) -> Self::F;

    #[inline(always)]
    fn splat(self, x: f32) -> Self::F {
        self.floats([x; LANES])
    }

    #[inline(always)]
    fn splat_word(self, x: u32) -> Self::U {
        self.words([x; LANES])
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

    /// The bits of `|x|`. They order as the values do, with NaN above infinity.
    #[inline(always)]
    fn magnitude(self, x: Self::F) -> Self::U {
        self.bits(x) & self.splat_word(0x7FFF_FFFF)
    }

    /// The largest of eight [`Self::magnitude`]s.
    #[inline(always)]
    fn largest(self, magnitudes: Self::U) -> f32 {
        f32::from_bits(self.largest_word(magnitudes))
    }

    /// `e^x` within 2e-7 relative, for `x` up to 88; zero below -87. NaN stays NaN.
    #[inline(always)]
    fn exp(self, x: Self::F) -> Self::F {
        // Adding 1.5 * 2^23 leaves the nearest integer in the low mantissa bits.
        const SHIFTER: f32 = 12_582_912.0;
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
        let floor = self.splat(-87.0);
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
