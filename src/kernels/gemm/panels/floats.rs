//! Panels of f32: a line of the 16 rows' values for each depth.

use crate::kernels::cast::with_loader;
use crate::kernels::gemm::matrix::Matrix;
use crate::kernels::gemm::micro::PANEL;
use crate::kernels::simd::{At, LANES, Simd, each_vector};

pub(crate) const SLAB: usize = 128;

pub(crate) fn pack<S: Simd>(s: S, slab: Matrix, panels: &mut [f32]) {
    if !slab.rows.is_multiple_of(PANEL) {
        panels[slab.rows / PANEL * PANEL * slab.depth..].fill(0.0);
    }
    // Each line is two vectors.
    let vectors = panels.as_chunks_mut::<LANES>().0;
    let index = |row: usize, k: usize| (row / PANEL * slab.depth + k) * 2 + row / LANES % 2;
    s.enable(
        #[inline(always)]
        || {
            with_loader!(s, slab.elements, |load| if slab.transposed {
                for k in 0..slab.depth {
                    slab.elements.prefetch(s, (k + 8) * slab.stride, slab.rows);
                    each_vector!(slab.rows, |at| {
                        let x = load(At { start: k * slab.stride + at.start, ..at });
                        vectors[index(at.start, k)] = s.to_floats(x);
                    });
                }
            } else {
                each_vector!(slab.rows, |rows| {
                    each_vector!(slab.depth, |at| {
                        let mut square = [[0.0; LANES]; LANES];
                        for (row, values) in square.iter_mut().enumerate().take(rows.len) {
                            let start = (rows.start + row) * slab.stride + at.start;
                            *values = s.to_floats(load(At { start, ..at }));
                        }
                        let square = s.transpose_floats(square);
                        for (k, column) in square.into_iter().enumerate().take(at.len) {
                            vectors[index(rows.start, at.start + k)] = column;
                        }
                    });
                });
            })
        },
    );
}
