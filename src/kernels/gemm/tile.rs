use super::buffer::Buffer;
use super::micro::PANEL;

/// A row-major product in a thread's scratch space, padded to whole panels.
pub(super) struct Tile<'a> {
    pub values: &'a mut [f32],
    pub stride: usize,
}

impl<'a> Tile<'a> {
    /// Its values are unspecified, unless the product has no `depth` and so is zero.
    pub fn new(buffer: &'a mut Buffer, rows: usize, cols: usize, depth: usize) -> Self {
        let stride = cols.next_multiple_of(PANEL);
        let values = buffer.take(rows.next_multiple_of(PANEL) * stride);
        if depth == 0 {
            values.fill(0.0);
        }
        Self { values, stride }
    }

    pub fn row(&self, index: usize) -> &[f32] {
        &self.values[index * self.stride..][..self.stride]
    }

    /// The part from the block that panel `i` of one operand makes with panel `j` of the other.
    #[inline(always)]
    pub fn corner(&mut self, i: usize, j: usize) -> Tile<'_> {
        Tile { values: &mut self.values[(i * self.stride + j) * PANEL..], stride: self.stride }
    }
}
