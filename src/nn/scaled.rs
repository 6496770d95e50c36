//! FP8 tensors and their product, for people who write their own layers.

use candle_core::{DType, Device, Tensor};

use crate::backend::tensors::{self, copied_storage, untracked};
use crate::backend::{self, Arithmetic, Backend, Cast, Factor, Output};
use crate::error::{Error, Result};
use crate::fp8::{Format, Recipe};

/// One of the two 8-bit formats of the OCP standard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fp8Format {
    /// Three bits of mantissa, up to 448.
    E4M3,
    /// Two bits of mantissa, up to 57344.
    E5M2,
}

/// A tensor at one byte a value: each is its code's value times a scale.
///
/// It is a constant, with no part in candle's graph. For a product with gradients, use
/// [`nn::ops::fp8_linear`](crate::nn::ops::fp8_linear). Clones share the codes.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use msamp::{Fp8Format, Recipe, ScaledTensor};
///
/// let x = Tensor::new(&[[896f32, -2.0], [0.5, 3.0]], &Device::Cpu)?;
/// let x = ScaledTensor::cast(&x, Fp8Format::E4M3, Recipe::PerTensor)?;
/// assert_eq!(x.scale()?.to_scalar::<f32>()?, 2.0);
/// assert_eq!(x.codes()?.to_vec2::<u8>()?, [[0x7E, 0xB8], [0x28, 0x3C]]);
/// assert_eq!(x.matmul_t(&x, DType::F32)?.to_vec2::<f32>()?[1], [442.0, 9.25]);
/// # Ok::<(), msamp::Error>(())
/// ```
#[derive(Clone)]
pub struct ScaledTensor {
    factor: Factor,
    dims: Vec<usize>,
    format: Fp8Format,
    recipe: Recipe,
    device: Device,
}

impl ScaledTensor {
    /// Rounds a float tensor to nearest, on its device, under scales that map the largest
    /// magnitudes onto the format's. A row of [`Recipe::PerRow`] is the last dimension.
    ///
    /// NaN or infinity makes its scale NaN, and so all the values that share it.
    /// [`Recipe::Int8`] has no FP8 form, and is refused.
    pub fn cast(tensor: &Tensor, format: Fp8Format, recipe: Recipe) -> Result<Self> {
        if recipe == Recipe::Int8 {
            return Err(Error::invalid(
                "a scaled tensor's recipe",
                recipe,
                "per-tensor or per-row",
            ));
        }
        tensors::encoding(tensor.dtype())?;
        let stored = match format {
            Fp8Format::E4M3 => Format::E4M3,
            Fp8Format::E5M2 => Format::E5M2,
        };
        let device = tensor.device().clone();
        let factor = backend::of(&device)?.cast(tensor, Cast::to(stored, recipe))?.take_plain();
        Ok(Self { factor, dims: tensor.dims().to_vec(), format, recipe, device })
    }

    /// The shape of the tensor that was cast.
    pub fn dims(&self) -> &[usize] {
        &self.dims
    }

    /// The format of the codes.
    pub fn format(&self) -> Fp8Format {
        self.format
    }

    /// A copy of the codes, as U8.
    pub fn codes(&self) -> Result<Tensor> {
        Ok(self.backend()?.codes(&self.factor)?.reshape(self.dims())?)
    }

    /// A copy of the F32 factors that turn the codes' values into true ones: a scalar, or `[.., 1]`
    /// with one for each row. That of a row of zeros is zero.
    pub fn scale(&self) -> Result<Tensor> {
        let scales = copied_storage(&self.backend()?.scales(&self.factor)?)?;
        let mut dims = self.dims.clone();
        match dims.last_mut() {
            Some(width) if self.factor.has_row_scales() => *width = 1,
            _ => dims.clear(),
        }
        Ok(untracked(scales, &dims))
    }

    /// The values, in a float `dtype`.
    pub fn dequantize(&self, dtype: DType) -> Result<Tensor> {
        tensors::encoding(dtype)?;
        Ok(self.backend()?.dequantize(&self.factor, dtype)?.reshape(self.dims())?)
    }

    /// `self` times the transpose of `matrix`, in a float `dtype`: `[.., k]` and `[n, k]` give
    /// `[.., n]`. It sums along the rows of both, so their formats and recipes may differ.
    ///
    /// It takes the device's fastest GEMM, as a converted layer does.
    pub fn matmul_t(&self, matrix: &Self, dtype: DType) -> Result<Tensor> {
        tensors::encoding(dtype)?;
        let dims = match (self.dims.split_last(), matrix.dims()) {
            (Some((depth, leading)), [rows, width]) if depth == width => {
                [leading, &[*rows]].concat()
            }
            _ => {
                let found = format!("{:?} and {:?}", self.dims, matrix.dims);
                return Err(Error::WrongShape {
                    name: "the operands of `matmul_t`".to_owned(),
                    found,
                    expected: "they must be [.., k] and [n, k]".to_owned(),
                });
            }
        };
        tensors::require_same_device("matmul_t", &self.device, &matrix.device)?;
        let output = Output { dtype, bias: None, arithmetic: Arithmetic::Fastest };
        Ok(untracked(self.backend()?.multiply(&self.factor, &matrix.factor, output)?, &dims))
    }

    fn backend(&self) -> Result<&'static dyn Backend> {
        backend::of(&self.device)
    }
}

impl std::fmt::Debug for ScaledTensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ScaledTensor[{:?}; {:?}, {}]", self.dims, self.format, self.recipe)
    }
}
