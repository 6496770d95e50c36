//! The micro-kernels on AVX-512, where a panel's line is one register. Sums of f32 and of int16
//! run in the order of the AVX2 kernels, and give the same bits.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Kernels, MicroKernel, PANEL, Rounding, Side, forever};
use crate::kernels::gemm::matrix::Matrix;
use crate::kernels::gemm::panels::rotated::{self, Codes};
use crate::kernels::gemm::panels::{Line, each_pair, floats, integers};
use crate::kernels::gemm::tile::Tile;
use crate::kernels::simd::Avx512;

/// The panels of `b` that a kernel takes at once, so that each broadcast of `a` serves them all.
const PANELS: usize = 3;

/// The values in a word of a panel.
const FLOAT: usize = 1;
const INT16: usize = 2;
const INT8: usize = 4;

pub(super) fn kernels(s: Avx512) -> Kernels {
    Kernels {
        exact: forever(Fma(s)),
        for_fp8: forever(Int16(s)),
        int8: forever(Int8(s)),
        int8_pays: true,
    }
}

struct Fma(Avx512);

impl MicroKernel for Fma {
    fn name(&self) -> &'static str {
        "f32, AVX-512"
    }

    fn slab(&self) -> usize {
        floats::SLAB
    }

    fn pack(&self, slab: Matrix, _: Side, panels: &mut [f32]) {
        floats::pack(self.0, slab, panels);
    }

    fn multiply(&self, a: &[f32], b: &[f32], depth: usize, tile: &mut Tile, add: bool) {
        each_pair::<PANELS>(a, b, self.panel_len(depth), tile, |a, b, corner| {
            multiply::<FLOAT>(self.0, a, b, corner, add);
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

    fn rounding(&self) -> Option<Rounding> {
        Some(Rounding::Int16)
    }

    fn pack(&self, slab: Matrix, _: Side, panels: &mut [f32]) {
        integers::pack::<PANEL, 1>(self.0.avx2(), self.0, slab, panels);
    }

    fn multiply(&self, a: &[f32], b: &[f32], depth: usize, tile: &mut Tile, add: bool) {
        each_pair::<PANELS>(a, b, self.panel_len(depth), tile, |a, b, corner| {
            multiply::<INT16>(self.0, a, b, corner, add);
        });
    }
}

struct Int8(Avx512);

impl MicroKernel for Int8 {
    fn name(&self) -> &'static str {
        "int8, AVX-512 VNNI"
    }

    fn slab(&self) -> usize {
        rotated::SLAB
    }

    fn panel_len(&self, depth: usize) -> usize {
        rotated::panel_len(depth)
    }

    fn rounding(&self) -> Option<Rounding> {
        Some(Rounding::Int8)
    }

    fn pack(&self, slab: Matrix, side: Side, panels: &mut [f32]) {
        // `vpdpbusd` takes one operand unsigned.
        let codes = if side == Side::A { Codes::Signed } else { Codes::Unsigned };
        rotated::pack(self.0.avx2(), slab, codes, panels);
    }

    fn multiply(&self, a: &[f32], b: &[f32], depth: usize, tile: &mut Tile, add: bool) {
        each_pair::<PANELS>(a, b, self.panel_len(depth), tile, |a, b, corner| {
            multiply::<INT8>(self.0, a, b, corner, add);
        });
    }
}

/// Multiplies a panel by up to three, with 16 or 24 sums in registers.
fn multiply<const VALUES: usize>(_: Avx512, a: &[Line], b: &[Line], corner: Tile, add: bool) {
    let Tile { values: tile, stride } = corner;
    // SAFETY: the `Avx512` proves that the processor has the extensions.
    unsafe {
        if b.len() == a.len() {
            rows::<VALUES, 0, PANEL, 1>(a, b, tile, stride, add);
        } else if b.len() == 2 * a.len() {
            rows::<VALUES, 0, 8, 2>(a, b, tile, stride, add);
            rows::<VALUES, 8, 8, 2>(a, b, tile, stride, add);
        } else {
            rows::<VALUES, 0, 8, PANELS>(a, b, tile, stride, add);
            rows::<VALUES, 8, 8, PANELS>(a, b, tile, stride, add);
        }
    }
}

#[target_feature(enable = "avx512f,avx512vnni")]
fn rows<const VALUES: usize, const FIRST: usize, const ROWS: usize, const PANELS: usize>(
    a: &[Line],
    b: &[Line],
    tile: &mut [f32],
    stride: usize,
    add: bool,
) {
    let mut panels = [a; PANELS];
    for (index, panel) in panels.iter_mut().enumerate() {
        *panel = &b[index * a.len()..][..a.len()];
    }
    let b = panels;
    // The last line of an integer panel's header holds its decoding factors.
    let header = match VALUES {
        FLOAT => 0,
        INT16 => 1,
        _ => rotated::HEADER,
    };
    let mut sums = [[_mm512_setzero_ps(); PANELS]; ROWS];
    if VALUES == INT8 {
        for (row, sums) in sums.iter_mut().enumerate() {
            *sums = [_mm512_set1_ps(a[rotated::OFFSETS][FIRST + row]); PANELS];
        }
    }
    for k in header..a.len() {
        for (row, sums) in sums.iter_mut().enumerate() {
            let a = _mm512_set1_ps(a[k][FIRST + row]);
            for (sum, b) in sums.iter_mut().zip(b) {
                *sum = match VALUES {
                    FLOAT => _mm512_fmadd_ps(a, cast(b[k]), *sum),
                    INT16 => cast(_mm512_dpwssd_epi32(cast(*sum), cast(a), cast(b[k]))),
                    _ => cast(_mm512_dpbusd_epi32(cast(*sum), cast(b[k]), cast(a))),
                };
            }
        }
    }
    for (row, sums) in sums.into_iter().enumerate() {
        let out: &mut [Line] = tile[(FIRST + row) * stride..][..PANELS * PANEL].as_chunks_mut().0;
        for ((out, sum), b) in out.iter_mut().zip(sums).zip(b) {
            *out = cast(if VALUES != FLOAT {
                let before = if add { cast(*out) } else { _mm512_setzero_ps() };
                let sum = _mm512_mul_ps(_mm512_cvtepi32_ps(cast(sum)), cast(b[header - 1]));
                _mm512_fmadd_ps(sum, _mm512_set1_ps(a[header - 1][FIRST + row]), before)
            } else if add {
                _mm512_add_ps(sum, cast(*out))
            } else {
                sum
            });
        }
    }
}
