//! A matrix in FP8, under one scale or one for each row or column.

use std::ops::Range;

use super::cast::{self, Elements, encode_part, largest_of_part, with_loader};
use super::gemm::Matrix;
use super::parallel::{self, TASK_ELEMENTS, rows_per_task};
use super::simd::{Isa, LANES, Simd, Vector, each_vector, vectorised};
use super::{memory, round};
use crate::fp8::{Format, NoiseKey, Scale, Scaling};

/// Row-major values at one byte each.
#[derive(PartialEq)]
pub(crate) struct Fp8Matrix {
    pub dims: [usize; 2],
    pub format: Format,
    pub scaling: Scaling,
    /// The factors that decode the codes. One is NaN if its values held NaN or infinity. That of a row
    /// or column of zeros is zero, so that it never outweighs the others.
    pub scales: Vec<f32>,
    pub codes: Vec<u8>,
}

/// The largest magnitude for each scale; NaN if any of its values is NaN.
pub(crate) fn largest(isa: Isa, values: Elements, dims: [usize; 2], scaling: Scaling) -> Vec<f32> {
    let [rows, cols] = dims;
    match scaling {
        Scaling::Whole => vec![cast::largest(isa, values)],
        Scaling::Rows => {
            let [largest] = memory::generate(rows, rows_per_task(cols), |rows, [out]| {
                vectorised!(isa, |s| for (row, out) in rows.zip(out) {
                    *out = largest_of_part(s, values.exact(row * cols, cols));
                });
            });
            largest
        }
        Scaling::Columns => largest_of_columns(isa, values, dims),
    }
}

fn largest_of_columns(isa: Isa, values: Elements, [rows, cols]: [usize; 2]) -> Vec<f32> {
    // Few strips, because each leaves a whole row to combine.
    let height = rows.div_ceil(4 * parallel::threads()).max(rows_per_task(cols));
    let strips = parallel::map((0..rows).step_by(height), |first| {
        let mut largest = vec![[0u32; LANES]; cols.div_ceil(LANES)];
        vectorised!(isa, |s| for row in first..rows.min(first + height) {
            with_loader!(s, values.exact(row * cols, cols), |load| each_vector!(cols, |at| {
                let bits = &mut largest[at.start / LANES];
                *bits = s.to_words(s.max_word(s.words(*bits), s.magnitude(load(at))));
            }));
        });
        largest.into_flattened()
    });
    let of_column = |col: usize| strips.iter().map(|strip| strip[col]).max().unwrap_or(0);
    (0..cols).map(of_column).map(f32::from_bits).collect()
}

const HASHED_RUN: usize = 32;
pub(crate) const HASHED_VALUES: usize = 8 * HASHED_RUN;

/// Where [`headroom`] reads `len` values, which are at least [`HASHED_VALUES`].
pub(crate) fn hashed_runs(len: usize) -> impl Iterator<Item = Range<usize>> {
    const RUNS: usize = HASHED_VALUES / HASHED_RUN;
    (0..RUNS).map(move |index| len / RUNS * index).map(move |start| start..start + HASHED_RUN)
}

/// A factor from 1 to 2 that a small change of `values` draws anew.
pub(crate) fn headroom(isa: Isa, values: Elements) -> f32 {
    headroom_of(hashed_runs(values.len()).flat_map(|range| {
        let mut run = [0.0; HASHED_RUN];
        values.exact(range.start, HASHED_RUN).widen(isa, &mut run);
        run
    }))
}

/// [`headroom`] from the values of the [`hashed_runs`].
pub(crate) fn headroom_of(hashed: impl Iterator<Item = f32>) -> f32 {
    1.0 + hashed.fold(NoiseKey::new(0), |key, x| key.child(x.to_bits().into())).uniform() as f32
}

impl Fp8Matrix {
    /// Casts `values` under the scales of their own maxima.
    pub fn cast(
        isa: Isa,
        values: Elements,
        dims: [usize; 2],
        format: Format,
        scaling: Scaling,
    ) -> Self {
        Self::cast_under(isa, values, dims, format, scaling, &largest(isa, values, dims, scaling))
    }

    /// Casts `values` under the scales of maxima that are at least their own.
    pub fn cast_under(
        isa: Isa,
        values: Elements,
        dims: [usize; 2],
        format: Format,
        scaling: Scaling,
        largest: &[f32],
    ) -> Self {
        assert_eq!(largest.len(), scaling.count(dims));
        if scaling == Scaling::Whole {
            let Scale { encode, decode } = Scale::fitting(largest[0], format.max);
            let codes = cast::encode(isa, values, format, encode);
            return Self { dims, format, scaling, scales: vec![decode], codes };
        }
        let fitted = largest.iter().map(|&size| Scale::fitting(size, format.max).or_zero(size));
        let (factors, scales): (Vec<_>, _) =
            fitted.map(|scale| (scale.encode, scale.decode)).unzip();
        let cols = dims[1].max(1);
        let [codes] =
            memory::generate(values.len(), rows_per_task(cols) * cols, |range, [codes]| {
                vectorised!(isa, |s| for (row, codes) in
                    (range.start / cols..).zip(codes.chunks_mut(cols))
                {
                    let part = values.exact(row * cols, cols);
                    let (scale, factors) = match scaling {
                        Scaling::Columns => (1.0, &factors[..]),
                        _ => (factors[row], &[][..]),
                    };
                    // Naming the common format lets its constants fold into the loop.
                    if format == Format::E4M3 {
                        encode_part(s, part, Format::E4M3, scale, factors, codes);
                    } else {
                        encode_part(s, part, format, scale, factors, codes);
                    }
                });
            });
        Self { dims, format, scaling, scales, codes }
    }

    /// The codes' own values.
    pub fn unscaled(&self) -> Matrix<'_> {
        Matrix::new(Elements::Fp8(&self.codes, self.format, 1.0), self.dims[0], self.dims[1])
    }

    /// The values, as a GEMM reads them.
    pub fn matrix(&self) -> Matrix<'_> {
        let unscaled = self.unscaled();
        match self.scaling {
            Scaling::Whole => Matrix {
                elements: Elements::Fp8(&self.codes, self.format, self.scales[0]),
                ..unscaled
            },
            Scaling::Rows => Matrix { row_scales: &self.scales, ..unscaled },
            Scaling::Columns => Matrix { depth_scales: &self.scales, ..unscaled },
        }
    }

    pub fn dequantize(&self, isa: Isa) -> Vec<f32> {
        let (mut values, cols) = (vec![0.0; self.codes.len()], self.dims[1].max(1));
        let rows = values.chunks_mut(cols).zip(self.codes.chunks(cols));
        vectorised!(isa, |s| for (row, (values, codes)) in rows.enumerate() {
            each_vector!(cols, |at| {
                let scale = match self.scaling {
                    Scaling::Whole => s.splat(self.scales[0]),
                    Scaling::Rows => s.splat(self.scales[row]),
                    Scaling::Columns => s.load(&self.scales, at),
                };
                s.store(values, at, round::decode(s, self.format, at.read(codes)) * scale);
            });
        });
        values
    }

    /// How many non-zero values of `source` became zero, and how many took the largest code.
    pub fn count_losses(&self, isa: Isa, source: Elements) -> (usize, usize) {
        let counts =
            parallel::map(self.codes.chunks(TASK_ELEMENTS).enumerate(), |(index, codes)| {
                let mut values = vec![0.0; codes.len()];
                source.part(index * TASK_ELEMENTS, TASK_ELEMENTS).widen(isa, &mut values);
                let magnitudes = codes.iter().map(|code| code & 0x7F);
                let pairs = magnitudes.clone().zip(values);
                let flushed = pairs.filter(|&(code, value)| code == 0 && value != 0.0).count();
                (flushed, magnitudes.filter(|&code| code == self.format.max_code).count())
            });
        counts.into_iter().fold((0, 0), |sum, part| (sum.0 + part.0, sum.1 + part.1))
    }
}
