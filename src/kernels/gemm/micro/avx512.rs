//! The micro-kernels on AVX-512, where a panel's line is one register. Each sum runs in the order
//! of the AVX2 kernels, and gives the same bits.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Kernels, MicroKernel, PANEL, forever};
use crate::kernels::gemm::matrix::Matrix;
use crate::kernels::gemm::panels::{Line, each_pair, floats, integers};
use crate::kernels::gemm::tile::Tile;
use crate::kernels::simd::Avx512;

/// The panels of `b` that a kernel takes at once, so that each broadcast of `a` serves twice.
const PANELS: usize = 2;

/// With two panels, eight rows make sixteen independent sums.
const ROWS: usize = 8;

pub(super) fn kernels(s: Avx512) -> Kernels {
    Kernels { exact: forever(Fma(s)), for_fp8: forever(Int16(s)) }
}

struct Fma(Avx512);

impl MicroKernel for Fma {
    fn name(&self) -> &'static str {
        "f32, AVX-512"
    }

    fn slab(&self) -> usize {
        floats::SLAB
    }

    fn pack(&self, slab: Matrix, panels: &mut [f32]) {
        floats::pack(self.0.avx2(), slab, panels);
    }

    fn multiply(&self, a: &[f32], b: &[f32], depth: usize, tile: &mut Tile, add: bool) {
        each_pair::<PANELS>(a, b, self.panel_len(depth), tile, |a, b, corner| {
            multiply::<false>(self.0, a, b, corner, add);
        });
    }
}

struct Int16(Avx512);

impl MicroKernel for Int16 {
    fn name(&self) -> &'static str {
        "int16, AVX-512 VNNI"
    }

    fn slab(&self) -> usize {
        integers::SLAB
    }

    fn panel_len(&self, depth: usize) -> usize {
        integers::panel_len(depth)
    }

    fn rounds(&self) -> bool {
        true
    }

    fn pack(&self, slab: Matrix, panels: &mut [f32]) {
        integers::pack::<PANEL, 1>(self.0.avx2(), self.0, slab, panels);
    }

    fn multiply(&self, a: &[f32], b: &[f32], depth: usize, tile: &mut Tile, add: bool) {
        each_pair::<PANELS>(a, b, self.panel_len(depth), tile, |a, b, corner| {
            multiply::<true>(self.0, a, b, corner, add);
        });
    }
}

/// Multiplies a panel by one or two.
fn multiply<const INTEGERS: bool>(_: Avx512, a: &[Line], b: &[Line], corner: Tile, add: bool) {
    let Tile { values: tile, stride } = corner;
    let (left, right) = b.split_at(a.len());
    // SAFETY: the `Avx512` proves that the processor has the extensions.
    unsafe {
        if right.is_empty() {
            rows::<INTEGERS, 0, PANEL, 1>(a, [left], tile, stride, add);
        } else {
            rows::<INTEGERS, 0, ROWS, PANELS>(a, [left, right], tile, stride, add);
            rows::<INTEGERS, ROWS, ROWS, PANELS>(a, [left, right], tile, stride, add);
        }
    }
}

#[target_feature(enable = "avx512f,avx512vnni")]
fn rows<const INTEGERS: bool, const FIRST: usize, const ROWS: usize, const PANELS: usize>(
    a: &[Line],
    b: [&[Line]; PANELS],
    tile: &mut [f32],
    stride: usize,
    add: bool,
) {
    assert!(b.iter().all(|b| b.len() == a.len()));
    let mut sums = [[_mm512_setzero_ps(); PANELS]; ROWS];
    // The first line of an integer panel holds its decoding factors.
    for k in usize::from(INTEGERS)..a.len() {
        for (row, sums) in sums.iter_mut().enumerate() {
            let a = _mm512_set1_ps(a[k][FIRST + row]);
            for (sum, b) in sums.iter_mut().zip(b) {
                *sum = if INTEGERS {
                    cast(_mm512_dpwssd_epi32(cast(*sum), cast(a), cast(b[k])))
                } else {
                    _mm512_fmadd_ps(a, cast(b[k]), *sum)
                };
            }
        }
    }
    for (row, sums) in sums.into_iter().enumerate() {
        let out: &mut [Line] = tile[(FIRST + row) * stride..][..PANELS * PANEL].as_chunks_mut().0;
        for ((out, sum), b) in out.iter_mut().zip(sums).zip(b) {
            *out = cast(if INTEGERS {
                let before = if add { cast(*out) } else { _mm512_setzero_ps() };
                let sum = _mm512_mul_ps(_mm512_cvtepi32_ps(cast(sum)), cast(b[0]));
                _mm512_fmadd_ps(sum, _mm512_set1_ps(a[0][FIRST + row]), before)
            } else if add {
                _mm512_add_ps(sum, cast(*out))
            } else {
                sum
            });
        }
    }
}
