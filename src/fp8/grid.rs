use std::ops::Range;

/// The most values that share a scale.
pub(crate) const BLOCK: usize = 256;

/// How an array divides into blocks. None crosses a row, because rows (tokens, neurons) differ in
/// size by more than FP8's range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub rows: usize,
    pub cols: usize,
}

impl Grid {
    /// The first dimension gives the rows; a vector or a scalar is one row.
    pub fn of(dims: &[usize]) -> Self {
        match dims {
            [rows, rest @ ..] if !rest.is_empty() => {
                Self { rows: *rows, cols: rest.iter().product() }
            }
            _ => Self { rows: 1, cols: dims.iter().product() },
        }
    }

    pub fn len(self) -> usize {
        self.rows * self.cols
    }

    pub fn blocks_per_row(self) -> usize {
        self.cols.div_ceil(BLOCK)
    }

    pub fn blocks(self) -> usize {
        self.rows * self.blocks_per_row()
    }

    /// The element at which `block` starts. `blocks()` gives the array's length.
    pub fn offset(self, block: usize) -> usize {
        let per_row = self.blocks_per_row().max(1);
        block / per_row * self.cols + block % per_row * BLOCK
    }

    /// The block that starts at column `col` of `row`.
    #[inline(always)]
    pub fn place(self, row: usize, col: usize) -> Place {
        let block = row * self.blocks_per_row() + col / BLOCK;
        Place { block, row, col, start: row * self.cols + col, len: BLOCK.min(self.cols - col) }
    }

    #[inline(always)]
    pub fn places(self, blocks: Range<usize>) -> impl Iterator<Item = Place> {
        let per_row = self.blocks_per_row().max(1);
        let (mut row, mut col) = (blocks.start / per_row, blocks.start % per_row * BLOCK);
        blocks.map(move |_| {
            let place = self.place(row, col);
            (row, col) = if col + BLOCK >= self.cols { (row + 1, 0) } else { (row, col + BLOCK) };
            place
        })
    }
}

/// Where one block lies in its array.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub block: usize,
    pub row: usize,
    pub col: usize,
    pub start: usize,
    pub len: usize,
}
