//! A linear head and its cross-entropy, a chunk of rows at a time.

use super::blocks::{Blocks, Encoding, Grid};
use super::cast::Elements;
use super::gemm::{self, Gemm, Matrix};
use super::memory;
use super::simd::Isa;
use super::softmax::cross_entropy_gradient;

/// The most logits held at once: 64 MiB.
const CHUNK_ELEMENTS: usize = if cfg!(test) { 1 << 10 } else { 1 << 24 };

/// The gradients to compute.
#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub input: bool,
    pub weight: bool,
    /// How to pack the weight's, if at all.
    pub packed: Option<Encoding>,
    pub bias: bool,
}

pub(crate) enum WeightGradient {
    Dense(Vec<f32>),
    Packed(Blocks),
}

pub(crate) struct Outcome {
    pub loss: f32,
    pub input: Option<Vec<f32>>,
    pub weight: Option<WeightGradient>,
    pub bias: Option<Vec<f32>>,
}

/// A head with at least one class and one input.
pub(crate) struct Head<'a> {
    pub isa: Isa,
    pub weight: Matrix<'a>,
    pub bias: Option<&'a [f32]>,
}

impl Head<'_> {
    /// This product sums across the weight's rows, so their scales are moved into `dy`.
    fn input_gradient(&self, gemm: Gemm, dy: &mut [f32]) -> Vec<f32> {
        let classes = self.weight.rows;
        for row in dy.chunks_mut(classes) {
            row.iter_mut().zip(self.weight.row_scales).for_each(|(x, scale)| *x *= scale);
        }
        let dy = Matrix::new(Elements::F32(dy), dy.len() / classes, classes);
        gemm::multiply(gemm, dy, Matrix { row_scales: &[], ..self.weight }.t(), None)
    }

    /// The mean loss of the rows of `x` that have a target, and its gradients.
    pub fn mean_loss(&self, x: &[f32], targets: &[Option<usize>], wanted: Wanted) -> Outcome {
        let (gemm, classes, width) = (Gemm::exact(self.isa), self.weight.rows, self.weight.depth);
        let counted: Vec<usize> =
            (0..targets.len()).filter(|&row| targets[row].is_some()).collect();
        let chunks = counted.len().div_ceil((CHUNK_ELEMENTS / classes).max(1)).max(1);
        let (height, share) =
            (counted.len().div_ceil(chunks).max(1), 1.0 / counted.len().max(1) as f64);

        let mut dx = wanted.input.then(|| vec![0.0; x.len()]);
        let mut db = wanted.bias.then(|| vec![0.0; classes]);
        let mut dw = wanted.weight.then(|| memory::zeroed(classes * width));
        let mut loss = 0.0;
        for (index, rows) in counted.chunks(height).enumerate() {
            let chunk: Vec<f32> =
                rows.iter().flat_map(|row| &x[row * width..][..width]).copied().collect();
            let targets: Vec<_> = rows.iter().map(|&row| targets[row]).collect();
            let input = Matrix::new(Elements::F32(&chunk), rows.len(), width);
            let logits = &mut gemm::multiply(gemm, input, self.weight, self.bias);
            loss += cross_entropy_gradient(self.isa, None, logits, &targets, share as f32);

            let dy = Matrix::new(Elements::F32(logits), rows.len(), classes);
            if let Some(dw) = &mut dw {
                gemm::multiply_tall(gemm, dy.t(), input.t(), index == 0, dw);
            }
            if let Some(db) = &mut db {
                for row in logits.chunks(classes) {
                    db.iter_mut().zip(row).for_each(|(sum, x)| *sum += x);
                }
            }
            if let Some(dx) = &mut dx {
                let chunk = self.input_gradient(gemm, logits);
                for (row, values) in rows.iter().zip(chunk.chunks(width)) {
                    dx[row * width..][..width].copy_from_slice(values);
                }
            }
        }

        let grid = Grid { rows: classes, cols: width };
        let weight = dw.map(|dw| match wanted.packed {
            Some(encoding) => {
                WeightGradient::Packed(Blocks::encoded(self.isa, &dw, grid, encoding))
            }
            None => WeightGradient::Dense(dw),
        });
        Outcome { loss: (loss * share) as f32, input: dx, weight, bias: db }
    }
}
