use super::{normal, on_threads, quantized, read, relative_error, wide, widened};
use crate::fp8::Format;
use crate::kernels::cast::Elements;
use crate::kernels::fp8_matrix::Fp8Matrix;
use crate::kernels::gemm::{self, Gemm, Matrix};
use crate::kernels::simd::Isa;

pub(super) fn gemms() -> impl Iterator<Item = Gemm> {
    Isa::available()
        .into_iter()
        .map(Gemm::exact)
        .chain(Isa::available().into_iter().skip(1).map(Gemm::for_fp8))
}

/// An operand stored either way round.
struct Operand {
    codes: Fp8Matrix,
    values: Vec<f32>,
    rows: usize,
    depth: usize,
    transposed: bool,
}

impl Operand {
    fn new(
        values: &[f32],
        format: Format,
        (rows, depth): (usize, usize),
        transposed: bool,
    ) -> Self {
        let codes = quantized(Isa::Portable, Elements::F32(values), format);
        Self { values: codes.dequantize(Isa::Portable), codes, rows, depth, transposed }
    }

    fn view<'a>(&self, elements: Elements<'a>) -> Matrix<'a> {
        if self.transposed {
            Matrix::new(elements, self.depth, self.rows).t()
        } else {
            Matrix::new(elements, self.rows, self.depth)
        }
    }

    fn matrix(&self) -> Matrix<'_> {
        self.view(self.codes.matrix().elements)
    }

    fn row(&self, row: usize) -> impl Iterator<Item = f64> {
        (0..self.depth).map(move |k| {
            self.values[if self.transposed { k * self.rows + row } else { row * self.depth + k }]
                .into()
        })
    }
}

fn naive(a: &Operand, b: &Operand) -> Vec<f64> {
    (0..a.rows * b.rows)
        .map(|cell| a.row(cell / b.rows).zip(b.row(cell % b.rows)).map(|(a, b)| a * b).sum())
        .collect()
}

fn operands(
    seed: u64,
    (m, n, k): (usize, usize, usize),
    draw: fn(u64, usize) -> Vec<f32>,
) -> (Operand, Operand) {
    (
        Operand::new(&draw(seed, m * k), Format::E5M2, (m, k), seed % 2 == 1),
        Operand::new(&draw(!seed, n * k), Format::E4M3, (n, k), seed % 4 > 1),
    )
}

#[test]
fn products_match_a_naive_loop_on_both_sides_of_every_tile_edge() {
    let mut shapes =
        vec![(0, 3, 3), (3, 0, 3), (3, 3, 0), (1, 1, 1), (1025, 3, 5), (2, 3, 4097), (70, 300, 20)];
    for edge in [7, 8, 9, 15, 16, 17, 63, 64, 65, 127, 128, 129, 255, 256, 257, 513] {
        shapes.extend([(edge, 5, 19), (5, edge, 19), (17, 18, edge)]);
    }
    for shape @ (m, n, _) in shapes {
        for seed in 0..4 {
            let (a, b) = operands(seed, shape, normal);
            let (expected, bias) = (naive(&a, &b), normal(9, n));
            let shifted: Vec<_> = expected
                .iter()
                .zip(bias.iter().cycle())
                .map(|(x, &bias)| x + f64::from(bias))
                .collect();
            for gemm in gemms() {
                let context = format!("{shape:?}, layout {seed}, {gemm:?}");
                assert!(
                    relative_error(
                        &gemm::multiply(gemm, a.matrix(), b.matrix(), Some(&bias)),
                        &shifted
                    ) < 1e-4,
                    "{context}"
                );
                let mut tall = vec![f32::NAN; m * n];
                gemm::multiply_tall(gemm, a.matrix(), b.matrix(), true, &mut tall);
                gemm::multiply_tall(gemm, a.matrix(), b.matrix(), false, &mut tall);
                assert!(
                    relative_error(&tall, &expected.iter().map(|x| 2.0 * x).collect::<Vec<_>>())
                        < 1e-4,
                    "{context}"
                );
                let packed = gemm::multiply_to_fp8(gemm, &[a.matrix()], b.matrix()).remove(0);
                assert!(relative_error(&read(&packed), &expected) < 0.045, "{context}");
                let squares: f64 = read(&packed).iter().map(|&x| f64::from(x).powi(2)).sum();
                assert!(
                    (packed.squared_norm.unwrap() - squares).abs() <= 1e-5 * squares,
                    "{context}"
                );
            }
            for isa in Isa::available() {
                let found = gemm::multiply(
                    Gemm::exact(isa),
                    a.view(Elements::F32(&a.values)),
                    b.view(Elements::F32(&b.values)),
                    None,
                );
                assert!(relative_error(&found, &expected) < 2e-6, "{shape:?} in f32");
            }
        }
    }
}

#[test]
fn the_integer_kernel_keeps_its_error_bound() {
    let constant: fn(u64, usize) -> Vec<f32> = |_, len| vec![-1.0; len];
    let outlier: fn(u64, usize) -> Vec<f32> = |seed, len| {
        normal(seed, len)
            .iter()
            .enumerate()
            .map(|(i, x)| if i % 97 == 0 { x * 1e3 } else { *x })
            .collect()
    };
    for draw in [normal, wide, constant, outlier] {
        let (a, b) = operands(0, (20, 20, 700), draw);
        let norm = |operand: &Operand, row| operand.row(row).map(|x| x * x).sum::<f64>().sqrt();
        for gemm in gemms() {
            let found = gemm::multiply(gemm, a.matrix(), b.matrix(), None);
            for (cell, (found, expected)) in found.into_iter().zip(naive(&a, &b)).enumerate() {
                assert!(
                    (f64::from(found) - expected).abs()
                        <= 1e-3 * norm(&a, cell / 20) * norm(&b, cell % 20)
                );
            }
        }
    }
}

#[test]
fn the_thread_count_does_not_change_a_product() {
    let (a, b) = operands(1, (300, 530, 290), normal);
    for gemm in gemms() {
        let run = || {
            (
                gemm::multiply(gemm, a.matrix(), b.matrix(), None),
                read(&gemm::multiply_to_fp8(gemm, &[a.matrix()], b.matrix()).remove(0)),
            )
        };
        assert!(on_threads(1, run) == on_threads(5, run) && on_threads(1, run) == run());
    }
}

#[test]
fn every_vector_width_gives_the_bits_of_the_scalar_sum() {
    let (a, b) = operands(2, (70, 115, 600), wide);
    let (x, y) = (a.view(Elements::F32(&a.values)), b.view(Elements::F32(&b.values)));
    // Fused multiply-adds along each slab of 128, and then the slabs in order.
    let scalar_sum = |cell: usize| {
        let pairs: Vec<_> = a.row(cell / b.rows).zip(b.row(cell % b.rows)).collect();
        let slab = |pairs: &[(f64, f64)]| {
            pairs.iter().fold(0f32, |sum, &(a, b)| (a as f32).mul_add(b as f32, sum))
        };
        pairs.chunks(128).map(slab).sum::<f32>()
    };
    let expected: Vec<_> = (0..a.rows * b.rows).map(scalar_sum).collect();
    let paths = Isa::available();
    // The portable path, which comes first, sums in the order of its library.
    let portable = gemm::multiply(Gemm::exact(paths[0]), x, y, None);
    assert!(relative_error(&portable, &widened(&expected)) < 1e-6);
    let integers = |isa| gemm::multiply(Gemm::for_fp8(isa), a.matrix(), b.matrix(), None);
    for &isa in &paths[1..] {
        assert!(gemm::multiply(Gemm::exact(isa), x, y, None) == expected, "{isa:?}");
        assert!(integers(isa) == integers(paths[1]), "{isa:?}");
    }
}

#[test]
fn an_outlier_whose_partner_is_zero_erases_no_row_or_column() {
    type Chosen = fn(usize) -> bool;
    let (all, one, half): (Chosen, Chosen, Chosen) = (|_| true, |row| row == 3, |row| row % 2 == 1);
    let shape @ (m, n, k) = (40, 35, 600);
    for (seed, size) in (0..).zip([1e2, 1e3, 3e3, 1e4, 3e4, 1e5, 1e6, 1e8]) {
        for (has_outliers, has_zeros) in [(all, all), (one, all), (all, one), (half, half)] {
            // In every slab for some seeds, and in most of a row's values for others.
            let spacing = [600, 97, 2][seed as usize % 3];
            let (a, b) = operands(seed, shape, normal);
            let edited = |operand: &Operand, chosen: Chosen, value: f32| {
                let mut values = operand.values.clone();
                for (row, depth) in (0..operand.rows)
                    .filter(|&row| chosen(row))
                    .flat_map(|row| (0..k).step_by(spacing).map(move |depth| (row, depth)))
                {
                    values[if operand.transposed {
                        depth * operand.rows + row
                    } else {
                        row * k + depth
                    }] = value;
                }
                Operand::new(&values, operand.codes.format, (operand.rows, k), operand.transposed)
            };
            let (a, b) = (edited(&a, has_outliers, size), edited(&b, has_zeros, 0.0));
            let expected = naive(&a, &b);
            for gemm in gemms() {
                let found = gemm::multiply(gemm, a.matrix(), b.matrix(), None);
                let mut turned = vec![f32::NAN; m * n];
                gemm::multiply_tall(gemm, b.matrix(), a.matrix(), true, &mut turned);
                let rows = (0..m).map(|row| (row * n..(row + 1) * n).step_by(1));
                for line in rows.chain((0..n).map(|col| (col..m * n).step_by(n))) {
                    let exact: Vec<_> = line.clone().map(|cell| expected[cell]).collect();
                    let plain: Vec<_> = line.clone().map(|cell| found[cell]).collect();
                    let tall: Vec<_> = line.map(|cell| turned[cell % n * m + cell / n]).collect();
                    // FP8's own rounding of such operands costs 0.06.
                    let errors = [plain, tall].map(|found| relative_error(&found, &exact));
                    assert!(
                        errors.iter().all(|&error| error < 0.03),
                        "{errors:?} beside {size} on {gemm:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_precise_product_keeps_four_digits_of_floats_and_its_rows_apart() {
    for (m, n, k) in [(33, 17, 1), (40, 5, 255), (35, 50, 513)] {
        let (mut a, mut b) = (normal(1, m * k), normal(2, n * k));
        if k > 1 {
            // An outlier that is multiplied by zero.
            a[0] = 1e7;
            b.iter_mut().step_by(k).for_each(|x| *x = 0.0);
        }
        let dot = |cell: usize| {
            let pairs = a[cell / n * k..][..k].iter().zip(&b[cell % n * k..]);
            pairs.map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
        };
        let expected: Vec<f64> = (0..m * n).map(dot).collect();
        for gemm in Isa::available().into_iter().map(Gemm::precise) {
            let of = |a: &[f32]| {
                let [a, b] =
                    [a, &b].map(|values| Matrix::new(Elements::F32(values), values.len() / k, k));
                gemm::multiply(gemm, a, b, None)
            };
            let found = of(&a);
            assert!(relative_error(&found, &expected) < 3e-4, "{gemm:?}, depth {k}");
            assert!(gemm.is_exact() || of(&a[3 * k..5 * k]) == found[3 * n..5 * n], "{gemm:?}");
            assert!(of(&vec![f32::NAN; k]).iter().all(|x| x.is_nan()), "{gemm:?}");
        }
    }
}
