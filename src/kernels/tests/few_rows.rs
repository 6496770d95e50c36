//! The products of a few rows.

use half::bf16;

use super::{normal, on_threads, relative_error};
use crate::kernels::cast::Elements;
use crate::kernels::gemm::{self, FEW_ROWS, Gemm, Matrix};
use crate::kernels::simd::Isa;

pub(in crate::kernels) fn plain(values: &[f32], cols: usize) -> Matrix<'_> {
    Matrix::new(Elements::F32(values), values.len() / cols, cols)
}

pub(in crate::kernels) fn product(a: &[f32], b: &[f32], depth: usize) -> Vec<f64> {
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
fn a_few_rows_are_exact_and_each_has_the_bits_that_it_has_alone() {
    for (outputs, depth) in [(1, 1), (5, 7), (25, 8), (47, 67), (700, 130), (53, 72)] {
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
            for rows in [2, 3, 4, 5, 9, 16, FEW_ROWS] {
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
