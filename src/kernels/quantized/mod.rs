//! A weight in one of llama.cpp's block formats. It keeps the very codes and scales of the file, in one
//! [layout](span) that the same few kernels read whatever the format.

mod decode;
mod dot;
mod encode;
mod gguf;
mod redraw;
mod search;
mod span;
#[cfg(test)]
mod tests;

pub(crate) use decode::QuantizedValues;
pub(crate) use dot::Inputs;
pub(crate) use encode::Fit;
pub(crate) use gguf::block_bytes;
pub(crate) use span::Layout;
use span::SPAN;

use super::cast::Elements;
use super::gemm::Matrix;
use super::memory;
use super::parallel::{self, rows_per_task};
use crate::fp8::WeightFormat;

/// It has at least one row, and a row is whole blocks.
#[derive(Clone)]
pub(crate) struct QuantizedMatrix {
    pub format: WeightFormat,
    pub dims: [usize; 2],
    layout: Layout,
    /// The words of a row.
    stride: usize,
    words: Vec<u32>,
}

impl QuantizedMatrix {
    pub fn zeros(format: WeightFormat, dims @ [rows, cols]: [usize; 2]) -> Self {
        assert!(rows * cols > 0 && cols.is_multiple_of(format.block_len()));
        let layout = Layout::of(format);
        let stride = layout.row_words(cols);
        Self { format, dims, layout, stride, words: memory::zeroed(rows * stride) }
    }

    pub fn words(&self) -> &[u32] {
        &self.words
    }

    pub fn matrix(&self) -> Matrix<'_> {
        let [rows, cols] = self.dims;
        Matrix::new(Elements::Quantized(QuantizedValues::all_of(self)), rows, cols)
    }

    fn row(&self, index: usize) -> &[u32] {
        &self.words[index * self.stride..][..self.stride]
    }

    /// A matrix of `count` rows, each of which `source` finds in one of this format and width.
    pub fn gathered<'a>(&self, count: usize, source: impl Fn(usize) -> (&'a Self, usize)) -> Self {
        let mut gathered = Self::zeros(self.format, [count, self.dims[1]]);
        for (index, out) in gathered.words.chunks_mut(self.stride).enumerate() {
            let (matrix, row) = source(index);
            out.copy_from_slice(matrix.row(row));
        }
        gathered
    }

    /// Gives `work` each of `count` rows from `first` on, with its index among those, in parallel.
    fn change_rows(&mut self, [first, count]: [usize; 2], work: impl Fn(usize, &mut [u32]) + Sync) {
        let (height, stride) = (rows_per_task(self.dims[1]), self.stride);
        let tasks = self.words[first * stride..][..count * stride].chunks_mut(height * stride);
        parallel::for_each(tasks.enumerate(), |(task, rows)| {
            (task * height..)
                .zip(rows.chunks_mut(stride))
                .for_each(|(row, words)| work(row, words));
        });
    }
}

/// The first column of each span of a row of `cols`, and the number of its values.
fn spans_of(cols: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..cols).step_by(SPAN).map(move |start| (start, SPAN.min(cols - start)))
}
