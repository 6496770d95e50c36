//! Panels of f32: a line of the 16 rows' values for each depth.

use bytemuck::{Pod, cast_slice};

use crate::kernels::cast::Elements;
use crate::kernels::gemm::matrix::Matrix;
use crate::kernels::gemm::micro::PANEL;
use crate::kernels::memory::{prefetch_ahead, prefetch_line};
use crate::kernels::round::{decode_finite, widen_bf16};
use crate::kernels::simd::Vector;

pub(crate) const SLAB: usize = 128;

/// Packs into panels of `lines` lines, of which those past the slab's depth hold zeros.
pub(crate) fn pack<const N: usize, S: Vector<N>>(
    s: S,
    slab: Matrix,
    lines: usize,
    panels: &mut [f32],
) {
    for (index, panel) in panels.chunks_mut(PANEL * lines).enumerate() {
        let is_full = (index + 1) * PANEL <= slab.rows;
        panel[if is_full { PANEL * slab.depth } else { 0 }..].fill(0.0);
    }
    let out = Panels { vectors: panels.as_chunks_mut().0, lines };
    s.enable(
        #[inline(always)]
        || match slab.elements {
            Elements::F32(values) => gather(
                s,
                slab,
                values,
                out,
                #[inline(always)]
                |x| s.floats(x),
            ),
            Elements::F16(values) => gather(
                s,
                slab,
                cast_slice(values),
                out,
                #[inline(always)]
                |x| s.widen_half(x),
            ),
            Elements::BF16(values) => gather(
                s,
                slab,
                cast_slice(values),
                out,
                #[inline(always)]
                |x| widen_bf16(s, x),
            ),
            Elements::Fp8(codes, format, decode) => {
                let factor = s.splat(decode * format.half_factor());
                gather(
                    s,
                    slab,
                    codes,
                    out,
                    #[inline(always)]
                    |x| decode_finite(s, format, x) * factor,
                )
            }
        },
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
