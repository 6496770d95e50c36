//! Products that stream their first operand, as a weight's gradient does.

use std::ops::Range;

use super::mend::mend;
use super::micro::{Gemm, PANEL, Side};
use super::packed::Packed;
use super::tile::Tile;
use super::{Matrix, add};
use crate::fp8::NoiseKey;
use crate::kernels::blocks::{BLOCK, Blocks, Encoding, Grid, read_floats};
use crate::kernels::gradient::sum_of_squares;
use crate::kernels::parallel;
use crate::kernels::scratch::Buffer;
use crate::kernels::simd::{LANES, Vector, vectorised};

/// Computes `a b^T`, streaming `a` in strips of `height` rows, each with one of `outputs`.
/// `sink` gets that output, and a tile of one block's width with its row count and first column.
fn multiply_by_rows<T>(
    gemm: Gemm,
    a: Matrix,
    b: Matrix,
    height: usize,
    outputs: impl ExactSizeIterator<Item = T> + Send,
    sink: impl Fn(&mut T, &Tile, Range<usize>, Range<usize>) + Sync,
) {
    assert_eq!(a.depth, b.depth);
    let mut buffer = Buffer::default();
    let packed = Packed::new(gemm, b, Side::B, &mut buffer, true);
    parallel::for_each_with(
        outputs.enumerate(),
        <[Buffer; 2]>::default,
        |[panels, tile], (strip, mut output)| {
            let rows = strip * height..a.rows.min((strip + 1) * height);
            let own = Packed::new(gemm, a.rows(rows.clone()), Side::A, panels, false);
            for first in (0..b.rows).step_by(BLOCK) {
                let cols = first..b.rows.min(first + BLOCK);
                let mut tile = Tile::new(tile, rows.len(), cols.len(), a.depth);
                for (index, slab) in gemm.slabs(b).enumerate() {
                    let a = own.panels(index, slab.depth, 0..rows.len());
                    let b = packed.panels(index, slab.depth, cols.clone());
                    gemm.kernel.multiply(a, b, slab.depth, &mut tile, index > 0);
                }
                let (a, b) = (own.rounded(0..rows.len()), packed.rounded(cols.clone()));
                tile.apply_scales(gemm.isa, a.matrix, b.matrix);
                mend(gemm, a, b, gemm.beside, &mut tile);
                sink(&mut output, &tile, rows.clone(), cols);
            }
        },
    );
}

/// Adds `a b^T` to `out`, or with `first` overwrites it. It streams `a`.
pub(crate) fn multiply_tall(gemm: Gemm, a: Matrix, b: Matrix, first: bool, out: &mut [f32]) {
    let height = gemm.strip_width(a.rows, 3 * PANEL);
    let strips = out.chunks_mut((height * b.rows).max(1));
    multiply_by_rows(gemm, a, b, height, strips, |out, tile, _, cols| {
        for (row, out) in out.chunks_mut(b.rows).enumerate() {
            let (out, product) = (&mut out[cols.clone()], &tile.row(row)[..cols.len()]);
            if first { out.copy_from_slice(product) } else { add(out, product) }
        }
    });
}

/// Adds `a b^T` to `sum` tile by tile, with stochastic rounding.
pub(crate) fn add_to_blocks(gemm: Gemm, a: Matrix, b: Matrix, sum: &mut Blocks, noise: NoiseKey) {
    let (grid, height) = (sum.grid, gemm.strip_width(a.rows, 3 * PANEL));
    let strips = sum.as_mut().tasks(grid, height * grid.blocks_per_row());
    multiply_by_rows(gemm, a, b, height, strips, |(out, _), tile, rows, cols| {
        vectorised!(gemm.isa, |s| {
            let [old, new] = &mut [[s.splat(0.0); BLOCK / LANES]; 2];
            for (index, row) in rows.enumerate() {
                let place = grid.place(row, cols.start);
                let (old, new) = (&mut old[..place.vectors()], &mut new[..place.vectors()]);
                out.as_ref().load(s, place, old);
                read_floats(s, &tile.row(index)[..place.len], new);
                for (new, &old) in new.iter_mut().zip(&*old) {
                    *new = *new + old;
                }
                out.store(s, place, new, noise);
            }
        });
    });
}

/// `a b^T` as block-scaled E4M3, encoded tile by tile so that it never exists in f32.
pub(crate) fn multiply_to_fp8(gemm: Gemm, a: Matrix, b: Matrix) -> Blocks {
    let grid = Grid { rows: a.rows, cols: b.rows };
    let mut product = Blocks::zeros(Encoding::ScaledE4m3, grid);
    let (height, per_row) = (gemm.strip_width(a.rows, 3 * PANEL), grid.blocks_per_row());
    let mut row_squares = vec![0.0; grid.rows];
    let mut rest = product.as_mut();
    let strips = row_squares.chunks_mut(height).enumerate().map(|(strip, squares)| {
        (rest.split_front(grid, (strip * height + squares.len()) * per_row), squares)
    });
    multiply_by_rows(gemm, a, b, height, strips, |(out, squares), tile, rows, cols| {
        vectorised!(gemm.isa, |s| {
            let mut buffer = [s.splat(0.0); BLOCK / LANES];
            for (index, row) in rows.enumerate() {
                let place = grid.place(row, cols.start);
                let values = &mut buffer[..place.vectors()];
                read_floats(s, &tile.row(index)[..place.len], values);
                out.store_nearest(s, place, values);
                // Taken now, while the block is in cache, it saves the step a pass over memory.
                out.as_ref().load(s, place, values);
                squares[index] += f64::from(sum_of_squares(s, values));
            }
        });
    });
    product.squared_norm = Some(row_squares.into_iter().sum());
    product
}
