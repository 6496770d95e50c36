//! Summing again, in f32, the rows and columns of a tile that rounding to int8 may have spoilt.
//!
//! The operands' steps give each output's expected error, which is about 1% of an ordinary output. An
//! outlier whose partner is zero raises that error and not the output. So a line is summed again if
//! its expected error is too large a share of its norm.

use super::{Beside, Rounded};
use crate::kernels::cast::Elements;
use crate::kernels::gemm::matrix::Matrix;
use crate::kernels::gemm::micro::{Gemm, PANEL, Side};
use crate::kernels::gemm::packed::Packed;
use crate::kernels::gemm::sums::multiply_strip;
use crate::kernels::gemm::tile::Tile;
use crate::kernels::scratch::Buffer;
use crate::kernels::simd::{Isa, LANES, Simd, vectorised};

/// A little under the error of a product of two E4M3 operands.
const LARGEST_ERROR: f32 = 0.033;

/// Each operand's rounding is uniform over a step, which has a variance of a twelfth.
const VARIANCE: f32 = 2.0 / 12.0;

/// The squares of an operand's steps, as shares of the largest, so that no sum of them overflows.
struct Shares {
    each: Vec<f32>,
    largest: f32,
    total: f32,
}

impl Shares {
    #[inline(always)]
    fn of(operand: Rounded) -> Self {
        let steps = &operand.steps.as_flattened()[..operand.matrix.rows];
        let largest = f32::from_bits(steps.iter().fold(0, |max, step| step.to_bits().max(max)));
        let each: Vec<f32> = steps.iter().map(|step| (step / largest) * (step / largest)).collect();
        Self { total: each.iter().sum(), each, largest }
    }

    /// The most that the other operand's `total` may be, for a line with this `energy`.
    #[inline(always)]
    fn allowance(&self, line: usize, energy: f32) -> f32 {
        energy * (LARGEST_ERROR * LARGEST_ERROR / VARIANCE) / self.each[line]
    }

    /// The lines whose `energies` are too small for their noise against `other`, each with its
    /// allowance. NaN is not too small.
    #[inline(always)]
    fn doubtful(&self, other: &Self, energies: &[f32]) -> Vec<(usize, f32)> {
        let factor = other.total * (VARIANCE / (LARGEST_ERROR * LARGEST_ERROR));
        let lines = (0..self.each.len()).filter(|&line| energies[line] < self.each[line] * factor);
        lines.map(|line| (line, self.allowance(line, energies[line]))).collect()
    }

    /// The noisiest lines, without which the `total` is within `allowance`. None if they are most.
    fn noisiest(&self, allowance: f32) -> Vec<usize> {
        let mut lines: Vec<usize> = (0..self.each.len()).collect();
        lines.sort_unstable_by_key(|&line| (self.each[line].to_bits(), line));
        let mut left = 0.0;
        let quiet = lines.iter().position(|&line| {
            left += self.each[line];
            left > allowance
        });
        quiet
            .filter(|&quiet| 2 * quiet > lines.len())
            .map_or_else(Vec::new, |quiet| lines.split_off(quiet))
    }
}

/// A tile and its operands. Each array has the rows' entry, and then the columns'.
struct Lines<'a, 'b> {
    isa: Isa,
    tile: &'a mut Tile<'b>,
    operands: [Matrix<'a>; 2],
    shares: [Shares; 2],
}

pub(super) fn mend(isa: Isa, a: Rounded, b: Rounded, beside: Beside, tile: &mut Tile) {
    let shares = vectorised!(isa, |_s| [Shares::of(a), Shares::of(b)]);
    let mut lines = Lines { isa, tile, operands: [a.matrix, b.matrix], shares };
    let mut doubtful = lines.doubtful();
    let indexes = |doubtful: &[(usize, f32)]| doubtful.iter().map(|own| own.0).collect::<Vec<_>>();
    if beside == Beside::Row {
        return lines.sum_again(0, &indexes(&doubtful[0]));
    }
    // Summing a line again packs all of the other operand, so the lines of the larger come first. The
    // noise in the other's lines mostly comes from a few of them.
    let (first, second) = if a.matrix.rows >= b.matrix.rows { (0, 1) } else { (1, 0) };
    let mut chosen = indexes(&doubtful[first]);
    if let Some(allowance) = doubtful[second].iter().map(|own| own.1).reduce(f32::min) {
        // An energy may be mostly noise, hence the margin.
        chosen.extend(lines.shares[first].noisiest(allowance / 2.0));
        chosen.sort_unstable();
        chosen.dedup();
    }
    lines.sum_again(first, &chosen);
    if !chosen.is_empty() {
        doubtful = lines.doubtful();
    }
    lines.sum_again(second, &indexes(&doubtful[second]));
}

impl Lines<'_, '_> {
    fn doubtful(&self) -> [Vec<(usize, f32)>; 2] {
        let [a, b] = &self.shares;
        vectorised!(self.isa, |s| {
            let [rows, cols] = energies(s, self.tile, a.each.len(), 1.0 / a.largest / b.largest);
            [a.doubtful(b, &rows), b.doubtful(a, &cols)]
        })
    }

    /// Sums the `chosen` rows again, or if `side` is 1 those columns.
    fn sum_again(&mut self, side: usize, chosen: &[usize]) {
        if chosen.is_empty() {
            return;
        }
        let (own, other) = (self.operands[side], self.operands[1 - side]);
        let ([mut left, mut right, mut sums], gemm) =
            (<[Buffer; 3]>::default(), Gemm::exact(self.isa));
        let values = own.gather(self.isa, chosen);
        let rows = Matrix { elements: Elements::F32(&values), row_scales: &[], ..own };
        let rows = Matrix {
            rows: chosen.len(),
            stride: if own.transposed { chosen.len() } else { own.depth },
            ..rows
        };
        let packed = Packed::new(gemm, rows, Side::A, &mut left, false);
        let sums = multiply_strip(&packed, other, &mut right, &mut sums);
        let [apart, along] = if side == 0 { [self.tile.stride, 1] } else { [1, self.tile.stride] };
        let shares = &mut self.shares[side];
        for (index, &line) in chosen.iter().enumerate() {
            let outputs = self.tile.values[line * apart..].iter_mut().step_by(along);
            outputs
                .zip(&sums.row(index)[..other.rows])
                .for_each(|(out, &sum)| *out = sum * own.scale_of_row(line));
            shares.each[line] = 0.0;
        }
        shares.total = shares.each.iter().sum();
    }
}

/// The sum of squares of each row and each column of `tile` times `factor`.
#[inline(always)]
fn energies<S: Simd>(s: S, tile: &Tile, rows: usize, factor: f32) -> [Vec<f32>; 2] {
    // The rows that fill up a panel hold zeros.
    const GROUP: usize = PANEL / 2;
    let (mut of_rows, mut of_cols) = (Vec::with_capacity(rows + GROUP), vec![0.0; tile.stride]);
    for first in (0..rows).step_by(GROUP) {
        let lines: [&[[f32; LANES]]; GROUP] =
            std::array::from_fn(|row| tile.row(first + row).as_chunks().0);
        let mut along = [s.splat(0.0); GROUP];
        for (vector, out) in of_cols.as_chunks_mut().0.iter_mut().enumerate() {
            let mut down = s.splat(0.0);
            for (line, along) in lines.iter().zip(&mut along) {
                let x = s.floats(line[vector]) * s.splat(factor);
                (*along, down) = (s.mul_add(x, x, *along), s.mul_add(x, x, down));
            }
            *out = s.to_floats(s.floats(*out) + down);
        }
        let (mut square, mut sums) = ([[0.0; LANES]; GROUP], s.splat(0.0));
        for (lanes, along) in square.iter_mut().zip(along) {
            *lanes = s.to_floats(along);
        }
        for lanes in s.transpose_floats(square) {
            sums = sums + s.floats(lanes);
        }
        of_rows.extend(s.to_floats(sums));
    }
    [of_rows, of_cols]
}
