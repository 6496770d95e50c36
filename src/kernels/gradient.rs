//! Reading a gradient that is the sum of several terms, each in its own encoding.

use std::ops::Range;

use rayon::prelude::*;

use super::blocks::{BLOCK, BlocksMut, BlocksRef, Grid, Place, TASK_BLOCKS, Vectors, read_floats};
use super::pool::Pool;
use super::simd::{Isa, LANES, Simd, Vector, vectorised};
use crate::fp8::NoiseKey;

/// The non-zero rows of a matrix, sorted and distinct.
#[derive(Clone, Default)]
pub(crate) struct Rows {
    pub indices: Vec<usize>,
    pub values: Vec<f32>,
}

impl Rows {
    /// Repeated rows are summed in the order given.
    pub fn summing<'a>(rows: impl Iterator<Item = (usize, &'a [f32])>) -> Self {
        let mut rows: Vec<_> = rows.collect();
        rows.sort_by_key(|&(index, _)| index);
        let mut sum = Self::default();
        for (index, row) in rows {
            if sum.indices.last() == Some(&index) {
                let start = sum.values.len() - row.len();
                sum.values[start..].iter_mut().zip(row).for_each(|(sum, x)| *sum += x);
            } else {
                sum.indices.push(index);
                sum.values.extend_from_slice(row);
            }
        }
        sum
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &[f32])> {
        let width = self.values.len().checked_div(self.indices.len()).unwrap_or(0);
        self.indices.iter().copied().zip(self.values.chunks(width.max(1)))
    }
}

/// One parameter's gradient.
#[derive(Clone, Copy)]
pub(crate) struct Gradient<'a> {
    pub grid: Grid,
    pub dense: &'a [BlocksRef<'a>],
    pub rows: Option<&'a Rows>,
}

impl Gradient<'_> {
    /// Sums the terms of one block into `out`.
    #[inline(always)]
    pub fn load<S: Simd>(&self, s: S, place: Place, out: &mut [S::F], spare: &mut Vectors<S>) {
        let spare = &mut spare[..out.len()];
        for (index, term) in self.dense.iter().enumerate() {
            term.load(s, place, if index == 0 { out } else { spare });
            if index > 0 {
                add(out, spare);
            }
        }
        if self.dense.is_empty() {
            out.fill(s.splat(0.0));
        }
        if let Some(rows) = self.rows
            && let Ok(position) = rows.indices.binary_search(&place.row)
        {
            read_floats(
                s,
                &rows.values[position * self.grid.cols + place.col..][..place.len],
                spare,
            );
            add(out, spare);
        }
    }

    /// The rows present, if every other row is zero.
    pub fn only_rows(&self) -> Option<&Rows> {
        self.rows.filter(|_| self.dense.is_empty())
    }

    /// The sum of squares, added up in a fixed order. Not finite if an element is not, or is too
    /// large to square in f32, which Adam must do.
    pub fn squared_norm(&self, isa: Isa) -> f64 {
        if let Some(rows) = self.only_rows() {
            return rows.values.iter().map(|x| f64::from(x * x)).sum();
        }
        let blocks = self.grid.blocks();
        if blocks <= TASK_BLOCKS {
            return self.squared_norm_of(isa, 0..blocks);
        }
        let parts = (0..blocks).into_par_iter().step_by(TASK_BLOCKS);
        let parts =
            parts.map(|first| self.squared_norm_of(isa, first..blocks.min(first + TASK_BLOCKS)));
        Pool::Steps.run(|| parts.collect::<Vec<_>>()).into_iter().sum()
    }

    fn squared_norm_of(&self, isa: Isa, blocks: Range<usize>) -> f64 {
        vectorised!(isa, |s| {
            let [mut buffer, mut spare] = [[s.splat(0.0); BLOCK / LANES]; 2];
            let mut total = 0.0;
            for place in self.grid.places(blocks) {
                let values = &mut buffer[..place.vectors()];
                self.load(s, place, values, &mut spare);
                total += f64::from(sum_of_squares(s, values));
            }
            total
        })
    }

    /// Stores the sum in `target`, or adds it to what `target` holds.
    pub fn sum_into(&self, isa: Isa, target: BlocksMut, add_to_target: bool, noise: NoiseKey) {
        let tasks: Vec<_> = target.tasks(self.grid, TASK_BLOCKS).collect();
        let sum = |(mut target, range): (BlocksMut, Range<usize>)| {
            vectorised!(isa, |s| {
                let [mut buffer, mut spare] = [[s.splat(0.0); BLOCK / LANES]; 2];
                for place in self.grid.places(range) {
                    let values = &mut buffer[..place.vectors()];
                    self.load(s, place, values, &mut spare);
                    if add_to_target {
                        target.as_ref().load(s, place, &mut spare[..values.len()]);
                        add(values, &spare);
                    }
                    target.store(s, place, values, noise);
                }
            });
        };
        Pool::Steps.run(|| tasks.into_par_iter().for_each(sum));
    }
}

#[inline(always)]
fn add<F: Copy + std::ops::Add<Output = F>>(sum: &mut [F], term: &[F]) {
    for (sum, &x) in sum.iter_mut().zip(term) {
        *sum = *sum + x;
    }
}

#[inline(always)]
pub(super) fn sum_of_squares<S: Simd>(s: S, values: &[S::F]) -> f32 {
    let mut sums = [s.splat(0.0); 4];
    let (fours, rest) = values.as_chunks::<4>();
    for four in fours {
        for (sum, &x) in sums.iter_mut().zip(four) {
            *sum = s.mul_add(x, x, *sum);
        }
    }
    for &x in rest {
        sums[0] = s.mul_add(x, x, sums[0]);
    }
    s.sum((sums[0] + sums[1]) + (sums[2] + sums[3]))
}
