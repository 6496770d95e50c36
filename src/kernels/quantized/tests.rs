//! The formats against candle's, and every product against the decoded values.

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Device, Tensor};

use super::{Fit, QuantizedMatrix};
use crate::fp8::NoiseKey;
use crate::fp8::WeightFormat::{self, *};
use crate::kernels::cast::Elements;
use crate::kernels::gemm::{self, FEW_ROWS, Gemm};
use crate::kernels::simd::Isa;
use crate::kernels::tests::few_rows::{plain, product};
use crate::kernels::tests::{normal, on_threads, relative_error, widened};

const FORMATS: [(WeightFormat, GgmlDType); 10] = [
    (Q8_0, GgmlDType::Q8_0),
    (Q6K, GgmlDType::Q6K),
    (Q5_1, GgmlDType::Q5_1),
    (Q5K, GgmlDType::Q5K),
    (Q5_0, GgmlDType::Q5_0),
    (Q4_1, GgmlDType::Q4_1),
    (Q4K, GgmlDType::Q4K),
    (Q4_0, GgmlDType::Q4_0),
    (Q3K, GgmlDType::Q3K),
    (Q2K, GgmlDType::Q2K),
];

/// With groups of many sizes, and some of zeros.
fn weights(dims: [usize; 2]) -> Vec<f32> {
    let sized = |(at, x): (usize, f32)| x * (at / 32 % 11) as f32 * 0.01;
    normal(2, dims[0] * dims[1]).into_iter().enumerate().map(sized).collect()
}

fn by_candle(values: &[f32], dims: [usize; 2], dtype: GgmlDType) -> (Vec<u8>, Vec<f32>) {
    let rounded =
        QTensor::quantize(&Tensor::from_slice(values, &dims, &Device::Cpu).unwrap(), dtype)
            .unwrap();
    let values = rounded.dequantize(&Device::Cpu).unwrap().flatten_all().unwrap();
    (rounded.data().unwrap().into_owned(), values.to_vec1().unwrap())
}

fn read(isa: Isa, format: WeightFormat, dims: [usize; 2], bytes: &[u8]) -> QuantizedMatrix {
    let mut matrix = QuantizedMatrix::zeros(format, dims);
    let (first, rest) = bytes.split_at(matrix.row_bytes());
    matrix.read_rows(isa, 1, rest);
    matrix.read_rows(isa, 0, first);
    matrix
}

fn values(matrix: &QuantizedMatrix) -> Vec<f32> {
    matrix.values(Isa::Portable, matrix.dims[0], Some)
}

fn widths(format: WeightFormat) -> Vec<usize> {
    [32, 96, 256, 576, 768].into_iter().filter(|width| width % format.block_len() == 0).collect()
}

#[test]
fn every_format_reads_as_in_candle_and_is_written_back_unchanged() {
    for (format, dtype) in FORMATS {
        for (cols, isa) in widths(format).into_iter().zip(Isa::available().into_iter().cycle()) {
            let (bytes, expected) = by_candle(&weights([5, cols]), [5, cols], dtype);
            let matrix = read(isa, format, [5, cols], &bytes);
            assert!(matrix.values(isa, 5, Some) == expected, "{format} of {cols}");
            let mut part = vec![0.0; expected.len() - 20];
            matrix.matrix().elements.exact(13, part.len()).widen(isa, &mut part);
            assert!(part == expected[13..expected.len() - 7]);
            assert!(!format.can_be_made() || matrix.to_bytes(isa) == bytes, "{format} of {cols}");
        }
    }
}

#[test]
fn rounding_gives_candles_values_or_for_k_quants_no_more_error() {
    for (format, dtype) in FORMATS.into_iter().filter(|(format, _)| format.can_be_made()) {
        for cols in widths(format) {
            let (dims, x) = ([40, cols], weights([40, cols]));
            let (_, theirs) = by_candle(&x, dims, dtype);
            let encode =
                |isa| QuantizedMatrix::encode(isa, Elements::F32(&x), dims, format, Fit::Searched);
            let ours = values(&encode(Isa::Portable));
            let [error, bar] = [&ours, &theirs].map(|found| relative_error(found, &widened(&x)));
            assert!(
                if format.block_len() == 32 { ours == theirs } else { error < bar * 1.01 },
                "{format}: {error} {bar}"
            );
            assert!(Isa::available().into_iter().all(|isa| values(&encode(isa)) == ours));
        }
    }
}

#[test]
fn a_repeatable_rounding_changes_nothing_the_second_time() {
    for (format, size) in [Q8_0, Q6K, Q5_0, Q4_0]
        .into_iter()
        .flat_map(|format| [(format, 1.0), (format, 0.1), (format, 300.0)])
    {
        let (dims, isa) = ([200, 512], Isa::selected().unwrap());
        let round = |x: &[f32], fit| {
            values(&QuantizedMatrix::encode(isa, Elements::F32(x), dims, format, fit))
        };
        let x: Vec<_> = weights(dims).into_iter().map(|x| x * size).collect();
        let once = round(&x, Fit::Repeatable);
        assert!(round(&once, Fit::Repeatable) == once, "{format} at {size}");
        let [error, least] =
            [once, round(&x, Fit::Searched)].map(|found| relative_error(&found, &widened(&x)));
        assert!(error < 1.15 * least, "{format}: {error} {least}");
    }
}

#[test]
fn a_value_that_is_not_finite_or_too_large_stays_visible() {
    for format in
        FORMATS.map(|(format, _)| format).into_iter().filter(|format| format.can_be_made())
    {
        for (value, is_finite) in
            [(1.0, true), (f32::NAN, false), (f32::INFINITY, false), (1e10, false)]
        {
            let mut x = weights([2, 256]);
            x[300] = value;
            let matrix = QuantizedMatrix::encode(
                Isa::Portable,
                Elements::F32(&x),
                [2, 256],
                format,
                Fit::Searched,
            );
            assert_eq!(
                (matrix.is_finite(), values(&matrix)[300].is_finite()),
                (is_finite, is_finite),
                "{format} {value}"
            );
        }
    }
}

#[test]
fn redrawing_keeps_a_change_that_rounding_to_nearest_erases() {
    let (dims, isa) = ([400, 256], Isa::selected().unwrap());
    for format in [Q4_0, Q4K, Q6K] {
        let x = normal(1, 400 * 256);
        let mut matrix =
            QuantizedMatrix::encode(isa, Elements::F32(&x), dims, format, Fit::Searched);
        let (base, size) =
            (values(&matrix), relative_error(&values(&matrix), &widened(&x)) as f32 / 4.0);
        assert!(matrix.nearness(isa, Elements::F32(&x)) < 0.15);
        matrix.redraw(isa, Elements::F32(&base), NoiseKey::new(0));
        assert!(values(&matrix) == base);

        let change: Vec<_> = normal(3, x.len()).into_iter().map(|x| x * size).collect();
        let moved: Vec<_> = base.iter().zip(&change).map(|(x, change)| x + change).collect();
        assert!(matrix.nearness(isa, Elements::F32(&moved)) > 0.6);
        matrix.redraw(isa, Elements::F32(&moved), NoiseKey::new(0));
        let found: Vec<_> = values(&matrix).iter().zip(&base).map(|(new, old)| new - old).collect();
        let kept = product(&found, &change, x.len())[0] / product(&change, &change, x.len())[0];
        assert!((0.88..1.05).contains(&kept), "{format}: {kept}");
    }
}

#[test]
fn every_product_reads_the_decoded_values() {
    for (format, dtype) in FORMATS {
        let shapes = [(5, 32), (17, 96), (110, 576), (35, 768), (9, 4352)];
        for (outputs, inputs) in
            shapes.into_iter().filter(|(_, inputs)| inputs % format.block_len() == 0)
        {
            let (bytes, values) = by_candle(&normal(2, outputs * inputs), [outputs, inputs], dtype);
            let matrix = read(Isa::Portable, format, [outputs, inputs], &bytes);
            let turned: Vec<_> =
                (0..values.len()).map(|at| values[at % outputs * inputs + at / outputs]).collect();
            for (isa, rows) in
                Isa::available().into_iter().flat_map(|isa| [(isa, 1), (isa, 6), (isa, 35)])
            {
                let (x, dy) = (normal(3, rows * inputs), normal(4, rows * outputs));
                let expected = [product(&x, &values, inputs), product(&dy, &turned, outputs)];
                for (gemm, limit) in [(Gemm::exact(isa), 2e-4), (Gemm::int8(isa), 0.04)] {
                    let y = gemm::multiply(gemm, plain(&x, inputs), matrix.matrix(), None);
                    let dx = gemm::multiply(gemm, plain(&dy, outputs), matrix.matrix().t(), None);
                    let errors =
                        [relative_error(&y, &expected[0]), relative_error(&dx, &expected[1])];
                    assert!(
                        errors.iter().all(|&error| error < limit),
                        "{errors:?} in {format} on {gemm:?}, {rows} rows"
                    );
                }
            }
        }
    }
}

#[test]
fn a_row_has_the_bits_that_it_has_alone_and_keeps_its_nan_to_itself() {
    for (format, dtype) in FORMATS {
        let depth = widths(format)[widths(format).len() - 2];
        let matrix = read(
            Isa::Portable,
            format,
            [70, depth],
            &by_candle(&weights([70, depth]), [70, depth], dtype).0,
        );
        let mut x = normal(1, FEW_ROWS * depth);
        for isa in Isa::available() {
            let run = |x: &[f32]| {
                gemm::multiply(Gemm::exact(isa), plain(x, depth), matrix.matrix(), None)
            };
            let alone: Vec<_> = x.chunks(depth).flat_map(run).collect();
            for rows in [2, 5, 7, FEW_ROWS] {
                assert!(
                    on_threads(rows % 4 + 1, || run(&x[..rows * depth])) == alone[..rows * 70],
                    "{format}"
                );
            }
            let before = std::mem::replace(&mut x[depth + 40], f32::NAN);
            let found = run(&x[..2 * depth]);
            assert!(found[..70] == alone[..70] && found[70..].iter().all(|x| x.is_nan()));
            x[depth + 40] = before;
        }
    }
}
