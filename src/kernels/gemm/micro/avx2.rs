//! The micro-kernels on AVX2. At most six rows of sums fit its sixteen registers.

use bytemuck::cast;

use super::{Kernels, MicroKernel, PANEL, Rounding, Side, forever};
use crate::kernels::gemm::matrix::Matrix;
use crate::kernels::gemm::panels::rotated::{self, Codes};
use crate::kernels::gemm::panels::{Line, each_pair, floats, integers};
use crate::kernels::gemm::tile::Tile;
use crate::kernels::simd::{Avx2, LANES, Simd, Vector, enabled};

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
        floats::pack(self.0, slab, panels);
    }

    fn multiply(&self, a: &[f32], b: &[f32], depth: usize, tile: &mut Tile, add: bool) {
        let s = self.0;
        each_pair::<1>(a, b, self.panel_len(depth), tile, |a, b, mut corner| {
            enabled!(s, {
                float_rows::<0, 6>(s, a, b, &mut corner, add);
                float_rows::<6, 5>(s, a, b, &mut corner, add);
                float_rows::<11, 5>(s, a, b, &mut corner, add);
            });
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

/// `vpmaddubsw` multiplies 32 pairs of bytes, and `vpaddw` sums its results in 16 bits, which wrap. The
/// codes are [bounded](Codes::BoundedSigned), so that no pair saturates and each run's true sum fits.
struct Int8(Avx2);

impl MicroKernel for Int8 {
    fn name(&self) -> &'static str {
        "int8, AVX2"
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
        let codes = if side == Side::A { Codes::BoundedSigned } else { Codes::BoundedUnsigned };
        rotated::pack(self.0, slab, codes, panels);
    }

    fn multiply(&self, a: &[f32], b: &[f32], depth: usize, tile: &mut Tile, add: bool) {
        each_pair::<1>(a, b, self.panel_len(depth), tile, |a, b, corner| {
            multiply_bytes(self.0, a, b, corner, add);
        });
    }
}

/// Multiplies two panels of a line of factors, and then lines of int16 pairs.
fn multiply_pairs(s: Avx2, a: &[Line], b: &[Line], mut corner: Tile, add: bool) {
    enabled!(s, {
        integer_rows::<0, 6>(s, a, b, &mut corner, add);
        integer_rows::<6, 5>(s, a, b, &mut corner, add);
        integer_rows::<11, 5>(s, a, b, &mut corner, add);
    });
}

/// The lines of codes that are rotated together.
type Group = [Line; rotated::GROUP / 4];

type Sums<const ROWS: usize> = [[<Avx2 as Vector<LANES>>::U; 2]; ROWS];

/// Multiplies two panels of bounded codes.
fn multiply_bytes(s: Avx2, a: &[Line], b: &[Line], mut corner: Tile, add: bool) {
    enabled!(s, {
        byte_rows::<0, 6>(s, a, b, &mut corner, add);
        byte_rows::<6, 5>(s, a, b, &mut corner, add);
        byte_rows::<11, 5>(s, a, b, &mut corner, add);
    });
}

/// A panel has one run or two.
#[inline(always)]
fn byte_rows<const FIRST: usize, const ROWS: usize>(
    s: Avx2,
    a: &[Line],
    b: &[Line],
    corner: &mut Tile,
    add: bool,
) {
    let ((a_header, a), (b_header, b)) = (a.split_at(rotated::HEADER), b.split_at(rotated::HEADER));
    let a: &[Group] = a.as_chunks().0;
    let (b, run) = (&b.as_chunks().0[..a.len()], a.len().min(rotated::RUN / rotated::GROUP));
    let mut sums = sum_run::<FIRST, ROWS>(s, [&a[..run], &b[..run]], &a_header[rotated::OFFSETS]);
    if run < a.len() {
        let more =
            sum_run::<FIRST, ROWS>(s, [&a[run..], &b[run..]], &a_header[rotated::OFFSETS + 1]);
        for (sum, &more) in sums.as_flattened_mut().iter_mut().zip(more.as_flattened()) {
            *sum = *sum + more;
        }
    }
    store(s, sums, FIRST, [&a_header[rotated::FACTORS], &b_header[rotated::FACTORS]], corner, add);
}

/// The true sums of one run.
#[inline(always)]
fn sum_run<const FIRST: usize, const ROWS: usize>(
    s: Avx2,
    [a, b]: [&[Group]; 2],
    offsets: &Line,
) -> Sums<ROWS> {
    let mut sums = [[s.splat_word(0); 2]; ROWS];
    for (sums, offset) in sums.iter_mut().zip(&offsets[FIRST..]) {
        *sums = [s.splat_word(offset.to_bits()); 2];
    }
    for (a, &b) in a.as_flattened().iter().zip(b.as_flattened()) {
        let b: [[u32; LANES]; 2] = cast(b);
        for (sums, a) in sums.iter_mut().zip(&a[FIRST..]) {
            for (sum, b) in sums.iter_mut().zip(b) {
                *sum = s.add_byte_products(*sum, s.words(b), s.splat_word(a.to_bits()));
            }
        }
    }
    for sum in sums.as_flattened_mut() {
        *sum = s.dot_pairs(*sum, s.splat_word(0x0001_0001));
    }
    sums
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
        let b: [[u32; LANES]; 2] = cast(b);
        for (row, sums) in sums.iter_mut().enumerate() {
            let a = s.splat_word(a[FIRST + row].to_bits());
            for (sum, b) in sums.iter_mut().zip(b) {
                *sum = *sum + s.dot_pairs(a, s.words(b));
            }
        }
    }
    store(s, sums, FIRST, [&a[0], &b[0]], corner, add);
}

/// Writes or adds the integer `sums` of the rows from `first` on, times their rows' and columns' factors.
#[inline(always)]
fn store<const ROWS: usize>(
    s: Avx2,
    sums: Sums<ROWS>,
    first: usize,
    [row_factors, column_factors]: [&Line; 2],
    corner: &mut Tile,
    add: bool,
) {
    let column_factors: [[f32; LANES]; 2] = cast(*column_factors);
    let (tile, stride) = (&mut *corner.values, corner.stride);
    for (row, sums) in sums.into_iter().enumerate() {
        let row_factor = s.splat(row_factors[first + row]);
        let out = tile[(first + row) * stride..][..PANEL].as_chunks_mut().0;
        for ((out, sum), factors) in out.iter_mut().zip(sums).zip(column_factors) {
            let before = if add { s.floats(*out) } else { s.splat(0.0) };
            let sum = s.int_to_float(sum) * s.floats(factors);
            *out = s.to_floats(s.mul_add(sum, row_factor, before));
        }
    }
}
