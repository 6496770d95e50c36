//! Arrays that are read and written a block at a time: weights, gradients and moments.
//!
//! All arithmetic is f32. An [`Encoding`] only loads and stores.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::round::{self, Noise};
use super::simd::{At, Isa, LANES, Simd, vectorised};
use super::{memory, parallel};
use crate::fp8::{Format, NoiseKey, Scale};

/// The most values that share a scale.
pub(crate) const BLOCK: usize = 256;

/// The blocks in a task.
pub(super) const TASK_BLOCKS: usize = parallel::TASK_ELEMENTS / BLOCK;

/// One block as vectors. Lanes past the block's end are zero.
pub(crate) type Vectors<S> = [<S as Simd>::F; BLOCK / LANES];

/// How an array divides into blocks. None crosses a row, because rows (tokens, neurons) differ in
/// size by more than FP8's range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub rows: usize,
    pub cols: usize,
}

impl Grid {
    /// The first dimension gives the rows; a vector or a scalar is one row.
    pub fn of(dims: &[usize]) -> Self {
        match dims {
            [rows, rest @ ..] if !rest.is_empty() => {
                Self { rows: *rows, cols: rest.iter().product() }
            }
            _ => Self { rows: 1, cols: dims.iter().product() },
        }
    }

    pub fn len(self) -> usize {
        self.rows * self.cols
    }

    pub fn blocks_per_row(self) -> usize {
        self.cols.div_ceil(BLOCK)
    }

    pub fn blocks(self) -> usize {
        self.rows * self.blocks_per_row()
    }

    /// The element at which `block` starts. `blocks()` gives the array's length.
    pub fn offset(self, block: usize) -> usize {
        let per_row = self.blocks_per_row().max(1);
        block / per_row * self.cols + block % per_row * BLOCK
    }

    /// The block that starts at column `col` of `row`.
    #[inline(always)]
    pub fn place(self, row: usize, col: usize) -> Place {
        let block = row * self.blocks_per_row() + col / BLOCK;
        Place { block, row, col, start: row * self.cols + col, len: BLOCK.min(self.cols - col) }
    }

    #[inline(always)]
    pub fn places(self, blocks: Range<usize>) -> impl Iterator<Item = Place> {
        let per_row = self.blocks_per_row().max(1);
        let (mut row, mut col) = (blocks.start / per_row, blocks.start % per_row * BLOCK);
        blocks.map(move |_| {
            let place = self.place(row, col);
            (row, col) = if col + BLOCK >= self.cols { (row + 1, 0) } else { (row, col + BLOCK) };
            place
        })
    }
}

/// Where one block lies in its array.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub block: usize,
    pub row: usize,
    pub col: usize,
    pub start: usize,
    pub len: usize,
}

impl Place {
    #[inline(always)]
    pub fn vectors(self) -> usize {
        self.len.div_ceil(LANES)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Encoding {
    /// Holds f64, but moves in f32 steps.
    F64,
    F32,
    F16,
    Bf16,
    ScaledF16,
    ScaledE4m3,
    /// For second moments: like `ScaledF16`, but never below 2^-29 of the block's largest.
    PositiveF16,
    /// For second moments: the square root in UE4M4, never below 2^-19 of the block's largest.
    PositiveRoot8,
}

impl Encoding {
    pub fn width(self) -> usize {
        match self {
            Self::F64 => 8,
            Self::F32 => 4,
            Self::F16 | Self::Bf16 | Self::ScaledF16 | Self::PositiveF16 => 2,
            Self::ScaledE4m3 | Self::PositiveRoot8 => 1,
        }
    }

    pub fn is_scaled(self) -> bool {
        !matches!(self, Self::F64 | Self::F32 | Self::F16 | Self::Bf16)
    }

    pub fn scale_count(self, grid: Grid) -> usize {
        if self.is_scaled() { grid.blocks() } else { 0 }
    }

    pub fn size_in_bytes(self, grid: Grid) -> usize {
        grid.len() * self.width() + 4 * self.scale_count(grid)
    }
}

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
        let (start, width) = (place.start - self.first_element, self.encoding.width());
        start * width..(start + place.len) * width
    }
}

/// Fills `$out` with `$vector`, made from each eight `$lanes` of `$source`, zero-padded.
macro_rules! read {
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
macro_rules! write {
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
    read!(source, out, |lanes| s.floats(lanes));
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

impl<'a> BlocksRef<'a> {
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
            Encoding::F64 => read!(typed::<f64>(bytes), out, |x| s.floats(x.map(|x| x as f32))),
            Encoding::F32 => read_floats(s, typed(bytes), out),
            Encoding::F16 => read!(typed::<u16>(bytes), out, |bits| s.widen_half(bits)),
            Encoding::Bf16 => read!(typed::<u16>(bytes), out, |bits| round::widen_bf16(s, bits)),
            Encoding::ScaledF16 | Encoding::PositiveF16 => {
                read!(typed::<u16>(bytes), out, |bits| s.widen_half(bits) * s.splat(scale));
            }
            Encoding::ScaledE4m3 => {
                let factor = s.splat(scale * Format::E4M3.half_factor());
                read!(bytes, out, |codes| round::decode_finite(s, Format::E4M3, codes) * factor);
            }
            Encoding::PositiveRoot8 => {
                let factor = s.splat(scale * Format::UE4M4.half_factor());
                read!(bytes, out, |codes| {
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
            Encoding::F16 => write!(values, typed_mut::<u16>(bytes), |x| s.to_half_nearest(x)),
            Encoding::Bf16 => write!(values, typed_mut::<u16>(bytes), |x| round::bf16(s, x, None)),
            Encoding::ScaledE4m3 => {
                let scale = Scale::fitting(largest(s, values), Format::E4M3.max);
                self.scales[place.block - self.first_block] = scale.decode;
                let factor = s.splat(scale.encode);
                let (fours, rest) = bytes.as_chunks_mut();
                for (codes, &four) in fours.iter_mut().zip(values.as_chunks().0) {
                    *codes = round::encode_four(s, Format::E4M3, four, factor);
                }
                write!(&values[4 * fours.len()..], rest, |x| round::encode(
                    s,
                    Format::E4M3,
                    x * factor,
                    None
                ));
            }
            _ => self.store(s, place, values, NoiseKey::new(0)),
        }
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
            Encoding::F32 => return write!(values, typed_mut::<f32>(bytes), |x| s.to_floats(x)),
            Encoding::F16 => {
                let bits = typed_mut::<u16>(bytes);
                return write!(values, bits, |x| round::half_stochastic(s, x, noise.draw()));
            }
            Encoding::Bf16 => {
                let bits = typed_mut::<u16>(bytes);
                return write!(values, bits, |x| round::bf16(s, x, Some(noise.draw())));
            }
            Encoding::ScaledF16 => {
                let scale = Scale::fitting_half(largest);
                write!(values, typed_mut::<u16>(bytes), |x| {
                    round::half_stochastic(s, x * s.splat(scale.encode), noise.draw())
                });
                scale
            }
            Encoding::PositiveF16 => {
                let scale = Scale::fitting_half(largest);
                write!(values, typed_mut::<u16>(bytes), |x| {
                    round::positive_half_stochastic(s, x * s.splat(scale.encode), noise.draw())
                });
                scale.or_zero(largest)
            }
            Encoding::ScaledE4m3 => {
                let scale = Scale::fitting(largest, Format::E4M3.max);
                write!(values, bytes, |x| {
                    round::encode(s, Format::E4M3, x * s.splat(scale.encode), Some(noise.draw()))
                });
                scale
            }
            Encoding::PositiveRoot8 => {
                let scale = Scale::fitting(largest.sqrt(), Format::UE4M4.max);
                write!(values, bytes, |x| {
                    let root = s.max(
                        s.sqrt(x) * s.splat(scale.encode),
                        s.splat(Format::UE4M4.min_subnormal()),
                    );
                    round::encode(s, Format::UE4M4, root, Some(noise.draw()))
                });
                scale.or_zero(largest)
            }
        };
        self.scales[place.block - self.first_block] = scale.decode;
    }
}

/// An array that owns its blocks.
#[derive(Clone)]
pub(crate) struct Blocks {
    pub encoding: Encoding,
    pub grid: Grid,
    /// Words rather than bytes, for their alignment.
    words: Vec<u64>,
    scales: Vec<f32>,
    /// Set by whoever wrote the blocks, if it had the sum of their squares at hand.
    pub squared_norm: Option<f64>,
}

impl Blocks {
    pub fn zeros(encoding: Encoding, grid: Grid) -> Self {
        let words = memory::zeroed((grid.len() * encoding.width()).div_ceil(8));
        Self {
            encoding,
            grid,
            words,
            scales: vec![0.0; encoding.scale_count(grid)],
            squared_norm: None,
        }
    }

    /// A copy of `source` in another encoding, rounded to nearest.
    pub fn transcoded(isa: Isa, source: BlocksRef, grid: Grid, encoding: Encoding) -> Self {
        let mut copy = Self::zeros(encoding, grid);
        parallel::for_each(copy.as_mut().tasks(grid, TASK_BLOCKS), |(mut target, blocks)| {
            vectorised!(isa, |s| {
                let mut buffer = [s.splat(0.0); BLOCK / LANES];
                for place in grid.places(blocks) {
                    let values = &mut buffer[..place.vectors()];
                    source.load(s, place, values);
                    target.store_nearest(s, place, values);
                }
            });
        });
        copy
    }

    /// A gradient as block-scaled E4M3.
    pub fn packed(isa: Isa, values: &[f32], grid: Grid) -> Self {
        Self::transcoded(
            isa,
            Span::new(Encoding::F32, cast_slice(values), &[]),
            grid,
            Encoding::ScaledE4m3,
        )
    }

    pub fn as_ref(&self) -> BlocksRef<'_> {
        let bytes = &cast_slice(&self.words)[..self.grid.len() * self.encoding.width()];
        Span::new(self.encoding, bytes, &self.scales)
    }

    pub fn as_mut(&mut self) -> BlocksMut<'_> {
        self.squared_norm = None;
        let bytes = &mut cast_slice_mut(&mut self.words)[..self.grid.len() * self.encoding.width()];
        Span::new(self.encoding, bytes, &mut self.scales)
    }

    pub fn size_in_bytes(&self) -> usize {
        self.encoding.size_in_bytes(self.grid)
    }
}
