//! Loading and storing a block in each encoding.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::{Encoding, Grid, Place};
use crate::fp8::{Format, NoiseKey, Scale};
use crate::kernels::round::{self, Noise};
use crate::kernels::simd::{At, LANES, Simd};

/// A run of whole blocks of an array. `bytes` is aligned for the encoding.
#[derive(Clone, Copy)]
pub(crate) struct Span<Bytes, Scales> {
    pub encoding: Encoding,
    pub bytes: Bytes,
    /// One decoding factor a block, or none for an unscaled encoding.
    pub scales: Scales,
    first_block: usize,
    first_element: usize,
}

pub(crate) type BlocksRef<'a> = Span<&'a [u8], &'a [f32]>;
pub(crate) type BlocksMut<'a> = Span<&'a mut [u8], &'a mut [f32]>;

impl<Bytes, Scales> Span<Bytes, Scales> {
    pub fn new(encoding: Encoding, bytes: Bytes, scales: Scales) -> Self {
        Self { encoding, bytes, scales, first_block: 0, first_element: 0 }
    }

    #[inline(always)]
    fn byte_range(&self, place: Place) -> Range<usize> {
        self.bytes_of(place.start..place.start + place.len)
    }

    #[inline(always)]
    fn bytes_of(&self, elements: Range<usize>) -> Range<usize> {
        let offset = |element: usize| (element - self.first_element) * self.encoding.width();
        offset(elements.start)..offset(elements.end)
    }
}

/// Fills `$out` with `$vector`, made from each eight `$lanes` of `$source`, zero-padded.
macro_rules! read_vectors {
    ($source:expr, $out:expr, |$lanes:ident| $vector:expr) => {{
        let (whole, rest) = $source.as_chunks::<LANES>();
        for (out, &$lanes) in $out.iter_mut().zip(whole) {
            *out = $vector;
        }
        if !rest.is_empty() {
            let $lanes = At { start: 0, len: rest.len() }.read(rest);
            $out[whole.len()] = $vector;
        }
    }};
}

/// Fills `$target` with the `$lanes` made from each vector `$x` of `$values`.
macro_rules! write_vectors {
    ($values:expr, $target:expr, |$x:ident| $lanes:expr) => {{
        let (whole, rest) = $target.as_chunks_mut::<LANES>();
        for (out, &$x) in whole.iter_mut().zip($values) {
            *out = $lanes;
        }
        if !rest.is_empty() {
            let $x = $values[whole.len()];
            At { start: 0, len: rest.len() }.write(rest, $lanes);
        }
    }};
}

#[inline(always)]
pub(crate) fn read_floats<S: Simd>(s: S, source: &[f32], out: &mut [S::F]) {
    read_vectors!(source, out, |lanes| s.floats(lanes));
}

#[inline(always)]
fn typed<T: Pod>(bytes: &[u8]) -> &[T] {
    cast_slice(bytes)
}

#[inline(always)]
fn typed_mut<T: Pod>(bytes: &mut [u8]) -> &mut [T] {
    cast_slice_mut(bytes)
}

#[inline(always)]
fn largest<S: Simd>(s: S, values: &[S::F]) -> f32 {
    let mut largest = s.splat_word(0);
    for &x in values {
        largest = s.max_word(largest, s.magnitude(x));
    }
    s.largest(largest)
}

#[inline(always)]
fn scaled_root<S: Simd>(s: S, x: S::F, scale: Scale) -> S::F {
    s.max(s.sqrt(x) * s.splat(scale.encode), s.splat(Format::UE4M4.min_subnormal()))
}

impl<'a> BlocksRef<'a> {
    /// The bytes of some elements of the array.
    pub fn elements(&self, range: Range<usize>) -> &'a [u8] {
        &self.bytes[self.bytes_of(range)]
    }

    /// A block's bytes and its decoding factor.
    #[inline(always)]
    pub fn block(&self, place: Place) -> (&'a [u8], f32) {
        (
            &self.bytes[self.byte_range(place)],
            self.scales.get(place.block - self.first_block).copied().unwrap_or(1.0),
        )
    }

    #[inline(always)]
    pub fn load<S: Simd>(&self, s: S, place: Place, out: &mut [S::F]) {
        let (bytes, scale) = self.block(place);
        match self.encoding {
            Encoding::F64 => {
                read_vectors!(typed::<f64>(bytes), out, |x| s.floats(x.map(|x| x as f32)))
            }
            Encoding::F32 => read_floats(s, typed(bytes), out),
            Encoding::F16 => read_vectors!(typed::<u16>(bytes), out, |bits| s.widen_half(bits)),
            Encoding::Bf16 => {
                read_vectors!(typed::<u16>(bytes), out, |bits| round::widen_bf16(s, bits))
            }
            Encoding::ScaledF16 | Encoding::PositiveF16 => {
                read_vectors!(typed::<u16>(bytes), out, |bits| s.widen_half(bits) * s.splat(scale));
            }
            Encoding::ScaledE4m3 => {
                let factor = s.splat(scale * Format::E4M3.half_factor());
                read_vectors!(bytes, out, |codes| round::decode_finite(s, Format::E4M3, codes)
                    * factor);
            }
            Encoding::PositiveRoot8 => {
                let factor = s.splat(scale * Format::UE4M4.half_factor());
                read_vectors!(bytes, out, |codes| {
                    let root = round::decode_finite(s, Format::UE4M4, codes) * factor;
                    root * root
                });
            }
        }
    }
}

impl BlocksMut<'_> {
    #[inline(always)]
    pub fn as_ref(&self) -> BlocksRef<'_> {
        let Self { encoding, first_block, first_element, .. } = *self;
        Span { encoding, bytes: self.bytes, scales: self.scales, first_block, first_element }
    }

    pub fn elements_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        let range = self.bytes_of(range);
        &mut self.bytes[range]
    }

    /// A block's bytes, and the scales from its own on.
    #[inline(always)]
    pub fn block_mut(&mut self, place: Place) -> (&mut [u8], &mut [f32]) {
        let range = self.byte_range(place);
        (
            &mut self.bytes[range],
            self.scales.get_mut(place.block - self.first_block..).unwrap_or_default(),
        )
    }

    /// Keeps the blocks from `block` on, and returns those before it.
    pub fn split_front(&mut self, grid: Grid, block: usize) -> Self {
        let Self { encoding, first_block, first_element, .. } = *self;
        (self.first_block, self.first_element) = (block, grid.offset(block));
        let byte_count = (self.first_element - first_element) * encoding.width();
        let scale_count = (block - first_block).min(self.scales.len());
        let (bytes, scales);
        (bytes, self.bytes) = std::mem::take(&mut self.bytes).split_at_mut(byte_count);
        (scales, self.scales) = std::mem::take(&mut self.scales).split_at_mut(scale_count);
        Span { encoding, bytes, scales, first_block, first_element }
    }

    /// A whole array in runs of `count` blocks.
    pub fn tasks(
        mut self,
        grid: Grid,
        count: usize,
    ) -> impl ExactSizeIterator<Item = (Self, Range<usize>)> {
        (0..grid.blocks()).step_by(count).map(move |first| {
            let end = grid.blocks().min(first + count);
            (self.split_front(grid, end), first..end)
        })
    }

    /// Stores a block, rounded to nearest even. The encodings for moments and sums are only ever
    /// rounded stochastically, so for them this draws fixed noise.
    #[inline(always)]
    pub fn store_nearest<S: Simd>(&mut self, s: S, place: Place, values: &[S::F]) {
        let range = self.byte_range(place);
        let bytes = &mut self.bytes[range];
        match self.encoding {
            Encoding::F16 => {
                write_vectors!(values, typed_mut::<u16>(bytes), |x| s.to_half_nearest(x))
            }
            Encoding::Bf16 => {
                write_vectors!(values, typed_mut::<u16>(bytes), |x| round::bf16(s, x, None))
            }
            Encoding::ScaledE4m3 => {
                let scale = Scale::fitting(largest(s, values), Format::E4M3.max);
                self.scales[place.block - self.first_block] = scale.decode;
                let factor = s.splat(scale.encode);
                let (fours, rest) = bytes.as_chunks_mut::<{ 4 * LANES }>();
                for (codes, &four) in fours.iter_mut().zip(values.as_chunks().0) {
                    *codes = bytemuck::cast(round::encode_four(s, Format::E4M3, four, factor));
                }
                write_vectors!(&values[4 * fours.len()..], rest, |x| round::encode(
                    s,
                    Format::E4M3,
                    x * factor,
                    None
                ));
            }
            _ => self.store(s, place, values, NoiseKey::new(0)),
        }
    }

    /// Stores a running maximum, which would keep every upward rounding of a coarse encoding and so
    /// creep. Rounding to nearest under a power of two leaves an unchanged value as it was.
    #[inline(always)]
    pub fn store_peak<S: Simd>(&mut self, s: S, place: Place, values: &[S::F], key: NoiseKey) {
        if self.encoding != Encoding::PositiveRoot8 {
            return self.store(s, place, values, key);
        }
        let largest = largest(s, values);
        let scale = Scale::fitting_binade(largest.sqrt(), 128.0);
        let (codes, scales) = self.block_mut(place);
        write_vectors!(values, codes, |x| round::encode(
            s,
            Format::UE4M4,
            scaled_root(s, x, scale),
            None
        ));
        scales[0] = scale.or_zero(largest).decode;
    }

    /// Stores a block, rounded stochastically with the noise that `key` has for it.
    #[inline(always)]
    pub fn store<S: Simd>(&mut self, s: S, place: Place, values: &[S::F], key: NoiseKey) {
        let largest = if self.encoding.is_scaled() { largest(s, values) } else { 0.0 };
        let range = self.byte_range(place);
        let bytes = &mut self.bytes[range];
        let mut noise = Noise::new(s, key.child(place.block as u64));
        let scale = match self.encoding {
            Encoding::F64 => {
                for (stored, &x) in typed_mut::<f64>(bytes).chunks_mut(LANES).zip(values) {
                    for (stored, x) in stored.iter_mut().zip(s.to_floats(x)) {
                        *stored += f64::from(x) - f64::from(*stored as f32);
                    }
                }
                return;
            }
            Encoding::F32 => {
                return write_vectors!(values, typed_mut::<f32>(bytes), |x| s.to_floats(x));
            }
            Encoding::F16 => {
                let bits = typed_mut::<u16>(bytes);
                return write_vectors!(values, bits, |x| round::half_stochastic(
                    s,
                    x,
                    noise.draw()
                ));
            }
            Encoding::Bf16 => {
                let bits = typed_mut::<u16>(bytes);
                return write_vectors!(values, bits, |x| round::bf16(s, x, Some(noise.draw())));
            }
            Encoding::ScaledF16 => {
                let scale = Scale::fitting_half(largest);
                write_vectors!(values, typed_mut::<u16>(bytes), |x| {
                    round::half_stochastic(s, x * s.splat(scale.encode), noise.draw())
                });
                scale
            }
            Encoding::PositiveF16 => {
                let scale = Scale::fitting_half(largest);
                write_vectors!(values, typed_mut::<u16>(bytes), |x| {
                    round::positive_half_stochastic(s, x * s.splat(scale.encode), noise.draw())
                });
                scale.or_zero(largest)
            }
            Encoding::ScaledE4m3 => {
                let scale = Scale::fitting(largest, Format::E4M3.max);
                write_vectors!(values, bytes, |x| {
                    round::encode(s, Format::E4M3, x * s.splat(scale.encode), Some(noise.draw()))
                });
                scale
            }
            Encoding::PositiveRoot8 => {
                let scale = Scale::fitting(largest.sqrt(), Format::UE4M4.max);
                write_vectors!(values, bytes, |x| {
                    round::encode(s, Format::UE4M4, scaled_root(s, x, scale), Some(noise.draw()))
                });
                scale.or_zero(largest)
            }
        };
        self.scales[place.block - self.first_block] = scale.decode;
    }
}
