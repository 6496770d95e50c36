//! Casts and products with a scale for each row or column.

use super::gemm::gemms;
use super::{normal, on_threads, quantized, read, relative_error, wide};
use crate::fp8::{Format, Scaling};
use crate::kernels::cast::Elements;
use crate::kernels::fp8_matrix::Fp8Matrix;
use crate::kernels::gemm::{self, Matrix};
use crate::kernels::simd::Isa;

fn transposed<T: Copy>(values: &[T], [rows, cols]: [usize; 2]) -> Vec<T> {
    (0..rows * cols).map(|at| values[at % rows * cols + at / rows]).collect()
}

fn cast(values: &[f32], dims: [usize; 2], scaling: Scaling) -> Fp8Matrix {
    Fp8Matrix::cast(Isa::Portable, Elements::F32(values), dims, Format::E4M3, scaling)
}

/// Rows whose sizes differ by far more than FP8's range.
fn uneven(seed: u64, [rows, cols]: [usize; 2]) -> Vec<f32> {
    let sizes = wide(seed + 7, rows);
    normal(seed, rows * cols).iter().enumerate().map(|(at, x)| x * sizes[at / cols]).collect()
}

#[test]
fn each_row_or_column_is_cast_as_it_would_be_alone() {
    for dims @ [rows, cols] in [[0, 3], [3, 0], [1, 1], [7, 31], [9, 32], [33, 67], [700, 45]] {
        let values = uneven(1, dims);
        let turned = transposed(&values, dims);
        for format in [Format::E4M3, Format::E5M2] {
            let row = |row| {
                quantized(Isa::Portable, Elements::F32(&values[row * cols..][..cols]), format)
            };
            let alone: Vec<_> = (0..rows).map(row).collect();
            let codes: Vec<_> = alone.iter().flat_map(|row| row.codes.clone()).collect();
            let decoded: Vec<_> =
                alone.iter().flat_map(|row| row.dequantize(Isa::Portable)).collect();
            for isa in Isa::available() {
                let cast = |values, dims, scaling| {
                    on_threads(3, || {
                        Fp8Matrix::cast(isa, Elements::F32(values), dims, format, scaling)
                    })
                };
                let by_rows = cast(&values, dims, Scaling::Rows);
                assert!(by_rows.codes == codes && by_rows.dequantize(isa) == decoded);
                let by_columns = cast(&turned, [cols, rows], Scaling::Columns);
                assert!(by_columns.codes == transposed(&codes, dims));
                assert!(by_columns.dequantize(isa) == transposed(&decoded, dims));
                assert!(by_columns.scales == by_rows.scales && by_rows.scales.len() == rows);
            }
        }
    }
}

#[test]
fn zeros_and_non_finite_values_affect_only_their_own_scale() {
    let values = [0.0, 0.0, 0.0, 0.0, f32::NAN, 2.0, 0.0, 448.0, f32::INFINITY, 0.0, 896.0, 1.0];
    let scales = |scaling| format!("{:?}", cast(&values, [4, 3], scaling).scales);
    assert_eq!(scales(Scaling::Rows), "[0.0, NaN, NaN, 2.0]");
    assert_eq!(scales(Scaling::Columns), "[0.0, NaN, NaN]");
}

fn naive(a: &Fp8Matrix, b: &Fp8Matrix) -> Vec<f64> {
    let ([m, k], [n, _]) = (a.dims, b.dims);
    let (a, b) = (a.dequantize(Isa::Portable), b.dequantize(Isa::Portable));
    let term = |cell: usize, at| f64::from(a[cell / n * k + at]) * f64::from(b[cell % n * k + at]);
    (0..m * n).map(|cell| (0..k).map(|at| term(cell, at)).sum()).collect()
}

#[test]
fn every_row_of_a_product_matches_a_naive_loop() {
    for (m, n, k) in
        [(1, 1, 1), (3, 3, 0), (17, 15, 257), (70, 300, 20), (1025, 9, 5), (2, 17, 4100)]
    {
        let (a, b) = (uneven(2, [m, k]), uneven(3, [n, k]));
        let by_rows = [cast(&a, [m, k], Scaling::Rows), cast(&b, [n, k], Scaling::Rows)];
        let by_columns = [
            cast(&transposed(&a, [m, k]), [k, m], Scaling::Columns),
            cast(&transposed(&b, [n, k]), [k, n], Scaling::Columns),
        ];
        let expected = naive(&by_rows[0], &by_rows[1]);
        let layouts = [0, 1].map(|side| [by_rows[side].matrix(), by_columns[side].matrix().t()]);
        for (gemm, layout) in gemms().flat_map(|gemm| (0..4).map(move |layout| (gemm, layout))) {
            let (a, b): (Matrix, Matrix) = (layouts[0][layout % 2], layouts[1][layout / 2]);
            let products = [
                (gemm::multiply(gemm, a, b, None), 2e-3),
                (read(&gemm::multiply_to_fp8(gemm, &[a], b).remove(0)), 0.065),
            ];
            for (found, tolerance) in products {
                for (found, expected) in found.chunks(n).zip(expected.chunks(n)) {
                    assert!(relative_error(found, expected) < tolerance, "{m} {n} {k} {gemm:?}");
                }
            }
        }
    }
}

#[test]
fn rows_with_outliers_are_mended_and_leave_the_other_rows_their_bits() {
    let (m, n, k) = (40, 35, 600);
    let mut weight = normal(1, n * k);
    weight.iter_mut().step_by(k).for_each(|partner| *partner = 0.0);
    let weight = cast(&weight, [n, k], Scaling::Rows);
    let with_outliers = |rows: &[usize]| {
        let mut values = normal(2, m * k);
        rows.iter().for_each(|row| values[row * k] = 1e4);
        cast(&values, [m, k], Scaling::Rows)
    };
    let (few, many) = (with_outliers(&[3]), with_outliers(&[0, 1, 2, 3, 4, 5, 20, 39]));
    for gemm in gemms() {
        let [of_few, of_many] =
            [&few, &many].map(|x| gemm::multiply(gemm, x.matrix(), weight.matrix(), None));
        for (found, expected) in of_many.chunks(n).zip(naive(&many, &weight).chunks(n)) {
            assert!(relative_error(found, expected) < 1e-3, "{gemm:?}");
        }
        for row in [3, 6, 15, 21, 38] {
            assert!(of_few[row * n..][..n] == of_many[row * n..][..n], "row {row} on {gemm:?}");
        }
    }
}
