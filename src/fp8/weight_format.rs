use std::fmt;

use candle_core::DType;

/// How a constant weight is held in memory, or stored in a GGUF file. The names are llama.cpp's.
///
/// A quantized format divides each row into blocks. A block has a small integer for each weight, and the scales
/// that turn those into values. A K-quant's block has 256 weights, and any other's has 32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WeightFormat {
    /// 32 bits a weight.
    F32,
    /// 16 bits a weight.
    F16,
    /// 16 bits a weight, with the range of F32.
    Bf16,
    /// 8.5 bits a weight, with a fifth of FP8's error.
    Q8_0,
    /// 6.6 bits a weight.
    Q6K,
    /// 6 bits a weight. msamp reads it, and does not make it.
    Q5_1,
    /// 5.5 bits a weight, and more accurate than [`Self::Q5_0`].
    Q5K,
    /// 5.5 bits a weight.
    Q5_0,
    /// 5 bits a weight. msamp reads it, and does not make it.
    Q4_1,
    /// 4.5 bits a weight, and more accurate than [`Self::Q4_0`].
    Q4K,
    /// 4.5 bits a weight.
    Q4_0,
    /// 3.4 bits a weight. msamp reads it, and does not make it.
    Q3K,
    /// 2.6 bits a weight. msamp reads it, and does not make it.
    Q2K,
}

impl WeightFormat {
    /// Whether it has blocks of integers, and not floats.
    pub fn is_quantized(self) -> bool {
        self.block_len() > 1
    }

    /// The weights in a block. A row must be whole blocks.
    pub(crate) fn block_len(self) -> usize {
        match self {
            Self::F32 | Self::F16 | Self::Bf16 => 1,
            Self::Q8_0 | Self::Q5_1 | Self::Q5_0 | Self::Q4_1 | Self::Q4_0 => 32,
            Self::Q6K | Self::Q5K | Self::Q4K | Self::Q3K | Self::Q2K => 256,
        }
    }

    /// The dtype that has its exact values.
    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::F16 => DType::F16,
            Self::Bf16 => DType::BF16,
            _ => DType::F32,
        }
    }

    /// Whether floats can be rounded to it.
    pub(crate) fn can_be_made(self) -> bool {
        !matches!(self, Self::Q5_1 | Self::Q4_1 | Self::Q3K | Self::Q2K)
    }

    /// This format if it divides rows of `width`, or else the one with more bits that `llama-quantize` would
    /// take. `None` if no blocks divide them.
    pub(crate) fn for_rows_of(self, width: usize) -> Option<Self> {
        let fallback = if self == Self::Q4K { Self::Q5_0 } else { Self::Q8_0 };
        [self, fallback].into_iter().find(|format| width.is_multiple_of(format.block_len()))
    }
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_uppercase().replace('K', "_K"))
    }
}
