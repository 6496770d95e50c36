use std::ops::Range;

use crate::kernels::cast::Elements;

/// A GEMM operand: `lanes` vectors of `depth` elements. A product sums over the depth of both
/// operands, and has a row for each lane of the first and a column for each lane of the second.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub elements: Elements<'a>,
    pub lanes: usize,
    pub depth: usize,
    /// The distance between stored rows.
    pub stride: usize,
    /// Whether a stored row runs across the lanes instead of along one.
    pub transposed: bool,
}

impl<'a> Matrix<'a> {
    /// A row-major matrix whose rows are the lanes.
    pub fn new(elements: Elements<'a>, rows: usize, cols: usize) -> Self {
        Self::strided(elements, rows, cols, cols)
    }

    pub fn strided(elements: Elements<'a>, rows: usize, cols: usize, stride: usize) -> Self {
        Self { elements, lanes: rows, depth: cols, stride, transposed: false }
    }

    pub fn t(self) -> Self {
        Self { lanes: self.depth, depth: self.lanes, transposed: !self.transposed, ..self }
    }

    /// The lanes in `range`, which may reach past the last.
    pub fn lanes(self, range: Range<usize>) -> Self {
        let start = if self.transposed { range.start } else { range.start * self.stride };
        let elements = self.elements.part(start.min(self.elements.len()), usize::MAX);
        Self { elements, lanes: range.end.min(self.lanes) - range.start, ..self }
    }

    /// The depths in `range`, which may reach past the last.
    pub fn depths(self, range: Range<usize>) -> Self {
        self.t().lanes(range).t()
    }
}
