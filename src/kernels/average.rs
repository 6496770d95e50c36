//! One step of an exponential average.

use super::cast::Elements;
use super::parallel::{self, TASK_ELEMENTS};
use super::scratch::Buffer;
use super::simd::Isa;

/// `average += share * (weight - average)`, in f32.
pub(crate) fn blend(isa: Isa, average: &mut [f32], weight: Elements, share: f32) {
    let tasks = average.chunks_mut(TASK_ELEMENTS).enumerate();
    parallel::for_each_with(tasks, Buffer::default, |buffer, (index, average)| {
        let part = weight.exact(index * TASK_ELEMENTS, average.len());
        let weight = part.as_f32(isa, buffer.take(average.len()));
        for (average, &weight) in average.iter_mut().zip(weight) {
            *average += share * (weight - *average);
        }
    });
}
