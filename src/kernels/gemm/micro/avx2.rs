//! The micro-kernels on AVX2. At most six rows of sums fit its sixteen registers.

use std::arch::x86_64::{__m256i, _mm256_madd_epi16};

use bytemuck::cast;

use super::{Kernels, MicroKernel, PANEL, Rounding, Side, forever};
use crate::kernels::gemm::matrix::Matrix;
use crate::kernels::gemm::panels::rotated::{self, Codes};
use crate::kernels::gemm::panels::{Line, each_pair, floats, integers};
use crate::kernels::gemm::tile::Tile;
use crate::kernels::simd::{Avx2, LANES, Vector};

pub(super) fn kernels(s: Avx2) -> Kernels {
    Kernels {
        exact: forever(Fma(s)),
        for_fp8: forever(Int16(s)),
        int8: forever(Int8(s)),
        int8_pays: true,
    }
}

struct Fma(Avx2);

impl MicroKernel for Fma {
    fn name(&self) -> &'static str {
        "f32, AVX2"
    }

    fn slab(&self) -> usize {
        floats::SLAB
    }

    fn pack(&self, slab: Matrix, _: Side, panels: &mut [f32]) {
        floats::pack(self.0, slab, slab.depth, panels);
    }

    fn multiply(&self, a: &[f32], b: &[f32], depth: usize, tile: &mut Tile, add: bool) {
        let s = self.0;
        each_pair::<1>(a, b, self.panel_len(depth), tile, |a, b, mut corner| {
            s.enable(
                #[inline(always)]
                || {
                    float_rows::<0, 6>(s, a, b, &mut corner, add);
                    float_rows::<6, 5>(s, a, b, &mut corner, add);
                    float_rows::<11, 5>(s, a, b, &mut corner, add);
                },
            );
        });
    }
}

struct Int16(Avx2);

impl MicroKernel for Int16 {
    fn name(&self) -> &'static str {
        "int16, AVX2"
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
        integers::pack::<LANES, 2>(self.0, self.0, slab, panels);
    }

    fn multiply(&self, a: &[f32], b: &[f32], depth: usize, tile: &mut Tile, add: bool) {
        each_pair::<1>(a, b, self.panel_len(depth), tile, |a, b, corner| {
            multiply_pairs(self.0, a, b, corner, add);
        });
    }
}

/// `vpmaddubsw` saturates on eight bits, and the way round that costs what it gains. So this
/// multiplies the same codes as int16.
struct Int8(Avx2);

impl MicroKernel for Int8 {
    fn name(&self) -> &'static str {
        "int8, AVX2"
    }

    fn slab(&self) -> usize {
        rotated::SLAB
    }

    fn panel_len(&self, depth: usize) -> usize {
        Codes::Widened.panel_len(depth)
    }

    fn rounding(&self) -> Option<Rounding> {
        Some(Rounding::Int8)
    }

    fn pack(&self, slab: Matrix, _: Side, panels: &mut [f32]) {
        rotated::pack::<LANES, 2>(self.0, slab, Codes::Widened, panels);
    }

    fn multiply(&self, a: &[f32], b: &[f32], depth: usize, tile: &mut Tile, add: bool) {
        each_pair::<1>(a, b, self.panel_len(depth), tile, |a, b, corner| {
            multiply_pairs(self.0, &a[rotated::FACTORS..], &b[rotated::FACTORS..], corner, add);
        });
    }
}

/// Multiplies two panels of a line of factors, and then lines of int16 pairs.
fn multiply_pairs(s: Avx2, a: &[Line], b: &[Line], mut corner: Tile, add: bool) {
    s.enable(
        #[inline(always)]
        || {
            integer_rows::<0, 6>(s, a, b, &mut corner, add);
            integer_rows::<6, 5>(s, a, b, &mut corner, add);
            integer_rows::<11, 5>(s, a, b, &mut corner, add);
        },
    );
}

#[inline(always)]
fn float_rows<const FIRST: usize, const ROWS: usize>(
    s: Avx2,
    a: &[Line],
    b: &[Line],
    corner: &mut Tile,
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
    let (tile, stride) = (&mut *corner.values, corner.stride);
    for (row, sums) in sums.into_iter().enumerate() {
        let out = tile[(FIRST + row) * stride..][..PANEL].as_chunks_mut().0;
        for (out, sum) in out.iter_mut().zip(sums) {
            *out = s.to_floats(if add { sum + s.floats(*out) } else { sum });
        }
    }
}

#[inline(always)]
fn integer_rows<const FIRST: usize, const ROWS: usize>(
    s: Avx2,
    a: &[Line],
    b: &[Line],
    corner: &mut Tile,
    add: bool,
) {
    let mut sums = [[s.splat_word(0); 2]; ROWS];
    for (a, &b) in a[1..].iter().zip(&b[1..]) {
        let b: [__m256i; 2] = cast(b);
        for (row, sums) in sums.iter_mut().enumerate() {
            let a = cast([a[FIRST + row]; LANES]);
            for (sum, b) in sums.iter_mut().zip(b) {
                // SAFETY: `s` proves that the processor has AVX2.
                *sum = *sum + s.words(cast(unsafe { _mm256_madd_epi16(a, b) }));
            }
        }
    }
    let column_factors: [[f32; LANES]; 2] = cast(b[0]);
    let (tile, stride) = (&mut *corner.values, corner.stride);
    for (row, sums) in sums.into_iter().enumerate() {
        let row_factor = s.splat(a[0][FIRST + row]);
        let out = tile[(FIRST + row) * stride..][..PANEL].as_chunks_mut().0;
        for ((out, sum), factors) in out.iter_mut().zip(sums).zip(column_factors) {
            let before = if add { s.floats(*out) } else { s.splat(0.0) };
            let sum = s.int_to_float(sum) * s.floats(factors);
            *out = s.to_floats(s.mul_add(sum, row_factor, before));
        }
    }
}
