//! Pooling and upsampling, over row-major planes.

use super::memory::generate;
use super::parallel::{self, rows_per_task};

/// For each position along one axis of the output, the same number of input positions, with weights.
#[derive(Clone)]
pub(crate) struct Taps {
    pub inputs: usize,
    pub per_output: usize,
    pub all: Vec<(usize, f64)>,
}

impl Taps {
    pub fn outputs(&self) -> usize {
        self.all.len() / self.per_output
    }

    fn each(&self) -> impl Iterator<Item = &[(usize, f64)]> {
        self.all.chunks_exact(self.per_output)
    }
}

/// A map from planes to planes that treats rows and columns apart. No size is zero.
#[derive(Clone)]
pub(crate) struct Resampling {
    pub rows: Taps,
    pub cols: Taps,
}

impl Resampling {
    /// The values in a plane of the input, and of the output.
    fn plane_lens(&self) -> (usize, usize) {
        (self.rows.inputs * self.cols.inputs, self.rows.outputs() * self.cols.outputs())
    }

    /// The weighted sums.
    pub fn forward(&self, x: &[f32]) -> Vec<f32> {
        let ((from, to), width) = (self.plane_lens(), self.cols.inputs);
        map_planes(x, from, to, |_, x, y| {
            let mut mixed = vec![0.0; width];
            for (taps, y) in self.rows.each().zip(y.chunks_mut(self.cols.outputs())) {
                mixed.fill(0.0);
                for &(row, weight) in taps {
                    add_scaled(&mut mixed, &x[row * width..], weight);
                }
                for (y, taps) in y.iter_mut().zip(self.cols.each()) {
                    *y = taps.iter().map(|&(col, weight)| mixed[col] * weight as f32).sum();
                }
            }
        })
    }

    pub fn backward(&self, dy: &[f32]) -> Vec<f32> {
        let ((from, to), width) = (self.plane_lens(), self.cols.inputs);
        map_planes(dy, to, from, |_, dy, dx| {
            let mut spread = vec![0.0; width];
            for (taps, dy) in self.rows.each().zip(dy.chunks(self.cols.outputs())) {
                spread.fill(0.0);
                for (dy, taps) in dy.iter().zip(self.cols.each()) {
                    taps.iter().for_each(|&(col, weight)| spread[col] += dy * weight as f32);
                }
                for &(row, weight) in taps {
                    add_scaled(&mut dx[row * width..], &spread, weight);
                }
            }
        })
    }

    /// The largest of each output's taps, and its position in the plane. The first of equals wins,
    /// and NaN beats everything. The taps along a row must be consecutive.
    pub fn largest(&self, x: &[f32]) -> (Vec<f32>, Vec<u32>) {
        let ((from, to), width) = (self.plane_lens(), self.cols.inputs);
        let (mut y, mut winners) = (vec![0.0; x.len() / from * to], vec![0; x.len() / from * to]);
        let planes = x.chunks(from).zip(y.chunks_mut(to).zip(winners.chunks_mut(to)));
        parallel::for_each(planes, |(x, (y, winners))| {
            let mut outputs = y.iter_mut().zip(winners);
            for rows in self.rows.each() {
                for (cols, (y, winner)) in self.cols.each().zip(&mut outputs) {
                    let corner = rows[0].0 * width + cols[0].0;
                    let (mut best, mut at) = (x[corner], corner);
                    for start in rows.iter().map(|&(row, _)| row * width + cols[0].0) {
                        for (position, &value) in (start..).zip(&x[start..start + cols.len()]) {
                            let wins = (value > best) | value.is_nan();
                            best = std::hint::select_unpredictable(wins, value, best);
                            at = std::hint::select_unpredictable(wins, position, at);
                        }
                    }
                    (*y, *winner) = (best, at as u32);
                }
            }
        });
        (y, winners)
    }

    pub fn largest_backward(&self, winners: &[u32], dy: &[f32]) -> Vec<f32> {
        let (from, to) = self.plane_lens();
        map_planes(dy, to, from, |plane, dy, dx| {
            dy.iter().zip(&winners[plane * to..]).for_each(|(dy, &at)| dx[at as usize] += dy);
        })
    }
}

/// Gives `work` each plane's index, its `from` values of `source`, and `to` zeros to write.
fn map_planes(
    source: &[f32],
    from: usize,
    to: usize,
    work: impl Fn(usize, &[f32], &mut [f32]) + Sync,
) -> Vec<f32> {
    let task_len = rows_per_task(from.max(to)) * to;
    let [result] = generate(source.len() / from * to, task_len, |range, [part]| {
        for (plane, target) in (range.start / to..).zip(part.chunks_mut(to)) {
            work(plane, &source[plane * from..][..from], target);
        }
    });
    result
}

/// Adds as much of `term` as both slices have.
fn add_scaled(sum: &mut [f32], term: &[f32], weight: f64) {
    sum.iter_mut().zip(term).for_each(|(sum, x)| *sum += x * weight as f32);
}
