use std::ops::Range;

use crate::kernels::cast::Elements;
use crate::kernels::simd::Isa;

/// A GEMM operand: `rows` rows of `depth` elements. A product sums over the depth of both
/// operands, and has a row for each row of the first and a column for each row of the second.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub elements: Elements<'a>,
    pub rows: usize,
    pub depth: usize,
    /// The distance between the rows, or the columns if those are what is stored.
    pub stride: usize,
    /// Whether the columns are stored one after another, instead of the rows.
    pub transposed: bool,
    /// Empty, or a factor on each row, which a product applies to its finished sums.
    pub row_scales: &'a [f32],
    /// The same for each depth. Such a matrix must be transposed before it is multiplied.
    pub depth_scales: &'a [f32],
}

impl<'a> Matrix<'a> {
    /// A row-major matrix.
    pub fn new(elements: Elements<'a>, rows: usize, cols: usize) -> Self {
        Self::strided(elements, rows, cols, cols)
    }

    pub fn strided(elements: Elements<'a>, rows: usize, cols: usize, stride: usize) -> Self {
        Self {
            elements,
            rows,
            depth: cols,
            stride,
            transposed: false,
            row_scales: &[],
            depth_scales: &[],
        }
    }

    pub fn t(self) -> Self {
        Self {
            rows: self.depth,
            depth: self.rows,
            transposed: !self.transposed,
            row_scales: self.depth_scales,
            depth_scales: self.row_scales,
            ..self
        }
    }

    /// The rows in `range`, which may reach past the last.
    pub fn rows(self, range: Range<usize>) -> Self {
        let start = if self.transposed { range.start } else { range.start * self.stride };
        let elements = self.elements.part(start.min(self.elements.len()), usize::MAX);
        let range = range.start..range.end.min(self.rows);
        let row_scales = self.row_scales.get(range.clone()).unwrap_or_default();
        Self { elements, rows: range.len(), row_scales, ..self }
    }

    /// Whether both are the same view of the same memory.
    pub fn is(self, other: Self) -> bool {
        let view = |matrix: Self| {
            let Self { elements, rows, depth, stride, transposed, row_scales, .. } = matrix;
            (elements.address(), [rows, depth, stride, row_scales.len()], transposed)
        };
        view(self) == view(other)
    }

    pub fn scale_of_row(self, row: usize) -> f32 {
        self.row_scales.get(row).copied().unwrap_or(1.0)
    }

    /// The `chosen` rows without their scales, packed tight and stored the same way round.
    pub fn gather(self, isa: Isa, chosen: &[usize]) -> Vec<f32> {
        fn of<T: Copy>(values: &[T], matrix: Matrix, chosen: &[usize]) -> Vec<T> {
            let mut gathered = Vec::with_capacity(chosen.len() * matrix.depth);
            if matrix.transposed {
                for stored in values.chunks(matrix.stride).take(matrix.depth) {
                    gathered.extend(chosen.iter().map(|&row| stored[row]));
                }
            } else {
                chosen.iter().for_each(|row| {
                    gathered.extend(&values[row * matrix.stride..][..matrix.depth])
                });
            }
            gathered
        }
        let widened = |elements: Elements| {
            let mut values = vec![0.0; elements.len()];
            elements.widen(isa, &mut values);
            values
        };
        match self.elements {
            Elements::F32(values) => of(values, self, chosen),
            Elements::F16(values) => widened(Elements::F16(&of(values, self, chosen))),
            Elements::BF16(values) => widened(Elements::BF16(&of(values, self, chosen))),
            Elements::Fp8(codes, format, decode) => {
                widened(Elements::Fp8(&of(codes, self, chosen), format, decode))
            }
        }
    }

    /// The depths in `range`, which may reach past the last.
    pub fn depths(self, range: Range<usize>) -> Self {
        self.t().rows(range).t()
    }
}
