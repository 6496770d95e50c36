//! Sums of products that stream their second operands, as a layer's output and its input's gradient do.

use std::ops::Range;

use super::mend::{Beside, Rounded, mend};
use super::micro::{Gemm, PANEL, Side};
use super::packed::Packed;
use super::steps::StepSums;
use super::tile::Tile;
use super::{Matrix, add};
use crate::kernels::floats::{Floats, Unwritten, Width};
use crate::kernels::memory::prefetch_ahead;
use crate::kernels::parallel;
use crate::kernels::scratch::Buffer;
use crate::kernels::simd::vectorised;

/// These bound the packed copy of a first operand, and keep a tile in the second-level cache.
const ROWS: usize = 1024;
const DEPTH: usize = 4096;

/// `a b^T`.
#[derive(Clone, Copy)]
pub(crate) struct Term<'a> {
    pub gemm: Gemm,
    pub a: Matrix<'a>,
    pub b: Matrix<'a>,
}

/// At least one term, all with results of one shape.
pub(crate) struct Sum<'a> {
    pub terms: Vec<Term<'a>>,
    /// Added to every row.
    pub bias: Option<&'a [f32]>,
    /// Of the result's shape.
    pub addend: Option<&'a [f32]>,
    /// A very deep sum stays in f32 regardless.
    pub width: Width,
}

impl Sum<'_> {
    fn cols(&self) -> usize {
        self.terms[0].b.rows
    }

    fn depth(&self) -> usize {
        self.terms.iter().map(|term| term.a.depth).max().unwrap_or(0)
    }
}

/// `a b^T`, plus `bias` in every row, row-major.
pub(crate) fn multiply(gemm: Gemm, a: Matrix, b: Matrix, bias: Option<&[f32]>) -> Vec<f32> {
    let sum = Sum { terms: vec![Term { gemm, a, b }], bias, addend: None, width: Width::F32 };
    multiply_sums(&[sum]).remove(0).into_f32()
}

/// Each of `sums`, row-major. They have one number of rows. An `a` that several terms share is
/// packed once.
pub(crate) fn multiply_sums(sums: &[Sum]) -> Vec<Floats> {
    let rows = sums.first().map_or(0, |sum| sum.terms[0].a.rows);
    let outputs = sums.iter().map(|sum| {
        let fits =
            |Term { a, b, .. }: &Term| [a.rows, b.rows, a.depth] == [rows, sum.cols(), b.depth];
        assert!(sum.terms.iter().all(fits) && sum.bias.is_none_or(|bias| bias.len() == sum.cols()));
        Unwritten::new(rows * sum.cols(), if sum.depth() > DEPTH { Width::F32 } else { sum.width })
    });
    let outputs: Vec<_> = outputs.collect();
    let (depth, mut buffers) = (sums.iter().map(Sum::depth).fold(1, usize::max), Vec::new());
    for first in (0..rows).step_by(ROWS) {
        for k in (0..depth).step_by(DEPTH) {
            let pass = Pass { rows: first..rows.min(first + ROWS), depths: k..k + DEPTH };
            pass.run(sums, &outputs, &mut buffers);
        }
    }
    // SAFETY: the passes over the first depths cover all rows, and their strips all columns.
    outputs.into_iter().map(|output| unsafe { output.finish() }).collect()
}

/// The part of the sums whose first operands are packed at one time.
struct Pass {
    rows: Range<usize>,
    depths: Range<usize>,
}

impl Pass {
    fn run(&self, sums: &[Sum], outputs: &[Unwritten], buffers: &mut Vec<Buffer>) {
        let is_first = self.depths.start == 0;
        let is_left = |term: &&Term| is_first || term.a.depth > self.depths.start;
        let is_shared = |x: &Term, y: &Term| x.a.is(y.a) && x.gemm.name() == y.gemm.name();
        let mut distinct: Vec<&Term> = Vec::new();
        for term in sums.iter().flat_map(|sum| &sum.terms).filter(is_left) {
            if !distinct.iter().any(|known| is_shared(known, term)) {
                distinct.push(term);
            }
        }
        buffers.resize_with(buffers.len().max(distinct.len()), Buffer::default);
        let packed = distinct.iter().zip(buffers).map(|(term, buffer)| {
            let a = term.a.rows(self.rows.clone()).depths(self.depths.clone());
            Packed::new(term.gemm, a, Side::A, buffer, true)
        });
        let packed: Vec<_> = packed.collect();

        let widest = if self.rows.len() <= 64 { 15 * PANEL } else { 3 * PANEL };
        let all_cols = sums.iter().map(Sum::cols).sum();
        let mut strips = Vec::new();
        for (sum, output) in sums.iter().zip(outputs) {
            let widths = sum.terms.iter().map(|term| term.gemm);
            let width = Gemm::common_strip_width(widths, all_cols, widest);
            let firsts = (0..sum.cols()).step_by(width);
            strips.extend(firsts.map(|first| (sum, output, first..sum.cols().min(first + width))));
        }
        let scratch = <[Buffer; 3]>::default;
        parallel::for_each_with(strips.into_iter(), scratch, |space, (sum, output, cols)| {
            let [panels, total, other] = space;
            let mut terms = sum.terms.iter().filter(is_left).map(|term| {
                let index = distinct.iter().position(|known| is_shared(known, term));
                let b = term.b.rows(cols.clone()).depths(self.depths.clone());
                (&packed[index.expect("every term has been packed")], b)
            });
            let Some((a, b)) = terms.next() else { return };
            let mut tile = multiply_strip(a, b, panels, total);
            terms.for_each(|(a, b)| add_strip(a, b, panels, other, &mut tile));
            vectorised!(a.gemm.isa, |s| for (index, row) in self.rows.clone().enumerate() {
                let start = row * sum.cols() + cols.start;
                let values = &mut tile.values[index * tile.stride..][..cols.len()];
                let ahead = start + 16 * sum.cols();
                output.prefetch(ahead, cols.len());
                if is_first {
                    if let Some(bias) = sum.bias {
                        add(values, &bias[cols.start..]);
                    }
                    if let Some(addend) = sum.addend {
                        prefetch_ahead(addend.as_ptr().wrapping_add(ahead).cast(), 4 * cols.len());
                        add(values, &addend[start..]);
                    }
                    // SAFETY: each task takes only its own columns.
                    unsafe { output.write(s, start, values) };
                } else {
                    // SAFETY: the same, and the pass over the first depths wrote them.
                    unsafe { output.add(start, values) };
                }
            });
        });
    }
}

/// Runs the micro-kernel over all slabs, and returns the steps of `b`.
fn run_slabs(a: &Packed, b: Matrix, panels: &mut Buffer, tile: &mut Tile, add: bool) -> StepSums {
    let gemm = a.gemm;
    let mut steps = StepSums::new(gemm, b.rows);
    for (index, slab) in gemm.slabs(b).enumerate() {
        let panels = panels.take(gemm.slab_len(slab.rows, slab.depth));
        gemm.kernel.pack(slab, Side::B, panels);
        steps.add(panels, slab.depth);
        let a = a.panels(index, slab.depth, 0..a.matrix.rows);
        gemm.kernel.multiply(a, panels, slab.depth, tile, add || index > 0);
    }
    steps
}

/// `a b^T`, on this thread.
pub(super) fn multiply_strip<'a>(
    a: &Packed,
    b: Matrix,
    panels: &mut Buffer,
    tile: &'a mut Buffer,
) -> Tile<'a> {
    let gemm = a.gemm;
    let mut tile = Tile::new(tile, a.matrix.rows, b.rows, b.depth);
    let steps = run_slabs(a, b, panels, &mut tile, false).finish(b);
    tile.apply_scales(gemm.isa, a.matrix, b);
    // Rows that were scaled apart must not meet here.
    let beside = if a.matrix.row_scales.is_empty() { gemm.beside } else { Beside::Row };
    mend(
        gemm,
        a.rounded(0..a.matrix.rows),
        Rounded { matrix: b, steps: &steps },
        beside,
        &mut tile,
    );
    tile
}

/// Adds `a b^T` to `total`. A product that is scaled or mended afterwards takes a tile in `other`.
fn add_strip(a: &Packed, b: Matrix, panels: &mut Buffer, other: &mut Buffer, total: &mut Tile) {
    if a.gemm.kernel.rounding().is_none()
        && a.matrix.row_scales.is_empty()
        && b.row_scales.is_empty()
    {
        run_slabs(a, b, panels, total, true);
    } else {
        let tile = multiply_strip(a, b, panels, other);
        vectorised!(a.gemm.isa, |_s| add(total.values, tile.values));
    }
}
