//! A weight that is rounded to int8 once, and the products of a few rows.

use half::bf16;

use super::{normal, on_threads, quantized, relative_error};
use crate::fp8::Format;
use crate::kernels::cast::Elements;
use crate::kernels::gemm::{self, FEW_ROWS, Gemm, Int8Matrix, Matrix};
use crate::kernels::simd::Isa;

fn plain(values: &[f32], cols: usize) -> Matrix<'_> {
    Matrix::new(Elements::F32(values), values.len() / cols, cols)
}

fn product(a: &[f32], b: &[f32], depth: usize) -> Vec<f64> {
    let dot =
        |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum();
    a.chunks(depth).flat_map(|a| b.chunks(depth).map(move |b| dot(a, b))).collect()
}

fn values_of(elements: Elements) -> Vec<f32> {
    let mut values = vec![0.0; elements.len()];
    elements.widen(Isa::Portable, &mut values);
    values
}

#[test]
fn stored_codes_beat_fp8_even_where_weak_columns_meet_outliers() {
    let (rows, outputs, inputs) = (40, 70, 320);
    for (strength, outlier) in [(1.0, 1.0), (0.03, 30.0), (0.0, 1e4)] {
        let (mut x, mut weight) = (normal(1, rows * inputs), normal(2, outputs * inputs));
        weight.iter_mut().skip(5).step_by(160).for_each(|value| *value *= strength);
        x.iter_mut().skip(5).step_by(160).for_each(|value| *value *= outlier);
        let expected = product(&x, &weight, inputs);
        let in_fp8 = quantized(Isa::Portable, Elements::F32(&weight), Format::E4M3)
            .dequantize(Isa::Portable);
        let error_of = |weight: &[f32]| {
            let found: Vec<_> = product(&x, weight, inputs).into_iter().map(|x| x as f32).collect();
            relative_error(&found, &expected)
        };
        for isa in Isa::available() {
            let codes = Int8Matrix::new(isa, Elements::F32(&weight), [outputs, inputs]).unwrap();
            assert!(error_of(&values_of(codes.matrix().elements)) < 0.65 * error_of(&in_fp8));
            let found = gemm::multiply(Gemm::int8(isa), plain(&x, inputs), codes.matrix(), None);
            assert!(
                (0.01..error_of(&in_fp8)).contains(&relative_error(&found, &expected)),
                "{isa:?}"
            );
        }
    }
    assert!(Int8Matrix::new(Isa::Portable, Elements::F32(&[1.0; 200]), [2, 100]).is_none());
}

#[test]
fn every_product_reads_the_same_values_from_stored_codes() {
    for (outputs, inputs) in [(1, 64), (17, 192), (110, 576), (20, 4160)] {
        let weight = normal(2, outputs * inputs);
        let codes =
            Int8Matrix::new(Isa::Portable, Elements::F32(&weight), [outputs, inputs]).unwrap();
        let (stored, values) = (codes.matrix(), values_of(codes.matrix().elements));
        assert_eq!(
            values_of(stored.elements.exact(13, values.len() - 20)),
            values[13..values.len() - 7]
        );
        let turned: Vec<_> =
            (0..values.len()).map(|at| values[at % outputs * inputs + at / outputs]).collect();
        for (isa, rows) in
            Isa::available().into_iter().flat_map(|isa| [(isa, 1), (isa, 6), (isa, 35)])
        {
            let (x, dy) = (normal(3, rows * inputs), normal(4, rows * outputs));
            let expected = [product(&x, &values, inputs), product(&dy, &turned, outputs)];
            for (gemm, limit) in [(Gemm::exact(isa), 1e-4), (Gemm::int8(isa), 0.035)] {
                let y = gemm::multiply(gemm, plain(&x, inputs), stored, None);
                let dx = gemm::multiply(gemm, plain(&dy, outputs), stored.t(), None);
                let errors = [relative_error(&y, &expected[0]), relative_error(&dx, &expected[1])];
                assert!(
                    errors.iter().all(|&error| error < limit),
                    "{errors:?} on {gemm:?}, {rows} rows"
                );
            }
        }
    }
}

#[test]
fn a_few_rows_are_exact_and_each_has_the_bits_that_it_has_alone() {
    for (outputs, depth) in [(1, 1), (5, 7), (25, 8), (47, 67), (700, 130)] {
        let (x, bias) = (normal(1, FEW_ROWS * depth), normal(3, outputs));
        let brains: Vec<_> = normal(2, outputs * depth).into_iter().map(bf16::from_f32).collect();
        let (floats, scales) = (values_of(Elements::BF16(&brains)), vec![1.0; outputs]);
        let mut expected = product(&x, &floats, depth);
        expected
            .iter_mut()
            .zip(bias.iter().cycle())
            .for_each(|(sum, &bias)| *sum += f64::from(bias));
        for isa in Isa::available() {
            let run = |x: &[f32], elements| {
                let weight =
                    Matrix { row_scales: &scales, ..Matrix::new(elements, outputs, depth) };
                gemm::multiply(Gemm::exact(isa), plain(x, depth), weight, Some(&bias))
            };
            let alone: Vec<_> =
                x.chunks(depth).flat_map(|row| run(row, Elements::F32(&floats))).collect();
            assert!(relative_error(&alone, &expected) < 1e-6);
            for rows in [2, 3, 4, 5, 16, FEW_ROWS] {
                let together =
                    on_threads(rows % 4 + 1, || run(&x[..rows * depth], Elements::BF16(&brains)));
                assert!(together == alone[..rows * outputs], "{rows} rows on {isa:?}");
            }
        }
    }
}

#[test]
fn a_product_of_a_few_columns_is_exact() {
    for (rows, cols, depth) in [(33, 1, 5), (97, 8, 70), (145, 16, 64)] {
        let (a, b) = (normal(1, rows * depth), normal(2, cols * depth));
        let turned: Vec<_> = (0..b.len()).map(|at| b[at % cols * depth + at / cols]).collect();
        for isa in Isa::available() {
            for other in [plain(&b, depth), plain(&turned, cols).t()] {
                let found = gemm::multiply(Gemm::exact(isa), plain(&a, depth), other, None);
                assert!(relative_error(&found, &product(&a, &b, depth)) < 1e-6);
            }
        }
    }
}
