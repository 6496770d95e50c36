//! Matrix products of FP8, 16-bit or f32 operands.
//!
//! One operand is packed whole and shared. The other, the weight wherever there is one, is widened
//! a strip at a time by the task that uses it. Every sum runs over the same slabs in the same
//! order however the work is divided, so the thread count does not change the result.

mod buffer;
mod matrix;
mod mend;
mod micro;
mod packed;
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "no micro-kernel uses them"))]
mod panels;
mod steps;
mod tile;

use std::mem::MaybeUninit;
use std::ops::Range;

pub(crate) use buffer::Buffer;
pub(crate) use matrix::Matrix;
use mend::{Beside, Rounded, mend};
pub(crate) use micro::Gemm;
use micro::PANEL;
use packed::Packed;
use steps::StepSums;
use tile::Tile;

use super::blocks::{BLOCK, Blocks, Encoding, Grid, read_floats};
use super::disjoint::Disjoint;
use super::gradient::sum_of_squares;
use super::simd::{LANES, Vector, vectorised};
use super::{memory, parallel};

/// One thread's packing space and output tile.
#[derive(Default)]
pub(crate) struct Scratch {
    a: Buffer,
    b: Buffer,
    tile: Buffer,
}

/// The widest strip, from 16 to `widest` rows, that leaves each thread several.
fn strip_width(gemm: Gemm, rows: usize, widest: usize) -> usize {
    // Such a kernel's shapes must not follow the thread count.
    if gemm.kernel.follows_shape() {
        return 8 * PANEL;
    }
    (rows / (8 * parallel::threads()) / PANEL * PANEL).clamp(PANEL, widest)
}

/// `a b^T`, plus `bias` in every row, row-major. It streams `b`.
pub(crate) fn multiply(gemm: Gemm, a: Matrix, b: Matrix, bias: Option<&[f32]>) -> Vec<f32> {
    // This bounds the packed copy of `a`, and keeps a tile in the second-level cache.
    const ROWS: usize = 1024;
    assert!(a.depth == b.depth && bias.is_none_or(|bias| bias.len() == b.rows));
    let mut buffer = Buffer::default();
    let fill = |out: &mut [MaybeUninit<f32>]| {
        for (index, out) in out.chunks_mut((ROWS * b.rows).max(1)).enumerate() {
            multiply_rows(
                gemm,
                a.rows(index * ROWS..(index + 1) * ROWS),
                b,
                bias,
                &mut buffer,
                out,
            );
        }
    };
    // SAFETY: the chunks cover the output, and `multiply_rows` writes all of each.
    unsafe { memory::filled(a.rows * b.rows, fill) }
}

/// Writes every element of `out`.
fn multiply_rows(
    gemm: Gemm,
    a: Matrix,
    b: Matrix,
    bias: Option<&[f32]>,
    buffer: &mut Buffer,
    out: &mut [MaybeUninit<f32>],
) {
    const DEPTH: usize = 4096;
    let width = strip_width(gemm, b.rows, if a.rows <= 64 { 16 * PANEL } else { 4 * PANEL });
    let out = Disjoint::new(out);
    for k in (0..a.depth.max(1)).step_by(DEPTH) {
        let packed = Packed::new(gemm, a.depths(k..k + DEPTH), buffer, true);
        parallel::for_each_with((0..b.rows).step_by(width), Scratch::default, |scratch, first| {
            let strip = b.rows(first..first + width).depths(k..k + DEPTH);
            let tile = multiply_strip(&packed, strip, &mut scratch.b, &mut scratch.tile);
            for row in 0..a.rows {
                // SAFETY: each task takes only its own columns, and one row at a time.
                let out = unsafe { out.part(row * b.rows + first, strip.rows) };
                let product = &tile.row(row)[..strip.rows];
                if k > 0 {
                    // SAFETY: the pass over the first depths wrote these elements.
                    add(unsafe { out.assume_init_mut() }, product);
                } else {
                    let out = out.write_copy_of_slice(product);
                    add(out, bias.map_or(&[], |bias| &bias[first..]));
                }
            }
        });
    }
}

/// Adds as much of `term` as both slices have.
pub(crate) fn add(sum: &mut [f32], term: &[f32]) {
    sum.iter_mut().zip(term).for_each(|(sum, x)| *sum += x);
}

fn multiply_strip<'a>(
    a: &Packed,
    b: Matrix,
    panels: &mut Buffer,
    tile: &'a mut Buffer,
) -> Tile<'a> {
    let gemm = a.gemm;
    let mut tile = Tile::new(tile, a.matrix.rows, b.rows, b.depth);
    let mut steps = StepSums::new(gemm, b.rows);
    for (index, slab) in gemm.slabs(b).enumerate() {
        let panels = panels.take(gemm.slab_len(slab.rows, slab.depth));
        gemm.kernel.pack(slab, panels);
        steps.add(panels, slab.depth);
        let a = a.panels(index, slab.depth, 0..a.matrix.rows);
        gemm.kernel.multiply(a, panels, slab.depth, &mut tile, index > 0);
    }
    tile.apply_scales(gemm.isa, a.matrix, b);
    let b = Rounded { matrix: b, steps: &steps.finish(b) };
    // Rows that were scaled apart must not meet here.
    let beside = if a.matrix.row_scales.is_empty() { Beside::RowAndColumn } else { Beside::Row };
    mend(gemm.isa, a.rounded(0..a.matrix.rows), b, beside, &mut tile);
    tile
}

/// Computes `a b^T` on this thread, and gives `sink` each row with its index.
pub(crate) fn multiply_small(
    gemm: Gemm,
    a: Matrix,
    b: Matrix,
    scratch: &mut Scratch,
    mut sink: impl FnMut(usize, &[f32]),
) {
    let packed = Packed::new(gemm, a, &mut scratch.a, false);
    let tile = multiply_strip(&packed, b, &mut scratch.b, &mut scratch.tile);
    for row in 0..a.rows {
        sink(row, &tile.row(row)[..b.rows]);
    }
}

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
    let packed = Packed::new(gemm, b, &mut buffer, true);
    parallel::for_each_with(
        outputs.enumerate(),
        Scratch::default,
        |scratch, (strip, mut output)| {
            let rows = strip * height..a.rows.min((strip + 1) * height);
            let own = Packed::new(gemm, a.rows(rows.clone()), &mut scratch.a, false);
            for first in (0..b.rows).step_by(BLOCK) {
                let cols = first..b.rows.min(first + BLOCK);
                let mut tile = Tile::new(&mut scratch.tile, rows.len(), cols.len(), a.depth);
                for (index, slab) in gemm.slabs(b).enumerate() {
                    let a = own.panels(index, slab.depth, 0..rows.len());
                    let b = packed.panels(index, slab.depth, cols.clone());
                    gemm.kernel.multiply(a, b, slab.depth, &mut tile, index > 0);
                }
                let (a, b) = (own.rounded(0..rows.len()), packed.rounded(cols.clone()));
                tile.apply_scales(gemm.isa, a.matrix, b.matrix);
                mend(gemm.isa, a, b, Beside::RowAndColumn, &mut tile);
                sink(&mut output, &tile, rows.clone(), cols);
            }
        },
    );
}

/// Adds `a b^T` to `out`, or with `first` overwrites it. It streams `a`.
pub(crate) fn multiply_tall(gemm: Gemm, a: Matrix, b: Matrix, first: bool, out: &mut [f32]) {
    let height = strip_width(gemm, a.rows, 4 * PANEL);
    let strips = out.chunks_mut((height * b.rows).max(1));
    multiply_by_rows(gemm, a, b, height, strips, |out, tile, _, cols| {
        for (row, out) in out.chunks_mut(b.rows).enumerate() {
            let (out, product) = (&mut out[cols.clone()], &tile.row(row)[..cols.len()]);
            if first { out.copy_from_slice(product) } else { add(out, product) }
        }
    });
}

/// `a b^T` as block-scaled E4M3, encoded tile by tile so that it never exists in f32.
pub(crate) fn multiply_to_fp8(gemm: Gemm, a: Matrix, b: Matrix) -> Blocks {
    let grid = Grid { rows: a.rows, cols: b.rows };
    let mut product = Blocks::zeros(Encoding::ScaledE4m3, grid);
    let (height, per_row) = (strip_width(gemm, a.rows, 4 * PANEL), grid.blocks_per_row());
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
