//! Matrix products of FP8, 16-bit or f32 operands.
//!
//! One operand is packed whole and shared. The other, the weight wherever there is one, is widened
//! a strip at a time by the task that uses it. Every sum runs over the same slabs in the same
//! order however the work is divided, so the thread count does not change the result.

#[cfg(target_arch = "x86_64")]
mod avx512;
mod engine;
#[cfg(target_arch = "x86_64")]
mod fma;
#[cfg(target_arch = "x86_64")]
mod int16;
mod library;
mod matrix;
#[cfg(target_arch = "x86_64")]
mod mend;
mod steps;

use std::mem::MaybeUninit;
use std::ops::Range;

use engine::PANEL;
pub(crate) use engine::{Buffer, Engine};
pub(crate) use matrix::Matrix;
use steps::StepSums;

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

fn slabs(engine: Engine, matrix: Matrix) -> impl Iterator<Item = Matrix> {
    (0..matrix.depth).step_by(engine.slab()).map(move |k| matrix.depths(k..k + engine.slab()))
}

/// An operand in pieces of a few panels, each with its share of the packed `words`.
fn parts<'a, T>(
    engine: Engine,
    matrix: Matrix<'a>,
    mut words: &'a mut [T],
) -> Vec<(Matrix<'a>, &'a mut [T])> {
    const GROUP: usize = 4 * PANEL;
    let mut parts = Vec::new();
    for slab in slabs(engine, matrix) {
        for first in (0..slab.lanes).step_by(GROUP) {
            let part = slab.lanes(first..first + GROUP);
            let panels;
            (panels, words) = words.split_at_mut(engine.slab_len(part.lanes, part.depth));
            parts.push((part, panels));
        }
    }
    assert!(words.is_empty());
    parts
}

/// A whole operand, packed.
struct Packed<'a> {
    engine: Engine,
    words: &'a [f32],
    matrix: Matrix<'a>,
    /// For each panel, if the engine rounds.
    steps: Vec<[f32; PANEL]>,
}

impl<'a> Packed<'a> {
    fn new(engine: Engine, matrix: Matrix<'a>, buffer: &'a mut Buffer, threaded: bool) -> Self {
        let len = slabs(engine, matrix).map(|slab| engine.slab_len(slab.lanes, slab.depth)).sum();
        let words = if threaded && len > parallel::TASK_ELEMENTS {
            // Each task clears its own part, in its own cache, while the other threads do theirs.
            let words = buffer.take_unwritten(len);
            parallel::for_each(parts(engine, matrix, words).into_iter(), |(part, panels)| {
                engine.pack(part, memory::cleared(panels));
            });
            // SAFETY: the parts cover the words, and each has been cleared.
            unsafe { words.assume_init_mut() }
        } else {
            let words = buffer.take(len);
            parts(engine, matrix, words)
                .into_iter()
                .for_each(|(part, panels)| engine.pack(part, panels));
            words
        };
        let mut packed = Self { engine, words, matrix, steps: Vec::new() };
        let mut steps = StepSums::new(engine, matrix.lanes);
        for (index, slab) in slabs(engine, matrix).enumerate() {
            steps.add(packed.panels(index, slab.depth, 0..matrix.lanes), slab.depth);
        }
        packed.steps = steps.finish();
        packed
    }

    /// The panels of `lanes`, which start on a panel, in slab `index` of the given depth.
    fn panels(&self, index: usize, depth: usize, lanes: Range<usize>) -> &'a [f32] {
        let engine = self.engine;
        let slab = &self.words[index * engine.slab_len(self.matrix.lanes, engine.slab())..];
        &slab[engine.slab_len(lanes.start, depth)..engine.slab_len(lanes.end, depth)]
    }
}

/// A product in a thread's scratch space, padded to whole panels.
struct Tile<'a> {
    values: &'a mut [f32],
    stride: usize,
}

impl<'a> Tile<'a> {
    fn new(buffer: &'a mut Buffer, rows: usize, cols: usize, depth: usize) -> Self {
        let stride = cols.next_multiple_of(PANEL);
        let values = buffer.take(rows.next_multiple_of(PANEL) * stride);
        if depth == 0 {
            values.fill(0.0);
        }
        Self { values, stride }
    }

    fn row(&self, index: usize) -> &[f32] {
        &self.values[index * self.stride..][..self.stride]
    }
}

/// The widest strip, from 16 to `widest` lanes, that leaves each thread several.
fn strip_width(engine: Engine, lanes: usize, widest: usize) -> usize {
    // The library picks its kernel by shape, so its shapes must not follow the thread count.
    if matches!(engine, Engine::Library) {
        return 8 * PANEL;
    }
    (lanes / (8 * parallel::threads()) / PANEL * PANEL).clamp(PANEL, widest)
}

/// `a b^T`, plus `bias` in every row, row-major. It streams `b`.
pub(crate) fn multiply(engine: Engine, a: Matrix, b: Matrix, bias: Option<&[f32]>) -> Vec<f32> {
    // This bounds the packed copy of `a`, and keeps a tile in the second-level cache.
    const ROWS: usize = 1024;
    assert!(a.depth == b.depth && bias.is_none_or(|bias| bias.len() == b.lanes));
    let mut buffer = Buffer::default();
    let fill = |out: &mut [MaybeUninit<f32>]| {
        for (index, out) in out.chunks_mut((ROWS * b.lanes).max(1)).enumerate() {
            multiply_rows(
                engine,
                (a.lanes(index * ROWS..(index + 1) * ROWS), b),
                bias,
                &mut buffer,
                out,
            );
        }
    };
    // SAFETY: the chunks cover the output, and `multiply_rows` writes all of each.
    unsafe { memory::filled(a.lanes * b.lanes, fill) }
}

/// Writes every element of `out`.
fn multiply_rows(
    engine: Engine,
    (a, b): (Matrix, Matrix),
    bias: Option<&[f32]>,
    buffer: &mut Buffer,
    out: &mut [MaybeUninit<f32>],
) {
    const DEPTH: usize = 4096;
    let width = strip_width(engine, b.lanes, if a.lanes <= 64 { 16 * PANEL } else { 4 * PANEL });
    let out = Disjoint::new(out);
    for k in (0..a.depth.max(1)).step_by(DEPTH) {
        let packed = Packed::new(engine, a.depths(k..k + DEPTH), buffer, true);
        parallel::for_each_with((0..b.lanes).step_by(width), Scratch::default, |scratch, first| {
            let strip = b.lanes(first..first + width).depths(k..k + DEPTH);
            let tile = multiply_strip(&packed, strip, &mut scratch.b, &mut scratch.tile);
            for row in 0..a.lanes {
                // SAFETY: each task takes only its own columns, and one row at a time.
                let out = unsafe { out.part(row * b.lanes + first, strip.lanes) };
                let product = &tile.row(row)[..strip.lanes];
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
pub(super) fn add(sum: &mut [f32], term: &[f32]) {
    sum.iter_mut().zip(term).for_each(|(sum, x)| *sum += x);
}

fn multiply_strip<'a>(
    a: &Packed,
    b: Matrix,
    panels: &mut Buffer,
    tile: &'a mut Buffer,
) -> Tile<'a> {
    let engine = a.engine;
    let mut tile = Tile::new(tile, a.matrix.lanes, b.lanes, b.depth);
    let mut steps = StepSums::new(engine, b.lanes);
    for (index, slab) in slabs(engine, b).enumerate() {
        let panels = panels.take(engine.slab_len(slab.lanes, slab.depth));
        engine.pack(slab, panels);
        steps.add(panels, slab.depth);
        let a = a.panels(index, slab.depth, 0..a.matrix.lanes);
        engine.multiply(a, panels, slab.depth, tile.values, index > 0);
    }
    engine.mend([(a.matrix, &a.steps), (b, &steps.finish())], &mut tile);
    tile
}

/// Computes `a b^T` on this thread, and gives `sink` each row with its index.
pub(crate) fn multiply_small(
    engine: Engine,
    (a, b): (Matrix, Matrix),
    scratch: &mut Scratch,
    mut sink: impl FnMut(usize, &[f32]),
) {
    let packed = Packed::new(engine, a, &mut scratch.a, false);
    let tile = multiply_strip(&packed, b, &mut scratch.b, &mut scratch.tile);
    for row in 0..a.lanes {
        sink(row, &tile.row(row)[..b.lanes]);
    }
}

/// Computes `a b^T`, streaming `a` in strips of `height` lanes, each with one of `outputs`.
/// `sink` gets that output, and a tile of one block's width with its row count and first column.
fn multiply_by_rows<T>(
    engine: Engine,
    (a, b): (Matrix, Matrix),
    height: usize,
    outputs: impl ExactSizeIterator<Item = T> + Send,
    sink: impl Fn(&mut T, &Tile, Range<usize>, Range<usize>) + Sync,
) {
    assert_eq!(a.depth, b.depth);
    let mut buffer = Buffer::default();
    let packed = Packed::new(engine, b, &mut buffer, true);
    parallel::for_each_with(
        outputs.enumerate(),
        Scratch::default,
        |scratch, (strip, mut output)| {
            let rows = strip * height..a.lanes.min((strip + 1) * height);
            let own = Packed::new(engine, a.lanes(rows.clone()), &mut scratch.a, false);
            for first in (0..b.lanes).step_by(BLOCK) {
                let cols = first..b.lanes.min(first + BLOCK);
                let mut tile = Tile::new(&mut scratch.tile, rows.len(), cols.len(), a.depth);
                for (index, slab) in slabs(engine, b).enumerate() {
                    let a = own.panels(index, slab.depth, 0..rows.len());
                    let b = packed.panels(index, slab.depth, cols.clone());
                    engine.multiply(a, b, slab.depth, tile.values, index > 0);
                }
                let steps =
                    packed.steps.get(first / PANEL..cols.end.div_ceil(PANEL)).unwrap_or_default();
                engine.mend([(own.matrix, &own.steps), (b.lanes(cols.clone()), steps)], &mut tile);
                sink(&mut output, &tile, rows.clone(), cols);
            }
        },
    );
}

/// Adds `a b^T` to `out`, or with `first` overwrites it. It streams `a`.
pub(crate) fn multiply_tall(engine: Engine, a: Matrix, b: Matrix, first: bool, out: &mut [f32]) {
    let height = strip_width(engine, a.lanes, 4 * PANEL);
    let strips = out.chunks_mut((height * b.lanes).max(1));
    multiply_by_rows(engine, (a, b), height, strips, |out, tile, _, cols| {
        for (row, out) in out.chunks_mut(b.lanes).enumerate() {
            let (out, product) = (&mut out[cols.clone()], &tile.row(row)[..cols.len()]);
            if first { out.copy_from_slice(product) } else { add(out, product) }
        }
    });
}

/// `a b^T` as block-scaled E4M3, encoded tile by tile so that it never exists in f32.
pub(crate) fn multiply_to_fp8(engine: Engine, a: Matrix, b: Matrix) -> Blocks {
    let grid = Grid { rows: a.lanes, cols: b.lanes };
    let mut product = Blocks::zeros(Encoding::ScaledE4m3, grid);
    let (height, per_row) = (strip_width(engine, a.lanes, 4 * PANEL), grid.blocks_per_row());
    let mut row_squares = vec![0.0; grid.rows];
    let mut rest = product.as_mut();
    let strips = row_squares.chunks_mut(height).enumerate().map(|(strip, squares)| {
        (rest.split_front(grid, (strip * height + squares.len()) * per_row), squares)
    });
    multiply_by_rows(engine, (a, b), height, strips, |(out, squares), tile, rows, cols| {
        vectorised!(engine.isa(), |s| {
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
