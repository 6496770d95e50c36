//! Summing again, in f32, what an integer micro-kernel's rounding may have spoilt.

mod blocks;
mod lines;

use super::matrix::Matrix;
use super::micro::{Gemm, PANEL, Rounding};
use super::tile::Tile;

/// An operand, and how it was rounded.
#[derive(Clone, Copy)]
pub(super) struct Rounded<'a> {
    pub matrix: Matrix<'a>,
    /// For each panel, what one integer step of each row is worth over the whole depth. Empty if
    /// nothing was rounded.
    pub steps: &'a [[f32; PANEL]],
}

/// The outputs beside which one output's rounding must be small.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Beside {
    RowAndColumn,
    /// A row of the product then has the same bits whatever the other rows are.
    Row,
}

/// Mends `tile`, the product of `a` and `b`.
pub(super) fn mend(gemm: Gemm, a: Rounded, b: Rounded, beside: Beside, tile: &mut Tile) {
    match gemm.kernel.rounding() {
        None => {}
        Some(Rounding::Int16) => blocks::mend(gemm.isa, a, b, beside, tile),
        Some(Rounding::Int8) => lines::mend(gemm, a, b, beside, tile),
    }
}
