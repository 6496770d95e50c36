use std::fmt;

use super::Format;

/// How the operands of a layer's products are rounded to eight bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Recipe {
    /// One scale for each operand: E4M3 for inputs and weights, and E5M2 for gradients. A
    /// token's rounding depends on the largest value of its batch.
    #[default]
    PerTensor,
    /// E4M3 throughout, with one scale for each run of values that a product sums over. A token's
    /// output depends on no other token.
    PerRow,
    /// int8 in place of FP8, after a Hadamard transform, with a scale for each 256 values that a
    /// product sums over. It is closer to f32, and the fastest on a CPU with vector kernels; a GPU refuses it.
    /// Weights, gradients and moments are stored as under [`Self::PerTensor`]. Blocks keep their activations
    /// in eight bits, and run a long input in chunks.
    Int8,
}

impl Recipe {
    pub(crate) const ALL: [Self; 3] = [Self::PerTensor, Self::PerRow, Self::Int8];

    pub(crate) fn gradient_format(self) -> Format {
        match self {
            Self::PerTensor | Self::Int8 => Format::E5M2,
            Self::PerRow => Format::E4M3,
        }
    }

    /// For a matrix whose product sums along its rows.
    pub(crate) fn plain_scaling(self) -> Scaling {
        match self {
            Self::PerTensor | Self::Int8 => Scaling::Whole,
            Self::PerRow => Scaling::Rows,
        }
    }

    /// For one whose product sums down its columns, if that needs a cast of its own.
    pub(crate) fn transposed_scaling(self) -> Option<Scaling> {
        match self {
            Self::PerTensor | Self::Int8 => None,
            Self::PerRow => Some(Scaling::Columns),
        }
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::PerTensor => "per-tensor",
            Self::PerRow => "per-row",
            Self::Int8 => "int8",
        })
    }
}

/// What has a scale in one cast matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Scaling {
    Whole,
    Rows,
    Columns,
}

impl Scaling {
    /// That of the transpose.
    pub fn t(self) -> Self {
        match self {
            Self::Whole => Self::Whole,
            Self::Rows => Self::Columns,
            Self::Columns => Self::Rows,
        }
    }

    /// The number of scales.
    pub fn count(self, [rows, cols]: [usize; 2]) -> usize {
        match self {
            Self::Whole => 1,
            Self::Rows => rows,
            Self::Columns => cols,
        }
    }
}
