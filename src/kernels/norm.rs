//! RMS norm and layer norm over rows.

use std::sync::{Mutex, PoisonError};

use super::cast::Elements;
use super::floats::{Floats, Width, map_rows};
use super::memory;
use super::parallel::rows_per_task;
use super::simd::{At, Isa, LANES, Simd, each_vector, vectorised};

/// `y = (x - mean) / sqrt(variance + eps) * weight + bias`, where an RMS norm's mean is zero.
#[derive(Clone, Copy)]
pub(crate) struct Norm<'a> {
    pub isa: Isa,
    pub weight: &'a [f32],
    pub eps: f32,
    pub remove_mean: bool,
}

pub(crate) struct NormGradients {
    pub input: Vec<f32>,
    pub weight: Vec<f32>,
    pub bias: Vec<f32>,
}

/// Zero in the lanes past the row's end.
#[inline(always)]
fn centred<S: Simd>(s: S, row: &[f32], at: At, mean: f32) -> S::F {
    s.floats(at.read_or(row, mean)) - s.splat(mean)
}

impl Norm<'_> {
    /// The mean, and the reciprocal of the standard deviation.
    #[inline(always)]
    fn statistics<S: Simd>(&self, s: S, row: &[f32]) -> (f32, S::F) {
        let [mut sum, mut squares] = [s.floats([0.0; LANES]); 2];
        if self.remove_mean {
            each_vector!(row.len(), |at| {
                sum = sum + s.load(row, at);
            });
        }
        let mean = s.sum(sum) / row.len() as f32;
        each_vector!(row.len(), |at| {
            let x = centred(s, row, at, mean);
            squares = squares + x * x;
        });
        (mean, s.splat(1.0 / (s.sum(squares) / row.len() as f32 + self.eps).sqrt()))
    }

    pub fn forward(&self, x: Elements, bias: Option<&[f32]>, output: Width) -> Floats {
        let width = self.weight.len();
        let [y] = map_rows(self.isa, [x], width, output, |_, [x], [y]| {
            vectorised!(self.isa, |s| for (x, y) in x.chunks(width).zip(y.chunks_mut(width)) {
                let (mean, gain) = self.statistics(s, x);
                each_vector!(width, |at| {
                    let scaled = centred(s, x, at, mean) * gain * s.load(self.weight, at);
                    match bias {
                        Some(bias) => s.store(y, at, scaled + s.load(bias, at)),
                        None => s.store(y, at, scaled),
                    }
                });
            });
        });
        y
    }

    pub fn backward(&self, x: &[f32], dy: &[f32]) -> NormGradients {
        let width = self.weight.len();
        let chunk = rows_per_task(width).max(32) * width;
        let partial_sums = Mutex::new(vec![Vec::new(); x.len().div_ceil(chunk)]);
        let [input] = memory::generate(x.len(), chunk, |range, [dx]| {
            let (index, x, dy) = (range.start / chunk, &x[range.clone()], &dy[range]);
            let mut sums = vec![0.0; 2 * width];
            let rows = x.chunks(width).zip(dy.chunks(width)).zip(dx.chunks_mut(width));
            vectorised!(self.isa, |s| for ((x, dy), dx) in rows {
                self.backward_row(s, x, dy, dx, &mut sums);
            });
            partial_sums.lock().unwrap_or_else(PoisonError::into_inner)[index] = sums;
        });
        let mut weight = vec![0.0; 2 * width];
        for sums in partial_sums.into_inner().unwrap_or_else(PoisonError::into_inner) {
            weight.iter_mut().zip(sums).for_each(|(total, x)| *total += x);
        }
        let bias = weight.split_off(width);
        NormGradients { input, weight, bias }
    }

    /// `sums` holds the weight's gradient, then the bias's.
    #[inline(always)]
    fn backward_row<S: Simd>(&self, s: S, x: &[f32], dy: &[f32], dx: &mut [f32], sums: &mut [f32]) {
        let width = x.len();
        let (weight_sum, bias_sum) = sums.split_at_mut(width);
        let (mean, gain) = self.statistics(s, x);
        let [mut total, mut along] = [s.splat(0.0); 2];
        each_vector!(width, |at| {
            let (unit, dy) = (centred(s, x, at, mean) * gain, s.load(dy, at));
            let weighted = dy * s.load(self.weight, at);
            (total, along) = (total + weighted, along + weighted * unit);
            s.store(weight_sum, at, s.load(weight_sum, at) + dy * unit);
            s.store(bias_sum, at, s.load(bias_sum, at) + dy);
        });
        let shift = s.splat(if self.remove_mean { s.sum(total) / width as f32 } else { 0.0 });
        let along = s.splat(s.sum(along) / width as f32);
        each_vector!(width, |at| {
            let weighted = s.load(dy, at) * s.load(self.weight, at);
            s.store(dx, at, (weighted - shift - centred(s, x, at, mean) * gain * along) * gain);
        });
    }
}
