//! The scales of a K-quant's groups, by the method of `llama-quantize`: round with each of about twenty steps,
//! fit the scales to those codes by weighted least squares, and keep the best. Each lane is a group.

use super::encode::{clamp, nearest};
use crate::kernels::simd::{Simd, Vector};

/// A vector for each place in a group.
pub(super) type Columns<S, const N: usize> = [<S as Vector<8>>::F; N];

#[inline(always)]
fn size<S: Simd>(s: S, x: S::F) -> S::F {
    s.with_bits(s.magnitude(x))
}

/// The first value of the largest magnitude, with its sign.
#[inline(always)]
pub(super) fn extreme<S: Simd>(s: S, columns: &[S::F]) -> S::F {
    let (mut extreme, mut largest) = (s.splat(0.0), s.splat(0.0));
    for &x in columns {
        extreme = s.if_less(largest, size(s, x), x, extreme);
        largest = s.max(size(s, x), largest);
    }
    extreme
}

/// The step for codes from `-offset` to `offset - 1`. A value's weight is its square.
#[inline(always)]
pub(super) fn without_floor<S: Simd, const N: usize>(
    s: S,
    columns: &Columns<S, N>,
    offset: f32,
) -> S::F {
    let (largest, zero) = (extreme(s, columns), s.splat(0.0));
    let (mut step, mut explained) = (zero, zero);
    for tenths in [0].into_iter().chain(-9..0).chain(1..10) {
        let scale = s.splat(-(offset + 0.1 * tenths as f32)) / largest;
        let (mut along, mut squares) = (zero, zero);
        for &x in columns {
            let code = clamp(s, nearest(s, scale * x), [-offset, offset - 1.0]);
            (along, squares) = (along + x * x * x * code, squares + x * x * code * code);
        }
        let (bar, found, fitted) = (explained * squares, along * along, along / squares);
        (step, explained) =
            (s.if_less(bar, found, fitted, step), s.if_less(bar, found, fitted * along, explained));
    }
    step
}

/// A group's values with their weights.
struct Weighted<'a, S: Simd, const N: usize> {
    x: &'a Columns<S, N>,
    weights: Columns<S, N>,
    largest_code: f32,
}

impl<S: Simd, const N: usize> Weighted<'_, S, N> {
    #[inline(always)]
    fn codes(&self, s: S, scale: S::F, lowest: S::F) -> Columns<S, N> {
        let mut codes = *self.x;
        for x in &mut codes {
            *x = clamp(s, nearest(s, scale * (*x - lowest)), [0.0, self.largest_code]);
        }
        codes
    }

    #[inline(always)]
    fn error(&self, s: S, codes: &Columns<S, N>, [step, lowest]: [S::F; 2]) -> S::F {
        let mut sum = s.splat(0.0);
        for ((&x, &weight), &code) in self.x.iter().zip(&self.weights).zip(codes) {
            let miss = step * code + lowest - x;
            sum = sum + weight * (miss * miss);
        }
        sum
    }
}

/// The step and the floor, which is not negative, for codes from 0 to `largest_code`. A value's weight is its size
/// plus its group's.
#[inline(always)]
pub(super) fn with_floor<S: Simd, const N: usize>(
    s: S,
    x: &Columns<S, N>,
    largest_code: f32,
) -> [S::F; 2] {
    let zero = s.splat(0.0);
    let (mut squares, mut lowest, mut highest) = (zero, zero, x[0]);
    for &x in x {
        (squares, lowest, highest) = (squares + x * x, s.min(x, lowest), s.max(x, highest));
    }
    let (usual, mut total, mut moment) = (s.sqrt(squares / s.splat(N as f32)), zero, zero);
    let mut group = Weighted::<S, N> { x, weights: *x, largest_code };
    for (weight, &x) in group.weights.iter_mut().zip(x) {
        *weight = usual + size(s, x);
        (total, moment) = (total + *weight, moment + *weight * x);
    }

    let scale = s.splat(largest_code) / (highest - lowest);
    let mut step = s.splat(1.0) / scale;
    let mut least = group.error(s, &group.codes(s, scale, lowest), [step, lowest]);
    let (first, tries) = if largest_code < 16.0 { (-1.0, 20) } else { (-0.5, 15) };
    for tenths in 0..=tries {
        let scale = s.splat(first + 0.1 * tenths as f32 + largest_code) / (highest - lowest);
        let (codes, [mut sum, mut squares, mut along]) = (group.codes(s, scale, lowest), [zero; 3]);
        for ((&x, &weight), &code) in x.iter().zip(&group.weights).zip(&codes) {
            let share = weight * code;
            (sum, squares, along) = (sum + share, squares + share * code, along + share * x);
        }
        let determinant = total * squares - sum * sum;
        let intercept = (squares * moment - sum * along) / determinant;
        let slope = (total * along - moment * sum) / determinant;
        let fitted = [s.if_less(zero, intercept, along / squares, slope), s.min(zero, intercept)];
        let error = s.if_less(zero, determinant, group.error(s, &codes, fitted), least);
        (step, lowest) =
            (s.if_less(error, least, fitted[0], step), s.if_less(error, least, fitted[1], lowest));
        least = s.min(error, least);
    }
    [step, zero - lowest]
}
