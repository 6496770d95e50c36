use std::sync::Arc;

use candle_core::Tensor;
use crc32fast::Hasher;

use super::slices;
use crate::backend::tensors::matrix_dims;
use crate::error::{Error, Result};
use crate::fp8::Scaling;
use crate::kernels::fp8_matrix::Fp8Matrix;
use crate::kernels::gemm::Matrix;
use crate::kernels::quantized::QuantizedMatrix;

/// A row-major matrix or its transpose, which the kernels read as it lies.
#[derive(Clone)]
pub(in crate::backend) struct HostFactor {
    values: Values,
    stored_dims: [usize; 2],
    transposed: bool,
}

#[derive(Clone)]
enum Values {
    Fp8(Arc<Fp8Matrix>),
    Quantized(Arc<QuantizedMatrix>),
    Unrounded(Tensor),
}

impl HostFactor {
    pub fn fp8(cast: Arc<Fp8Matrix>) -> Self {
        Self { stored_dims: cast.dims, values: Values::Fp8(cast), transposed: false }
    }

    pub fn quantized(blocks: Arc<QuantizedMatrix>) -> Self {
        Self { stored_dims: blocks.dims, values: Values::Quantized(blocks), transposed: false }
    }

    pub fn unrounded(matrix: &Tensor) -> Result<Self> {
        let values = Values::Unrounded(matrix.detach().contiguous()?);
        Ok(Self { values, stored_dims: matrix_dims(matrix), transposed: false })
    }

    /// The scales of rows stay behind.
    pub fn t(&self) -> Self {
        Self { transposed: !self.transposed, ..self.clone() }
    }

    pub fn dims(&self) -> [usize; 2] {
        let [rows, cols] = self.stored_dims;
        if self.transposed { [cols, rows] } else { [rows, cols] }
    }

    /// About the bytes of a value.
    pub fn width(&self) -> usize {
        match &self.values {
            Values::Fp8(_) | Values::Quantized(_) => 1,
            Values::Unrounded(tensor) => tensor.dtype().size_in_bytes(),
        }
    }

    pub fn is(&self, other: &Self) -> bool {
        let is_shared = match (&self.values, &other.values) {
            (Values::Fp8(own), Values::Fp8(other)) => Arc::ptr_eq(own, other),
            (Values::Unrounded(own), Values::Unrounded(other)) => own.id() == other.id(),
            _ => false,
        };
        is_shared && self.transposed == other.transposed
    }

    pub fn is_transposed(&self) -> bool {
        self.transposed
    }

    pub fn is_fp8(&self) -> bool {
        matches!(self.values, Values::Fp8(_))
    }

    /// The codes of a factor that is not transposed.
    pub fn plain_codes(&self) -> Result<&Fp8Matrix> {
        match &self.values {
            Values::Fp8(cast) if !self.transposed => Ok(cast),
            _ => Err(Error::internal("a factor is transposed or unrounded, and not plain FP8")),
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
                hasher.update(bytemuck::cast_slice(&cast.scales));
                Ok(())
            }
            Values::Quantized(blocks) => {
                hasher.update(bytemuck::cast_slice(blocks.words()));
                Ok(())
            }
            Values::Unrounded(tensor) => slices::with_bytes(tensor, |bytes| hasher.update(bytes)),
        }
    }

    /// [`Self::with_matrix`] of several factors at once.
    pub fn with_matrices<R>(factors: &[Self], read: impl FnOnce(&[Matrix]) -> R) -> Result<R> {
        fn lock_rest<R>(
            rest: &[HostFactor],
            held: &[Matrix],
            read: impl FnOnce(&[Matrix]) -> R,
        ) -> Result<R> {
            let Some((next, rest)) = rest.split_first() else { return Ok(read(held)) };
            next.with_matrix(|matrix| lock_rest(rest, &[held, &[matrix]].concat(), read))?
        }
        lock_rest(factors, &[], read)
    }

    pub fn with_matrix<R>(&self, read: impl FnOnce(Matrix) -> R) -> Result<R> {
        let read = |stored: Matrix| read(if self.transposed { stored.t() } else { stored });
        let [rows, cols] = self.stored_dims;
        match &self.values {
            Values::Fp8(cast) if self.transposed && cast.scaling == Scaling::Rows => {
                Ok(read(cast.unscaled()))
            }
            Values::Fp8(cast) => Ok(read(cast.matrix())),
            Values::Quantized(blocks) => Ok(read(blocks.matrix())),
            Values::Unrounded(tensor) => {
                slices::with_elements(tensor, |elements| read(Matrix::new(elements, rows, cols)))
            }
        }
    }
}
