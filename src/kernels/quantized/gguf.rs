//! The bytes of each format's blocks in a GGUF file, to and from our layout. No value changes.

use bytemuck::{cast_mut, cast_ref};
use half::f16;

use super::span::{GROUP, SPAN, Scales, eight};
use super::{Layout, QuantizedMatrix, spans_of};
use crate::fp8::WeightFormat::{self, *};
use crate::kernels::parallel;
use crate::kernels::simd::{Isa, LANES, Simd, vectorised};

/// Where some bits of a block's codes are. Consecutive runs of codes share their bytes, the first run having the
/// lowest bits.
#[derive(Clone, Copy)]
struct Plane {
    start: usize,
    run: usize,
    bits: usize,
    /// The bits of a code that are below these.
    below: usize,
}

/// Where the parts of a block start, in bytes.
#[derive(Clone, Copy)]
struct Block {
    len: usize,
    /// The F16 of the step. That of the floor follows, if there is any.
    floats: usize,
    /// A K-quant's small scales.
    multiples: usize,
    /// The start and the run of each [`Plane`].
    low: (usize, usize),
    high: (usize, usize),
}

#[inline(always)]
const fn block(format: WeightFormat) -> Block {
    let (len, floats, multiples, low, high) = match format {
        Q8_0 => (34, 0, 0, (2, 32), (0, 0)),
        Q6K => (210, 208, 192, (0, 64), (128, 32)),
        Q5_1 => (24, 0, 0, (8, 16), (4, 1)),
        Q5K => (176, 0, 4, (48, 32), (16, 32)),
        Q5_0 => (22, 0, 0, (6, 16), (2, 1)),
        Q4_1 => (20, 0, 0, (4, 16), (0, 0)),
        Q4K => (144, 0, 4, (16, 32), (0, 0)),
        Q4_0 => (18, 0, 0, (2, 16), (0, 0)),
        Q3K => (110, 108, 96, (32, 32), (0, 32)),
        Q2K => (84, 80, 0, (16, 32), (0, 0)),
        F32 => (4, 0, 0, (0, 0), (0, 0)),
        F16 | Bf16 => (2, 0, 0, (0, 0), (0, 0)),
    };
    Block { len, floats, multiples, low, high }
}

/// The bytes of one block, or of one float.
pub(crate) const fn block_bytes(format: WeightFormat) -> usize {
    block(format).len
}

impl Plane {
    /// The first byte of a run, its shift there, and the mask of the plane's bits.
    #[inline(always)]
    fn place(self, index: usize) -> (usize, usize, u8) {
        let bit = index * self.bits;
        (self.start + bit / 8 * self.run, bit % 8, ((1u16 << self.bits) - 1) as u8)
    }

    /// Adds its bits to each of `codes`.
    #[inline(always)]
    fn read(self, block: &[u8], codes: &mut [u8]) {
        for index in 0..codes.len().checked_div(self.run).unwrap_or(0) {
            let (start, shift, mask) = self.place(index);
            for (code, byte) in
                codes[index * self.run..][..self.run].iter_mut().zip(&block[start..][..self.run])
            {
                *code |= (byte >> shift & mask) << self.below;
            }
        }
    }

    fn write(self, codes: &[u8], block: &mut [u8]) {
        for index in 0..codes.len().checked_div(self.run).unwrap_or(0) {
            let (start, shift, mask) = self.place(index);
            for (code, byte) in
                codes[index * self.run..][..self.run].iter().zip(&mut block[start..])
            {
                *byte |= (code >> self.below & mask) << shift;
            }
        }
    }
}

/// That of the low bits, and that of the high ones, whose run is 0 if there are none.
#[inline(always)]
fn planes(format: WeightFormat) -> [Plane; 2] {
    let (Layout { low_bits, high_bits, .. }, Block { low, high, .. }) =
        (Layout::of(format), block(format));
    [
        Plane { start: low.0, run: low.1, bits: low_bits, below: 0 },
        Plane { start: high.0, run: high.1, bits: high_bits, below: low_bits },
    ]
}

/// Q8_0's codes are signed in the file.
#[inline(always)]
fn flip_signs(format: WeightFormat, codes: &mut [u8]) {
    if format == Q8_0 {
        codes.iter_mut().for_each(|code| *code ^= 0x80);
    }
}

/// Reads the scales of the block of `index` in its span.
#[inline(always)]
fn read_scales(format: WeightFormat, bytes: &[u8], index: usize, scales: &mut Scales) {
    let (Block { floats, multiples, .. }, layout) = (block(format), Layout::of(format));
    let float = |at: usize| f16::from_le_bytes([bytes[at], bytes[at + 1]]);
    scales.floats[0][index] = float(floats);
    if layout.offset == 0 {
        // Q4_1 and Q5_1 add what the others subtract.
        scales.floats[1][index] =
            if layout.is_nested { float(floats + 2) } else { -float(floats + 2) };
    }
    let small = &bytes[multiples..];
    for at in (0..LANES * layout.halves()).filter(|_| layout.is_nested) {
        let [step, floor] = match format {
            Q6K => [small[at], 0],
            Q3K => [
                (small[at % 8] >> (at / 8 * 4) & 15 | (small[8 + at % 4] >> (at / 4 * 2) & 3) << 4)
                    .wrapping_sub(32),
                0,
            ],
            Q2K => [small[at] & 15, small[at] >> 4],
            // Six bits each. The last four have their upper two beside the first four.
            _ if at < 4 => [small[at] & 63, small[at + 4] & 63],
            _ => [
                small[at + 4] & 15 | small[at - 4] >> 6 << 4,
                small[at + 4] >> 4 | small[at] >> 6 << 4,
            ],
        };
        let (group, half) = (at / layout.halves(), at % layout.halves());
        (scales.bytes[0][half][group], scales.bytes[1][half][group]) = (step, floor);
    }
}

/// The inverse of [`read_scales`], for a format that can be made.
fn write_scales(format: WeightFormat, scales: &Scales, index: usize, bytes: &mut [u8]) {
    let Block { floats, multiples, .. } = block(format);
    bytes[floats..][..2].copy_from_slice(&scales.floats[0][index].to_le_bytes());
    match format {
        Q6K => {
            (0..2 * LANES).for_each(|at| bytes[multiples + at] = scales.bytes[0][at % 2][at / 2])
        }
        Q5K | Q4K => {
            bytes[floats + 2..][..2].copy_from_slice(&scales.floats[1][0].to_le_bytes());
            for (kind, [own, _]) in scales.bytes.iter().enumerate() {
                for at in 0..4 {
                    bytes[multiples + 4 * kind + at] = own[at] | own[at + 4] >> 4 << 6;
                    bytes[multiples + 8 + at] |= (own[at + 4] & 15) << (4 * kind);
                }
            }
        }
        _ => {}
    }
}

type Codes = [[[u8; LANES]; GROUP / LANES]; LANES];

#[inline(always)]
fn read_row<S: Simd>(s: S, format: WeightFormat, bytes: &[u8], words: &mut [u32]) {
    let (layout, len, block_len) = (Layout::of(format), block_bytes(format), format.block_len());
    for (bytes, span) in
        bytes.chunks(SPAN / block_len * len).zip(words.chunks_mut(layout.span_words()))
    {
        let (mut codes, mut scales) = ([0; SPAN], Scales::default());
        for (index, (bytes, codes)) in
            bytes.chunks_exact(len).zip(codes.chunks_exact_mut(block_len)).enumerate()
        {
            read_scales(format, bytes, index, &mut scales);
            let [low, high] = planes(format);
            low.read(bytes, codes);
            high.read(bytes, codes);
            flip_signs(format, codes);
        }
        layout.store_scales(&scales, span);
        for (group, &[a, b, c, d]) in
            cast_ref::<_, Codes>(&codes)[..bytes.len() / len * block_len / GROUP].iter().enumerate()
        {
            let byte = s.splat_word(0xFF);
            let eights = [
                s.widen_i8(a) & byte,
                s.widen_i8(b) & byte,
                s.widen_i8(c) & byte,
                s.widen_i8(d) & byte,
            ];
            layout.store_codes(s, eights, span, group);
        }
    }
}

impl QuantizedMatrix {
    /// The bytes of a row in a file.
    pub fn row_bytes(&self) -> usize {
        self.dims[1] / self.format.block_len() * block_bytes(self.format)
    }

    /// Sets the rows from `first` on, from a file's `bytes`.
    pub fn read_rows(&mut self, isa: Isa, first: usize, bytes: &[u8]) {
        let (format, len) = (self.format, self.row_bytes());
        self.change_rows([first, bytes.len() / len], |row, words| {
            let bytes = &bytes[row * len..][..len];
            // The usual formats get code of their own, which is several times as fast.
            vectorised!(isa, |s| match format {
                Q8_0 => read_row(s, Q8_0, bytes, words),
                Q6K => read_row(s, Q6K, bytes, words),
                Q4K => read_row(s, Q4K, bytes, words),
                Q4_0 => read_row(s, Q4_0, bytes, words),
                other => read_row(s, other, bytes, words),
            });
        });
    }

    /// As a file has it. The format is one that can be made.
    pub fn to_bytes(&self, isa: Isa) -> Vec<u8> {
        let (&Self { format, layout, dims: [rows, cols], .. }, len) =
            (self, block_bytes(self.format));
        assert!(format.can_be_made());
        let mut all = vec![0; rows * self.row_bytes()];
        parallel::for_each(all.chunks_mut(self.row_bytes()).enumerate(), |(row, bytes)| {
            let mut blocks = bytes.chunks_mut(len);
            for ((_, count), span) in spans_of(cols).zip(self.row(row).chunks(layout.span_words()))
            {
                let (mut codes, scales) = ([0; SPAN], layout.scales(span));
                let groups = cast_mut::<_, Codes>(&mut codes).iter_mut().take(count / GROUP);
                vectorised!(isa, |s| for (group, eights) in groups.enumerate() {
                    for (index, out) in eights.iter_mut().enumerate() {
                        *out = s.to_u8(eight(s, layout.codes(s, span, group), index));
                    }
                });
                flip_signs(format, &mut codes);
                for (index, (codes, bytes)) in
                    codes[..count].chunks(format.block_len()).zip(&mut blocks).enumerate()
                {
                    write_scales(format, &scales, index, bytes);
                    planes(format).into_iter().for_each(|plane| plane.write(codes, bytes));
                }
            }
        });
        all
    }
}
