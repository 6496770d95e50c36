//! Packing an operand whose rows are stored one after another. A vector holds eight depths of one row, so
//! only the finished words are transposed.

use bytemuck::{Pod, cast, cast_ref};

use super::rounding::{Eight, Sizes, groups_of_run, rotate, words};
use super::{GROUP, HEADER, RUN, SLAB, Sides, Target};
use crate::kernels::cast::with_widener;
use crate::kernels::gemm::matrix::Matrix;
use crate::kernels::gemm::micro::PANEL;
use crate::kernels::memory::prefetch_ahead;
use crate::kernels::simd::{LANES, Simd, enabled};

/// The rotated groups of one row.
type Row<S> = [Eight<S>; SLAB / GROUP];

/// [`Matrix::balance`], by group.
type Balance = [[[f32; LANES]; LANES]; SLAB / GROUP];

pub(super) fn pack<S: Simd>(s: S, slab: Matrix, target: Target, panels: &mut [Sides]) {
    let mut factors = [1.0; SLAB];
    factors[..slab.balance.len()].copy_from_slice(slab.balance);
    let balance: Option<&Balance> = (!slab.balance.is_empty()).then(|| cast_ref(&factors));
    enabled!(s, {
        let mut rotated = [[[s.splat(0.0); LANES]; SLAB / GROUP]; LANES];
        for first in (0..slab.rows.next_multiple_of(PANEL)).step_by(LANES) {
            let mut sizes = [Sizes::new(s); LANES];
            with_widener!(s, slab.elements, |values, widen| {
                for ((row, rotated), sizes) in (first..).zip(&mut rotated).zip(&mut sizes) {
                    if row >= slab.rows {
                        *rotated = [[s.splat(0.0); LANES]; SLAB / GROUP];
                        continue;
                    }
                    let stored = &values[row * slab.stride..][..slab.depth];
                    let ahead = stored.as_ptr().wrapping_add(PANEL * slab.stride);
                    prefetch_ahead(ahead.cast(), size_of_val(stored));
                    *sizes = rotate_row(s, stored, &widen, balance, rotated);
                }
            });
            let panel = &mut panels[first / PANEL * target.lines..][..target.lines];
            let ((header, lines), side) = (panel.split_at_mut(HEADER), first / LANES % 2);
            let scales = s.to_floats(of_rows(s, sizes).fit(s, target.limits, header, side));
            for (group, lines) in lines.as_chunks_mut::<{ GROUP / 4 }>().0.iter_mut().enumerate() {
                let mut squares = [[[0; LANES]; LANES]; 2];
                for (row, rotated) in rotated.iter().enumerate() {
                    let [low, high] =
                        words(s, &rotated[group], s.splat(scales[row]), target.offset);
                    (squares[0][row], squares[1][row]) = (s.to_words(low), s.to_words(high));
                }
                for (lines, square) in lines.as_chunks_mut().0.iter_mut().zip(squares) {
                    store_turned(s, square, lines, side);
                }
            }
        }
    });
}

#[inline(always)]
fn rotate_row<S: Simd, T: Pod>(
    s: S,
    stored: &[T],
    widen: &impl Fn([T; LANES]) -> S::F,
    balance: Option<&Balance>,
    rotated: &mut Row<S>,
) -> Sizes<S> {
    let (mut sizes, (whole, rest)) = (Sizes::new(s), stored.as_chunks::<GROUP>());
    for run in 0..SLAB / RUN {
        for group in groups_of_run(stored.len(), run) {
            let mut padded;
            let values = match whole.get(group) {
                Some(values) => values,
                None => {
                    padded = [T::zeroed(); GROUP];
                    padded[..rest.len()].copy_from_slice(rest);
                    &padded
                }
            };
            let mut x = [s.splat(0.0); LANES];
            for (x, &lanes) in x.iter_mut().zip(values.as_chunks().0) {
                *x = widen(lanes);
            }
            if let Some(balance) = balance {
                for (x, &factors) in x.iter_mut().zip(&balance[group]) {
                    *x = *x * s.floats(factors);
                }
            }
            let x = rotate(s, x);
            sizes.add(s, run, x);
            rotated[group] = x;
        }
    }
    sizes
}

/// From the sizes in each lane of eight rows, those of each row in its own lane.
#[inline(always)]
fn of_rows<S: Simd>(s: S, rows: [Sizes<S>; LANES]) -> Sizes<S> {
    let (mut sizes, mut vectors) = (Sizes::new(s), [s.splat(0.0); LANES]);
    for (index, squares) in sizes.squares.as_flattened_mut().iter_mut().enumerate() {
        for (vector, row) in vectors.iter_mut().zip(&rows) {
            *vector = row.squares.as_flattened()[index];
        }
        *squares = s.sums(vectors);
    }
    for (vector, row) in vectors.iter_mut().zip(&rows) {
        *vector = s.with_bits(row.largest);
    }
    for largest in s.transpose(vectors) {
        sizes.largest = s.max_word(sizes.largest, s.bits(largest));
    }
    sizes
}

/// Writes eight words of each of eight rows to one `side` of their lines.
#[inline(always)]
fn store_turned(
    s: impl Simd,
    rows: [[u32; LANES]; LANES],
    lines: &mut [Sides; LANES],
    side: usize,
) {
    for (line, words) in lines.iter_mut().zip(s.transpose_floats(cast(rows))) {
        line[side] = cast(words);
    }
}
