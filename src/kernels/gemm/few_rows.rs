//! Exact products of a few rows, as in generation and beside an adapter. They read the other operand once, where it lies.
//!
//! Each output is one dot product over eight lanes, so its bits depend on no other row. A quantized weight has
//! [a kernel of its own](crate::kernels::quantized::Inputs), for which the same holds.

use std::ops::Range;

use bytemuck::Pod;

use super::matrix::Matrix;
use super::sums::{Sum, Term};
use super::tile::Tile;
use crate::kernels::cast::{Elements, with_widener};
use crate::kernels::floats::Unwritten;
use crate::kernels::memory::prefetch_line;
use crate::kernels::parallel::{self, rows_per_task};
use crate::kernels::quantized;
use crate::kernels::scratch::Buffer;
use crate::kernels::simd::{At, Isa, LANES, Simd, Vector, each_vector, vectorised};

/// With more, packing the operands pays.
pub(crate) const FEW_ROWS: usize = 32;

/// A second operand of at most this many rows, such as an adapter's, is taken as the few rows.
pub(crate) const FEW_COLUMNS: usize = 16;

/// The rows of the weight that stay in the cache while all inputs pass, and the next are fetched.
pub(super) const BLOCK: usize = 24;

/// Each task starts its runs through the memory anew, so a thread gets several only if they have this many products.
const TASK_PRODUCTS: usize = 512 << 10;

fn is_plain(Term { gemm, a, .. }: &Term) -> bool {
    // A token in FP8 has the same bits in a batch of any size, so it keeps to the packed kernels.
    let is_unrounded = !matches!(a.elements, Elements::Fp8(..)) && a.row_scales.is_empty();
    gemm.is_exact() && is_unrounded && !a.transposed
}

/// Whether [`write`] can compute `sums`.
pub(super) fn serves(sums: &[Sum]) -> bool {
    let mut terms = sums.iter().flat_map(|sum| &sum.terms);
    terms.all(|term| is_plain(term) && term.a.rows <= FEW_ROWS && !term.b.transposed)
}

/// Whether [`write_thin`] can.
pub(super) fn serves_thin(sums: &[Sum]) -> bool {
    let is_thin =
        |term: &Term| (1..=FEW_COLUMNS).contains(&term.b.rows) && term.b.row_scales.is_empty();
    sums.iter().all(|sum| matches!(&sum.terms[..], [only] if is_plain(only) && is_thin(only)))
}

/// Computes sums of a few columns, each as its transpose.
pub(super) fn write_thin(sums: &[Sum], outputs: &[Unwritten]) {
    const HEIGHT: usize = 2 * BLOCK;
    let all_rows = |Term { gemm, b, .. }: Term| b.gather(gemm.isa, &Vec::from_iter(0..b.rows));
    let columns: Vec<_> = sums.iter().map(|sum| all_rows(sum.terms[0])).collect();
    let rows = sums[0].terms[0].a.rows;
    parallel::for_each_with((0..rows).step_by(HEIGHT), Buffer::default, |space, first| {
        for ((sum, columns), output) in sums.iter().zip(&columns).zip(outputs) {
            let (Term { gemm, a, .. }, cols) = (sum.terms[0], sum.cols());
            let ([turned, values], a) =
                (&mut [[0.0; HEIGHT * FEW_COLUMNS]; 2], a.rows(first..first + HEIGHT));
            add_products(gemm.isa, columns, a, space, &mut turned[..cols * a.rows]);
            for (row, values) in values.chunks_mut(cols).take(a.rows).enumerate() {
                values
                    .iter_mut()
                    .enumerate()
                    .for_each(|(col, value)| *value = turned[col * a.rows + row]);
            }
            // SAFETY: each task takes only its own rows.
            unsafe {
                sum.write(Tile { values, stride: cols }, [first..first + a.rows, 0..cols], output)
            };
        }
    });
}

/// The rows of a term's `a`, as its kernel reads them.
enum Input<'a> {
    Floats(&'a [f32]),
    ForBlocks(quantized::Inputs),
}

fn input<'a>((&Term { gemm, a, b }, buffer): (&Term, &'a mut Buffer)) -> Input<'a> {
    let values = buffer.take(a.rows * a.depth);
    for (row, out) in values.chunks_mut(a.depth.max(1)).enumerate() {
        a.elements.exact(row * a.stride, a.depth).widen(gemm.isa, out);
    }
    if b.is_quantized() && a.rows > 0 {
        return Input::ForBlocks(quantized::Inputs::new(gemm.isa, values, a.depth));
    }
    Input::Floats(values)
}

pub(super) fn write(sums: &[Sum], outputs: &[Unwritten]) {
    // A buffer starts on a cache line, so that no load of the inner loop crosses one.
    let mut buffers: Vec<Vec<Buffer>> =
        sums.iter().map(|sum| sum.terms.iter().map(|_| Buffer::default()).collect()).collect();
    let inputs: Vec<Vec<_>> = (sums.iter().zip(&mut buffers))
        .map(|(sum, buffers)| sum.terms.iter().zip(buffers).map(input).collect())
        .collect();
    let products: usize =
        sums.iter().map(|sum| sum.terms[0].a.rows * sum.cols() * sum.depth()).sum();
    let threads = parallel::threads();
    let tasks = threads * (products / (threads * TASK_PRODUCTS)).clamp(1, 4);
    let share = sums.iter().map(Sum::cols).sum::<usize>().div_ceil(tasks);
    let mut strips = Vec::new();
    for (index, sum) in sums.iter().enumerate() {
        let width = share.min(1024).max(rows_per_task(sum.depth())).next_multiple_of(BLOCK);
        let firsts = (0..sum.cols()).step_by(width);
        strips.extend(firsts.map(|first| (index, first..sum.cols().min(first + width))));
    }
    parallel::for_each_with(strips.into_iter(), Buffer::default, |space, (index, cols)| {
        let (sum, rows) = (&sums[index], sums[index].terms[0].a.rows);
        let mut values = vec![0.0; rows * cols.len()];
        for (term, x) in sum.terms.iter().zip(&inputs[index]) {
            let (isa, weight) = (term.gemm.isa, term.b.rows(cols.clone()));
            match (x, weight.elements) {
                (Input::Floats(x), _) => add_products(isa, x, weight, space, &mut values),
                (Input::ForBlocks(x), Elements::Quantized(blocks)) => {
                    blocks.add_products(isa, x, &mut values)
                }
                (Input::ForBlocks(_), _) => unreachable!("it was made for this weight"),
            }
        }
        let tile = Tile { values: &mut values, stride: cols.len() };
        // SAFETY: each task takes only its own columns.
        unsafe { sum.write(tile, [0..rows, cols], &outputs[index]) };
    });
}

/// Adds to `out`, which has a row for each of `x`, its products with the rows of `weight`.
pub(super) fn add_products(
    isa: Isa,
    x: &[f32],
    weight: Matrix,
    space: &mut Buffer,
    out: &mut [f32],
) {
    assert!(weight.depth_scales.is_empty());
    let rows = out.len() / weight.rows;
    if rows * weight.depth == 0 {
        return;
    }
    if weight.transposed {
        return add_across(isa, x, weight.decoded(isa, space), out);
    }
    if rows == 1 && !weight.is_quantized() {
        // One input waits only for the memory, which is fastest when it is read in a few long runs.
        return vectorised!(isa, |s| with_widener!(s, weight.elements, |values, widen| {
            let mut pass = Pass { x, block: weight, values, widen, ahead: None, passes: 1 };
            pass.run::<1, 4, _>(
                s,
                0..1,
                #[inline(always)]
                |_, col, lanes| out[col] += s.sum(lanes) * weight.scale_of_row(col),
            );
        }));
    }
    #[cfg(target_arch = "x86_64")]
    if let Isa::Avx512(s) = isa
        && super::paired_rows::serves(rows, weight)
    {
        return super::paired_rows::add_products(s, x, weight, space, out);
    }
    for first in (0..weight.rows).step_by(BLOCK) {
        let block = weight.rows(first..first + BLOCK).decoded(isa, space);
        vectorised!(isa, |s| with_widener!(s, block.elements, |values, widen| {
            let ahead = Some(values.as_ptr().wrapping_add(BLOCK * block.stride).cast());
            let mut pass = Pass { x, block, values, widen, ahead, passes: rows.div_ceil(4) };
            let mut all = [[s.splat(0.0); BLOCK]; 4];
            for (row, out) in (0..).step_by(4).zip(out.chunks_mut(4 * weight.rows)) {
                let keep = |row: usize, col: usize, lanes| all[row][col] = lanes;
                if row + 1 == rows {
                    pass.run::<1, 4, _>(s, row..rows, keep);
                } else {
                    pass.run::<4, 3, _>(s, row..rows.min(row + 4), keep);
                }
                for (out, lanes) in out.chunks_mut(weight.rows).zip(&all) {
                    add_totals(s, lanes, block.row_scales, &mut out[first..][..block.rows]);
                }
            }
        }));
    }
}

/// Adds to each of `out` the sum of its `lanes`, times its scale if there are any.
#[inline(always)]
pub(super) fn add_totals<S: Simd>(s: S, lanes: &[S::F; BLOCK], scales: &[f32], out: &mut [f32]) {
    each_vector!(out.len(), |at| {
        let totals = s.sums(lanes.as_chunks().0[at.start / LANES]);
        let scaled = if scales.is_empty() { totals } else { totals * s.load(scales, at) };
        s.store(out, at, s.load(out, at) + scaled);
    });
}

/// [`add_products`] for a weight whose columns are stored one after another, which it takes four at a time.
fn add_across(isa: Isa, x: &[f32], weight: Matrix, out: &mut [f32]) {
    let (Matrix { rows: width, depth, stride, .. }, mut sums) = (weight, vec![0.0; out.len()]);
    vectorised!(isa, |s| with_widener!(s, weight.elements, |values, widen| {
        for first in (0..depth).step_by(4) {
            let mut columns = [values; 4];
            for (k, column) in (first..).zip(&mut columns) {
                *column = &values[k.min(depth - 1) * stride..][..width];
            }
            for (x, sums) in x.chunks_exact(depth).zip(sums.chunks_exact_mut(width)) {
                let mut factors = [s.splat(0.0); 4];
                for (factor, &x) in factors.iter_mut().zip(&x[first..]) {
                    *factor = s.splat(x);
                }
                each_vector!(width, |at| {
                    let mut sum = s.load(sums, at);
                    for (column, factor) in columns.into_iter().zip(factors) {
                        sum = s.quick_mul_add(widen(at.read(column)), factor, sum);
                    }
                    s.store(sums, at, sum);
                });
            }
        }
    }));
    for (out, sums) in out.chunks_mut(width).zip(sums.chunks(width)) {
        out.iter_mut()
            .zip(sums)
            .enumerate()
            .for_each(|(row, (out, sum))| *out += sum * weight.scale_of_row(row));
    }
}

/// The passes of the inputs over one block of the weight.
struct Pass<'a, T, W> {
    x: &'a [f32],
    block: Matrix<'a>,
    values: &'a [T],
    widen: W,
    /// The next byte to fetch. Each pass fetches its share of the next block.
    ahead: Option<*const u8>,
    passes: usize,
}

impl<T: Pod + Default, W> Pass<'_, T, W> {
    /// Takes up to `ROWS` inputs against `COLS` rows of the block at a time, one from each part of it. Where
    /// there are fewer of either, the last is repeated. `emit` gets each product's place and its eight lanes.
    #[inline(always)]
    fn run<const ROWS: usize, const COLS: usize, S: Simd>(
        &mut self,
        s: S,
        rows: Range<usize>,
        mut emit: impl FnMut(usize, usize, S::F),
    ) where
        W: Fn([T; LANES]) -> S::F,
    {
        let Self { block, values, .. } = *self;
        let (depth, pace) = (block.depth, COLS * LANES * size_of::<T>() / self.passes);
        let mut x = [self.x; ROWS];
        for (index, x) in x.iter_mut().enumerate() {
            *x = &self.x[(rows.start + index).min(rows.end - 1) * depth..][..depth];
        }
        let apart = block.rows.div_ceil(COLS);
        for first in 0..apart {
            let mut weights = [values; COLS];
            for (index, row) in weights.iter_mut().enumerate() {
                *row =
                    &values[(first + index * apart).min(block.rows - 1) * block.stride..][..depth];
            }
            let (mut sums, mut ahead) = ([[s.splat(0.0); COLS]; ROWS], self.ahead);
            for start in (0..depth / LANES).map(|vector| vector * LANES) {
                if let Some(ahead) = &mut ahead {
                    prefetch_line::<false>(*ahead);
                    if COLS * LANES * size_of::<T>() > 64 {
                        prefetch_line::<false>(ahead.wrapping_add(64));
                    }
                    *ahead = ahead.wrapping_add(pace);
                }
                let mut columns = [s.splat(0.0); COLS];
                for (column, row) in columns.iter_mut().zip(weights) {
                    // SAFETY: the row has `depth` values, and these eight are among them.
                    *column = (self.widen)(unsafe {
                        row.as_ptr().add(start).cast::<[T; LANES]>().read()
                    });
                }
                for (sums, x) in sums.iter_mut().zip(x) {
                    // SAFETY: the same for this input.
                    let x =
                        s.floats(unsafe { x.as_ptr().add(start).cast::<[f32; LANES]>().read() });
                    for (sum, column) in sums.iter_mut().zip(columns) {
                        *sum = s.quick_mul_add(x, column, *sum);
                    }
                }
            }
            self.ahead = ahead;
            let rest = At { start: depth - depth % LANES, len: depth % LANES };
            for (index, weights) in weights.into_iter().enumerate() {
                let col = first + index * apart;
                if col >= block.rows {
                    break;
                }
                for (row, (sums, x)) in sums.iter().zip(x).enumerate() {
                    let mut lanes = sums[index];
                    if rest.len > 0 {
                        lanes = lanes + s.load(x, rest) * (self.widen)(rest.read(weights));
                    }
                    emit(row, col, lanes);
                }
            }
        }
    }
}
