//! Dropout whose mask is a function of a key and of each value's position.

use super::memory;
use super::parallel::TASK_ELEMENTS;
use super::simd::{Isa, Simd, Vector, each_vector, vectorised};
use crate::fp8::NoiseKey;

/// Zeroes each value with probability `drop_p`, and scales up the others.
pub(crate) fn masked(isa: Isa, x: &[f32], drop_p: f32, key: NoiseKey) -> Vec<f32> {
    let (threshold, gain) = (drop_p * (1 << 24) as f32, 1.0 / (1.0 - drop_p));
    let [y] = memory::generate(x.len(), TASK_ELEMENTS, |range, [y]| {
        let ((start, stride), x) = (key.child(range.start as u64).sequence(), &x[range]);
        let stride = stride | 1;
        vectorised!(isa, |s| {
            let first =
                s.splat_word(start) + s.words([0, 1, 2, 3, 4, 5, 6, 7]) * s.splat_word(stride);
            each_vector!(x.len(), |at| {
                let counter = first + s.splat_word(stride.wrapping_mul(at.start as u32));
                // MurmurHash3's finalizer, whose upper bits are complete without its last shift.
                let mixed = (counter ^ (counter >> 16)) * s.splat_word(0x85EB_CA6B);
                let mixed = (mixed ^ (mixed >> 13)) * s.splat_word(0xC2B2_AE35);
                let factor = s.if_less(
                    s.int_to_float(mixed >> 8),
                    s.splat(threshold),
                    s.splat(0.0),
                    s.splat(gain),
                );
                s.store(y, at, s.load(x, at) * factor);
            });
        });
    });
    y
}
