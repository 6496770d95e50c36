use std::ops::Range;

use super::buffer::Buffer;
use super::matrix::Matrix;
use super::mend::Rounded;
use super::micro::{Gemm, PANEL};
use super::steps::StepSums;
use crate::kernels::{memory, parallel};

/// A whole operand, packed.
pub(super) struct Packed<'a> {
    pub gemm: Gemm,
    pub matrix: Matrix<'a>,
    words: &'a [f32],
    /// For each panel, if the micro-kernel rounds.
    steps: Vec<[f32; PANEL]>,
}

impl<'a> Packed<'a> {
    pub fn new(gemm: Gemm, matrix: Matrix<'a>, buffer: &'a mut Buffer, threaded: bool) -> Self {
        let len = gemm.slabs(matrix).map(|slab| gemm.slab_len(slab.rows, slab.depth)).sum();
        let words = if threaded && len > parallel::TASK_ELEMENTS {
            // Each task clears its own part, in its own cache, while the other threads do theirs.
            let words = buffer.take_unwritten(len);
            parallel::for_each(parts(gemm, matrix, words).into_iter(), |(part, panels)| {
                gemm.kernel.pack(part, memory::cleared(panels));
            });
            // SAFETY: the parts cover the words, and each has been cleared.
            unsafe { words.assume_init_mut() }
        } else {
            let words = buffer.take(len);
            for (part, panels) in parts(gemm, matrix, words) {
                gemm.kernel.pack(part, panels);
            }
            words
        };
        let mut packed = Self { gemm, words, matrix, steps: Vec::new() };
        let mut steps = StepSums::new(gemm, matrix.rows);
        for (index, slab) in gemm.slabs(matrix).enumerate() {
            steps.add(packed.panels(index, slab.depth, 0..matrix.rows), slab.depth);
        }
        packed.steps = steps.finish(matrix);
        packed
    }

    /// The panels of `rows`, which start on a panel, in slab `index` of the given depth.
    pub fn panels(&self, index: usize, depth: usize, rows: Range<usize>) -> &'a [f32] {
        let gemm = self.gemm;
        let slab = &self.words[index * gemm.slab_len(self.matrix.rows, gemm.kernel.slab())..];
        &slab[gemm.slab_len(rows.start, depth)..gemm.slab_len(rows.end, depth)]
    }

    /// How `rows`, which start on a panel, were rounded.
    pub fn rounded(&self, rows: Range<usize>) -> Rounded<'_> {
        let steps = self.steps.get(rows.start / PANEL..rows.end.div_ceil(PANEL));
        Rounded { matrix: self.matrix.rows(rows), steps: steps.unwrap_or_default() }
    }
}

/// An operand in pieces of a few panels, each with its share of the packed `words`.
fn parts<'a, T>(
    gemm: Gemm,
    matrix: Matrix<'a>,
    mut words: &'a mut [T],
) -> Vec<(Matrix<'a>, &'a mut [T])> {
    const GROUP: usize = 4 * PANEL;
    let mut parts = Vec::new();
    for slab in gemm.slabs(matrix) {
        for first in (0..slab.rows).step_by(GROUP) {
            let part = slab.rows(first..first + GROUP);
            let panels;
            (panels, words) = words.split_at_mut(gemm.slab_len(part.rows, part.depth));
            parts.push((part, panels));
        }
    }
    assert!(words.is_empty());
    parts
}
