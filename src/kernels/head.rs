//! A linear head and its cross-entropy, a chunk of rows at a time.

use super::blocks::{Blocks, Encoding, Grid};
use super::cast::{Elements, with_loader};
use super::gemm::{self, Gemm, Matrix};
use super::parallel::{self, rows_per_task};
use super::simd::{Isa, Simd, each_vector, vectorised};
use super::{memory, softmax};
use crate::fp8::NoiseKey;

/// The most logits held at once: 64 MiB.
const CHUNK_ELEMENTS: usize = if cfg!(test) { 1 << 10 } else { 1 << 24 };

/// After an int8 product, the logits of classes that are likelier than this are summed again in f32.
const LIKELY: f32 = 1.0 / 1024.0;

/// The mean KL divergence from f32's predictions past which int8 logits are given up.
const LARGEST_DIVERGENCE: f64 = 1e-3;

/// The gradients to compute.
#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub input: bool,
    pub weight: bool,
    /// How to pack the weight's, if at all.
    pub packed: Option<Encoding>,
    /// Whether chunks of one that is packed to FP8 are summed in block-scaled F16, and not in f32.
    pub sums_in_f16: bool,
    pub bias: bool,
}

impl Wanted {
    /// Whether the weight's gradient is wanted in FP8, and must never be whole in f32.
    pub fn is_narrow(self) -> bool {
        self.weight && self.sums_in_f16 && self.packed == Some(Encoding::ScaledE4m3)
    }

    /// How many of `rows` go in a chunk, for a weight of `grid`. `None` if all go in one, whose gradient
    /// is packed at once. It needs no sum then, and its logits can have that room.
    pub fn chunk_rows(self, rows: usize, grid: Grid) -> Option<usize> {
        let (usual, of_sum) =
            (CHUNK_ELEMENTS / grid.rows, grid.cols / if self.is_narrow() { 2 } else { 1 });
        let is_direct =
            self.packed == Some(Encoding::ScaledE4m3) && (1..=usual + of_sum).contains(&rows);
        (!is_direct).then_some(usual.max(1))
    }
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
    pub gemm: Gemm,
    pub weight: Matrix<'a>,
    pub bias: Option<&'a [f32]>,
}

impl Head<'_> {
    /// One logit, in f32.
    #[inline(always)]
    fn logit<S: Simd>(&self, s: S, x: &[f32], class: usize) -> f32 {
        let (row, [mut sum, mut other]) = (self.weight.rows(class..class + 1), [s.splat(0.0); 2]);
        with_loader!(s, row.elements, |load| each_vector!(x.len(), |at| {
            // Taking two sums in turn halves the wait for each.
            (sum, other) = (other, s.mul_add(load(at), s.load(x, at), sum));
        }));
        s.sum(sum + other) * row.scale_of_row(0) + self.bias.map_or(0.0, |bias| bias[class])
    }

    /// The rows of `x` less their mean, and the logits of that mean. Hidden states have much in common,
    /// and what is taken in f32 here adds nothing to the rounding. `None` for too few rows to repay it.
    fn centred(&self, x: &[f32]) -> Option<(Vec<f32>, Vec<f32>)> {
        let Matrix { rows: classes, depth: width, .. } = self.weight;
        let rows = Some(x.len() / width).filter(|&rows| rows >= 16)?;
        let mut mean = vec![0.0; width];
        x.chunks(width).for_each(|row| gemm::add(&mut mean, row));
        mean.iter_mut().for_each(|sum| *sum /= rows as f32);
        let mut centred = x.to_vec();
        for row in centred.chunks_mut(width) {
            row.iter_mut().zip(&mean).for_each(|(x, mean)| *x -= mean);
        }
        let [common] = memory::generate(classes, 4 * rows_per_task(width), |classes, [logits]| {
            vectorised!(self.isa, |s| for (class, logit) in classes.zip(logits) {
                *logit = self.logit(s, &mean, class);
            });
        });
        Some((centred, common))
    }

    /// Estimates the divergence of a prediction from f32's: half the mean square error of the logits
    /// of a few classes, drawn by their `powers`. Those are `e^(logit - max)`, and add up to `sum`.
    #[inline(always)]
    fn divergence<S: Simd>(&self, s: S, x: &[f32], powers: &[f32], [max, sum]: [f32; 2]) -> f32 {
        const DRAWS: f32 = 8.0;
        let (mut until_draw, mut squares) = (0.5 * sum / DRAWS, 0.0);
        for (first, run) in (0..).step_by(64).zip(powers.chunks(64)) {
            let mut mass = s.splat(0.0);
            each_vector!(run.len(), |at| {
                mass = mass + s.load(run, at);
            });
            if s.sum(mass) <= until_draw {
                until_draw -= s.sum(mass);
                continue;
            }
            for (class, &power) in (first..).zip(run) {
                until_draw -= power;
                if until_draw < 0.0 {
                    let draws = (-until_draw / sum * DRAWS).ceil().max(1.0);
                    squares += draws * (self.logit(s, x, class) - max - power.ln()).powi(2);
                    until_draw = (until_draw + draws * sum / DRAWS).max(0.0);
                }
            }
        }
        0.5 * squares / DRAWS
    }

    /// Turns the int8 logits of `x` into `factor` times their loss's gradient, and returns the loss
    /// and [`Self::divergence`]. The few likely classes make up most of a prediction, so they and the target get f32 logits.
    #[inline(always)]
    fn refined_row<S: Simd>(
        &self,
        s: S,
        x: &[f32],
        row: &mut [f32],
        target: usize,
        factor: f32,
    ) -> [f64; 2] {
        let chosen = self.logit(s, x, target);
        row[target] = chosen;
        let max = softmax::row_max(s, row);
        let mut sum = softmax::exponentiate(s, row, max);
        let least = s.splat(sum * LIKELY);
        each_vector!(row.len(), |at| {
            let mut likely = s.less_mask(least, s.load(row, at));
            while likely != 0 {
                let class = at.start + likely.trailing_zeros() as usize;
                let power = s.to_floats(s.exp(s.splat(self.logit(s, x, class) - max)))[0];
                sum += power - std::mem::replace(&mut row[class], power);
                likely &= likely - 1;
            }
        });
        let divergence = self.divergence(s, x, row, [max, sum]);
        softmax::scale(s, row, factor / sum);
        row[target] -= factor;
        [f64::from(sum).ln() + f64::from(max) - f64::from(chosen), divergence.into()]
    }

    /// The sum of the losses of the rows of `x`, and `factor` times its gradient by their logits.
    pub(super) fn logit_gradients(
        &self,
        x: &[f32],
        targets: &[Option<usize>],
        factor: f32,
    ) -> (f64, Vec<f32>) {
        let Matrix { rows: classes, depth: width, .. } = self.weight;
        let product = |x: &[f32], bias: Option<&[f32]>| {
            let input = Matrix::new(Elements::F32(x), targets.len(), width);
            gemm::multiply(self.gemm.by_row(), input, self.weight, bias)
        };
        if !self.gemm.is_int8() {
            let mut logits = product(x, self.bias);
            let loss =
                softmax::cross_entropy_gradient(self.isa, None, &mut logits, targets, factor);
            return (loss, logits);
        }
        let mut logits = match self.centred(x) {
            Some((centred, common)) => product(&centred, Some(&common)),
            None => product(x, self.bias),
        };
        let count = rows_per_task(classes);
        let tasks = logits.chunks_mut(count * classes).zip(x.chunks(count * width));
        let results = parallel::map(tasks.zip(targets.chunks(count)), |((rows, x), targets)| {
            let (rows, mut results) = (rows.chunks_mut(classes).zip(x.chunks(width)), Vec::new());
            vectorised!(self.isa, |s| for ((row, x), target) in rows.zip(targets) {
                results.push(self.refined_row(
                    s,
                    x,
                    row,
                    target.expect("the row is counted"),
                    factor,
                ));
            });
            results
        });
        let [loss, divergence] = [0, 1].map(|at| results.iter().flatten().map(|own| own[at]).sum());
        if divergence > LARGEST_DIVERGENCE * targets.len() as f64 {
            drop(logits);
            return Head { gemm: Gemm::exact(self.isa), ..*self }
                .logit_gradients(x, targets, factor);
        }
        (loss, logits)
    }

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
        let (gemm, classes, width) = (self.gemm.by_row(), self.weight.rows, self.weight.depth);
        let counted: Vec<usize> =
            (0..targets.len()).filter(|&row| targets[row].is_some()).collect();
        let grid = Grid { rows: classes, cols: width };
        let most = wanted.chunk_rows(counted.len(), grid);
        let chunks = most.map_or(1, |most| counted.len().div_ceil(most).max(1));
        let (height, share) =
            (counted.len().div_ceil(chunks).max(1), 1.0 / counted.len().max(1) as f64);

        let mut dx = wanted.input.then(|| vec![0.0; x.len()]);
        let mut db = wanted.bias.then(|| vec![0.0; classes]);
        let is_summed = wanted.weight && most.is_some();
        let mut dw = (is_summed && !wanted.is_narrow()).then(|| memory::zeroed(classes * width));
        let mut narrow =
            (is_summed && wanted.is_narrow()).then(|| Blocks::zeros(Encoding::ScaledF16, grid));
        let (mut loss, mut packed) = (0.0, None);
        for (index, rows) in counted.chunks(height).enumerate() {
            let chunk: Vec<f32> =
                rows.iter().flat_map(|row| &x[row * width..][..width]).copied().collect();
            let targets: Vec<_> = rows.iter().map(|&row| targets[row]).collect();
            let input = Matrix::new(Elements::F32(&chunk), rows.len(), width);
            let (sum, mut logits) = self.logit_gradients(&chunk, &targets, share as f32);
            loss += sum;

            let dy = Matrix::new(Elements::F32(&logits), rows.len(), classes);
            if let Some(dw) = &mut dw {
                gemm::multiply_tall(gemm, dy.t(), input.t(), index == 0, dw);
            } else if let Some(sum) = &mut narrow {
                gemm::add_to_blocks(gemm, dy.t(), input.t(), sum, NoiseKey::new(index as u64));
            } else if wanted.weight {
                packed =
                    Some(WeightGradient::Packed(gemm::multiply_to_fp8(gemm, dy.t(), input.t())));
            }
            if let Some(db) = &mut db {
                for row in logits.chunks(classes) {
                    db.iter_mut().zip(row).for_each(|(sum, x)| *sum += x);
                }
            }
            if let Some(dx) = &mut dx {
                let chunk = self.input_gradient(gemm, &mut logits);
                for (row, values) in rows.iter().zip(chunk.chunks(width)) {
                    dx[row * width..][..width].copy_from_slice(values);
                }
            }
        }

        if let Some(sum) = narrow {
            let codes = Blocks::transcoded(self.isa, sum.as_ref(), grid, Encoding::ScaledE4m3);
            packed = Some(WeightGradient::Packed(codes));
        }
        let weight = dw.map(|dw| match wanted.packed {
            Some(encoding) => {
                WeightGradient::Packed(Blocks::encoded(self.isa, &dw, grid, encoding))
            }
            None => WeightGradient::Dense(dw),
        });
        Outcome { loss: (loss * share) as f32, input: dx, weight: weight.or(packed), bias: db }
    }
}
