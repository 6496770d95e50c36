use std::ops::Range;

use crate::kernels::cast::Elements;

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

    /// The depths in `range`, which may reach past the last.
    pub fn depths(self, range: Range<usize>) -> Self {
        self.t().rows(range).t()
    }
}
