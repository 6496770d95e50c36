//! Panels of f32: a line of the 16 rows' values for each depth.

use bytemuck::Pod;

use crate::kernels::cast::with_widener;
use crate::kernels::gemm::matrix::Matrix;
use crate::kernels::gemm::micro::PANEL;
use crate::kernels::memory::{prefetch_ahead, prefetch_line};
use crate::kernels::simd::{Vector, enabled};

pub(crate) const SLAB: usize = 128;

pub(crate) fn pack<const N: usize, S: Vector<N>>(s: S, slab: Matrix, panels: &mut [f32]) {
    let lines = slab.depth;
    panels[slab.rows / PANEL * PANEL * lines..].fill(0.0);
    let out = Panels { vectors: panels.as_chunks_mut().0, lines };
    enabled!(
        s,
        with_widener!(s, slab.elements, |values, widen| gather(s, slab, values, out, widen))
    );
}

struct Panels<'a, const N: usize> {
    vectors: &'a mut [[f32; N]],
    lines: usize,
}

impl<const N: usize> Panels<'_, N> {
    /// The vectors of a line.
    const SIDES: usize = PANEL / N;

    /// Where the values of `N` rows from `row` on go, at depth `k`.
    #[inline(always)]
    fn index(&self, row: usize, k: usize) -> usize {
        (row / PANEL * self.lines + k) * Self::SIDES + row % PANEL / N
    }
}

/// Up to `N` of `values`, and then zeros.
#[inline(always)]
fn padded<const N: usize, T: Pod>(values: &[T]) -> [T; N] {
    let (mut lanes, len) = ([T::zeroed(); N], values.len().min(N));
    lanes[..len].copy_from_slice(&values[..len]);
    lanes
}

#[inline(always)]
fn gather<const N: usize, T: Pod, S: Vector<N>>(
    s: S,
    slab: Matrix,
    values: &[T],
    out: Panels<N>,
    widen: impl Fn([T; N]) -> S::F,
) {
    let Matrix { rows, depth, stride, .. } = slab;
    if slab.transposed {
        for k in 0..depth {
            let stored = &values[k * stride..][..rows];
            prefetch_ahead(stored.as_ptr().wrapping_add(32 * stride).cast(), size_of_val(stored));
            let (whole, rest) = stored.as_chunks();
            for (vector, &lanes) in whole.iter().enumerate() {
                out.vectors[out.index(vector * N, k)] = s.to_floats(widen(lanes));
            }
            if !rest.is_empty() {
                out.vectors[out.index(whole.len() * N, k)] = s.to_floats(widen(padded(rest)));
            }
        }
        return;
    }
    for first in (0..rows).step_by(N) {
        for k in (0..depth).step_by(N) {
            let (mut square, start) = ([[0.0; N]; N], out.index(first, k));
            if first + N <= rows && k + N <= depth {
                let corner = &values[first * stride + k..][..(N - 1) * stride + N];
                for (row, lanes) in square.iter_mut().enumerate() {
                    // SAFETY: `corner` has `N` values from the start of each of its `N` rows.
                    let stored = unsafe { &*corner.as_ptr().add(row * stride).cast::<[T; N]>() };
                    prefetch_line::<false>(stored.as_ptr().wrapping_add(PANEL * stride).cast());
                    *lanes = s.to_floats(widen(*stored));
                }
                let vectors = &mut out.vectors[start..][..(N - 1) * Panels::<N>::SIDES + 1];
                for (k, column) in s.transpose_floats(square).into_iter().enumerate() {
                    vectors[k * Panels::<N>::SIDES] = column;
                }
            } else {
                for (row, lanes) in (first..rows).zip(&mut square) {
                    *lanes = s.to_floats(widen(padded(&values[row * stride..][k..depth])));
                }
                for (k, column) in
                    s.transpose_floats(square).into_iter().take(depth - k).enumerate()
                {
                    out.vectors[start + k * Panels::<N>::SIDES] = column;
                }
            }
        }
    }
}
