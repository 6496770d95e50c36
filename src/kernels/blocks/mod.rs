//! Arrays that are read and written a block at a time: weights, gradients and moments.
//!
//! All arithmetic is f32. An [`Encoding`] only loads and stores.

mod span;

use bytemuck::{cast_slice, cast_slice_mut};
pub(crate) use span::{BlocksMut, BlocksRef, Span, read_floats};

use super::simd::{Isa, LANES, Vector, vectorised};
use super::{memory, parallel};
pub(super) use crate::fp8::{BLOCK, Encoding, Grid, Place};

/// The blocks in a task.
pub(super) const TASK_BLOCKS: usize = parallel::TASK_ELEMENTS / BLOCK;

/// One block as vectors. Lanes past the block's end are zero.
pub(crate) type Vectors<S> = [<S as Vector<LANES>>::F; BLOCK / LANES];

impl Place {
    #[inline(always)]
    pub fn vectors(self) -> usize {
        self.len.div_ceil(LANES)
    }
}

fn transcode(isa: Isa, source: BlocksRef, grid: Grid, target: BlocksMut) {
    parallel::for_each(target.tasks(grid, TASK_BLOCKS), |(mut target, blocks)| {
        vectorised!(isa, |s| {
            let mut buffer = [s.splat(0.0); BLOCK / LANES];
            for place in grid.places(blocks) {
                let values = &mut buffer[..place.vectors()];
                source.load(s, place, values);
                target.store_nearest(s, place, values);
            }
        });
    });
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
        Self::of_words(encoding, grid, memory::zeroed((grid.len() * encoding.width()).div_ceil(8)))
    }

    /// [`Self::zeros`] that all threads clear, for an array that is about to be written whole.
    pub fn cleared(encoding: Encoding, grid: Grid) -> Self {
        let len = (grid.len() * encoding.width()).div_ceil(8);
        let [words] = memory::generate(len, parallel::TASK_ELEMENTS, |_, [_]| {});
        Self::of_words(encoding, grid, words)
    }

    fn of_words(encoding: Encoding, grid: Grid, words: Vec<u64>) -> Self {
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
        transcode(isa, source, grid, copy.as_mut());
        copy
    }

    pub fn decoded(&self, isa: Isa) -> Vec<f32> {
        let mut values = memory::zeroed(self.grid.len());
        let target = Span::new(Encoding::F32, cast_slice_mut(&mut values), &mut [][..]);
        transcode(isa, self.as_ref(), self.grid, target);
        values
    }

    /// [`Self::transcoded`] from plain values.
    pub fn encoded(isa: Isa, values: &[f32], grid: Grid, encoding: Encoding) -> Self {
        Self::transcoded(isa, Span::new(Encoding::F32, cast_slice(values), &[]), grid, encoding)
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
}
