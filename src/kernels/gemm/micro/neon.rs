//! The micro-kernels on NEON: sixteen registers of sums each. Sums of f32 run in the order of the
//! x86 kernels. Multiplying int16 is no faster here than f32, so FP8 operands are widened.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::array::from_fn;

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::{Kernels, MicroKernel, PANEL, Rounding, Side, forever, portable};
use crate::kernels::gemm::matrix::Matrix;
use crate::kernels::gemm::panels::rotated::{self, Codes};
use crate::kernels::gemm::panels::{Line, each_pair, floats};
use crate::kernels::gemm::tile::Tile;
use crate::kernels::simd::Neon;

/// A line, as the values of four rows at a time.
type Quads = [[f32; 4]; 4];

pub(super) fn kernels(s: Neon) -> Kernels {
    let has_sdot = is_aarch64_feature_detected!("dotprod");
    let int8 = if is_aarch64_feature_detected!("i8mm") {
        forever(Mmla(s))
    } else if has_sdot {
        forever(Sdot(s))
    } else {
        portable::kernels().int8
    };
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
        floats::pack(self.0, slab, panels);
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
        rotated::panel_len(depth)
    }

    fn rounding(&self) -> Option<Rounding> {
        Some(Rounding::Int8)
    }

    fn pack(&self, slab: Matrix, _: Side, panels: &mut [f32]) {
        rotated::pack(self.0, slab, Codes::Signed, panels);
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

/// Only [`kernels`] makes one, where the processor has the int8 matrix extension.
struct Mmla(Neon);

impl MicroKernel for Mmla {
    fn name(&self) -> &'static str {
        "int8, NEON i8mm"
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

    /// `smmla` wants eight codes of a row side by side, so each two lines are interleaved.
    fn pack(&self, slab: Matrix, _: Side, panels: &mut [f32]) {
        rotated::pack(self.0, slab, Codes::Signed, panels);
        for panel in panels.chunks_mut(self.panel_len(slab.depth)) {
            let pairs: &mut [[Line; 2]] = cast_slice_mut(&mut panel[rotated::HEADER * PANEL..]);
            for pair in pairs {
                let by_row: [[f32; 2]; PANEL] = from_fn(|row| [pair[0][row], pair[1][row]]);
                *pair = cast(by_row);
            }
        }
    }

    fn multiply(&self, a: &[f32], b: &[f32], depth: usize, tile: &mut Tile, add: bool) {
        each_pair::<1>(a, b, self.panel_len(depth), tile, |a, b, mut corner| {
            for halves in [[0, 0], [0, 1], [1, 0], [1, 1]] {
                // SAFETY: `self` proves that the processor has the extension.
                unsafe { matrix_rows(a, b, halves, &mut corner, add) };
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
            store(out, sum, factors, row_factor, add);
        }
    }
}

/// Writes or adds four integer sums of a row, times their columns' `factors` and the row's.
#[inline]
#[target_feature(enable = "neon")]
fn store(out: &mut [f32; 4], sum: int32x4_t, factors: [f32; 4], row_factor: f32, add: bool) {
    let before = if add { cast(*out) } else { vdupq_n_f32(0.0) };
    let sum = vmulq_f32(vcvtq_f32_s32(sum), cast(factors));
    *out = cast(vfmaq_n_f32(before, sum, row_factor));
}

/// Adds to `sum`, a square of two by two, the product of two rows of eight codes with two others.
#[inline]
#[target_feature(enable = "neon,i8mm")]
fn smmla(sum: &mut int32x4_t, a: int8x16_t, b: int8x16_t) {
    // SAFETY: it touches only these registers, and this function needs the extension.
    unsafe {
        asm!(
            "smmla {sum:v}.4s, {a:v}.16b, {b:v}.16b",
            sum = inout(vreg) *sum,
            a = in(vreg) a,
            b = in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
}

/// Multiplies one half of the rows of `a` by one half of those of `b`.
#[target_feature(enable = "neon,i8mm")]
fn matrix_rows(a: &[Line], b: &[Line], [top, left]: [usize; 2], corner: &mut Tile, add: bool) {
    let [a_codes, b_codes]: [&[[Quads; 2]]; 2] =
        [cast_slice(&a[rotated::HEADER..]), cast_slice(&b[rotated::HEADER..])];
    let mut squares = [[vdupq_n_s32(0); 4]; 4];
    for (a, b) in a_codes.iter().zip(b_codes) {
        for (squares, a) in squares.iter_mut().zip(a[top]) {
            for (square, b) in squares.iter_mut().zip(b[left]) {
                smmla(square, cast(a), cast(b));
            }
        }
    }
    let column_factors: Quads = cast(b[rotated::FACTORS]);
    for (pair, squares) in squares.into_iter().enumerate() {
        let squares: [[[[i32; 2]; 2]; 2]; 2] = cast(squares);
        for (within, row) in (8 * top + 2 * pair..).take(2).enumerate() {
            for (quad, [near, far]) in (2 * left..).zip(squares) {
                let (out, sum) =
                    (&mut row_of(corner, row)[quad], cast([near[within], far[within]]));
                store(out, sum, column_factors[quad], a[rotated::FACTORS][row], add);
            }
        }
    }
}
