//! Scaled dot-product attention, a tile of queries at a time.
//!
//! Forward keeps two numbers for each query. Backward computes the weights again from them, so no
//! tokens-by-tokens matrix is ever held.

use std::ops::Range;

use super::cast::Elements;
use super::disjoint::Disjoint;
use super::gemm::{Buffer, Gemm, Matrix, Scratch, add, multiply_small};
use super::parallel;
use super::simd::{Isa, Simd, Vector, each_vector, vectorised};
use super::softmax::{dot, exponentiate, row_max, scale};

const TILE: usize = 64;

/// The shape of a contiguous tensor of attention heads.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Heads {
    pub batch: usize,
    pub heads: usize,
    pub tokens: usize,
    pub width: usize,
    /// `[batch, tokens, heads, width]` instead of `[batch, heads, tokens, width]`.
    pub tokens_first: bool,
}

impl Heads {
    fn len(self) -> usize {
        self.batch * self.heads * self.tokens * self.width
    }

    fn offset(self, batch: usize, head: usize, token: usize) -> usize {
        let row = if self.tokens_first {
            (batch * self.tokens + token) * self.heads + head
        } else {
            (batch * self.heads + head) * self.tokens + token
        };
        row * self.width
    }

    fn matrix(self, values: &[f32], batch: usize, head: usize, tokens: Range<usize>) -> Matrix<'_> {
        let stride = if self.tokens_first { self.heads * self.width } else { self.width };
        let values = Elements::F32(&values[self.offset(batch, head, tokens.start)..]);
        Matrix::strided(values, tokens.len(), self.width, stride)
    }
}

/// Values added to the scores, with strides for batch, head and query. Keys are adjacent.
#[derive(Clone, Copy)]
pub(crate) struct ScoreBias<'a> {
    pub values: &'a [f32],
    pub strides: [usize; 3],
}

/// One attention call. No dimension is zero, and `k`'s heads divide `q`'s.
pub(crate) struct Attention<'a> {
    pub isa: Isa,
    pub q: (&'a [f32], Heads),
    pub k: (&'a [f32], Heads),
    pub v: (&'a [f32], Heads),
    pub scale: f32,
    /// Query `i` sees the keys up to `i + offset`.
    pub causal_offset: Option<isize>,
    pub bias: Option<ScoreBias<'a>>,
}

#[derive(Default)]
struct Workspace {
    scratch: Scratch,
    weights: Buffer,
    score_gradients: Buffer,
}

impl Attention<'_> {
    fn output_shape(&self) -> Heads {
        Heads { width: self.v.1.width, ..self.q.1 }
    }

    fn visible(&self, query: usize) -> usize {
        let keys = self.k.1.tokens;
        self.causal_offset
            .map_or(keys, |offset| (query + 1).saturating_add_signed(offset).min(keys))
    }

    /// The tiles of queries that see any key, each with the number of keys that it sees.
    fn tiles(&self) -> impl Iterator<Item = (Range<usize>, usize)> {
        let tokens = self.q.1.tokens;
        let tiles = (0..tokens).step_by(TILE).map(move |first| first..tokens.min(first + TILE));
        tiles.map(|tile| (tile.clone(), self.visible(tile.end - 1))).filter(|&(_, keys)| keys > 0)
    }

    /// The keys and values of a query head.
    fn keys_and_values(&self, batch: usize, head: usize, keys: usize) -> [Matrix<'_>; 2] {
        let shared = head / (self.q.1.heads / self.k.1.heads);
        [self.k, self.v].map(|(values, shape)| shape.matrix(values, batch, shared, 0..keys))
    }

    /// Turns a query's dot products into its scores. Hidden keys get zero, and are cut off.
    #[inline(always)]
    fn scores<'r, S: Simd>(
        &self,
        s: S,
        index: [usize; 3],
        products: &[f32],
        row: &'r mut [f32],
    ) -> &'r mut [f32] {
        let (scores, hidden) = row.split_at_mut(self.visible(index[2]));
        hidden.fill(0.0);
        each_vector!(scores.len(), |at| {
            s.store(scores, at, s.load(products, at) * s.splat(self.scale));
        });
        if let Some(ScoreBias { values, strides }) = self.bias {
            add(scores, &values[index.iter().zip(strides).map(|(i, stride)| i * stride).sum()..]);
        }
        scores
    }

    /// The output, and each query's largest score and reciprocal sum of exponentials. A query that
    /// sees no key gives zeros.
    pub fn forward(&self) -> (Vec<f32>, Vec<[f32; 2]>) {
        let (gemm, shape) = (Gemm::exact(self.isa), self.output_shape());
        let mut output = vec![0.0; shape.len()];
        let mut statistics = vec![[0.0; 2]; shape.len() / shape.width];
        let out = Disjoint::new(&mut output);
        let tasks = statistics.chunks_mut(shape.tokens).enumerate();
        parallel::for_each_with(tasks, Workspace::default, |space, (task, statistics)| {
            let (batch, head) = (task / shape.heads, task % shape.heads);
            for (tile, keys) in self.tiles() {
                let q = self.q.1.matrix(self.q.0, batch, head, tile.clone());
                let [k, v] = self.keys_and_values(batch, head, keys);
                let weights = space.weights.take(tile.len() * keys);
                multiply_small(gemm, q, k, &mut space.scratch, |row, products| {
                    let (query, row) = (tile.start + row, &mut weights[row * keys..][..keys]);
                    statistics[query] = vectorised!(self.isa, |s| {
                        let scores = self.scores(s, [batch, head, query], products, row);
                        let max = row_max(s, scores).max(f32::MIN);
                        let sum = exponentiate(s, scores, max);
                        let share = if sum == 0.0 { 0.0 } else { 1.0 / sum };
                        scale(s, scores, share);
                        [max, share]
                    });
                });
                let weights = Matrix::new(Elements::F32(weights), tile.len(), keys);
                multiply_small(gemm, weights, v.t(), &mut space.scratch, |row, values| {
                    let start = shape.offset(batch, head, tile.start + row);
                    // SAFETY: each task takes only the rows of its own head, one at a time.
                    unsafe { out.part(start, shape.width) }.copy_from_slice(values);
                });
            }
        });
        (output, statistics)
    }

    /// The gradients of `q`, `k` and `v`.
    pub fn backward(&self, dy: &[f32], statistics: &[[f32; 2]]) -> [Vec<f32>; 3] {
        let (gemm, shape) = (Gemm::exact(self.isa), self.output_shape());
        let (q_shape, k_shape, v_shape) = (self.q.1, self.k.1, self.v.1);
        let mut dq = vec![0.0; q_shape.len()];
        let dq_out = Disjoint::new(&mut dq);
        // Each query head sums its own share of dk and dv, so that tasks never meet.
        let mut dk_shares = vec![0.0; Heads { heads: shape.heads, ..k_shape }.len()];
        let mut dv_shares = vec![0.0; Heads { heads: shape.heads, ..v_shape }.len()];
        let tasks = dk_shares
            .chunks_mut(k_shape.tokens * k_shape.width)
            .zip(dv_shares.chunks_mut(v_shape.tokens * v_shape.width));
        parallel::for_each_with(
            tasks.enumerate(),
            Workspace::default,
            |space, (task, (dk, dv))| {
                let (batch, head) = (task / shape.heads, task % shape.heads);
                for (tile, keys) in self.tiles() {
                    let q = q_shape.matrix(self.q.0, batch, head, tile.clone());
                    let dy = shape.matrix(dy, batch, head, tile.clone());
                    let [k, v] = self.keys_and_values(batch, head, keys);
                    let weights = space.weights.take(tile.len() * keys);
                    multiply_small(gemm, q, k, &mut space.scratch, |row, products| {
                        let (query, row) = (tile.start + row, &mut weights[row * keys..][..keys]);
                        let [max, share] = statistics[task * shape.tokens + query];
                        vectorised!(self.isa, |s| {
                            let scores = self.scores(s, [batch, head, query], products, row);
                            exponentiate(s, scores, max);
                            scale(s, scores, share);
                        });
                    });
                    let ds = space.score_gradients.take(tile.len() * keys);
                    multiply_small(gemm, dy, v, &mut space.scratch, |row, d_weights| {
                        let (weights, ds) = (&weights[row * keys..][..keys], &mut ds[row * keys..]);
                        vectorised!(self.isa, |s| {
                            let mean = s.splat(dot(s, weights, d_weights));
                            each_vector!(keys, |at| {
                                let d_score = s.load(weights, at) * (s.load(d_weights, at) - mean);
                                s.store(ds, at, d_score * s.splat(self.scale));
                            });
                        });
                    });
                    let [weights, ds] =
                        [weights, ds].map(|x| Matrix::new(Elements::F32(x), tile.len(), keys));
                    multiply_small(gemm, weights.t(), dy.t(), &mut space.scratch, |key, row| {
                        add(&mut dv[key * row.len()..], row);
                    });
                    multiply_small(gemm, ds.t(), q.t(), &mut space.scratch, |key, row| {
                        add(&mut dk[key * row.len()..], row);
                    });
                    multiply_small(gemm, ds, k.t(), &mut space.scratch, |row, values| {
                        let start = q_shape.offset(batch, head, tile.start + row);
                        // SAFETY: each task takes only the rows of its own head, one at a time.
                        unsafe { dq_out.part(start, q_shape.width) }.copy_from_slice(values);
                    });
                }
            },
        );
        [dq, sum_shares(&dk_shares, k_shape), sum_shares(&dv_shares, v_shape)]
    }
}

/// Adds up `[batch, query heads, tokens, width]` over the query heads that share a head of `shape`.
fn sum_shares(shares: &[f32], shape: Heads) -> Vec<f32> {
    let mut sum = vec![0.0; shape.len()];
    let group = shares.len() / sum.len();
    for (index, share) in shares.chunks(shape.tokens * shape.width).enumerate() {
        let (batch, head) = (index / group / shape.heads, index / group % shape.heads);
        for (token, row) in share.chunks(shape.width).enumerate() {
            add(&mut sum[shape.offset(batch, head, token)..], row);
        }
    }
    sum
}
