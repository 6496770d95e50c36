//! The micro-kernels of the f32 and integer engines on AVX-512, where a panel's line is one
//! register. Each sum runs in the order of the AVX2 kernels, and gives the same bits.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::engine::PANEL;
use crate::kernels::simd::Avx512;

/// The panels of `b` that a kernel takes at once, so that each broadcast of `a` serves twice.
pub(super) const PANELS: usize = 2;

/// With two panels, eight rows make sixteen independent sums.
const ROWS: usize = 8;

type Line = [f32; PANEL];

/// Multiplies a panel by one or two into the corner of `tile`.
pub(super) fn multiply<const INTEGERS: bool>(
    _: Avx512,
    a: &[f32],
    b: &[f32],
    tile: &mut [f32],
    stride: usize,
    add: bool,
) {
    let (a, b) = (a.as_chunks().0, b.as_chunks().0);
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
