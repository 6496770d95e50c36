//! The tokens of one head, as attention's products read them.

use super::pairs::Operand;
use super::product::PADDING;
use crate::kernels::cast::{Elements, with_loader};
use crate::kernels::scratch::Buffer;
use crate::kernels::simd::{Isa, Simd, Vector, each_vector, vectorised};

/// Keys that are taken together, while their scores are in the first-level cache.
pub(super) const KEYS: usize = 64;

/// One row for each token, with zeros up to [`PADDING`] in both dimensions.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    pub values: &'a [f32],
    pub count: usize,
    pub stride: usize,
}

impl<'a> Rows<'a> {
    pub fn len(count: usize, width: usize) -> usize {
        count.next_multiple_of(PADDING) * width.next_multiple_of(PADDING)
    }

    pub fn new(values: &'a [f32], count: usize, width: usize) -> Self {
        Self { values, count, stride: width.next_multiple_of(PADDING) }
    }

    pub fn read<'b>(
        isa: Isa,
        rows: impl ExactSizeIterator<Item = Elements<'b>>,
        width: usize,
        factor: f32,
        buffer: &'a mut Buffer,
    ) -> Self {
        let (count, stride) = (rows.len(), width.next_multiple_of(PADDING));
        let values = buffer.take(Self::len(count, width));
        values[if stride == width { count * stride } else { 0 }..].fill(0.0);
        vectorised!(isa, |s| for (row, out) in rows.zip(values.chunks_mut(stride)) {
            with_loader!(s, row, |load| each_vector!(width, |at| {
                s.store(out, at, load(at) * s.splat(factor));
            }));
        });
        Self { values, count, stride }
    }

    #[inline(always)]
    pub fn row(self, index: usize) -> &'a [f32] {
        &self.values[index * self.stride..][..self.stride]
    }

    pub fn padded_count(self) -> usize {
        self.count.next_multiple_of(PADDING)
    }

    pub fn operand(self) -> Operand<'a> {
        Operand::plain(self.values, self.stride)
    }
}

/// The keys or the values of a head, for the two kinds of product that read them.
#[derive(Clone, Copy)]
pub(super) struct Keys<'a> {
    pub rows: Rows<'a>,
    /// For sums along each row.
    pub along: Operand<'a>,
    /// Each block of [`KEYS`] rows, if they have been rounded for sums across them.
    blocks: Option<&'a [f32]>,
}

impl<'a> Keys<'a> {
    /// With the rows rounded to pairs for sums along them, for sums across them, or for neither.
    pub fn new(
        isa: Isa,
        rows: Rows<'a>,
        [rounds_along, rounds_across]: [bool; 2],
        [for_along, for_across]: &'a mut [Buffer; 2],
    ) -> Self {
        let (plain, count) = (rows.operand(), rows.padded_count());
        let along = if rounds_along {
            plain.round_along(isa, [count, rows.stride], for_along)
        } else {
            plain
        };
        let blocks = rounds_across.then(|| {
            let blocks = for_across.take(count.div_ceil(KEYS) * plain.len_across(KEYS));
            for (first, out) in (0..).step_by(KEYS).zip(blocks.chunks_mut(plain.len_across(KEYS))) {
                plain.skip(first).round_across(isa, [KEYS.min(count - first), rows.stride], out);
            }
            &*blocks
        });
        Self { rows, along, blocks }
    }

    /// The block that starts at row `first`, for sums across its rows.
    pub fn across(self, first: usize) -> Operand<'a> {
        let plain = self.rows.operand();
        match self.blocks {
            Some(blocks) => Operand::rounded_across(
                &blocks[first / KEYS * plain.len_across(KEYS)..],
                plain.stride,
            ),
            None => plain.skip(first),
        }
    }
}

/// Each slice comes with its stride.
pub(super) fn transpose(
    isa: Isa,
    from: (&[f32], usize),
    [rows, cols]: [usize; 2],
    to: (&mut [f32], usize),
) {
    vectorised!(isa, dividing PADDING, |s| for i in (0..rows).step_by(s.lanes()) {
        for j in (0..cols).step_by(s.lanes()) {
            let mut square = [s.to_floats(s.splat(0.0)); _];
            for (row, lanes) in square.iter_mut().enumerate() {
                lanes.copy_from_slice(&from.0[(i + row) * from.1 + j..][..s.lanes()]);
            }
            for (col, lanes) in s.transpose_floats(square).iter().enumerate() {
                to.0[(j + col) * to.1 + i..][..s.lanes()].copy_from_slice(lanes);
            }
        }
    });
}
