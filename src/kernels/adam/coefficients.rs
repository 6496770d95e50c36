//! Adam's arithmetic, a vector at a time.

use crate::kernels::simd::Vector;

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
    pub(super) fn gradient<const N: usize, S: Vector<N>>(&self, s: S, g: S::F, w: S::F) -> S::F {
        s.mul_add(g, s.splat(self.gradient_scale), w * s.splat(self.l2))
    }

    #[inline(always)]
    pub(super) fn first_moment<const N: usize, S: Vector<N>>(
        &self,
        s: S,
        g: S::F,
        m: S::F,
    ) -> S::F {
        s.mul_add(m, s.splat(self.beta1), g * s.splat(self.gain1))
    }

    #[inline(always)]
    pub(super) fn second_moment<const N: usize, S: Vector<N>>(
        &self,
        s: S,
        g: S::F,
        v: S::F,
    ) -> S::F {
        s.mul_add(v, s.splat(self.beta2), g * s.splat(self.gain2) * g)
    }

    #[inline(always)]
    pub(super) fn spread<const N: usize, S: Vector<N>>(&self, s: S, v: S::F) -> S::F {
        s.mul_add(s.sqrt(v), s.splat(self.root_correction), s.splat(self.eps))
    }

    /// `ratio` is the first moment over the spread.
    #[inline(always)]
    pub(super) fn stepped<const N: usize, S: Vector<N>>(&self, s: S, w: S::F, ratio: S::F) -> S::F {
        w - s.mul_add(ratio, s.splat(self.step_size), w * s.splat(self.decay))
    }
}
