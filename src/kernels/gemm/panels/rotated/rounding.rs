//! Rotating, scaling and rounding eight vectors, however an operand is stored.

use super::{Codes, FACTORS, GROUP, RUN, SLAB, SPREADS, Sides};
use crate::kernels::simd::{LANES, SHIFTER, Simd, Vector};

pub(super) type Eight<S> = [<S as Vector<LANES>>::F; LANES];

/// The transform multiplies norms by this.
const GAIN: f32 = 2.0 * std::f32::consts::SQRT_2;

/// Rounding 64 values adds at most 4 to their norm, and 181 squared fits an int16.
const BOUNDED_NORM: f32 = 176.9;

#[inline(always)]
fn butterflies<S: Simd>(mut x: Eight<S>) -> Eight<S> {
    for stage in [1, 2, 4] {
        for low in 0..LANES {
            if low & stage == 0 {
                (x[low], x[low | stage]) = (x[low] + x[low | stage], x[low] - x[low | stage]);
            }
        }
    }
    x
}

/// So that a constant does not end up in one value.
#[inline(always)]
fn with_signs<S: Simd>(s: S, mut x: Eight<S>) -> Eight<S> {
    (x[3], x[7]) = (x[3] * s.splat(-1.0), x[7] * s.splat(-1.0));
    x
}

#[inline(always)]
pub(super) fn rotate<S: Simd>(s: S, x: Eight<S>) -> Eight<S> {
    butterflies::<S>(with_signs(s, x))
}

/// What a row's scale must respect.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    largest_code: f32,
    is_bounded: bool,
    /// Whether the step is up to an eighth larger, by a hash of the row's largest value. A weight that
    /// moves slowly is then rounded differently in each step, and training does not learn one rounding.
    shifts: bool,
}

impl Limits {
    pub fn of(codes: Codes) -> Self {
        match codes {
            Codes::BoundedUnsigned => Self { largest_code: 64.0, is_bounded: true, shifts: true },
            Codes::BoundedSigned => Self { largest_code: 127.0, is_bounded: true, shifts: false },
            _ => Self { largest_code: 127.0, is_bounded: false, shifts: false },
        }
    }
}

/// The sizes of the rotated values in each lane.
#[derive(Clone, Copy)]
pub(super) struct Sizes<S: Simd> {
    pub largest: S::U,
    /// For each run, those of the codes in a word's low half and in its high half.
    pub squares: [[S::F; 2]; SLAB / RUN],
}

impl<S: Simd> Sizes<S> {
    #[inline(always)]
    pub fn new(s: S) -> Self {
        Self { largest: s.splat_word(0), squares: [[s.splat(0.0); 2]; SLAB / RUN] }
    }

    /// Counts `x`, which is a part of `run`.
    #[inline(always)]
    pub fn add(&mut self, s: S, run: usize, x: Eight<S>) {
        for (half, squares) in self.squares[run].iter_mut().enumerate() {
            let four = [x[2 * half], x[2 * half + 1], x[2 * half + 4], x[2 * half + 5]];
            let (mut sum, mut largest) = (four[0] * four[0], s.magnitude(four[0]));
            for &x in &four[1..] {
                (sum, largest) = (s.mul_add(x, x, sum), s.max_word(largest, s.magnitude(x)));
            }
            (*squares, self.largest) = (*squares + sum, s.max_word(self.largest, largest));
        }
    }

    /// The scale of each lane's row, whose factor and spread go into one `side` of the `header`. A row that
    /// holds NaN or infinity gets a factor that is not finite.
    #[inline(always)]
    pub fn fit(self, s: S, limits: Limits, header: &mut [Sides], side: usize) -> S::F {
        let (largest, [[a, b], [c, d]]) = (s.with_bits(self.largest), self.squares);
        let mut step = largest / s.splat(limits.largest_code);
        if limits.is_bounded {
            let norm = norm(s, s.max(s.max(a, b), s.max(c, d)), largest, RUN / 2);
            step = s.max(norm / s.splat(BOUNDED_NORM), step);
        }
        if limits.shifts {
            let hash = s.int_to_float((self.largest * s.splat_word(0x9E37_79B1)) >> 16);
            step = step * s.mul_add(hash, s.splat(1.0 / 8.0 / 65536.0), s.splat(1.0));
        }
        // The floor serves a row of zeros.
        let step = s.max(s.splat(1e-37), step);
        let spread = s.sqrt(step) * s.sqrt(norm(s, (a + b) + (c + d), largest, SLAB));
        header[SPREADS][side] = s.to_words(s.bits(spread / s.splat(GAIN)));
        header[FACTORS][side] = s.to_words(s.bits(step / s.splat(GAIN)));
        s.splat(1.0) / step
    }
}

/// The norm of `count` values. Where their `squares` may have left f32's range, it is the most that it could be.
#[inline(always)]
fn norm<S: Simd>(s: S, squares: S::F, largest: S::F, count: usize) -> S::F {
    let most = largest * s.splat((count as f32).sqrt());
    let if_large_enough = s.if_less(largest, s.splat(1e17), s.sqrt(squares), most);
    s.if_less(s.splat(1e-16), largest, if_large_enough, most)
}

/// The two words of `x` times `scale`, with `offset` added to each code.
#[inline(always)]
pub(super) fn words<S: Simd>(s: S, x: &Eight<S>, scale: S::F, offset: u32) -> [S::U; 2] {
    let bias = offset.wrapping_sub(SHIFTER.to_bits()).wrapping_mul(0x0101_0101);
    let mut words = [s.splat_word(bias); 2];
    for (index, &x) in x.iter().enumerate() {
        let code = s.bits(s.mul_add(x, scale, s.splat(SHIFTER)));
        words[index / 4] = words[index / 4] + (code << (8 * (index % 4) as i32));
    }
    words
}

/// The groups in one `run` of a slab of `depth`.
#[inline(always)]
pub(super) fn groups_of_run(depth: usize, run: usize) -> std::ops::Range<usize> {
    run * RUN / GROUP..depth.div_ceil(GROUP).min((run + 1) * RUN / GROUP)
}
