//! Counting the values that a step pushed against a limit of their encoding.

use super::Coefficients;
use crate::fp8::Format;
use crate::kernels::blocks::Encoding;
use crate::kernels::round::MIN_NORMAL_HALF;
use crate::kernels::simd::Vector;

/// `cuda/kernels/adam.cu` counts the same three, in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Limited {
    /// The weights in motion whose second moment was raised to its block's floor.
    pub floored: u64,
    /// The blocks in which those are a quarter or more. Chance alone floors one value in 10,000.
    pub floored_blocks: u64,
    /// The F16 weights at the end of the format's range.
    pub saturated: u64,
}

impl std::ops::Add for Limited {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            floored: self.floored + other.floored,
            floored_blocks: self.floored_blocks + other.floored_blocks,
            saturated: self.saturated + other.saturated,
        }
    }
}

impl Coefficients {
    /// Twice the smallest second moment of a block with this decoding factor: one that was raised to
    /// that stays below this while it is too large. Zero if `eps` would hide the difference.
    #[inline(always)]
    pub(super) fn floor(&self, encoding: Encoding, decode: f32) -> f32 {
        let floor = match encoding {
            Encoding::PositiveF16 => decode * MIN_NORMAL_HALF,
            Encoding::PositiveRoot8 => (decode * Format::UE4M4.min_subnormal()).powi(2),
            _ => 0.0,
        };
        if floor.sqrt() * self.root_correction > 0.1 * self.eps { 2.0 * floor } else { 0.0 }
    }
}

impl Limited {
    /// Counts in a block of `len` moments, given the smallest second moment of each lane.
    #[inline(always)]
    pub(super) fn count_floored<const N: usize, S: Vector<N>>(
        &mut self,
        s: S,
        [first, second]: [&[S::F]; 2],
        smallest: S::F,
        floor: f32,
        len: usize,
    ) {
        if s.largest_word(s.bits(s.max(s.splat(floor) - smallest, s.splat(0.0)))) == 0 {
            return;
        }
        let mut counts = [0u32; N];
        for (&m, &v) in first.iter().zip(second) {
            let (m, v) = (s.to_floats(m), s.to_floats(v));
            for lane in 0..N {
                counts[lane] += u32::from((v[lane] < floor) & (m[lane] != 0.0));
            }
        }
        let count = u64::from(counts.into_iter().sum::<u32>());
        self.floored += count;
        self.floored_blocks += u64::from(4 * count >= len as u64);
    }

    /// Counts in a block of F16 weights.
    #[inline(always)]
    pub(super) fn count_saturated(&mut self, bits: &[u16]) {
        let sizes = bits.iter().map(|bits| bits & 0x7FFF);
        let largest = half::f16::MAX.to_bits();
        if sizes.clone().fold(0, u16::max) >= largest {
            self.saturated += sizes.filter(|&size| size >= largest).count() as u64;
        }
    }
}
