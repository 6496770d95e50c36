//! Sums of products that stream their second operands, as a layer's output and its input's gradient do.

use std::ops::Range;

use super::balance::Balance;
use super::mend::{Beside, Rounded, mend};
use super::micro::{Gemm, PANEL, Side};
use super::packed::Packed;
use super::steps::{MOST_PANELS, StepSums};
use super::tile::Tile;
use super::{Matrix, add, few_rows};
use crate::kernels::cast::Elements;
use crate::kernels::floats::{Floats, Unwritten, Width};
use crate::kernels::parallel;
use crate::kernels::scratch::Buffer;
use crate::kernels::simd::vectorised;

/// These bound the packed copy of a first operand, and keep a tile in the second-level cache.
pub(super) const ROWS: usize = 1024;
const DEPTH: usize = 4096;

/// `a b^T`.
#[derive(Clone, Copy)]
pub(crate) struct Term<'a> {
    pub gemm: Gemm,
    pub a: Matrix<'a>,
    pub b: Matrix<'a>,
}

/// At least one term, all with results of one shape.
#[derive(Clone)]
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
    pub(super) fn cols(&self) -> usize {
        self.terms[0].b.rows
    }

    pub(super) fn depth(&self) -> usize {
        self.terms.iter().map(|term| term.a.depth).max().unwrap_or(0)
    }

    /// Writes the products in `tile` to these rows and columns of `output`, with the bias and the addend.
    ///
    /// # Safety
    /// No other thread may use those places meanwhile.
    pub(super) unsafe fn write(
        &self,
        tile: Tile,
        [rows, cols]: [Range<usize>; 2],
        output: &Unwritten,
    ) {
        vectorised!(self.terms[0].gemm.isa, |s| for (index, row) in rows.enumerate() {
            let start = row * self.cols() + cols.start;
            let values = &mut tile.values[index * tile.stride..][..cols.len()];
            if let Some(bias) = self.bias {
                add(values, &bias[cols.start..]);
            }
            if let Some(addend) = self.addend {
                add(values, &addend[start..]);
            }
            // SAFETY: the caller has these places to itself.
            unsafe { output.write(s, start, values) };
        });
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
    let mut balances: Vec<(Matrix, Option<Balance>)> = Vec::new();
    for term in sums.iter().flat_map(|sum| &sum.terms).filter(|term| Balance::suits(term)) {
        if !balances.iter().any(|(a, _)| a.is(term.a)) {
            balances.push((term.a, Balance::of(term.gemm.isa, term.a)));
        }
    }
    let mut sums = sums.to_vec();
    for term in sums.iter_mut().flat_map(|sum| &mut sum.terms) {
        let balance = balances.iter().find(|(a, _)| a.is(term.a) && Balance::suits(term));
        if let Some((_, Some(Balance([of_a, of_b])))) = balance {
            (term.a.balance, term.b.balance) = (of_a, of_b);
        }
    }
    multiply_prepared(&sums)
}

fn multiply_prepared(sums: &[Sum]) -> Vec<Floats> {
    let rows = sums.first().map_or(0, |sum| sum.terms[0].a.rows);
    let outputs = sums.iter().map(|sum| {
        let fits =
            |Term { a, b, .. }: &Term| [a.rows, b.rows, a.depth] == [rows, sum.cols(), b.depth];
        assert!(sum.terms.iter().all(fits) && sum.bias.is_none_or(|bias| bias.len() == sum.cols()));
        Unwritten::new(rows * sum.cols(), if sum.depth() > DEPTH { Width::F32 } else { sum.width })
    });
    let outputs: Vec<_> = outputs.collect();
    if few_rows::serves(sums) {
        few_rows::write(sums, &outputs);
    } else if few_rows::serves_thin(sums) {
        few_rows::write_thin(sums, &outputs);
    } else {
        let (depth, mut buffers) = (sums.iter().map(Sum::depth).fold(1, usize::max), Vec::new());
        for first in (0..rows).step_by(ROWS) {
            for k in (0..depth).step_by(DEPTH) {
                let pass = Pass { rows: first..rows.min(first + ROWS), depths: k..k + DEPTH };
                pass.run(sums, &outputs, &mut buffers);
            }
        }
    }
    // SAFETY: in each case, the tasks over the first depths cover all rows and all columns.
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

        let widest = if self.rows.len() <= 64 { MOST_PANELS * PANEL } else { 3 * PANEL };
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
            let hint = |rows: Range<usize>| {
                for start in rows.map(|row| (self.rows.start + row) * sum.cols() + cols.start) {
                    output.prefetch(start, cols.len());
                    if let Some(addend) = sum.addend {
                        Elements::F32(&addend[start..][..cols.len()]).prefetch();
                    }
                }
            };
            let mut tile = multiply_strip(a, b, panels, total, &hint);
            terms.for_each(|(a, b)| add_strip(a, b, panels, other, &mut tile));
            if is_first {
                // SAFETY: each task takes only its own columns.
                return unsafe { sum.write(tile, [self.rows.clone(), cols], output) };
            }
            vectorised!(a.gemm.isa, |_s| for (index, row) in self.rows.clone().enumerate() {
                // SAFETY: the same, and the pass over the first depths wrote them.
                unsafe {
                    output.add(row * sum.cols() + cols.start, &tile.row(index)[..cols.len()])
                };
            });
        });
    }
}

/// Hints at the memory that some rows of a finished tile go to.
type Hint<'a> = &'a dyn Fn(Range<usize>);

/// Runs the micro-kernel over all slabs, and returns the steps of `b`.
///
/// The memory is idle while it multiplies. So after each panel of `a` it fetches a share of the next slab, and in
/// the last slab what `hint` names.
fn run_slabs(
    a: &Packed,
    b: Matrix,
    panels: &mut Buffer,
    tile: &mut Tile,
    add: bool,
    hint: Hint,
) -> StepSums {
    let (gemm, rows) = (a.gemm, a.matrix.rows);
    let height = if gemm.kernel.follows_shape() { rows.max(1) } else { PANEL };
    let (mut steps, mut slabs) =
        (StepSums::new(gemm, b.rows), gemm.slabs(b).enumerate().peekable());
    while let Some((index, slab)) = slabs.next() {
        let panels = panels.take(gemm.slab_len(slab.rows, slab.depth));
        gemm.pack(slab, Side::B, panels);
        steps.add(panels, slab.depth);
        for first in (0..rows).step_by(height) {
            let own = first..rows.min(first + height);
            match slabs.peek() {
                Some((_, next)) => next.prefetch(first / height, rows.div_ceil(height)),
                None => hint(own.clone()),
            }
            let (a, mut corner) = (a.panels(index, slab.depth, own), tile.corner(first / PANEL, 0));
            gemm.kernel.multiply(a, panels, slab.depth, &mut corner, add || index > 0);
        }
    }
    steps
}

/// `a b^T`, on this thread.
pub(super) fn multiply_strip<'a>(
    a: &Packed,
    b: Matrix,
    panels: &mut Buffer,
    tile: &'a mut Buffer,
    hint: Hint,
) -> Tile<'a> {
    let gemm = a.gemm;
    let mut tile = Tile::new(tile, a.matrix.rows, b.rows, b.depth);
    let steps = run_slabs(a, b, panels, &mut tile, false, hint).finish(b.row_scales);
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
    if a.gemm.is_exact() && a.matrix.row_scales.is_empty() && b.row_scales.is_empty() {
        run_slabs(a, b, panels, total, true, &drop);
    } else {
        let tile = multiply_strip(a, b, panels, other, &drop);
        vectorised!(a.gemm.isa, |_s| add(total.values, tile.values));
    }
}
