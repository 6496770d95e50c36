//! A second moment that is a mean for each row, times a share for each column.
//!
//! `cuda/kernels/factored.cu` takes every sum in the same order.

use bytemuck::{cast_slice, cast_slice_mut};

use super::{Arrays, Limited, Update};
use crate::fp8::{Format, Scale};
use crate::kernels::blocks::{BLOCK, BlocksRef, Encoding, Grid, Place};
use crate::kernels::gradient::Gradient;
use crate::kernels::round::{self, Noise};
use crate::kernels::simd::{LANES, Simd, Vector, vectorised};

/// No mean square is stored above this, so that their sums stay finite.
const LARGEST_MEAN: f32 = 1e30;

/// The rows whose squares are summed together for each column. It follows the shape alone, so the
/// number of threads does not change a sum.
pub(crate) fn strip_height(grid: Grid) -> usize {
    grid.rows.div_ceil(256).max(32)
}

/// The running means of the gradient's squares.
pub(crate) struct Means<'a> {
    pub rows: &'a mut [f32],
    pub columns: &'a mut [f32],
    /// The largest `|m / spread|`.
    pub limit: f32,
}

/// What this step's [`Means`] give: a weight's spread is `row * column + eps`.
pub(super) struct Roots {
    rows: Vec<f32>,
    /// Padded with zeros to whole blocks.
    columns: Vec<f32>,
    limit: f32,
}

/// The sum of a block, by folding it in half again and again.
#[inline(always)]
fn folded(values: &mut [f32; BLOCK]) -> f32 {
    for half in [128, 64, 32, 16, 8, 4, 2, 1] {
        for at in 0..half {
            values[at] += values[at + half];
        }
    }
    values[0]
}

#[inline(always)]
fn add_square<S: Simd>(s: S, (row, column): (&mut [f32; LANES], &mut [f32; LANES]), x: S::F) {
    *row = s.to_floats(s.mul_add(x, x, s.floats(*row)));
    *column = s.to_floats(s.mul_add(x, x, s.floats(*column)));
}

impl Update<'_> {
    /// Moves `means` by this step's gradient.
    pub(super) fn move_means(&self, weight: BlocksRef, means: Means) -> Roots {
        let (grid, c) = (self.gradient.grid, self.coefficients);
        let (height, width) = (strip_height(grid), grid.cols.next_multiple_of(BLOCK));
        let mut of_strips = vec![0.0; grid.rows.div_ceil(height) * width];
        let strips = means.rows.chunks_mut(height).zip(of_strips.chunks_mut(width)).enumerate();
        self.threads.for_each(strips.collect(), |(strip, (rows, columns))| {
            self.add_squares(weight, strip * height, rows, columns);
        });

        let mut columns = vec![0.0; width];
        for strip in of_strips.chunks(width) {
            columns.iter_mut().zip(strip).for_each(|(sum, part)| *sum += part);
        }
        let mut total = [0.0; BLOCK];
        for (at, (mean, sum)) in means.columns.iter_mut().zip(&columns).enumerate() {
            *mean = self.moved(*mean, *sum, grid.rows);
            total[at % BLOCK] += *mean;
        }
        let average = (folded(&mut total) / grid.cols as f32).max(f32::MIN_POSITIVE);
        for (root, mean) in columns.iter_mut().zip(&*means.columns) {
            *root = (mean / average).sqrt();
        }
        let rows = means.rows.iter().map(|mean| mean.sqrt() * c.root_correction).collect();
        Roots { rows, columns, limit: means.limit }
    }

    fn moved(&self, mean: f32, sum: f32, count: usize) -> f32 {
        let new = (sum / count as f32).min(LARGEST_MEAN);
        mean * self.coefficients.beta2 + new * self.coefficients.gain2
    }

    /// Moves the `means` of the rows from `first` on, and adds those rows' squares to `columns`.
    fn add_squares(&self, weight: BlocksRef, first: usize, means: &mut [f32], columns: &mut [f32]) {
        let (grid, c) = (self.gradient.grid, self.coefficients);
        let visited = self.gradient.only_rows().filter(|_| self.lazy);
        // A converted layer's gradient is read straight from its codes.
        let packed = match self.gradient {
            Gradient { dense: [only], rows: None, .. } if c.l2 == 0.0 => {
                Some(only).filter(|only| only.encoding == Encoding::ScaledE4m3)
            }
            _ => None,
        };
        vectorised!(self.isa, |s| {
            let [g, w, spare] = &mut [[s.splat(0.0); BLOCK / LANES]; 3];
            for (row, mean) in (first..).zip(means) {
                if visited.is_some_and(|rows| rows.indices.binary_search(&row).is_err()) {
                    continue;
                }
                let mut of_row = [0.0; BLOCK];
                for (block, of_columns) in columns.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate()
                {
                    let place = grid.place(row, block * BLOCK);
                    let sums =
                        of_row.as_chunks_mut().0.iter_mut().zip(of_columns.as_chunks_mut().0);
                    if let Some(packed) = packed.filter(|_| place.len.is_multiple_of(LANES)) {
                        let (codes, scale) = packed.block(place);
                        s.prefetch_after(codes, 2 * codes.len());
                        let factor = s.splat(scale * Format::E4M3.half_factor());
                        for (sums, &codes) in sums.zip(codes.as_chunks().0) {
                            let g = round::decode_finite(s, Format::E4M3, codes) * factor;
                            add_square(s, sums, g * s.splat(c.gradient_scale));
                        }
                        continue;
                    }
                    let n = place.vectors();
                    self.gradient.load(s, place, &mut g[..n], spare);
                    if c.l2 != 0.0 {
                        weight.load(s, place, &mut w[..n]);
                    }
                    for (sums, (&g, &w)) in sums.zip(g[..n].iter().zip(&*w)) {
                        add_square(s, sums, c.gradient(s, g, w));
                    }
                }
                *mean = self.moved(*mean, folded(&mut of_row), grid.cols);
            }
        });
    }

    /// Steps the weights `w` of a block by their first moments `m`.
    #[inline(always)]
    pub(super) fn step_by_roots<const N: usize, S: Vector<N>>(
        &self,
        s: S,
        roots: &Roots,
        place: Place,
        w: &mut [S::F],
        m: &[S::F],
    ) {
        let (c, row) = (self.coefficients, s.splat(roots.rows[place.row]));
        let (least, most) = (s.splat(-roots.limit), s.splat(roots.limit));
        for ((w, &m), &column) in w.iter_mut().zip(m).zip(roots.columns[place.col..].as_chunks().0)
        {
            let ratio = m / s.mul_add(row, s.floats(column), s.splat(c.eps));
            *w = c.stepped(s, *w, s.max(s.min(ratio, most), least));
        }
    }

    /// [`Self::apply_to_block`] for a converted layer at O2, with the same bits.
    #[inline(always)]
    pub(super) fn apply_factored_directly<const N: usize, S: Vector<N>>(
        &self,
        s: S,
        (gradient, roots): (&BlocksRef, &Roots),
        arrays: &mut Arrays,
        place: Place,
        [w, m]: [&mut [S::F]; 2],
        limited: &mut Limited,
    ) {
        let (n, unit, c) = (place.len / N, Format::E4M3.half_factor(), self.coefficients);
        let (w, m) = (&mut w[..n], &mut m[..n]);
        let (g_codes, g_scale) = gradient.block(place);
        let (w_bits, _) = arrays.weight.block_mut(place);
        for bytes in [g_codes, w_bits] {
            s.prefetch_after(bytes, 2 * bytes.len());
        }
        let g_codes: &[[u8; N]] = &cast_slice(g_codes)[..n];
        let w_bits: &mut [[u16; N]] = &mut cast_slice_mut(w_bits)[..n];
        let mut noise = Noise::new(s, self.noise.child(place.block as u64));
        for i in 0..n {
            let g = round::decode_finite(s, Format::E4M3, g_codes[i]) * s.splat(g_scale * unit);
            w[i] = s.widen_half(w_bits[i]);
            m[i] = c.gradient(s, g, w[i]);
        }
        if let Some(first) = &mut arrays.first {
            let (codes, scale) = first.block_mut(place);
            s.prefetch_after(codes, 2 * codes.len());
            let codes: &mut [[u8; N]] = &mut cast_slice_mut(codes)[..n];
            let mut largest = s.splat_word(0);
            for i in 0..n {
                let old =
                    round::decode_finite(s, Format::E4M3, codes[i]) * s.splat(scale[0] * unit);
                m[i] = c.first_moment(s, m[i], old);
                largest = s.max_word(largest, s.magnitude(m[i]));
            }
            let fitting = Scale::fitting(s.largest(largest), Format::E4M3.max);
            scale[0] = fitting.decode;
            round::store_stochastic(s, Format::E4M3, m, fitting.encode, noise, codes);
        }
        self.step_by_roots(s, roots, place, w, m);
        for i in 0..n {
            w_bits[i] = round::half_stochastic(s, w[i], noise.draw());
        }
        limited.count_saturated(w_bits.as_flattened());
    }
}
