//! Packing an operand whose columns are stored one after another. A vector holds one depth of eight rows.

use std::cell::RefCell;

use bytemuck::{Pod, cast_slice_mut};

use super::rounding::{Eight, Sizes, groups_of_run, rotate, words};
use super::{GROUP, HEADER, RUN, SLAB, Sides, Target};
use crate::kernels::cast::with_widener;
use crate::kernels::gemm::matrix::Matrix;
use crate::kernels::gemm::micro::PANEL;
use crate::kernels::memory::prefetch_ahead;
use crate::kernels::scratch::Buffer;
use crate::kernels::simd::{LANES, Simd, enabled};

/// The rows that are copied together first. Read in place, a stride of a power of two would put all
/// their depths in a few sets of the cache.
const ROWS: usize = 6 * PANEL;

/// The depths that are being fetched while one is copied.
const AHEAD: usize = 32;

/// One depth of those rows.
type Depth<T> = [[T; LANES]; ROWS / LANES];

/// The rotated vectors of eight rows, by group and by their place in it.
type Rotated<S> = [[Eight<S>; LANES]; SLAB / GROUP];

pub(super) fn pack<S: Simd>(s: S, slab: Matrix, target: Target, panels: &mut [Sides]) {
    thread_local! {
        static COPIED: RefCell<Buffer> = RefCell::default();
    }
    assert!(slab.balance.is_empty());
    COPIED.with_borrow_mut(|space| {
        enabled!(s, {
            let mut rotated = [[[s.splat(0.0); LANES]; LANES]; SLAB / GROUP];
            for (index, panels) in panels.chunks_mut(ROWS / PANEL * target.lines).enumerate() {
                let part = slab.rows(index * ROWS..(index + 1) * ROWS);
                with_widener!(s, part.elements, |values, widen| {
                    let copied = copy(values, part, space);
                    for vector in 0..part.rows.next_multiple_of(PANEL) / LANES {
                        let sizes = rotate_rows(s, copied, vector, &widen, &mut rotated);
                        let panel = &mut panels[vector / 2 * target.lines..][..target.lines];
                        round(s, &rotated, sizes, target, panel, vector % 2);
                    }
                });
            }
        });
    });
}

/// The stored values of `part`, with zeros up to whole panels and whole groups.
#[inline(always)]
fn copy<'a, T: Pod>(values: &[T], part: Matrix, space: &'a mut Buffer) -> &'a [Depth<T>] {
    let depths: &mut [Depth<T>] = cast_slice_mut(space.take(SLAB * ROWS));
    let depths = &mut depths[..part.depth.next_multiple_of(GROUP)];
    let zeros_from = if part.rows.is_multiple_of(PANEL) { part.depth } else { 0 };
    bytemuck::fill_zeroes(&mut depths[zeros_from..]);
    part.depths(0..AHEAD).prefetch(0, 1);
    for (k, depth) in depths[..part.depth].iter_mut().enumerate() {
        let stored = &values[k * part.stride..][..part.rows];
        prefetch_ahead(
            stored.as_ptr().wrapping_add(AHEAD * part.stride).cast(),
            size_of_val(stored),
        );
        depth.as_flattened_mut()[..part.rows].copy_from_slice(stored);
    }
    depths
}

/// Rotates the rows of one `vector` of each depth.
#[inline(always)]
fn rotate_rows<S: Simd, T: Copy>(
    s: S,
    depths: &[Depth<T>],
    vector: usize,
    widen: &impl Fn([T; LANES]) -> S::F,
    rotated: &mut Rotated<S>,
) -> Sizes<S> {
    let (mut sizes, groups) = (Sizes::new(s), depths.as_chunks::<GROUP>().0);
    for run in 0..SLAB / RUN {
        for group in groups_of_run(depths.len(), run) {
            for (place, rotated) in rotated[group].iter_mut().enumerate() {
                let mut x = [s.splat(0.0); LANES];
                for (index, x) in x.iter_mut().enumerate() {
                    *x = widen(groups[group][index * LANES + place][vector]);
                }
                let x = rotate(s, x);
                sizes.add(s, run, x);
                *rotated = x;
            }
        }
    }
    sizes
}

#[inline(always)]
fn round<S: Simd>(
    s: S,
    rotated: &Rotated<S>,
    sizes: Sizes<S>,
    target: Target,
    panel: &mut [Sides],
    side: usize,
) {
    let (header, lines) = panel.split_at_mut(HEADER);
    let scale = sizes.fit(s, target.limits, header, side);
    for (lines, group) in lines.as_chunks_mut::<{ GROUP / 4 }>().0.iter_mut().zip(rotated) {
        for (place, x) in group.iter().enumerate() {
            let [low, high] = words(s, x, scale, target.offset);
            (lines[place][side], lines[LANES + place][side]) = (s.to_words(low), s.to_words(high));
        }
    }
}
