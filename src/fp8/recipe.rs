use std::fmt;

use super::Format;

/// Which values of a matrix share a scale when it is cast to FP8.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Recipe {
    /// One scale for each operand: E4M3 for inputs and weights, and E5M2 for gradients. It is the
    /// fastest, but a token's rounding depends on the largest value of its batch.
    #[default]
    PerTensor,
    /// E4M3 throughout, with one scale for each run of values that a product sums over. A token's
    /// output depends on no other token.
    PerRow,
}

impl Recipe {
    pub(crate) const ALL: [Self; 2] = [Self::PerTensor, Self::PerRow];

    pub(crate) fn gradient_format(self) -> Format {
        match self {
            Self::PerTensor => Format::E5M2,
            Self::PerRow => Format::E4M3,
        }
    }

    /// For a matrix whose product sums along its rows.
    pub(crate) fn plain_scaling(self) -> Scaling {
        match self {
            Self::PerTensor => Scaling::Whole,
            Self::PerRow => Scaling::Rows,
        }
    }

    /// For one whose product sums down its columns, if that needs a cast of its own.
    pub(crate) fn transposed_scaling(self) -> Option<Scaling> {
        match self {
            Self::PerTensor => None,
            Self::PerRow => Some(Scaling::Columns),
        }
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::PerTensor => "per-tensor",
            Self::PerRow => "per-row",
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
