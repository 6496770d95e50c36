//! The backward of a scatter that overwrites.

use super::memory::generate;
use super::parallel::{self, rows_per_task};

/// The gradients of the base and of the source. `dy` is `[outer, targets, inner]`, and `index` is
/// `[outer, sources, inner]`, where an entry out of range was passed over. No size is zero.
pub(crate) fn backward<I: Copy + Into<i64> + Sync>(
    dy: &[f32],
    index: &[I],
    [targets, sources, inner]: [usize; 3],
) -> [Vec<f32>; 2] {
    let (base_len, source_len) = (targets * inner, sources * inner);
    let count = rows_per_task(base_len.max(source_len));
    let [mut for_base] =
        generate(dy.len(), count * base_len, |range, [copy]| copy.copy_from_slice(&dy[range]));
    let mut for_source = vec![0.0; index.len()];
    let tasks =
        for_base.chunks_mut(count * base_len).zip(for_source.chunks_mut(count * source_len));
    parallel::for_each(tasks.zip(index.chunks(count * source_len)), |((bases, sources), index)| {
        let slices = sources.chunks_mut(source_len).zip(index.chunks(source_len));
        for (base, (source, index)) in bases.chunks_mut(base_len).zip(slices) {
            // Going backwards, the value that was written last takes the gradient and leaves none.
            for (source, index) in source.chunks_mut(inner).zip(index.chunks(inner)).rev() {
                for (offset, (source, &target)) in source.iter_mut().zip(index).enumerate() {
                    let target = target.into() as usize;
                    if target < targets {
                        *source = std::mem::take(&mut base[target * inner + offset]);
                    }
                }
            }
        }
    });
    [for_base, for_source]
}
