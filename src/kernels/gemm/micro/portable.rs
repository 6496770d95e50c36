//! The portable micro-kernels.

use bytemuck::cast;

use super::{Kernels, MicroKernel, PANEL, Rounding, Side, forever};
use crate::kernels::gemm::matrix::Matrix;
use crate::kernels::gemm::panels::rotated::{self, Codes};
use crate::kernels::gemm::panels::{Line, each_pair};
use crate::kernels::gemm::tile::Tile;
use crate::kernels::simd::{Isa, Portable};

pub(super) fn kernels() -> Kernels {
    let library = forever(Library);
    Kernels { exact: library, for_fp8: library, int8: forever(Int8), int8_pays: false }
}

/// A slab is a row-major f32 matrix, and the `gemm` crate multiplies.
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

    fn pack(&self, slab: Matrix, _: Side, panels: &mut [f32]) {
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

struct Int8;

impl MicroKernel for Int8 {
    fn name(&self) -> &'static str {
        "int8, portable"
    }

    fn slab(&self) -> usize {
        rotated::SLAB
    }

    fn panel_len(&self, depth: usize) -> usize {
        rotated::panel_len(depth)
    }

    fn rounding(&self) -> Option<Rounding> {
        Some(Rounding::Int8)
    }

    fn pack(&self, slab: Matrix, _: Side, panels: &mut [f32]) {
        rotated::pack(Portable, slab, Codes::Signed, panels);
    }

    fn multiply(&self, a: &[f32], b: &[f32], depth: usize, tile: &mut Tile, add: bool) {
        each_pair::<1>(a, b, self.panel_len(depth), tile, |a, b, corner| {
            multiply_codes(a, b, corner, add);
        });
    }
}

fn multiply_codes(a: &[Line], b: &[Line], corner: Tile, add: bool) {
    // Compilers vectorise a plain dot product of int16.
    let rows_of = |panel: &[Line]| {
        let mut rows = [[[0i16; 4]; rotated::SLAB / 4]; PANEL];
        for (k, line) in panel[rotated::HEADER..].iter().enumerate() {
            for (row, &word) in rows.iter_mut().zip(line) {
                row[k] = cast::<f32, [i8; 4]>(word).map(i16::from);
            }
        }
        rows
    };
    let (a_rows, b_rows, words) = (rows_of(a), rows_of(b), a.len() - rotated::HEADER);
    for (i, a_row) in a_rows.iter().enumerate() {
        for (j, b_row) in b_rows.iter().enumerate() {
            let pairs = a_row[..words].as_flattened().iter().zip(b_row[..words].as_flattened());
            let sum =
                pairs.fold(0i32, |sum, (&a, &b)| sum.wrapping_add(i32::from(a) * i32::from(b)));
            let out = &mut corner.values[i * corner.stride + j];
            let sum = sum as f32 * b[rotated::FACTORS][j];
            *out = sum.mul_add(a[rotated::FACTORS][i], if add { *out } else { 0.0 });
        }
    }
}
