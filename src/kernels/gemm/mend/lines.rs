//! Summing again, in f32, the rows and columns of a tile that rounding to int8 may have spoilt.
//!
//! The operands' steps give each output's expected error, which is 1 to 2% of an ordinary output. An
//! outlier whose partner is zero raises that error and not the output. So a line is summed again if
//! its expected error is a larger share of its norm than per-tensor FP8 would leave.

use super::{Beside, Rounded, Tolerance};
use crate::kernels::cast::Elements;
use crate::kernels::gemm::few_rows::{self, FEW_ROWS};
use crate::kernels::gemm::matrix::Matrix;
use crate::kernels::gemm::micro::{Gemm, PANEL, Side};
use crate::kernels::gemm::packed::Packed;
use crate::kernels::gemm::sums::{ROWS, multiply_strip};
use crate::kernels::gemm::tile::Tile;
use crate::kernels::scratch::Buffer;
use crate::kernels::simd::{Isa, LANES, Simd, each_vector, vectorised};

/// Each operand's rounding is uniform over a step, which has a variance of a twelfth.
const VARIANCE: f32 = 2.0 / 12.0;

/// A value for each line of a tile, which has no more. There are too many tiles for the heap.
type PerLine = [f32; ROWS];

/// The squares of an operand's steps, as shares of the largest, so that no sum of them overflows.
struct Shares<'a> {
    each: &'a mut [f32],
    largest: f32,
    total: f32,
    /// The total as a multiple of its largest term.
    draws: f32,
}

impl<'a> Shares<'a> {
    #[inline(always)]
    fn of<S: Simd>(s: S, operand: Rounded, space: &'a mut PerLine) -> Self {
        let steps = &operand.steps.as_flattened()[..operand.matrix.rows];
        let largest = f32::from_bits(steps.iter().fold(0, |max, step| step.to_bits().max(max)));
        let (each, mut total) = (&mut space[..steps.len()], s.splat(0.0));
        each_vector!(steps.len(), |at| {
            let share = s.load(steps, at) / s.splat(largest);
            s.store(each, at, share * share);
            total = total + share * share;
        });
        Self { each, largest, total: s.sum(total), draws: s.sum(total) }
    }

    /// Takes out the noise of `lines`.
    fn remove(&mut self, lines: &[usize]) {
        lines.iter().for_each(|&line| self.each[line] = 0.0);
        self.total = self.each.iter().sum();
        self.draws = self.total / self.each.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
    }

    /// The lines whose `energies` are too small for their noise against `other`. Each comes with the most that
    /// the other's `total` may be for it. NaN is not too small.
    #[inline(always)]
    fn doubtful<S: Simd>(
        &self,
        s: S,
        other: &Self,
        energies: &mut PerLine,
        Tolerance { error, slack }: Tolerance,
    ) -> Vec<(usize, f32)> {
        // Noise that comes from one output does not average out, and may well be twice what is expected.
        let tolerance = error * (1.0 - 0.4 / other.draws.max(1.0));
        let (factor, zero) =
            (s.splat(other.total * VARIANCE / (tolerance * tolerance)), s.splat(0.0));
        // Each line's squared error, with the tolerance's as one.
        let (errors, mut sum, mut largest) = (&mut energies[..self.each.len()], zero, zero);
        each_vector!(errors.len(), |at| {
            let error = s.load(self.each, at) * factor / s.load(errors, at);
            s.store(errors, at, error);
            sum = sum + s.if_less(error, s.splat(slack * slack), error, zero);
            largest = s.max(error, largest);
        });
        let limit = if s.sum(sum) > errors.len() as f32 { 1.0 } else { slack * slack };
        if s.less_mask(s.splat(limit), largest) == 0 {
            return Vec::new();
        }
        let lines = errors.iter().enumerate().filter(|(_, error)| **error > limit);
        lines.map(|(line, error)| (line, other.total * limit / error)).collect()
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
    tolerance: Tolerance,
    tile: &'a mut Tile<'b>,
    operands: [Matrix<'a>; 2],
    shares: [Shares<'a>; 2],
}

pub(super) fn mend(gemm: Gemm, a: Rounded, b: Rounded, beside: Beside, tile: &mut Tile) {
    let Gemm { isa, tolerance, .. } = gemm;
    let [of_a, of_b] = &mut [[0.0; ROWS]; 2];
    let shares = vectorised!(isa, |s| [Shares::of(s, a, of_a), Shares::of(s, b, of_b)]);
    let mut lines = Lines { isa, tolerance, tile, operands: [a.matrix, b.matrix], shares };
    let mut doubtful = lines.doubtful();
    let indexes = |doubtful: &[(usize, f32)]| doubtful.iter().map(|own| own.0).collect::<Vec<_>>();
    if beside == Beside::Row {
        return lines.sum_again(0, &indexes(&doubtful[0]));
    }
    // Summing a line again reads all of the other operand, so the lines of the larger come first. The
    // noise in the other's lines often comes from a few of them, which then cost less than those lines.
    let (first, second) = if a.matrix.rows >= b.matrix.rows { (0, 1) } else { (1, 0) };
    let mut chosen = indexes(&doubtful[first]);
    if let Some(allowance) = doubtful[second].iter().map(|own| own.1).reduce(f32::min) {
        // An energy may be mostly noise, hence the margin.
        let mut noisiest = lines.shares[first].noisiest(allowance / 2.0);
        noisiest.retain(|line| chosen.binary_search(line).is_err());
        if lines.cost(first, noisiest.len()) <= lines.cost(second, doubtful[second].len()) {
            chosen.extend(noisiest);
            chosen.sort_unstable();
        }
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
            let [rows, cols] = &mut [[0.0; ROWS]; 2];
            energies(s, self.tile, a.each.len(), 1.0 / a.largest / b.largest, [rows, cols]);
            [a.doubtful(s, b, rows, self.tolerance), b.doubtful(s, a, cols, self.tolerance)]
        })
    }

    /// The work of summing `count` lines of one `side` again, in dot products. Reading a row costs about six.
    fn cost(&self, side: usize, count: usize) -> usize {
        (count + 6) * (self.operands[1 - side].rows + 6)
    }

    /// Sums the `chosen` rows again, or if `side` is 1 those columns.
    fn sum_again(&mut self, side: usize, chosen: &[usize]) {
        if chosen.is_empty() {
            return;
        }
        let (own, other) = (self.operands[side], self.operands[1 - side]);
        let sums = exact_rows(self.isa, &own.gather(self.isa, chosen), other);
        let [apart, along] = if side == 0 { [self.tile.stride, 1] } else { [1, self.tile.stride] };
        for (index, &line) in chosen.iter().enumerate() {
            let outputs = self.tile.values[line * apart..].iter_mut().step_by(along);
            outputs
                .zip(&sums[index * other.rows..][..other.rows])
                .for_each(|(out, &sum)| *out = sum * own.scale_of_row(line));
        }
        self.shares[side].remove(chosen);
    }
}

/// The products of the rows in `values` with those of `other`, whose depth is not zero, on this thread.
fn exact_rows(isa: Isa, values: &[f32], other: Matrix) -> Vec<f32> {
    let (count, [mut left, mut right, mut tile]) =
        (values.len() / other.depth, <[Buffer; 3]>::default());
    if count <= FEW_ROWS {
        let mut sums = vec![0.0; count * other.rows];
        few_rows::add_products(isa, values, other, &mut right, &mut sums);
        return sums;
    }
    let rows = Matrix::new(Elements::F32(values), count, other.depth);
    let packed = Packed::new(Gemm::exact(isa), rows, Side::A, &mut left, false);
    let tile = multiply_strip(&packed, other, &mut right, &mut tile, &drop);
    Vec::from_iter((0..count).map(|row| &tile.row(row)[..other.rows])).concat()
}

/// Writes the sum of squares of each row of `tile` times `factor`, and adds that of each column.
#[inline(always)]
fn energies<S: Simd>(
    s: S,
    tile: &Tile,
    rows: usize,
    factor: f32,
    [of_rows, of_cols]: [&mut PerLine; 2],
) {
    // The rows that fill up a panel hold zeros.
    const GROUP: usize = PANEL / 2;
    for first in (0..rows).step_by(GROUP) {
        let lines: [&[[f32; LANES]]; GROUP] =
            std::array::from_fn(|row| tile.row(first + row).as_chunks().0);
        let mut along = [s.splat(0.0); GROUP];
        for (vector, out) in of_cols[..tile.stride].as_chunks_mut().0.iter_mut().enumerate() {
            let mut down = s.splat(0.0);
            for (line, along) in lines.iter().zip(&mut along) {
                let x = s.floats(line[vector]) * s.splat(factor);
                (*along, down) = (s.mul_add(x, x, *along), s.mul_add(x, x, down));
            }
            *out = s.to_floats(s.floats(*out) + down);
        }
        of_rows[first..first + GROUP].copy_from_slice(&s.to_floats(s.sums(along)));
    }
}
