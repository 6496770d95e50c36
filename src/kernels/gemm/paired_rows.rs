//! The products of [a few rows](super::few_rows) on AVX-512. Each half of a vector has the eight lanes of one input
//! row, so the results have the bits that AVX2 gives.

use bytemuck::{cast, cast_slice_mut};

use super::few_rows::{BLOCK, add_totals};
use super::matrix::Matrix;
use crate::kernels::cast::with_widener;
use crate::kernels::memory::prefetch_line;
use crate::kernels::scratch::Buffer;
use crate::kernels::simd::{Avx512, Isa, LANES, Vector, enabled};

/// The pairs of inputs and the rows of the weight whose sums stay in registers.
const PAIRS: usize = 4;
const COLS: usize = 4;

/// Eight depths of each of eight inputs.
type Inputs = [[f32; 2 * LANES]; PAIRS];

/// Whether [`add_products`] can take so many `rows`, and is the faster.
pub(super) fn serves(rows: usize, weight: Matrix) -> bool {
    rows > PAIRS && weight.depth.is_multiple_of(LANES)
}

/// As [`super::few_rows::add_products`], for a weight that is not transposed.
pub(super) fn add_products(
    s: Avx512,
    x: &[f32],
    weight: Matrix,
    space: &mut Buffer,
    out: &mut [f32],
) {
    let (rows, vectors) = (out.len() / weight.rows, weight.depth / LANES);
    let (groups, mut buffer) = (rows.div_ceil(2 * PAIRS), Buffer::default());
    let paired = buffer.take(groups * 2 * PAIRS * weight.depth);
    let halves: &mut [[[f32; LANES]; 2 * PAIRS]] = cast_slice_mut(paired);
    for (group, halves) in halves.chunks_mut(vectors).enumerate() {
        for slot in 0..2 * PAIRS {
            // Where there are fewer inputs, the last is repeated.
            let row = &x[(group * 2 * PAIRS + slot).min(rows - 1) * weight.depth..];
            halves
                .iter_mut()
                .zip(row.as_chunks().0)
                .for_each(|(halves, &lanes)| halves[slot] = lanes);
        }
    }
    let paired: &[Inputs] = cast_slice_mut(paired);
    let mut lanes = [[[0.0; 2 * LANES]; BLOCK]; PAIRS];
    for first in (0..weight.rows).step_by(BLOCK) {
        let block = weight.rows(first..first + BLOCK).decoded(Isa::Avx512(s), space);
        for (inputs, out) in paired.chunks(vectors).zip(out.chunks_mut(2 * PAIRS * weight.rows)) {
            multiply(s, inputs, block, &mut lanes);
            let s = s.avx2();
            enabled!(
                s,
                for (row, out) in out.chunks_mut(weight.rows).enumerate() {
                    let mut vectors = [s.splat(0.0); BLOCK];
                    for (vector, both) in vectors.iter_mut().zip(&lanes[row / 2]) {
                        *vector = s.floats(both.as_chunks().0[row % 2]);
                    }
                    add_totals(s, &vectors, block.row_scales, &mut out[first..][..block.rows]);
                }
            );
        }
    }
}

/// Writes the eight lanes of each input's product with each row of `block`.
fn multiply(
    s: Avx512,
    inputs: &[Inputs],
    block: Matrix,
    lanes: &mut [[[f32; 2 * LANES]; BLOCK]; PAIRS],
) {
    enabled!(
        s,
        with_widener!(
            s,
            block.elements,
            |values, widen| for first in (0..block.rows).step_by(COLS) {
                let mut weights = [values.as_chunks::<LANES>().0; COLS];
                for (col, row) in (first..).zip(&mut weights) {
                    *row = &values[col.min(block.rows - 1) * block.stride..].as_chunks().0
                        [..inputs.len()];
                }
                let mut ahead: *const u8 =
                    values.as_ptr().wrapping_add((BLOCK + first) * block.stride).cast();
                let mut sums = [[s.splat(0.0); COLS]; PAIRS];
                for (at, inputs) in inputs.iter().enumerate() {
                    prefetch_line::<false>(ahead);
                    prefetch_line::<false>(ahead.wrapping_add(64));
                    ahead = ahead.wrapping_add(COLS * size_of_val(&weights[0][0]));
                    for (col, row) in weights.iter().enumerate() {
                        let column = widen(cast([row[at]; 2]));
                        for (sums, &x) in sums.iter_mut().zip(inputs) {
                            sums[col] = s.mul_add(s.floats(x), column, sums[col]);
                        }
                    }
                }
                for (sums, lanes) in sums.iter().zip(&mut *lanes) {
                    for (col, &sum) in (first..).zip(sums) {
                        lanes[col] = s.to_floats(sum);
                    }
                }
            }
        )
    );
}
