//! Reading floats of any format, and casting them to FP8 under one scale.

use half::{bf16, f16};

use super::parallel::{self, TASK_ELEMENTS};
use super::quantized::QuantizedValues;
use super::simd::{At, Isa, LANES, Simd, Vector, each_vector, vectorised};
use super::{memory, round};
use crate::fp8::Format;

/// A slice in any of the formats that a cast or a GEMM reads.
#[derive(Clone, Copy)]
pub(crate) enum Elements<'a> {
    F32(&'a [f32]),
    F16(&'a [f16]),
    BF16(&'a [bf16]),
    /// Finite codes, and the factor that decodes them.
    Fp8(&'a [u8], Format, f32),
    /// Only products and [`Self::widen`] read these.
    Quantized(QuantizedValues<'a>),
}

/// Evaluates `$body` with the stored `$values` of `$elements`, and with `$widen` turning an array of them
/// into a vector. It is compiled once per format, so that the choice is made outside the body's loops.
macro_rules! with_widener {
    ($s:ident, $elements:expr, |$values:ident, $widen:ident| $body:expr) => {{
        use $crate::kernels::cast::{Elements, inlined};
        use $crate::kernels::round;
        match $elements {
            Elements::F32($values) => {
                let $widen = inlined(
                    #[inline(always)]
                    |lanes| $s.floats(lanes),
                );
                $body
            }
            Elements::F16(halves) => {
                let $values: &[u16] = bytemuck::cast_slice(halves);
                let $widen = inlined(
                    #[inline(always)]
                    |lanes| $s.widen_half(lanes),
                );
                $body
            }
            Elements::BF16(halves) => {
                let $values: &[u16] = bytemuck::cast_slice(halves);
                let $widen = inlined(
                    #[inline(always)]
                    |lanes| round::widen_bf16($s, lanes),
                );
                $body
            }
            Elements::Fp8($values, format, decode) => {
                let factor = $s.splat(decode * format.half_factor());
                let $widen = inlined(
                    #[inline(always)]
                    |lanes| round::decode_finite($s, format, lanes) * factor,
                );
                $body
            }
            Elements::Quantized(_) => unreachable!("blocks are decoded before they are read"),
        }
    }};
}
pub(crate) use with_widener;

/// The same, with `$load(at)` reading a vector of `$elements`.
macro_rules! with_loader {
    ($s:ident, $elements:expr, |$load:ident| $body:expr) => {
        $crate::kernels::cast::with_widener!($s, $elements, |values, widen| {
            let $load = $crate::kernels::cast::inlined(
                #[inline(always)]
                |at: $crate::kernels::simd::At| widen(at.read(values)),
            );
            $body
        })
    };
}
pub(crate) use with_loader;

/// Lets a closure in a `let` carry an attribute, which Rust allows only on an argument.
#[inline(always)]
pub(crate) fn inlined<A, R, F: Fn(A) -> R>(closure: F) -> F {
    closure
}

impl<'a> Elements<'a> {
    pub fn len(self) -> usize {
        match self {
            Self::F32(values) => values.len(),
            Self::F16(values) => values.len(),
            Self::BF16(values) => values.len(),
            Self::Fp8(codes, ..) => codes.len(),
            Self::Quantized(values) => values.len(),
        }
    }

    /// Up to `len` elements from `start` on.
    #[inline(always)]
    pub fn part(self, start: usize, len: usize) -> Self {
        self.exact(start, len.min(self.len() - start))
    }

    #[inline(always)]
    pub fn exact(self, start: usize, len: usize) -> Self {
        let range = start..start + len;
        match self {
            Self::F32(values) => Self::F32(&values[range]),
            Self::F16(values) => Self::F16(&values[range]),
            Self::BF16(values) => Self::BF16(&values[range]),
            Self::Fp8(codes, format, decode) => Self::Fp8(&codes[range], format, decode),
            Self::Quantized(values) => Self::Quantized(values.part(range)),
        }
    }

    /// Widens the first `out.len()` elements.
    pub fn widen(self, isa: Isa, out: &mut [f32]) {
        if let Self::Quantized(values) = self {
            return values.decode(isa, out);
        }
        vectorised!(isa, |s| with_loader!(s, self, |load| each_vector!(out.len(), |at| {
            s.store(out, at, load(at));
        })));
    }

    /// The elements themselves, or else their widened copy in `space`, which is as long.
    pub fn as_f32(self, isa: Isa, space: &'a mut [f32]) -> &'a [f32] {
        if let Self::F32(values) = self {
            return values;
        }
        self.widen(isa, space);
        space
    }

    /// Hints that they will be read soon.
    #[inline(always)]
    pub fn prefetch(self) {
        let bytes: &[u8] = match self {
            Self::F32(values) => bytemuck::cast_slice(values),
            Self::F16(values) => bytemuck::cast_slice(values),
            Self::BF16(values) => bytemuck::cast_slice(values),
            Self::Fp8(codes, ..) => codes,
            Self::Quantized(values) => return values.prefetch_rows(0..1, values.len()),
        };
        memory::prefetch_ahead(bytes.as_ptr(), bytes.len());
    }

    /// Identifies the memory.
    pub fn address(self) -> usize {
        match self {
            Self::F32(values) => values.as_ptr().addr(),
            Self::F16(values) => values.as_ptr().addr(),
            Self::BF16(values) => values.as_ptr().addr(),
            Self::Fp8(codes, ..) => codes.as_ptr().addr(),
            Self::Quantized(values) => values.address(),
        }
    }
}

/// The largest magnitude; NaN if any element is NaN.
pub(crate) fn largest(isa: Isa, values: Elements) -> f32 {
    let parts = parallel::map((0..values.len()).step_by(4 * TASK_ELEMENTS), |start| {
        let part = values.part(start, 4 * TASK_ELEMENTS);
        vectorised!(isa, |s| largest_of_part(s, part)).to_bits()
    });
    f32::from_bits(parts.into_iter().max().unwrap_or(0))
}

/// [`largest`] on this thread.
#[inline(always)]
pub(super) fn largest_of_part<S: Simd>(s: S, part: Elements) -> f32 {
    with_loader!(s, part, |load| {
        let mut largest = s.splat_word(0);
        each_vector!(part.len(), |at| {
            largest = s.max_word(largest, s.magnitude(load(at)));
        });
        s.largest(largest)
    })
}

/// Encodes `values * scale`, to nearest even and saturating.
pub(crate) fn encode(isa: Isa, values: Elements, format: Format, scale: f32) -> Vec<u8> {
    let [codes] = memory::generate(values.len(), TASK_ELEMENTS, |range, [codes]| {
        let part = values.part(range.start, range.len());
        if let Elements::F16(master) = part
            && format == Format::E4M3
            && codes.len().is_multiple_of(4 * LANES)
        {
            let quarter = codes.len() / 4;
            return vectorised!(isa, dividing quarter, |s| encode_master(s, master, scale, codes));
        }
        // Naming the common format lets its constants fold into the loop.
        vectorised!(isa, |s| if format == Format::E4M3 {
            encode_part(s, part, Format::E4M3, scale, &[], codes)
        } else {
            encode_part(s, part, format, scale, &[], codes)
        });
    });
    codes
}

/// [`encode`] on this thread. `factors` is empty, or has a further factor for each value.
#[inline(always)]
pub(super) fn encode_part<S: Simd>(
    s: S,
    part: Elements,
    format: Format,
    scale: f32,
    factors: &[f32],
    codes: &mut [u8],
) {
    let scale = s.splat(scale);
    let (fours, rest) = codes.as_chunks_mut::<{ 4 * LANES }>();
    for (index, codes) in fours.iter_mut().enumerate() {
        let start = index * 4 * LANES;
        let at = |vector: usize| At { start: vector * LANES, len: LANES };
        let mut four = with_loader!(s, part.exact(start, 4 * LANES), |load| {
            [load(at(0)), load(at(1)), load(at(2)), load(at(3))]
        });
        if !factors.is_empty() {
            let factors = &factors[start..][..4 * LANES];
            for (vector, x) in four.iter_mut().enumerate() {
                *x = *x * s.load(factors, at(vector));
            }
        }
        *codes = bytemuck::cast(round::encode_four(s, format, four, scale));
    }
    let start = part.len() - rest.len();
    with_loader!(s, part.exact(start, rest.len()), |load| each_vector!(rest.len(), |at| {
        let factor = if factors.is_empty() { scale } else { s.load(&factors[start..], at) * scale };
        at.write(rest, round::encode(s, format, load(at) * factor, None));
    }));
}

/// [`encode`] for an F16 weight in whole groups of four vectors, which every forward casts.
#[inline(always)]
fn encode_master<const N: usize, S: Vector<N>>(s: S, master: &[f16], scale: f32, codes: &mut [u8]) {
    let fours: &[[[u16; N]; 4]] = bytemuck::cast_slice(master);
    for (codes, &[a, b, c, d]) in bytemuck::cast_slice_mut(codes).iter_mut().zip(fours) {
        let four = [s.widen_half(a), s.widen_half(b), s.widen_half(c), s.widen_half(d)];
        *codes = round::encode_four(s, Format::E4M3, four, s.splat(scale));
    }
}
