//! The Adam update: one pass, in place, in f32, whatever the arrays' encodings.

mod coefficients;
mod direct;
mod factored;
mod floats;
mod limits;

use std::ops::Range;
use std::sync::Mutex;

use bytemuck::cast_slice;
pub(crate) use coefficients::Coefficients;
pub(crate) use direct::{DIRECT_MULTIPLE, is_direct};
use factored::Roots;
pub(crate) use factored::{Means, strip_height};
pub(crate) use limits::Limited;

use super::blocks::{BLOCK, BlocksMut, BlocksRef, Encoding, Grid, Place, TASK_BLOCKS, Vectors};
use super::gradient::Gradient;
use super::parallel::Threads;
use super::round;
use super::simd::{Isa, LANES, Simd, Vector, vectorised};
use crate::fp8::NoiseKey;
use crate::sync::lock;

/// The arrays that a step rewrites.
pub(crate) struct Arrays<'a> {
    pub weight: BlocksMut<'a>,
    /// An f32 copy of a 16-bit weight, which is then only its nearest rounding.
    pub master: Option<BlocksMut<'a>>,
    /// Without one, `beta1` is zero.
    pub first: Option<BlocksMut<'a>>,
    /// Without one, the step has [`Means`].
    pub second: Option<BlocksMut<'a>>,
    /// AMSGrad's running maximum of the second moment.
    pub peak: Option<BlocksMut<'a>>,
}

impl Arrays<'_> {
    fn split_front(&mut self, grid: Grid, block: usize) -> Self {
        Self {
            weight: self.weight.split_front(grid, block),
            master: self.master.as_mut().map(|array| array.split_front(grid, block)),
            first: self.first.as_mut().map(|array| array.split_front(grid, block)),
            second: self.second.as_mut().map(|array| array.split_front(grid, block)),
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
    pub threads: Threads,
}

impl Update<'_> {
    pub fn apply(&self, mut arrays: Arrays, means: Option<Means>) -> Limited {
        let roots = means.map(|means| self.move_means(arrays.weight.as_ref(), means));
        let grid = self.gradient.grid;
        let (blocks, per_row) = (grid.blocks(), grid.blocks_per_row());
        let ranges: Vec<_> = match self.gradient.only_rows() {
            Some(rows) if self.lazy => {
                rows.indices.iter().map(|row| row * per_row..(row + 1) * per_row).collect()
            }
            _ if blocks <= TASK_BLOCKS => {
                // A short array ends before the processor's own prefetching has begun.
                let all = [Some(&arrays.weight), arrays.first.as_ref(), arrays.second.as_ref()];
                let all = all.into_iter().flatten().map(BlocksMut::as_ref);
                vectorised!(self.isa, |s| for array in
                    all.chain(self.gradient.dense.iter().copied())
                {
                    s.prefetch_after(&array.bytes[..array.bytes.len().min(2048)], 0);
                });
                return self.apply_to(arrays, roots.as_ref(), 0..blocks);
            }
            _ => {
                let share = blocks / (4 * rayon::current_num_threads());
                let len = share.clamp(TASK_BLOCKS, 4 * TASK_BLOCKS);
                (0..blocks).step_by(len).map(|first| first..blocks.min(first + len)).collect()
            }
        };
        let tasks: Vec<_> =
            ranges.into_iter().map(|range| (arrays.split_front(grid, range.end), range)).collect();
        let all = Mutex::new(Limited::default());
        self.threads.for_each(tasks, |(arrays, range)| {
            let own = self.apply_to(arrays, roots.as_ref(), range);
            let mut all = lock(&all);
            *all = *all + own;
        });
        *lock(&all)
    }

    /// The gradient, if it is one term, and there is no array but the weight and its moments.
    fn only_term(&self, arrays: &Arrays) -> Option<&BlocksRef<'_>> {
        let Gradient { dense: [gradient], rows: None, .. } = self.gradient else { return None };
        (arrays.master.is_none() && arrays.peak.is_none()).then_some(gradient)
    }

    fn apply_to(&self, mut arrays: Arrays, roots: Option<&Roots>, blocks: Range<usize>) -> Limited {
        let (mut limited, only) = (Limited::default(), self.only_term(&arrays));
        if let (Some(gradient), Arrays { weight, first: Some(first), second: Some(second), .. }) =
            (only, &mut arrays)
            && [gradient.encoding, weight.encoding, first.encoding, second.encoding]
                == [Encoding::F32; 4]
        {
            self.apply_to_floats(gradient, [weight, first, second], blocks);
            return limited;
        }
        let moments = [&arrays.first, &arrays.second].map(|own| Some(own.as_ref()?.encoding));
        let direct = only.filter(|own| is_direct([own.encoding, arrays.weight.encoding], moments));
        let grid = self.gradient.grid;
        if let Some(gradient) = direct
            && grid.cols.is_multiple_of(DIRECT_MULTIPLE)
        {
            vectorised!(self.isa, dividing grid.cols / 4, |s| {
                let [w, m, v] = &mut [[s.splat(0.0); BLOCK / LANES]; 3];
                for place in grid.places(blocks) {
                    self.apply_tuned(s, (gradient, roots), &mut arrays, place, [w, m, v], &mut limited);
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
                        self.apply_tuned(
                            s,
                            (gradient, roots),
                            &mut arrays,
                            place,
                            [w, m, v],
                            &mut limited,
                        );
                    }
                    _ => self.apply_to_block(s, roots, &mut arrays, place, buffers, &mut limited),
                }
            }
        });
        limited
    }

    /// For the encodings that [`is_direct`] accepts.
    #[inline(always)]
    fn apply_tuned<const N: usize, S: Vector<N>>(
        &self,
        s: S,
        (gradient, roots): (&BlocksRef, Option<&Roots>),
        arrays: &mut Arrays,
        place: Place,
        [w, m, v]: [&mut [S::F]; 3],
        limited: &mut Limited,
    ) {
        if let Some(roots) = roots {
            self.apply_factored_directly(s, (gradient, roots), arrays, place, [w, m], limited);
        } else if arrays.first.is_some() {
            self.apply_directly::<N, S, true>(s, gradient, arrays, place, [w, m, v], limited);
        } else {
            self.apply_directly::<N, S, false>(s, gradient, arrays, place, [w, m, v], limited);
        }
    }

    #[inline(always)]
    fn apply_to_block<S: Simd>(
        &self,
        s: S,
        roots: Option<&Roots>,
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
        for i in 0..n {
            g[i] = c.gradient(s, g[i], w[i]);
        }
        let m: &[_] = match &mut arrays.first {
            Some(first) => {
                first.as_ref().load(s, place, m);
                for i in 0..n {
                    m[i] = c.first_moment(s, g[i], m[i]);
                }
                first.store(s, place, m, self.noise);
                m
            }
            None => g,
        };
        if let Some(roots) = roots {
            self.step_by_roots(s, roots, place, w, m);
        } else if let Some(second) = &mut arrays.second {
            second.as_ref().load(s, place, v);
            let mut v_smallest = s.splat(f32::MAX);
            for i in 0..n {
                v[i] = c.second_moment(s, g[i], v[i]);
                v_smallest = s.min(v_smallest, v[i]);
            }
            second.store(s, place, v, self.noise);
            if second.encoding.is_scaled() {
                let floor = c.floor(second.encoding, second.as_ref().block(place).1);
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
                w[i] = c.stepped(s, w[i], m[i] / c.spread(s, v[i]));
            }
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
