use super::Grid;

/// `cuda/kernels/floats.cuh` numbers these in the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
// A word wide, so that moving a span copies whole words: small tensors notice the stalls otherwise.
#[repr(usize)]
pub(crate) enum Encoding {
    /// Holds f64, but moves in f32 steps.
    F64,
    F32,
    F16,
    Bf16,
    ScaledF16,
    ScaledE4m3,
    /// For second moments: like `ScaledF16`, but never below 2^-29 of the block's largest.
    PositiveF16,
    /// For second moments: the square root in UE4M4, never below 2^-19 of the block's largest.
    PositiveRoot8,
}

impl Encoding {
    pub fn width(self) -> usize {
        match self {
            Self::F64 => 8,
            Self::F32 => 4,
            Self::F16 | Self::Bf16 | Self::ScaledF16 | Self::PositiveF16 => 2,
            Self::ScaledE4m3 | Self::PositiveRoot8 => 1,
        }
    }

    pub fn is_scaled(self) -> bool {
        !matches!(self, Self::F64 | Self::F32 | Self::F16 | Self::Bf16)
    }

    pub fn scale_count(self, grid: Grid) -> usize {
        if self.is_scaled() { grid.blocks() } else { 0 }
    }

    pub fn size_in_bytes(self, grid: Grid) -> usize {
        grid.len() * self.width() + 4 * self.scale_count(grid)
    }
}
