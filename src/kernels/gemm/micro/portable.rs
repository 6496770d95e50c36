//! The portable micro-kernel: a slab is a row-major f32 matrix, and the `gemm` crate multiplies.

use super::{Kernels, MicroKernel, forever};
use crate::kernels::gemm::matrix::Matrix;
use crate::kernels::gemm::tile::Tile;
use crate::kernels::simd::Isa;

pub(super) fn kernels() -> Kernels {
    Kernels { exact: forever(Library), for_fp8: forever(Library) }
}

struct Library;

impl MicroKernel for Library {
    fn name(&self) -> &'static str {
        "f32, portable"
    }

    fn slab(&self) -> usize {
        512
    }

    fn follows_shape(&self) -> bool {
        true
    }

    fn pack(&self, slab: Matrix, panels: &mut [f32]) {
        let (rows, padding) = panels.split_at_mut(slab.rows * slab.depth);
        padding.fill(0.0);
        let stored_row = |index: usize| slab.elements.part(index * slab.stride, usize::MAX);
        if slab.transposed {
            let mut across = vec![0.0; slab.rows];
            for k in 0..slab.depth {
                stored_row(k).widen(Isa::Portable, &mut across);
                for (row, &x) in rows.chunks_exact_mut(slab.depth).zip(&across) {
                    row[k] = x;
                }
            }
        } else {
            for (index, row) in rows.chunks_exact_mut(slab.depth).enumerate() {
                stored_row(index).widen(Isa::Portable, row);
            }
        }
    }

    fn multiply(&self, a: &[f32], b: &[f32], depth: usize, tile: &mut Tile, add: bool) {
        let (rows, cols) = (a.len() / depth, b.len() / depth);
        let tile = &mut tile.values[..rows * cols];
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
}
