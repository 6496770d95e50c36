use std::ops::Range;

use crate::kernels::cast::Elements;
use crate::kernels::scratch::Buffer;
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
    /// Empty, or a factor on each depth that only rounding to int8 applies. The other operand has the reciprocals.
    pub balance: &'a [f32],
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
            balance: &[],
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
            let Self { elements, rows, depth, stride, transposed, row_scales, balance, .. } =
                matrix;
            (elements.address(), [rows, depth, stride, row_scales.len(), balance.len()], transposed)
        };
        view(self) == view(other)
    }

    pub fn is_quantized(self) -> bool {
        matches!(self.elements, Elements::Quantized(_))
    }

    pub fn scale_of_row(self, row: usize) -> f32 {
        self.row_scales.get(row).copied().unwrap_or(1.0)
    }

    /// The `chosen` rows without their scales, one after another.
    pub fn gather(self, isa: Isa, chosen: &[usize]) -> Vec<f32> {
        fn of<T: Copy>(values: &[T], matrix: Matrix, chosen: &[usize]) -> Vec<T> {
            let mut gathered = Vec::with_capacity(chosen.len() * matrix.depth);
            for &row in chosen {
                if matrix.transposed {
                    gathered.extend((0..matrix.depth).map(|k| values[k * matrix.stride + row]));
                } else {
                    gathered.extend(&values[row * matrix.stride..][..matrix.depth]);
                }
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
            Elements::Quantized(_) if self.transposed => {
                self.decoded(isa, &mut Buffer::default()).gather(isa, chosen)
            }
            Elements::Quantized(_) => chosen
                .iter()
                .flat_map(|row| widened(self.elements.exact(row * self.stride, self.depth)))
                .collect(),
        }
    }

    /// The same matrix in a format that is read value by value. Blocks are decoded into `space`.
    pub fn decoded<'b>(self, isa: Isa, space: &'b mut Buffer) -> Matrix<'b>
    where
        'a: 'b,
    {
        let Elements::Quantized(codes) = self.elements else { return self };
        let (values, stride) = codes.decode_rows(isa, self.stored_dims(), space);
        Matrix { elements: Elements::F32(values), stride, ..self }
    }

    /// Hints that one of `parts` equal parts of what is stored will be read soon.
    #[inline]
    pub fn prefetch(self, part: usize, parts: usize) {
        let [count, len] = self.stored_dims();
        let lines = count * part / parts..count * (part + 1) / parts;
        if let Elements::Quantized(values) = self.elements {
            return values.prefetch_rows(lines, len);
        }
        for index in lines {
            self.elements.exact(index * self.stride, len).prefetch();
        }
    }

    fn stored_dims(self) -> [usize; 2] {
        if self.transposed { [self.depth, self.rows] } else { [self.rows, self.depth] }
    }

    /// The depths in `range`, which may reach past the last.
    pub fn depths(self, range: Range<usize>) -> Self {
        let balance = self.balance.get(range.start..range.end.min(self.depth)).unwrap_or_default();
        Self { balance, ..self.t().rows(range).t() }
    }
}
