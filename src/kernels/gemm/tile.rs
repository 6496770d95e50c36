use super::matrix::Matrix;
use super::micro::PANEL;
use crate::kernels::scratch::Buffer;
use crate::kernels::simd::{Isa, Simd, Vector, each_vector, vectorised};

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

    /// Turns the product of the elements of `a` and `b` into that of their scaled rows.
    pub fn apply_scales(&mut self, isa: Isa, a: Matrix, b: Matrix) {
        assert!(a.depth_scales.is_empty() && b.depth_scales.is_empty());
        if a.row_scales.is_empty() && b.row_scales.is_empty() {
            return;
        }
        vectorised!(isa, |s| for row in 0..a.rows {
            let (values, a_scale) =
                (&mut self.values[row * self.stride..], s.splat(a.scale_of_row(row)));
            each_vector!(b.rows, |at| {
                let b_scale =
                    if b.row_scales.is_empty() { s.splat(1.0) } else { s.load(b.row_scales, at) };
                s.store(values, at, s.load(values, at) * b_scale * a_scale);
            });
        });
    }

    /// The part from the block that panel `i` of one operand makes with panel `j` of the other.
    #[inline(always)]
    pub fn corner(&mut self, i: usize, j: usize) -> Tile<'_> {
        Tile { values: &mut self.values[(i * self.stride + j) * PANEL..], stride: self.stride }
    }
}
