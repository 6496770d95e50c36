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

/// When the lines of an int8 product are summed again.
#[derive(Clone, Copy)]
pub(super) struct Tolerance {
    /// The relative error of per-tensor FP8 on ordinary data.
    error: f32,
    /// How far single lines may exceed that, where the lines as a whole keep to it.
    slack: f32,
}

impl Tolerance {
    pub const FORWARD: Self = Self { error: 0.037, slack: 1.0 };
    /// A head checks its predictions itself.
    pub const LOGITS: Self = Self { slack: 1.7, ..Self::FORWARD };
    /// Gradients are in E5M2. On a real model, more than one line in a hundred of FP8's exceeds this slack.
    pub const BACKWARD: Self = Self { error: 0.059, slack: 1.7 };
}

/// Mends `tile`, the product of `a` and `b`.
pub(super) fn mend(gemm: Gemm, a: Rounded, b: Rounded, beside: Beside, tile: &mut Tile) {
    match gemm.kernel.rounding() {
        None => {}
        Some(Rounding::Int16) => blocks::mend(gemm.isa, a, b, beside, tile),
        Some(Rounding::Int8) => lines::mend(gemm, a, b, beside, tile),
    }
}
