//! The step of a parameter whose arrays are all F32, which needs no staging.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::{Arrays, Update};
use crate::kernels::blocks::BlocksRef;
use crate::kernels::simd::{Simd, each_vector, vectorised};

impl Update<'_> {
    /// [`Self::apply_to_block`] for `blocks`, with the same bits.
    pub(super) fn apply_to_floats(
        &self,
        gradient: &BlocksRef,
        arrays: Arrays,
        blocks: Range<usize>,
    ) {
        let Arrays { mut weight, mut first, mut second, .. } = arrays;

        let (grid, c) = (self.gradient.grid, self.coefficients);
        let elements = grid.offset(blocks.start)..grid.offset(blocks.end);
        let g: &[f32] = cast_slice(gradient.elements(elements.clone()));
        let [w, m, v]: [&mut [f32]; 3] = [&mut weight, &mut first, &mut second]
            .map(|array| cast_slice_mut(array.elements_mut(elements.clone())));
        vectorised!(self.isa, |s| each_vector!(g.len(), |at| {
            let old = s.load(w, at);
            let (first, second) = c.moments(s, s.load(g, at), old, s.load(m, at), s.load(v, at));
            s.store(m, at, first);
            s.store(v, at, second);
            s.store(w, at, c.weight(s, old, first, c.spread(s, second)));
        }));
    }
}
