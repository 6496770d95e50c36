//! The micro-kernels on NEON: four rows by a panel's four registers. Each sum runs in the order of the
//! x86 kernels. Multiplying int16 is no faster here than f32, so FP8 operands are widened.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::{cast, cast_slice};

use super::{Kernels, MicroKernel, PANEL, Rounding, Side, forever, portable};
use crate::kernels::gemm::matrix::Matrix;
use crate::kernels::gemm::panels::rotated::{self, Codes};
use crate::kernels::gemm::panels::{Line, each_pair, floats};
use crate::kernels::gemm::tile::Tile;
use crate::kernels::simd::{LANES, Neon};

/// A line, as the values of four rows at a time.
type Quads = [[f32; 4]; 4];

pub(super) fn kernels(s: Neon) -> Kernels {
    let has_sdot = is_aarch64_feature_detected!("dotprod");
    let int8 = if has_sdot { forever(Sdot(s)) } else { portable::kernels().int8 };
    Kernels { exact: forever(Fma(s)), for_fp8: forever(Fma(s)), int8, int8_pays: has_sdot }
}

struct Fma(Neon);

impl MicroKernel for Fma {
    fn name(&self) -> &'static str {
        "f32, NEON"
    }

    fn slab(&self) -> usize {
        floats::SLAB
    }

    fn pack(&self, slab: Matrix, _: Side, panels: &mut [f32]) {
        floats::pack(self.0, slab, slab.depth, panels);
    }

    fn multiply(&self, a: &[f32], b: &[f32], depth: usize, tile: &mut Tile, add: bool) {
        each_pair::<1>(a, b, self.panel_len(depth), tile, |a, b, mut corner| {
            for group in 0..4 {
                // SAFETY: the `Neon` proves that the processor has NEON.
                unsafe { float_rows(a, b, group, &mut corner, add) };
            }
        });
    }
}

/// Only [`kernels`] makes one, where the processor has the dot product extension.
struct Sdot(Neon);

impl MicroKernel for Sdot {
    fn name(&self) -> &'static str {
        "int8, NEON sdot"
    }

    fn slab(&self) -> usize {
        rotated::SLAB
    }

    fn panel_len(&self, depth: usize) -> usize {
        Codes::Signed.panel_len(depth)
    }

    fn rounding(&self) -> Option<Rounding> {
        Some(Rounding::Int8)
    }

    fn pack(&self, slab: Matrix, _: Side, panels: &mut [f32]) {
        rotated::pack::<LANES, 2>(self.0, slab, Codes::Signed, panels);
    }

    fn multiply(&self, a: &[f32], b: &[f32], depth: usize, tile: &mut Tile, add: bool) {
        each_pair::<1>(a, b, self.panel_len(depth), tile, |a, b, mut corner| {
            for group in 0..4 {
                // SAFETY: `self` proves that the processor has the extension.
                unsafe { integer_rows(a, b, group, &mut corner, add) };
            }
        });
    }
}

fn row_of<'a>(corner: &'a mut Tile, row: usize) -> &'a mut [[f32; 4]] {
    corner.values[row * corner.stride..][..PANEL].as_chunks_mut().0
}

#[target_feature(enable = "neon")]
fn float_rows(a: &[Line], b: &[Line], group: usize, corner: &mut Tile, add: bool) {
    let (a, b): (&[Quads], &[Quads]) = (cast_slice(a), cast_slice(b));
    let mut sums = [[vdupq_n_f32(0.0); 4]; 4];
    for (a, b) in a.iter().zip(b) {
        let a = cast(a[group]);
        for (col, &b) in b.iter().enumerate() {
            sums[0][col] = vfmaq_laneq_f32::<0>(sums[0][col], cast(b), a);
            sums[1][col] = vfmaq_laneq_f32::<1>(sums[1][col], cast(b), a);
            sums[2][col] = vfmaq_laneq_f32::<2>(sums[2][col], cast(b), a);
            sums[3][col] = vfmaq_laneq_f32::<3>(sums[3][col], cast(b), a);
        }
    }
    for (row, sums) in (4 * group..).zip(sums) {
        for (out, sum) in row_of(corner, row).iter_mut().zip(sums) {
            *out = cast(if add { vaddq_f32(sum, cast(*out)) } else { sum });
        }
    }
}

/// Adds to each lane of `sum` the dot product of its four bytes of `b` with word `LANE` of `a`.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot<const LANE: usize>(sum: &mut int32x4_t, b: int8x16_t, a: int8x16_t) {
    // SAFETY: it touches only these registers, and this function needs the extension.
    unsafe {
        asm!(
            "sdot {sum:v}.4s, {b:v}.16b, {a:v}.4b[{lane}]",
            sum = inout(vreg) *sum,
            b = in(vreg) b,
            a = in(vreg) a,
            lane = const LANE,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
}

#[target_feature(enable = "dotprod")]
fn integer_rows(a: &[Line], b: &[Line], group: usize, corner: &mut Tile, add: bool) {
    let (a, b): (&[Quads], &[Quads]) = (cast_slice(a), cast_slice(b));
    let mut sums = [[vdupq_n_s32(0); 4]; 4];
    for (a, b) in a[rotated::HEADER..].iter().zip(&b[rotated::HEADER..]) {
        let a = cast(a[group]);
        for (col, &b) in b.iter().enumerate() {
            sdot::<0>(&mut sums[0][col], cast(b), a);
            sdot::<1>(&mut sums[1][col], cast(b), a);
            sdot::<2>(&mut sums[2][col], cast(b), a);
            sdot::<3>(&mut sums[3][col], cast(b), a);
        }
    }
    for ((row, sums), row_factor) in (4 * group..).zip(sums).zip(a[rotated::FACTORS][group]) {
        for ((out, sum), factors) in
            row_of(corner, row).iter_mut().zip(sums).zip(b[rotated::FACTORS])
        {
            let before = if add { cast(*out) } else { vdupq_n_f32(0.0) };
            let sum = vmulq_f32(vcvtq_f32_s32(sum), cast(factors));
            *out = cast(vfmaq_n_f32(before, sum, row_factor));
        }
    }
}
