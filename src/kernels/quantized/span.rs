//! How a row is held: as spans of 256 values, of which the last may be shorter. `cuda/kernels/quantized.cu`
//! reads the same words.
//!
//! A span is eight groups of 32. It has its scales, then a plane of its codes' high bits, and then one of their
//! low bits. A value is `step * code - floor`, with a step and a floor for each group, or for each half of one.
//!
//! A group's codes are the 32 bytes of one vector. Word `i` has those of the values `i`, `16 + i`, `8 + i` and
//! `24 + i`, so that a shift and a mask give eight values in their order, or sixteen as int16. A plane of fewer
//! than eight bits has several groups in each vector, the first in the lowest bits of each byte.

use bytemuck::{cast, cast_slice};
use half::f16;

use crate::fp8::WeightFormat;
use crate::kernels::simd::{LANES, Simd};

pub(super) const GROUP: usize = 32;
pub(super) const SPAN: usize = LANES * GROUP;

/// Where each eight values of a group are in its words.
pub(super) const SHIFTS: [i32; 4] = [0, 16, 8, 24];

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Layout {
    pub low_bits: usize,
    pub high_bits: usize,
    /// Whether the scales are bytes that multiply one F16 for the span, as in a K-quant. If not, each is an F16.
    pub is_nested: bool,
    /// Whether each half of a group has scales of its own.
    pub is_fine: bool,
    /// The code of zero. If it is 0, the floors are stored.
    pub offset: u32,
}

/// A span's scales, as they are stored.
#[derive(Clone, Copy, Default)]
pub(super) struct Scales {
    /// The step and the floor of each group. If the layout is nested, the first of each is the span's unit.
    pub floats: [[f16; LANES]; 2],
    /// In those units: the steps, which are signed, and the floors. Each has the groups' first halves, and then
    /// their second ones.
    pub bytes: [[[u8; LANES]; 2]; 2],
}

/// The steps and the floors of the groups' first halves, and of their second ones.
#[derive(Clone, Copy)]
pub(super) struct Factors<S: Simd> {
    pub steps: [S::F; 2],
    pub floors: [S::F; 2],
}

impl Layout {
    pub const fn of(format: WeightFormat) -> Self {
        use WeightFormat::*;
        let (low_bits, high_bits, offset) = match format {
            Q8_0 => (8, 0, 128),
            Q6K => (4, 2, 32),
            Q5_0 => (4, 1, 16),
            Q5_1 | Q5K => (4, 1, 0),
            Q4_0 => (4, 0, 8),
            Q4_1 | Q4K => (4, 0, 0),
            Q3K => (2, 1, 4),
            Q2K => (2, 0, 0),
            F32 | F16 | Bf16 => panic!("floats have no blocks"),
        };
        let is_fine = matches!(format, Q6K | Q3K | Q2K);
        Self {
            low_bits,
            high_bits,
            is_nested: is_fine || matches!(format, Q5K | Q4K),
            is_fine,
            offset,
        }
    }

    #[inline(always)]
    pub(super) fn largest_code(self) -> f32 {
        ((1 << (self.low_bits + self.high_bits)) - 1) as f32
    }

    /// The steps, and the floors if those are stored.
    #[inline(always)]
    fn kinds(self) -> usize {
        1 + usize::from(self.offset == 0)
    }

    #[inline(always)]
    pub(super) fn halves(self) -> usize {
        1 + usize::from(self.is_fine)
    }

    #[inline(always)]
    pub fn scale_words(self) -> usize {
        if self.is_nested { 1 + 2 * self.halves() * self.kinds() } else { 4 * self.kinds() }
    }

    /// Those of a span of `groups`.
    #[inline(always)]
    pub(super) fn words_of(self, groups: usize) -> usize {
        self.scale_words() + LANES * (self.high_bits + (groups * self.low_bits).div_ceil(8))
    }

    #[inline(always)]
    pub fn span_words(self) -> usize {
        self.words_of(LANES)
    }

    pub fn row_words(self, cols: usize) -> usize {
        let rest = if cols.is_multiple_of(SPAN) { 0 } else { self.words_of(cols % SPAN / GROUP) };
        cols / SPAN * self.span_words() + rest
    }

    pub(super) fn store_scales(self, scales: &Scales, span: &mut [u32]) {
        let kinds = self.kinds();
        if !self.is_nested {
            return span[..4 * kinds]
                .copy_from_slice(&cast::<_, [u32; 8]>(scales.floats)[..4 * kinds]);
        }
        span[0] = cast([scales.floats[0][0], scales.floats[1][0]]);
        let bytes = scales.bytes[..kinds].iter().flat_map(|halves| &halves[..self.halves()]);
        span[1..]
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(bytes)
            .for_each(|(out, &bytes)| *out = cast::<_, [u32; 2]>(bytes));
    }

    pub(super) fn scales(self, span: &[u32]) -> Scales {
        let (mut scales, kinds) = (Scales::default(), self.kinds());
        if !self.is_nested {
            scales.floats[..kinds].copy_from_slice(cast_slice(&span[..4 * kinds]));
            return scales;
        }
        [scales.floats[0][0], scales.floats[1][0]] = cast(span[0]);
        let bytes =
            scales.bytes[..kinds].iter_mut().flat_map(|halves| &mut halves[..self.halves()]);
        bytes.zip(span[1..].as_chunks::<2>().0).for_each(|(out, &words)| *out = cast(words));
        scales
    }

    #[inline(always)]
    pub(super) fn factors<S: Simd>(self, s: S, span: &[u32]) -> Factors<S> {
        let (mut steps, mut floors) = ([s.splat(0.0); 2], [s.splat(0.0); 2]);
        let span = &span[..self.scale_words()];
        if self.is_nested {
            let [step, floor]: [u16; 2] = cast(span[0]);
            let (step, floor) = (s.widen_half([step; LANES]), s.widen_half([floor; LANES]));
            let bytes: &[[u8; LANES]] = cast_slice(&span[1..]);
            for half in 0..self.halves() {
                steps[half] = step * s.int_to_float(s.widen_i8(bytes[half]));
                if self.offset == 0 {
                    floors[half] = floor * s.int_to_float(s.widen_i8(bytes[self.halves() + half]));
                }
            }
        } else {
            let floats: &[[u16; LANES]] = cast_slice(span);
            steps[0] = s.widen_half(floats[0]);
            if self.offset == 0 {
                floors[0] = s.widen_half(floats[1]);
            }
        }
        if self.offset != 0 {
            let offset = s.splat(self.offset as f32);
            floors = [steps[0] * offset, steps[1] * offset];
        }
        if !self.is_fine {
            (steps[1], floors[1]) = (steps[0], floors[0]);
        }
        Factors { steps, floors }
    }

    /// For the low plane and the high one: its bits, where the words of `group` start, and their shift there.
    #[inline(always)]
    fn places(self, group: usize) -> [(usize, usize, i32); 2] {
        let (high, low) = (self.scale_words(), self.scale_words() + LANES * self.high_bits);
        let (low_bit, high_bit) = (group * self.low_bits, group * self.high_bits);
        [
            (self.low_bits, low + LANES * (low_bit / 8), (low_bit % 8) as i32),
            (self.high_bits, high + LANES * (high_bit / 8), (high_bit % 8) as i32),
        ]
    }

    /// The vector of one group's codes.
    #[inline(always)]
    pub(super) fn codes<S: Simd>(self, s: S, span: &[u32], group: usize) -> S::U {
        let [low, high] = self.places(group);
        let codes = plane(s, span, low);
        if self.high_bits == 0 {
            codes
        } else {
            codes | (plane(s, span, high) << self.low_bits as i32)
        }
    }

    /// The codes of each half of a group as int16, shifted left by [`Self::lift`].
    #[inline(always)]
    pub(super) fn lifted_codes<S: Simd>(self, s: S, span: &[u32], group: usize) -> [S::U; 2] {
        if self.high_bits > 0 {
            let codes = self.codes(s, span, group);
            return [codes & s.splat_word(0x00FF_00FF), s.high_bytes(codes)];
        }
        let [(bits, start, _), _] = self.places(group);
        let own = s.splat_word((mask(bits) & 0x00FF_00FF) << self.lift(group));
        let words = vector(s, span, start);
        [words & own, s.high_bytes(words) & own]
    }

    /// Codes that lie in one plane stay where they are in their byte, which saves a shift.
    #[inline(always)]
    pub(super) fn lift(self, group: usize) -> usize {
        if self.high_bits > 0 { 0 } else { group * self.low_bits % 8 }
    }

    /// Writes the codes of a group, eight at a time in their order.
    #[inline(always)]
    pub(super) fn store_codes<S: Simd>(
        self,
        s: S,
        eights: [S::U; 4],
        span: &mut [u32],
        group: usize,
    ) {
        let mut codes = s.splat_word(0);
        for (eight, shift) in eights.into_iter().zip(SHIFTS) {
            codes = codes | (eight << shift);
        }
        for (bits, start, shift) in self.places(group) {
            if bits > 0 {
                let words: &mut [u32; LANES] = span[start..].first_chunk_mut().expect(HAS_GROUP);
                let others = s.words(*words) & s.splat_word(!(mask(bits) << shift));
                *words = s.to_words(others | ((codes & s.splat_word(mask(bits))) << shift));
                codes = codes >> (bits % 8) as i32;
            }
        }
    }
}

const HAS_GROUP: &str = "the span has that group";

/// The lowest `bits` of each byte.
#[inline(always)]
fn mask(bits: usize) -> u32 {
    ((1 << bits) - 1) * 0x0101_0101
}

#[inline(always)]
fn plane<S: Simd>(s: S, span: &[u32], (bits, start, shift): (usize, usize, i32)) -> S::U {
    (vector(s, span, start) >> shift) & s.splat_word(mask(bits))
}

#[inline(always)]
fn vector<S: Simd>(s: S, span: &[u32], start: usize) -> S::U {
    s.words(*span[start..].first_chunk().expect(HAS_GROUP))
}

/// One eight of a group's `codes`, in their order.
#[inline(always)]
pub(super) fn eight<S: Simd>(s: S, codes: S::U, index: usize) -> S::U {
    (codes >> SHIFTS[index]) & s.splat_word(0xFF)
}

/// [`vectorised!`](crate::kernels::simd::vectorised) with `$layout` as a constant, in a function for each format.
macro_rules! with_layout {
    ($isa:expr, $format:expr, |$s:ident, $layout:ident| $body:expr) => {
        with_layout!(@among [Q8_0 Q6K Q5_1 Q5K Q5_0 Q4_1 Q4K Q4_0 Q3K Q2K] $isa, $format, $s, $layout, $body)
    };
    (@among [$($name:ident)+] $isa:expr, $format:expr, $s:ident, $layout:ident, $body:expr) => {
        match $format {
            $(WeightFormat::$name => vectorised!($isa, |$s| {
                let $layout = const { Layout::of(WeightFormat::$name) };
                $body
            }),)+
            _ => unreachable!("floats have no blocks"),
        }
    };
}
pub(super) use with_layout;
