//! The forms in which a layer holds its weight.

use candle_core::{DType, Tensor};

use super::{Factor, Quantized, tensors};
use crate::error::Result;

#[derive(Clone)]
pub(crate) enum Weight {
    Tensor(Tensor),
    /// One that never trains, of which the layer keeps nothing else.
    Constant(Constant),
    /// The FP8 copy of a master that the ranks hold between them.
    Sharded(Fp8Weight),
}

/// A constant weight in a format of its own.
#[derive(Clone)]
pub(crate) enum Constant {
    /// Cast for the products of one recipe.
    Fp8(Factor),
    Quantized(Quantized),
}

#[derive(Clone)]
pub(crate) struct Fp8Weight {
    pub plain: Factor,
    /// Only if the recipe casts that apart, so that the weight trains as a whole one does.
    pub transposed: Option<Factor>,
}

impl From<Quantized> for Weight {
    fn from(blocks: Quantized) -> Self {
        Self::Constant(Constant::Quantized(blocks))
    }
}

impl Weight {
    pub fn tensor(&self) -> Option<&Tensor> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    pub fn quantized(&self) -> Option<&Quantized> {
        if let Self::Constant(Constant::Quantized(blocks)) = self { Some(blocks) } else { None }
    }

    /// Its codes, if it is in FP8.
    pub fn cast(&self) -> Option<&Factor> {
        match self {
            Self::Constant(Constant::Fp8(plain)) | Self::Sharded(Fp8Weight { plain, .. }) => {
                Some(plain)
            }
            _ => None,
        }
    }

    /// As a matrix.
    pub fn dims(&self) -> [usize; 2] {
        match self {
            Self::Tensor(tensor) => tensors::matrix_dims(tensor),
            Self::Constant(Constant::Quantized(blocks)) => blocks.dims(),
            Self::Constant(Constant::Fp8(plain)) | Self::Sharded(Fp8Weight { plain, .. }) => {
                plain.dims()
            }
        }
    }

    /// Outside the graph. A tensor that has `dtype` is not copied.
    pub fn values(&self, dtype: DType) -> Result<Tensor> {
        match self {
            Self::Tensor(tensor) => tensors::converted(tensor, dtype),
            Self::Constant(Constant::Quantized(blocks)) => blocks.values(dtype),
            Self::Constant(Constant::Fp8(plain)) | Self::Sharded(Fp8Weight { plain, .. }) => {
                plain.0.backend()?.dequantize(plain, dtype)
            }
        }
    }

    /// Its values with nothing rounded: a tensor's in its own dtype, and any other's in F32.
    pub fn exact_values(&self) -> Result<Tensor> {
        self.tensor().map_or_else(|| self.values(DType::F32), |tensor| Ok(tensor.detach()))
    }

    /// The values of some `rows`, in F32 on the host. No others of a quantized weight are decoded.
    pub fn rows(&self, rows: impl IntoIterator<Item = u32>) -> Result<Tensor> {
        let indexes = Tensor::from_iter(rows, &super::HOST)?;
        let rows = match self.quantized() {
            Some(blocks) => blocks.rows_at(&indexes.to_device(blocks.device())?, DType::F32)?,
            None => {
                let all = self.exact_values()?.contiguous()?;
                all.index_select(&indexes.to_device(all.device())?, 0)?
            }
        };
        tensors::converted(&rows.to_device(&super::HOST)?, DType::F32)
    }
}
