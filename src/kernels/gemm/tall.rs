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

/// Computes `a b^T` for each of `strips`: an `a`, some of its rows, and their output. `sink` gets that
/// output, and a tile of one block's width with its rows and columns.
fn multiply_by_rows<'a, T: Send>(
    gemm: Gemm,
    strips: impl ExactSizeIterator<Item = (Matrix<'a>, Range<usize>, T)>,
    b: Matrix,
    sink: impl Fn(&mut T, &Tile, Range<usize>, Range<usize>) + Sync,
) {
    let mut buffer = Buffer::default();
    let packed = Packed::new(gemm, b, Side::B, &mut buffer, true);
    let scratch = <[Buffer; 2]>::default;
    parallel::for_each_with(strips, scratch, |[panels, tile], (a, rows, mut output)| {
        assert_eq!(a.depth, b.depth);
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
    });
}

/// `a` in strips of `height` rows, each with one of `outputs`.
fn strips<T>(
    a: Matrix,
    height: usize,
    outputs: impl ExactSizeIterator<Item = T>,
) -> impl ExactSizeIterator<Item = (Matrix, Range<usize>, T)> {
    let rows = move |strip: usize| strip * height..a.rows.min((strip + 1) * height);
    outputs.enumerate().map(move |(strip, output)| (a, rows(strip), output))
}

/// Adds `a b^T` to `out`, or with `first` overwrites it. It streams `a`.
pub(crate) fn multiply_tall(gemm: Gemm, a: Matrix, b: Matrix, first: bool, out: &mut [f32]) {
    let height = gemm.strip_width(a.rows, 3 * PANEL);
    let strips = strips(a, height, out.chunks_mut((height * b.rows).max(1)));
    multiply_by_rows(gemm, strips, b, |out, tile, _, cols| {
        for (row, out) in out.chunks_mut(b.rows).enumerate() {
            let (out, product) = (&mut out[cols.clone()], &tile.row(row)[..cols.len()]);
            if first { out.copy_from_slice(product) } else { add(out, product) }
        }
    });
}

/// Adds `a b^T` to `sum` tile by tile, with stochastic rounding.
pub(crate) fn add_to_blocks(gemm: Gemm, a: Matrix, b: Matrix, sum: &mut Blocks, noise: NoiseKey) {
    let (grid, height) = (sum.grid, gemm.strip_width(a.rows, 3 * PANEL));
    let strips = strips(a, height, sum.as_mut().tasks(grid, height * grid.blocks_per_row()));
    multiply_by_rows(gemm, strips, b, |(out, _), tile, rows, cols| {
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

/// `a b^T` for each of `all`, as block-scaled E4M3. It is encoded tile by tile, and never exists in f32.
pub(crate) fn multiply_to_fp8(gemm: Gemm, all: &[Matrix], b: Matrix) -> Vec<Blocks> {
    let unwritten = |a: &Matrix| {
        let grid = Grid { rows: a.rows, cols: b.rows };
        (Blocks::cleared(Encoding::ScaledE4m3, grid), vec![0.0; a.rows])
    };
    let (mut products, mut tasks): (Vec<_>, _) = (all.iter().map(unwritten).collect(), Vec::new());
    for (&a, (product, row_squares)) in all.iter().zip(&mut products) {
        let (grid, height) = (product.grid, gemm.strip_width(a.rows, 3 * PANEL));
        let mut rest = product.as_mut();
        let outputs = row_squares.chunks_mut(height).enumerate().map(|(strip, squares)| {
            let end = (strip * height + squares.len()) * grid.blocks_per_row();
            (rest.split_front(grid, end), grid, squares)
        });
        tasks.extend(strips(a, height, outputs));
    }
    multiply_by_rows(gemm, tasks.into_iter(), b, |(out, grid, squares), tile, rows, cols| {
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
    let with_norm = |(mut product, row_squares): (Blocks, Vec<f64>)| {
        product.squared_norm = Some(row_squares.into_iter().sum());
        product
    };
    products.into_iter().map(with_norm).collect()
}
