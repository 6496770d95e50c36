//! Products of FP8 matrices on the device.

use candle_core::{DType, Device, Storage, Tensor};

use super::{DeviceCodes, Floats, Path, Paths, address, driver, launch, padded, runs_of_rows};
use crate::backend::{Arithmetic, tensors};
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
    /// Whether the tensor cores keep a whole sum, instead of adding its parts in f32.
    pub accumulates_fast: bool,
}

#[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only the driver reads it"))]
pub(super) struct Call {
    pub problem: Problem,
    /// The addresses of A, B and D.
    pub matrices: [u64; 3],
    /// Those of the factors that decode FP8 operands.
    pub scales: Option<[u64; 2]>,
    /// That of a matrix like D, to add.
    pub addend: Option<u64>,
}

/// What becomes of a product.
#[derive(Clone, Copy)]
pub(super) struct Finish<'a> {
    /// Added to every row.
    pub bias: Option<&'a Tensor>,
    /// Of the product's shape.
    pub addend: Option<&'a Tensor>,
    /// F32, F16 or BF16.
    pub dtype: DType,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Gemm {
    TensorCores,
    FastAccumulation,
    /// Each operand is widened to F16 for the one product, whose sums are then true f32.
    Widened,
}

impl Gemm {
    pub fn on(device: &Device, arithmetic: Arithmetic) -> Result<Self> {
        let paths = Paths::of(device)?;
        Ok(match arithmetic {
            Arithmetic::FastAccumulation if paths.has(Path::FastAccumulation) => {
                Self::FastAccumulation
            }
            Arithmetic::FastAccumulation | Arithmetic::Fastest if paths.has(Path::Fp8Products) => {
                Self::TensorCores
            }
            _ => Self::Widened,
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::TensorCores => "cuBLASLt FP8",
            Self::FastAccumulation => "cuBLASLt FP8, fast accumulation",
            Self::Widened => "cuBLASLt, widened to F16",
        }
    }

    /// `left right^T`, finished. On tensor cores, one side must be E4M3.
    pub fn multiply(self, [left, right]: [&DeviceCodes; 2], finish: Finish) -> Result<Storage> {
        let (rows, cols, device, dtype) = (left.rows, right.rows, left.device(), finish.dtype);
        if left.cols != right.cols || dtype == DType::F64 {
            let found = format!("{} by {} values in {dtype:?}", left.cols, right.cols);
            return Err(Error::internal(format_args!("there is no product of {found}")));
        }
        let (encoding, is_scaled) = (tensors::encoding(dtype)?, self.applies_scales([left, right]));
        let addend = finish.addend.map(|own| Floats::of_len(own, rows * cols)).transpose()?;
        let added = addend.as_ref().map(|own| address(&own.values, device)).transpose()?;
        // The plans assume the alignment of a whole buffer.
        let adds_itself = added.is_none_or(|start| start.is_multiple_of(256) && left.cols > 0)
            && addend.as_ref().is_none_or(|own| own.encoding == encoding);
        if is_scaled && finish.bias.is_none() && cols == padded(cols) && adds_itself {
            // SAFETY: the addend has the product's shape and dtype.
            return unsafe { self.padded_product([left, right], added, dtype) };
        }
        // SAFETY: there is no addend.
        let product = unsafe { self.padded_product([left, right], None, DType::F32) }?;
        let [left_scale, right_scale] =
            [left, right].map(|side| (!is_scaled).then(|| side.decode.clone()));
        let [left_has_rows, right_has_rows] =
            [left, right].map(|side| side.scaling == Scaling::Rows);
        let bias = finish.bias.map(|bias| Floats::of_len(bias, cols)).transpose()?;
        let out = driver::allocate(device, dtype, rows * cols)?;
        // SAFETY: the product has `rows` padded rows, the bias, the addend and `out` have `cols`
        // columns, and each side has one scale or one for each of its rows.
        unsafe {
            launch(
                device,
                "finish_product",
                runs_of_rows(rows, cols),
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
                    &addend,
                    &out,
                    &encoding,
                ],
            )
        }?;
        Ok(out)
    }

    /// cuBLASLt takes a vector of scales only on some cards, so those are applied afterwards.
    fn applies_scales(self, operands: [&DeviceCodes; 2]) -> bool {
        self != Self::Widened && operands.iter().all(|side| side.scaling == Scaling::Whole)
    }

    /// With padded columns, and unscaled unless [`Self::applies_scales`].
    ///
    /// # Safety
    /// `addend` must be the address of a matrix like the result.
    unsafe fn padded_product(
        self,
        [left, right]: [&DeviceCodes; 2],
        addend: Option<u64>,
        dtype: DType,
    ) -> Result<Storage> {
        let (m, n, k, device) = (padded(right.rows), left.rows, padded(left.cols), left.device());
        if m * n * k == 0 {
            return tensors::zeroed_storage(dtype, m * n, device);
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
        let accumulates_fast = self == Self::FastAccumulation;
        let call = Call {
            problem: Problem { m, n, k, elements: [a.1, b.1, result], is_scaled, accumulates_fast },
            addend,
            matrices: [address(&a.0, device)?, address(&b.0, device)?, driver::address(&out)?],
            scales: is_scaled.then_some(scales),
        };
        // SAFETY: the operands have at least `m` and `n` rows of `k` values, and `out` and the addend `m n`.
        unsafe { driver::multiply(device, &call) }?;
        Ok(out)
    }
}
