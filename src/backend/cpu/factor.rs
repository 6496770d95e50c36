use std::sync::Arc;

use candle_core::Tensor;
use crc32fast::Hasher;

use super::slices;
use crate::backend::tensors::matrix_dims;
use crate::error::{Error, Result};
use crate::kernels::cast::{Elements, Fp8Tensor};
use crate::kernels::gemm::Matrix;

/// A row-major matrix or its transpose, which the kernels read as it lies.
#[derive(Clone)]
pub(in crate::backend) struct HostFactor {
    values: Values,
    stored_dims: [usize; 2],
    transposed: bool,
}

#[derive(Clone)]
enum Values {
    Fp8(Arc<Fp8Tensor>),
    Unrounded(Tensor),
}

impl HostFactor {
    pub fn fp8(cast: Arc<Fp8Tensor>, dims: [usize; 2]) -> Self {
        Self { values: Values::Fp8(cast), stored_dims: dims, transposed: false }
    }

    pub fn unrounded(matrix: &Tensor) -> Result<Self> {
        let values = Values::Unrounded(matrix.detach().contiguous()?);
        Ok(Self { values, stored_dims: matrix_dims(matrix), transposed: false })
    }

    pub fn t(&self) -> Self {
        Self { transposed: !self.transposed, ..self.clone() }
    }

    pub fn dims(&self) -> [usize; 2] {
        let [rows, cols] = self.stored_dims;
        if self.transposed { [cols, rows] } else { [rows, cols] }
    }

    /// The bytes of a value.
    pub fn width(&self) -> usize {
        match &self.values {
            Values::Fp8(_) => 1,
            Values::Unrounded(tensor) => tensor.dtype().size_in_bytes(),
        }
    }

    pub fn is_fp8(&self) -> bool {
        matches!(self.values, Values::Fp8(_))
    }

    /// The codes of a factor that is not transposed.
    pub fn plain_codes(&self) -> Result<&Fp8Tensor> {
        match &self.values {
            Values::Fp8(cast) if !self.transposed => Ok(cast),
            _ => Err(Error::invalid("a factor", "transposed or unrounded", "plain FP8")),
        }
    }

    pub fn unshared(&self) -> Result<Self> {
        let Values::Unrounded(tensor) = &self.values else { return Ok(self.clone()) };
        Ok(Self { values: Values::Unrounded(tensor.force_contiguous()?), ..*self })
    }

    pub fn add_to(&self, hasher: &mut Hasher) -> Result<()> {
        match &self.values {
            Values::Fp8(cast) => {
                hasher.update(&cast.codes);
                hasher.update(&cast.decode.to_le_bytes());
                Ok(())
            }
            Values::Unrounded(tensor) => slices::with_bytes(tensor, |bytes| hasher.update(bytes)),
        }
    }

    pub fn with_matrix<R>(&self, read: impl FnOnce(Matrix) -> R) -> Result<R> {
        let read = |elements: Elements| {
            let stored = Matrix::new(elements, self.stored_dims[0], self.stored_dims[1]);
            read(if self.transposed { stored.t() } else { stored })
        };
        match &self.values {
            Values::Fp8(cast) => Ok(read(cast.elements())),
            Values::Unrounded(tensor) => slices::with_elements(tensor, read),
        }
    }
}
