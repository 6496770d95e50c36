//! Products of FP8 matrices on the device.

use candle_core::backend::BackendDevice;
use candle_core::{DType, Device, Storage, Tensor};

use super::cast::padded;
use super::{DeviceCodes, WARP, address, driver, launch, vector};
use crate::backend::tensors;
use crate::error::{Error, Result};
use crate::fp8::{Format, Scaling};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Element {
    E4m3,
    E5m2,
    F16,
    Bf16,
    F32,
}

/// In cuBLASLt's column-major terms: `D[m, n] = A[k, m]^T B[k, n]`, the one layout that every FP8
/// card takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// Of A, B and D.
    pub elements: [Element; 3],
    /// Whether the library applies the scales. A plan keeps their addresses.
    pub is_scaled: bool,
}

#[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only the driver reads it"))]
pub(super) struct Call {
    pub problem: Problem,
    /// The addresses of A, B and D.
    pub matrices: [u64; 3],
    /// Those of the factors that decode FP8 operands.
    pub scales: Option<[u64; 2]>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Gemm {
    TensorCores,
    /// Each operand is widened to F16 for the one product, whose sums are then true f32.
    Widened,
}

impl Gemm {
    pub fn on(device: &Device, exact: bool) -> Result<Self> {
        Ok(if exact || driver::architecture(device)? < 89 {
            Self::Widened
        } else {
            Self::TensorCores
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::TensorCores => "cuBLASLt FP8",
            Self::Widened => "cuBLASLt, widened to F16",
        }
    }

    /// `left right^T + bias` in F32, F16 or BF16. On tensor cores, one side must be E4M3.
    pub fn multiply(
        self,
        [left, right]: [&DeviceCodes; 2],
        bias: Option<&Tensor>,
        dtype: DType,
    ) -> Result<Storage> {
        let (rows, cols, device) = (left.rows, right.rows, left.device());
        if left.cols != right.cols || dtype == DType::F64 {
            let found = format!("{} by {} values in {dtype:?}", left.cols, right.cols);
            return Err(Error::invalid(
                "a product",
                found,
                "of equal lengths, in 32 bits or fewer",
            ));
        }
        let encoding = tensors::encoding(dtype)?;
        let is_scaled = self.applies_scales([left, right]);
        if is_scaled && bias.is_none() && cols == padded(cols) {
            return self.padded_product([left, right], dtype);
        }
        let product = self.padded_product([left, right], DType::F32)?;
        let [left_scale, right_scale] =
            [left, right].map(|side| (!is_scaled).then(|| side.decode.clone()));
        let [left_has_rows, right_has_rows] =
            [left, right].map(|side| side.scaling == Scaling::Rows);
        let bias = bias.map(|bias| vector(bias, cols)).transpose()?;
        let out = driver::allocate(device, dtype, rows * cols)?;
        // SAFETY: the product has `rows` padded rows, the bias and `out` have `cols` columns, and
        // each side has one scale or one for each of its rows.
        unsafe {
            launch(
                device,
                "finish_product",
                rows * WARP,
                &[
                    &product,
                    &rows,
                    &cols,
                    &padded(cols),
                    &left_scale,
                    &left_has_rows,
                    &right_scale,
                    &right_has_rows,
                    &bias,
                    &out,
                    &encoding,
                ],
            )
        }?;
        Ok(out)
    }

    /// cuBLASLt takes a vector of scales only on some cards, so those are applied afterwards.
    fn applies_scales(self, operands: [&DeviceCodes; 2]) -> bool {
        self == Self::TensorCores && operands.iter().all(|side| side.scaling == Scaling::Whole)
    }

    /// With padded columns, and unscaled unless [`Self::applies_scales`].
    fn padded_product(self, [left, right]: [&DeviceCodes; 2], dtype: DType) -> Result<Storage> {
        let (m, n, k, device) = (padded(right.rows), left.rows, padded(left.cols), left.device());
        if m * n * k == 0 {
            return Ok(Storage::Cuda(device.as_cuda_device()?.zeros_impl(&(m * n).into(), dtype)?));
        }
        let operand = |side: &DeviceCodes| -> Result<_> {
            Ok(match self {
                Self::Widened => (side.widened()?, Element::F16),
                _ if side.format == Format::E5M2 => (side.codes.clone(), Element::E5m2),
                _ => (side.codes.clone(), Element::E4m3),
            })
        };
        let (a, b, out) =
            (operand(right)?, operand(left)?, driver::allocate(device, dtype, m * n)?);
        let result = match dtype {
            DType::F16 => Element::F16,
            DType::BF16 => Element::Bf16,
            _ => Element::F32,
        };
        let scales = [address(&right.decode, device)?, address(&left.decode, device)?];
        let is_scaled = self.applies_scales([left, right]);
        let call = Call {
            problem: Problem { m, n, k, elements: [a.1, b.1, result], is_scaled },
            matrices: [address(&a.0, device)?, address(&b.0, device)?, driver::address(&out)?],
            scales: is_scaled.then_some(scales),
        };
        // SAFETY: the operands have at least `m` and `n` rows of `k` values, and `out` has `m n`.
        unsafe { driver::multiply(device, &call) }?;
        Ok(out)
    }
}
