//! The Adam update: one pass, in place, in f32, whatever the arrays' encodings.

mod direct;
mod floats;
mod limits;

use std::ops::{Add, Range};

use bytemuck::cast_slice;
pub(crate) use direct::{DIRECT_ENCODINGS, DIRECT_MULTIPLE};
pub(crate) use limits::Limited;
use rayon::prelude::*;

use super::blocks::{BLOCK, BlocksMut, BlocksRef, Encoding, Grid, Place, TASK_BLOCKS, Vectors};
use super::gradient::Gradient;
use super::round;
use super::simd::{Isa, LANES, Simd, Vector, vectorised};
use crate::fp8::NoiseKey;

/// The scalars of one parameter's step:
///
/// ```text
/// g = gradient * gradient_scale + l2 * w
/// m = beta1 * m + gain1 * g
/// v = beta2 * v + gain2 * g * g
/// w = w - (decay * w + step_size * m / (sqrt(v) * root_correction + eps))
/// ```
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Coefficients {
    pub gradient_scale: f32,
    pub l2: f32,
    pub beta1: f32,
    pub gain1: f32,
    pub beta2: f32,
    pub gain2: f32,
    pub decay: f32,
    pub step_size: f32,
    pub root_correction: f32,
    pub eps: f32,
}

impl Coefficients {
    #[inline(always)]
    fn moments<const N: usize, S: Vector<N>>(
        &self,
        s: S,
        g: S::F,
        w: S::F,
        m: S::F,
        v: S::F,
    ) -> (S::F, S::F) {
        let g = s.mul_add(g, s.splat(self.gradient_scale), w * s.splat(self.l2));
        (
            s.mul_add(m, s.splat(self.beta1), g * s.splat(self.gain1)),
            s.mul_add(v, s.splat(self.beta2), g * s.splat(self.gain2) * g),
        )
    }

    #[inline(always)]
    fn spread<const N: usize, S: Vector<N>>(&self, s: S, v: S::F) -> S::F {
        s.mul_add(s.sqrt(v), s.splat(self.root_correction), s.splat(self.eps))
    }

    #[inline(always)]
    fn weight<const N: usize, S: Vector<N>>(&self, s: S, w: S::F, m: S::F, spread: S::F) -> S::F {
        w - s.mul_add(m / spread, s.splat(self.step_size), w * s.splat(self.decay))
    }
}

/// The arrays that a step rewrites.
pub(crate) struct Arrays<'a> {
    pub weight: BlocksMut<'a>,
    /// An f32 copy of a 16-bit weight, which is then only its nearest rounding.
    pub master: Option<BlocksMut<'a>>,
    pub first: BlocksMut<'a>,
    pub second: BlocksMut<'a>,
    /// AMSGrad's running maximum of the second moment.
    pub peak: Option<BlocksMut<'a>>,
}

impl Arrays<'_> {
    fn split_front(&mut self, grid: Grid, block: usize) -> Self {
        Self {
            weight: self.weight.split_front(grid, block),
            master: self.master.as_mut().map(|array| array.split_front(grid, block)),
            first: self.first.split_front(grid, block),
            second: self.second.split_front(grid, block),
            peak: self.peak.as_mut().map(|array| array.split_front(grid, block)),
        }
    }
}

/// One parameter's step.
pub(crate) struct Update<'a> {
    pub isa: Isa,
    pub gradient: Gradient<'a>,
    pub coefficients: Coefficients,
    /// A value and its moments share their noise: each is still rounded without bias.
    pub noise: NoiseKey,
    /// Whether rows that a row-sparse gradient lacks are left as they are.
    pub lazy: bool,
    /// Whether to spread the blocks over the current rayon pool.
    pub threaded: bool,
}

impl Update<'_> {
    pub fn apply(&self, mut arrays: Arrays) -> Limited {
        let grid = self.gradient.grid;
        let (blocks, per_row) = (grid.blocks(), grid.blocks_per_row());
        let ranges: Vec<_> = match self.gradient.only_rows() {
            Some(rows) if self.lazy => {
                rows.indices.iter().map(|row| row * per_row..(row + 1) * per_row).collect()
            }
            _ if blocks <= TASK_BLOCKS => {
                // A short array ends before the processor's own prefetching has begun.
                let all = [&arrays.weight, &arrays.first, &arrays.second].map(BlocksMut::as_ref);
                vectorised!(self.isa, |s| for array in all.iter().chain(self.gradient.dense) {
                    s.prefetch_after(&array.bytes[..array.bytes.len().min(2048)], 0);
                });
                return self.apply_to(arrays, 0..blocks);
            }
            _ => {
                let share = blocks / (4 * rayon::current_num_threads());
                let len = share.clamp(TASK_BLOCKS, 4 * TASK_BLOCKS);
                (0..blocks).step_by(len).map(|first| first..blocks.min(first + len)).collect()
            }
        };
        let tasks: Vec<_> =
            ranges.into_iter().map(|range| (arrays.split_front(grid, range.end), range)).collect();
        let apply = |(arrays, range)| self.apply_to(arrays, range);
        if self.threaded {
            tasks.into_par_iter().map(apply).reduce(Limited::default, Limited::add)
        } else {
            tasks.into_iter().map(apply).fold(Limited::default(), Limited::add)
        }
    }

    /// The gradient, if it is one term, and it, the weight and the two moments are all there is and
    /// have `encodings`.
    fn only_term(&self, arrays: &Arrays, encodings: [Encoding; 4]) -> Option<&BlocksRef<'_>> {
        let Arrays { weight, master: None, first, second, peak: None } = arrays else {
            return None;
        };
        let Gradient { dense: [gradient], rows: None, .. } = self.gradient else { return None };
        ([gradient.encoding, weight.encoding, first.encoding, second.encoding] == encodings)
            .then_some(gradient)
    }

    fn apply_to(&self, mut arrays: Arrays, blocks: Range<usize>) -> Limited {
        let mut limited = Limited::default();
        if let Some(gradient) = self.only_term(&arrays, [Encoding::F32; 4]) {
            self.apply_to_floats(gradient, arrays, blocks);
            return limited;
        }
        let direct = self.only_term(&arrays, DIRECT_ENCODINGS);
        let grid = self.gradient.grid;
        if let Some(gradient) = direct
            && grid.cols.is_multiple_of(DIRECT_MULTIPLE)
        {
            vectorised!(self.isa, dividing grid.cols / 4, |s| {
                let [w, m, v] = &mut [[s.splat(0.0); BLOCK / LANES]; 3];
                for place in grid.places(blocks) {
                    self.apply_directly(s, gradient, &mut arrays, place, [w, m, v], &mut limited);
                }
            });
            return limited;
        }
        vectorised!(self.isa, |s| {
            let buffers = &mut [[s.splat(0.0); BLOCK / LANES]; 5];
            for place in grid.places(blocks) {
                match direct {
                    Some(gradient) if place.len % DIRECT_MULTIPLE == 0 => {
                        let [w, m, v, ..] = buffers;
                        self.apply_directly(
                            s,
                            gradient,
                            &mut arrays,
                            place,
                            [w, m, v],
                            &mut limited,
                        );
                    }
                    _ => self.apply_to_block(s, &mut arrays, place, buffers, &mut limited),
                }
            }
        });
        limited
    }

    #[inline(always)]
    fn apply_to_block<S: Simd>(
        &self,
        s: S,
        arrays: &mut Arrays,
        place: Place,
        [w, g, m, v, spare]: &mut [Vectors<S>; 5],
        limited: &mut Limited,
    ) {
        let n = place.vectors();
        let (w, g, m, v) = (&mut w[..n], &mut g[..n], &mut m[..n], &mut v[..n]);
        let c = self.coefficients;
        self.gradient.load(s, place, g, spare);
        let spare = &mut spare[..n];
        arrays.weight.as_ref().load(s, place, w);
        if let Some(master) = &arrays.master {
            master.as_ref().load(s, place, spare);
            prefer_master(s, arrays.weight.encoding, w, spare);
        }
        arrays.first.as_ref().load(s, place, m);
        arrays.second.as_ref().load(s, place, v);

        let mut v_smallest = s.splat(f32::MAX);
        for i in 0..n {
            (m[i], v[i]) = c.moments(s, g[i], w[i], m[i], v[i]);
            v_smallest = s.min(v_smallest, v[i]);
        }
        arrays.first.store(s, place, m, self.noise);
        arrays.second.store(s, place, v, self.noise);
        if arrays.second.encoding.is_scaled() {
            let floor = c.floor(arrays.second.encoding, arrays.second.as_ref().block(place).1);
            limited.count_floored(s, [m, v], v_smallest, floor, place.len);
        }
        if let Some(peak) = &mut arrays.peak {
            peak.as_ref().load(s, place, spare);
            for i in 0..n {
                v[i] = s.max(v[i], spare[i]);
            }
            peak.store_peak(s, place, v, self.noise);
        }
        for i in 0..n {
            w[i] = c.weight(s, w[i], m[i], c.spread(s, v[i]));
        }
        match &mut arrays.master {
            Some(master) => {
                master.store_nearest(s, place, w);
                arrays.weight.store_nearest(s, place, w);
            }
            None => arrays.weight.store(s, place, w, self.noise),
        }
        if arrays.weight.encoding == Encoding::F16 {
            limited.count_saturated(cast_slice(arrays.weight.as_ref().block(place).0));
        }
    }
}

/// Takes the master's value wherever it still rounds to the weight. Elsewhere someone has written
/// to the variable, and the master is out of date.
#[inline(always)]
fn prefer_master<S: Simd>(s: S, encoding: Encoding, weights: &mut [S::F], masters: &[S::F]) {
    for (weight, &master) in weights.iter_mut().zip(masters) {
        let rounded = match encoding {
            Encoding::F16 => s.widen_half(s.to_half_nearest(master)),
            _ => round::widen_bf16(s, round::bf16(s, master, None)),
        };
        let difference = s.with_bits(s.magnitude(rounded - *weight));
        *weight = s.if_less(s.splat(0.0), difference, *weight, master);
    }
}
