//! The step of a parameter whose arrays are all F32, which needs no staging.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::Update;
use crate::kernels::blocks::{BlocksMut, BlocksRef};
use crate::kernels::simd::{Simd, each_vector, vectorised};

impl Update<'_> {
    /// [`Self::apply_to_block`] for `blocks` of the weight and its two moments, with the same bits.
    pub(super) fn apply_to_floats(
        &self,
        gradient: &BlocksRef,
        arrays: [&mut BlocksMut; 3],
        blocks: Range<usize>,
    ) {
        let (grid, c) = (self.gradient.grid, self.coefficients);
        let elements = grid.offset(blocks.start)..grid.offset(blocks.end);
        let g: &[f32] = cast_slice(gradient.elements(elements.clone()));
        let [w, m, v]: [&mut [f32]; 3] =
            arrays.map(|array| cast_slice_mut(array.elements_mut(elements.clone())));
        vectorised!(self.isa, |s| each_vector!(g.len(), |at| {
            let old = s.load(w, at);
            let g = c.gradient(s, s.load(g, at), old);
            let first = c.first_moment(s, g, s.load(m, at));
            let second = c.second_moment(s, g, s.load(v, at));
            s.store(m, at, first);
            s.store(v, at, second);
            s.store(w, at, c.stepped(s, old, first / c.spread(s, second)));
        }));
    }
}
