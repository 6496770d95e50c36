//! The int8 micro-kernels against exact sums of their own codes.

use bytemuck::{cast, cast_slice};

use super::Matrix;
use super::micro::{Gemm, PANEL, Side};
use super::panels::Line;
use super::panels::rotated::{self, Codes, FACTORS, HEADER, OFFSETS, RUN};
use super::tile::Tile;
use crate::fp8::NoiseKey;
use crate::kernels::cast::Elements;
use crate::kernels::simd::{Isa, Portable};
use crate::kernels::tests::has_bounded_codes;

/// A panel's rows of each kind that is hard for sums of 16 bits. Each is parallel to the same row of a copy.
fn hard_inputs(depth: usize) -> Vec<Vec<f32>> {
    let noise = |seed: usize, k: usize| NoiseKey::new(seed as u64).child(k as u64).normal() as f32;
    let sign = |row: usize| if row.is_multiple_of(2) { 1.0 } else { -1.0 };
    let kinds: [&dyn Fn(usize, usize) -> f32; 8] = [
        &noise,
        &|row, k| sign(row) * noise(0, k),
        &|row, _| sign(row) * (1 + row) as f32,
        &|row, k| sign(row) * sign(k / 8),
        &|row, k| if k == row * 7 % depth { 1e4 } else { noise(row, k) },
        // All of the norm lies in a few values, or in one run.
        &|row, k| if k % 64 <= row { sign(row) } else { 0.0 },
        &|row, k| if k < RUN { noise(row, k) } else { 0.0 },
        // The squares of these leave f32's range.
        &|row, k| noise(0, k) * if row < 8 { 1e-24 } else { 1e19 },
    ];
    kinds
        .iter()
        .map(|kind| (0..PANEL * depth).map(|at| kind(at / depth, at % depth)).collect())
        .collect()
}

fn packed(matrix: Matrix, codes: Codes) -> Vec<Line> {
    let mut panel = vec![0.0; rotated::panel_len(matrix.depth)];
    rotated::pack(Portable, matrix, codes, &mut panel);
    cast_slice(&panel).to_vec()
}

/// The bytes of one row's words, as `codes` stores them.
fn stored(panel: &[Line], row: usize, codes: Codes) -> Vec<[i32; 4]> {
    let is_signed = matches!(codes, Codes::Signed | Codes::BoundedSigned);
    let widen = |byte: u8| if is_signed { i32::from(byte as i8) } else { i32::from(byte) };
    panel[HEADER..].iter().map(|line| cast::<f32, [u8; 4]>(line[row]).map(widen)).collect()
}

/// The sum of each half of each run, with `offset` taken off the codes of `b`.
fn half_sums(a: &[[i32; 4]], b: &[[i32; 4]], offset: i32) -> Vec<i32> {
    let half = |a: &[[i32; 4]], b: &[[i32; 4]], first: usize| -> i32 {
        a.iter()
            .zip(b)
            .flat_map(|(a, b)| [first, first + 1].map(|at| a[at] * (b[at] - offset)))
            .sum()
    };
    a.chunks(RUN / 4)
        .zip(b.chunks(RUN / 4))
        .flat_map(|(a, b)| [half(a, b, 0), half(a, b, 2)])
        .collect()
}

fn each_pair_of_inputs(mut check: impl FnMut(Matrix)) {
    for depth in [1, 64, 100, 128, 192, 256] {
        for values in hard_inputs(depth) {
            let turned: Vec<_> =
                (0..values.len()).map(|at| values[at % PANEL * depth + at / PANEL]).collect();
            check(Matrix::new(Elements::F32(&values), PANEL, depth));
            check(Matrix::new(Elements::F32(&turned), depth, PANEL).t());
        }
    }
}

fn cells() -> impl Iterator<Item = (usize, usize)> {
    (0..PANEL * PANEL).map(|at| (at / PANEL, at % PANEL))
}

#[test]
fn every_micro_kernel_gives_the_exact_sums_of_parallel_constant_and_outlier_rows() {
    for gemm in Isa::available().into_iter().map(Gemm::int8) {
        let (codes, offset) = match has_bounded_codes(gemm.isa) {
            true => ([Codes::BoundedSigned, Codes::BoundedUnsigned], 64),
            false => ([Codes::Signed; 2], 0),
        };
        each_pair_of_inputs(|matrix| {
            let [a, b] = [Side::A, Side::B].map(|side| {
                let mut panel = vec![f32::NAN; gemm.kernel.panel_len(matrix.depth)];
                gemm.pack(matrix, side, &mut panel);
                panel
            });
            let mut found = [f32::NAN; PANEL * PANEL];
            gemm.kernel.multiply(
                &a,
                &b,
                matrix.depth,
                &mut Tile { values: &mut found, stride: PANEL },
                false,
            );
            let [a, b] = codes.map(|codes| packed(matrix, codes));
            for ((i, j), found) in cells().zip(found) {
                let sum: i32 =
                    half_sums(&stored(&a, i, codes[0]), &stored(&b, j, codes[1]), offset)
                        .iter()
                        .sum();
                let expected = sum as f32 * b[FACTORS][j] * a[FACTORS][i];
                assert_eq!(found, expected, "{gemm:?} at depth {}", matrix.depth);
            }
        });
    }
}

#[test]
fn bounded_codes_come_near_the_limit_of_an_int16_and_others_pass_it() {
    let largest_sum = |codes: [Codes; 2], offset: i32| {
        let mut largest = 0;
        each_pair_of_inputs(|matrix| {
            let [a, b] = codes.map(|codes| packed(matrix, codes));
            for (i, j) in cells() {
                let sums = half_sums(&stored(&a, i, codes[0]), &stored(&b, j, codes[1]), offset);
                largest = sums.into_iter().map(i32::abs).fold(largest, i32::max);
            }
        });
        largest
    };
    assert!(
        (30_000..=32_767)
            .contains(&largest_sum([Codes::BoundedSigned, Codes::BoundedUnsigned], 64))
    );
    assert!(largest_sum([Codes::Signed, Codes::Unsigned], 128) > 32_767);
}

/// This is what `vpdpbusd` sums, so it checks that kernel's panels on any processor.
#[test]
fn the_offsets_of_signed_codes_undo_those_of_unsigned_ones() {
    each_pair_of_inputs(|matrix| {
        let [a, b] = [Codes::Signed, Codes::Unsigned].map(|codes| packed(matrix, codes));
        for (i, j) in cells() {
            let sum =
                |b: &[[i32; 4]]| half_sums(&stored(&a, i, Codes::Signed), b, 0).iter().sum::<i32>();
            let with_offset =
                cast::<f32, i32>(a[OFFSETS][i]) + sum(&stored(&b, j, Codes::Unsigned));
            assert_eq!(with_offset, sum(&stored(&a, j, Codes::Signed)));
        }
    });
}
