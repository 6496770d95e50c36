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
}

impl<'a> Matrix<'a> {
    /// A row-major matrix.
    pub fn new(elements: Elements<'a>, rows: usize, cols: usize) -> Self {
        Self::strided(elements, rows, cols, cols)
    }

    pub fn strided(elements: Elements<'a>, rows: usize, cols: usize, stride: usize) -> Self {
        Self { elements, rows, depth: cols, stride, transposed: false }
    }

    pub fn t(self) -> Self {
        Self { rows: self.depth, depth: self.rows, transposed: !self.transposed, ..self }
    }

    /// The rows in `range`, which may reach past the last.
    pub fn rows(self, range: Range<usize>) -> Self {
        let start = if self.transposed { range.start } else { range.start * self.stride };
        let elements = self.elements.part(start.min(self.elements.len()), usize::MAX);
        Self { elements, rows: range.end.min(self.rows) - range.start, ..self }
    }

    /// The depths in `range`, which may reach past the last.
    pub fn depths(self, range: Range<usize>) -> Self {
        self.t().rows(range).t()
    }
}
