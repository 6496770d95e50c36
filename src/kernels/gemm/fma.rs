//! The f32 engine on AVX2. A panel holds 16 lanes side by side for each depth.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::engine::PANEL;
use super::matrix::Matrix;
use crate::kernels::cast::with_loader;
use crate::kernels::simd::{At, Avx2, LANES, Simd, Vector, each_vector};

pub(super) fn pack(s: Avx2, slab: Matrix, panels: &mut [f32]) {
    if !slab.lanes.is_multiple_of(PANEL) {
        panels[slab.lanes / PANEL * PANEL * slab.depth..].fill(0.0);
    }
    // Each depth of a panel is two vectors.
    let vectors = panels.as_chunks_mut::<LANES>().0;
    let index = |lane: usize, k: usize| (lane / PANEL * slab.depth + k) * 2 + lane / LANES % 2;
    s.enable(
        #[inline(always)]
        || {
            with_loader!(s, slab.elements, |load| if slab.transposed {
                for k in 0..slab.depth {
                    slab.elements.prefetch(s, (k + 8) * slab.stride, slab.lanes);
                    each_vector!(slab.lanes, |at| {
                        let x = load(At { start: k * slab.stride + at.start, ..at });
                        vectors[index(at.start, k)] = s.to_floats(x);
                    });
                }
            } else {
                each_vector!(slab.lanes, |lanes| {
                    each_vector!(slab.depth, |at| {
                        let mut square = [[0.0; LANES]; LANES];
                        for (lane, row) in square.iter_mut().enumerate().take(lanes.len) {
                            let start = (lanes.start + lane) * slab.stride + at.start;
                            *row = s.to_floats(load(At { start, ..at }));
                        }
                        // SAFETY: `s` proves that the processor has AVX2.
                        let square = unsafe { transpose(square) };
                        for (k, column) in square.into_iter().enumerate().take(at.len) {
                            vectors[index(lanes.start, at.start + k)] = column;
                        }
                    });
                });
            })
        },
    );
}

#[inline]
#[target_feature(enable = "avx2")]
fn transpose(square: [[f32; LANES]; LANES]) -> [[f32; LANES]; LANES] {
    let rows: [__m256; LANES] = cast(square);
    let mut quads = rows;
    for half in [0, 4] {
        let [a, b, c, d] = [rows[half], rows[half + 1], rows[half + 2], rows[half + 3]];
        let (low_ac, low_bd) = (_mm256_unpacklo_ps(a, c), _mm256_unpacklo_ps(b, d));
        let (high_ac, high_bd) = (_mm256_unpackhi_ps(a, c), _mm256_unpackhi_ps(b, d));
        quads[half] = _mm256_unpacklo_ps(low_ac, low_bd);
        quads[half + 1] = _mm256_unpackhi_ps(low_ac, low_bd);
        quads[half + 2] = _mm256_unpacklo_ps(high_ac, high_bd);
        quads[half + 3] = _mm256_unpackhi_ps(high_ac, high_bd);
    }
    let mut columns = quads;
    for k in 0..4 {
        columns[k] = _mm256_permute2f128_ps::<0x20>(quads[k], quads[k + 4]);
        columns[k + 4] = _mm256_permute2f128_ps::<0x31>(quads[k], quads[k + 4]);
    }
    cast(columns)
}

/// Multiplies two panels into the 16 x 16 corner of `tile`.
pub(super) fn multiply(s: Avx2, a: &[f32], b: &[f32], tile: &mut [f32], stride: usize, add: bool) {
    let (a, b) = (a.as_chunks().0, b.as_chunks().0);
    s.enable(
        #[inline(always)]
        || {
            rows::<0, 6>(s, a, b, tile, stride, add);
            rows::<6, 5>(s, a, b, tile, stride, add);
            rows::<11, 5>(s, a, b, tile, stride, add);
        },
    );
}

/// At most six rows fit the sixteen registers.
#[inline(always)]
fn rows<const FIRST: usize, const ROWS: usize>(
    s: Avx2,
    a: &[[f32; PANEL]],
    b: &[[f32; PANEL]],
    tile: &mut [f32],
    stride: usize,
    add: bool,
) {
    let mut sums = [[s.splat(0.0); 2]; ROWS];
    for (a, &b) in a.iter().zip(b) {
        let [left, right]: [[f32; LANES]; 2] = cast(b);
        let (left, right) = (s.floats(left), s.floats(right));
        for (row, sums) in sums.iter_mut().enumerate() {
            let a = s.splat(a[FIRST + row]);
            *sums = [s.mul_add(a, left, sums[0]), s.mul_add(a, right, sums[1])];
        }
    }
    for (row, sums) in sums.into_iter().enumerate() {
        let out = tile[(FIRST + row) * stride..][..PANEL].as_chunks_mut().0;
        for (out, sum) in out.iter_mut().zip(sums) {
            *out = s.to_floats(if add { sum + s.floats(*out) } else { sum });
        }
    }
}
