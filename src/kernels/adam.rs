//! The Adam update: one pass, in place, in f32, whatever the arrays' encodings.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use rayon::prelude::*;

use super::blocks::{BLOCK, BlocksMut, BlocksRef, Encoding, Grid, Place, TASK_BLOCKS, Vectors};
use super::gradient::Gradient;
use super::round::{self, Noise};
use super::simd::{Isa, LANES, Simd, vectorised};
use crate::fp8::{Format, NoiseKey, Scale};

/// The scalars of one parameter's step:
///
/// ```text
/// g = gradient * gradient_scale + l2 * w
/// m = beta1 * m + gain1 * g
/// v = beta2 * v + gain2 * g * g
/// w = w - (decay * w + step_size * m / (sqrt(v) * root_correction + eps))
/// ```
#[derive(Clone, Copy, Debug)]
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
    fn moments<S: Simd>(&self, s: S, g: S::F, w: S::F, m: S::F, v: S::F) -> (S::F, S::F) {
        let g = s.mul_add(g, s.splat(self.gradient_scale), w * s.splat(self.l2));
        (
            s.mul_add(m, s.splat(self.beta1), g * s.splat(self.gain1)),
            s.mul_add(v, s.splat(self.beta2), g * s.splat(self.gain2) * g),
        )
    }

    #[inline(always)]
    fn spread<S: Simd>(&self, s: S, v: S::F) -> S::F {
        s.mul_add(s.sqrt(v), s.splat(self.root_correction), s.splat(self.eps))
    }

    #[inline(always)]
    fn weight<S: Simd>(&self, s: S, w: S::F, m: S::F, spread: S::F) -> S::F {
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
}

impl Update<'_> {
    pub fn apply(&self, mut arrays: Arrays) {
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
                let starts = (0..blocks).step_by(4 * TASK_BLOCKS);
                starts.map(|first| first..blocks.min(first + 4 * TASK_BLOCKS)).collect()
            }
        };
        let tasks: Vec<_> =
            ranges.into_iter().map(|range| (arrays.split_front(grid, range.end), range)).collect();
        tasks.into_par_iter().for_each(|(arrays, range)| self.apply_to(arrays, range));
    }

    fn apply_to(&self, mut arrays: Arrays, blocks: Range<usize>) {
        let direct = self.direct_gradient(&arrays);
        vectorised!(self.isa, |s| {
            let mut buffers = [[s.splat(0.0); BLOCK / LANES]; 5];
            for place in self.gradient.grid.places(blocks) {
                match direct {
                    Some(gradient) if place.len % (4 * LANES) == 0 => {
                        self.apply_directly(s, (gradient, &mut arrays), place, &mut buffers)
                    }
                    _ => self.apply_to_block(s, &mut arrays, place, &mut buffers),
                }
            }
        });
    }

    /// The gradient, if this is the usual step of a converted layer at O2.
    fn direct_gradient(&self, arrays: &Arrays) -> Option<&BlocksRef<'_>> {
        use Encoding::{F16, PositiveF16, ScaledE4m3};
        let Arrays { weight, master: None, first, second, peak: None } = arrays else {
            return None;
        };
        let Gradient { dense: [gradient], rows: None, .. } = self.gradient else { return None };
        let encodings = [gradient.encoding, weight.encoding, first.encoding, second.encoding];
        (encodings == [ScaledE4m3, F16, ScaledE4m3, PositiveF16]).then_some(gradient)
    }

    /// [`Self::apply_to_block`] for those encodings. The scales fold into the coefficients, and the
    /// work falls into three loops with short dependency chains: the square root and the division
    /// each overlap with rounding.
    #[inline(always)]
    fn apply_directly<S: Simd>(
        &self,
        s: S,
        (gradient, arrays): (&BlocksRef, &mut Arrays),
        place: Place,
        [w, m, v, ..]: &mut [Vectors<S>; 5],
    ) {
        let (n, unit) = (place.vectors(), Format::E4M3.half_factor());
        let (w, m, v) = (&mut w[..n], &mut m[..n], &mut v[..n]);
        let (g_codes, g_scale) = gradient.block(place);
        let (m_codes, m_scale) = arrays.first.block_mut(place);
        let (v_bits, v_scale) = arrays.second.block_mut(place);
        let (w_bits, _) = arrays.weight.block_mut(place);
        for bytes in [g_codes, m_codes, v_bits, w_bits] {
            s.prefetch_after(bytes, 2 * bytes.len());
        }
        let (g_codes, m_codes) = (&g_codes.as_chunks().0[..n], &mut m_codes.as_chunks_mut().0[..n]);
        let [v_bits, w_bits] =
            [v_bits, w_bits].map(|bits| &mut cast_slice_mut::<_, [u16; LANES]>(bits)[..n]);
        let c = Coefficients {
            gradient_scale: self.coefficients.gradient_scale * (g_scale * unit),
            beta1: self.coefficients.beta1 * (m_scale[0] * unit),
            beta2: self.coefficients.beta2 * v_scale[0],
            ..self.coefficients
        };
        let (mut m_largest, mut v_largest) = (s.splat_word(0), s.splat_word(0));
        for i in 0..n {
            let (g, old_m) = (
                round::decode_finite(s, Format::E4M3, g_codes[i]),
                round::decode_finite(s, Format::E4M3, m_codes[i]),
            );
            w[i] = s.widen_half(w_bits[i]);
            (m[i], v[i]) = c.moments(s, g, w[i], old_m, s.widen_half(v_bits[i]));
            (m_largest, v_largest) =
                (s.max_word(m_largest, s.magnitude(m[i])), s.max_word(v_largest, s.bits(v[i])));
        }
        let (m_largest, v_largest) = (s.largest(m_largest), s.largest(v_largest));
        let (first, second) = (
            Scale::fitting(m_largest, Format::E4M3.max),
            Scale::fitting_half(v_largest).or_zero(v_largest),
        );
        (m_scale[0], v_scale[0]) = (first.decode, second.decode);
        let mut noise = Noise::new(s, self.noise.child(place.block as u64));
        let mut w_noise = noise;
        let outputs = m_codes
            .as_flattened_mut()
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(v_bits.as_chunks_mut::<4>().0);
        for ((m_codes, v_bits), (&m, v)) in
            outputs.zip(m.as_chunks::<4>().0.iter().zip(v.as_chunks_mut::<4>().0))
        {
            let mut codes = [s.splat_word(0); 4];
            for i in 0..4 {
                let noise = noise.draw();
                codes[i] = round::unsigned_code(
                    s,
                    Format::E4M3,
                    m[i] * s.splat(first.encode),
                    Some(noise),
                );
                v_bits[i] =
                    round::positive_half_stochastic(s, v[i] * s.splat(second.encode), noise);
                v[i] = c.spread(s, v[i]);
            }
            *m_codes = s.to_signed_bytes(codes, m);
        }
        for i in 0..n {
            w_bits[i] = round::half_stochastic(s, c.weight(s, w[i], m[i], v[i]), w_noise.draw());
        }
    }

    #[inline(always)]
    fn apply_to_block<S: Simd>(
        &self,
        s: S,
        arrays: &mut Arrays,
        place: Place,
        [w, g, m, v, spare]: &mut [Vectors<S>; 5],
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

        for i in 0..n {
            (m[i], v[i]) = c.moments(s, g[i], w[i], m[i], v[i]);
        }
        arrays.first.store(s, place, m, self.noise);
        arrays.second.store(s, place, v, self.noise);
        if let Some(peak) = &mut arrays.peak {
            peak.as_ref().load(s, place, spare);
            for i in 0..n {
                v[i] = s.max(v[i], spare[i]);
            }
            peak.store(s, place, v, self.noise);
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
