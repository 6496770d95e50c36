//! The portable engine: a slab is a row-major f32 matrix, and the `gemm` crate multiplies.

use super::matrix::Matrix;
use crate::kernels::simd::Isa;

pub(super) fn pack(slab: Matrix, panels: &mut [f32]) {
    let (rows, padding) = panels.split_at_mut(slab.lanes * slab.depth);
    padding.fill(0.0);
    let stored_row = |index: usize| slab.elements.part(index * slab.stride, usize::MAX);
    if slab.transposed {
        let mut across = vec![0.0; slab.lanes];
        for k in 0..slab.depth {
            stored_row(k).widen(Isa::Portable, &mut across);
            for (row, &x) in rows.chunks_exact_mut(slab.depth).zip(&across) {
                row[k] = x;
            }
        }
    } else {
        for (lane, row) in rows.chunks_exact_mut(slab.depth).enumerate() {
            stored_row(lane).widen(Isa::Portable, row);
        }
    }
}

pub(super) fn multiply(a: &[f32], b: &[f32], depth: usize, tile: &mut [f32], add: bool) {
    let (rows, cols) = (a.len() / depth, b.len() / depth);
    let tile = &mut tile[..rows * cols];
    // SAFETY: with these strides `gemm` reads `rows * depth` values of `a` and `cols * depth` of
    // `b`, and writes `rows * cols` of `tile`. Each slice is at least that long.
    unsafe {
        gemm::gemm(
            rows,
            cols,
            depth,
            tile.as_mut_ptr(),
            1,
            cols as isize,
            add,
            a.as_ptr(),
            1,
            depth as isize,
            b.as_ptr(),
            depth as isize,
            1,
            1.0,
            1.0,
            false,
            false,
            false,
            gemm::Parallelism::None,
        );
    }
}
