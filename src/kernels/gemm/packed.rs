use std::ops::Range;

use super::matrix::Matrix;
use super::mend::Rounded;
use super::micro::{Gemm, PANEL, Side};
use super::steps::{MOST_PANELS, StepSums};
use crate::kernels::parallel;
use crate::kernels::scratch::Buffer;

/// A whole operand, packed.
pub(super) struct Packed<'a> {
    pub gemm: Gemm,
    pub matrix: Matrix<'a>,
    words: &'a [f32],
    /// For each panel, if the micro-kernel rounds.
    steps: Vec<[f32; PANEL]>,
}

impl<'a> Packed<'a> {
    pub fn new(
        gemm: Gemm,
        matrix: Matrix<'a>,
        side: Side,
        buffer: &'a mut Buffer,
        threaded: bool,
    ) -> Self {
        let len = gemm.slabs(matrix).map(|slab| gemm.slab_len(slab.rows, slab.depth)).sum();
        let words = buffer.take(len);
        let parts = parts(gemm, matrix, words).into_iter();
        let pack = |(part, panels)| gemm.pack(part, side, panels);
        if threaded && len > parallel::TASK_ELEMENTS {
            parallel::for_each(parts, pack);
        } else {
            parts.for_each(pack);
        }
        let mut packed = Self { gemm, words, matrix, steps: Vec::new() };
        for first in (0..matrix.rows).step_by(MOST_PANELS * PANEL) {
            let part = matrix.rows(first..first + MOST_PANELS * PANEL);
            let mut steps = StepSums::new(gemm, part.rows);
            for (index, slab) in gemm.slabs(part).enumerate() {
                steps.add(packed.panels(index, slab.depth, first..first + part.rows), slab.depth);
            }
            packed.steps.extend(steps.finish(part.row_scales));
        }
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
fn parts<'a>(
    gemm: Gemm,
    matrix: Matrix<'a>,
    mut words: &'a mut [f32],
) -> Vec<(Matrix<'a>, &'a mut [f32])> {
    const GROUP: usize = 6 * PANEL;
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
