//! The layouts of a panel that vector micro-kernels share, and the walk over pairs of panels.

pub(super) mod floats;
#[cfg(target_arch = "x86_64")]
pub(super) mod integers;
pub(super) mod rotated;

use super::micro::PANEL;
use super::tile::Tile;

/// One word for each row of a panel.
pub(super) type Line = [f32; PANEL];

/// Gives `multiply` each panel of `a` with up to `GROUP` of `b`, and their corner of `tile`. It reads
/// the larger operand once, and the smaller one repeatedly from cache.
pub(super) fn each_pair<const GROUP: usize>(
    a: &[f32],
    b: &[f32],
    panel_len: usize,
    tile: &mut Tile,
    multiply: impl Fn(&[Line], &[Line], Tile),
) {
    let (a, b): (&[Line], &[Line]) = (bytemuck::cast_slice(a), bytemuck::cast_slice(b));
    let lines = panel_len / PANEL;
    let mut pair = |(i, a), (j, b)| multiply(a, b, tile.corner(i, j * GROUP));
    let (rows, cols) = (a.chunks(lines).enumerate(), b.chunks(GROUP * lines).enumerate());
    if a.len() >= b.len() {
        rows.for_each(|a| cols.clone().for_each(|b| pair(a, b)));
    } else {
        cols.for_each(|b| rows.clone().for_each(|a| pair(a, b)));
    }
}
