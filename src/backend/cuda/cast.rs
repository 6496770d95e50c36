//! Casting matrices to FP8 on the device.

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};

use super::{Floats, RUN, THREADS, launch, output, vector};
use crate::backend::Encoded;
use crate::error::Result;
use crate::fp8::Format;

/// As in `cast.cu`.
const TILE: usize = 64;

/// A matrix in FP8, padded with zeros to multiples of 16 rows and columns.
#[derive(Clone)]
pub(in crate::backend) struct DeviceCodes {
    pub(super) rows: usize,
    pub(super) cols: usize,
    pub(super) format: Format,
    pub(super) codes: Tensor,
    /// One F32, in a buffer of its own because cuBLASLt wants it aligned.
    pub(super) decode: Tensor,
    /// Counts a transposed weight that a graph keeps.
    _token: Option<Arc<()>>,
}

pub(super) fn padded(size: usize) -> usize {
    size.next_multiple_of(RUN)
}

fn tile_threads(rows: usize, cols: usize) -> usize {
    (rows.div_ceil(TILE) * cols.div_ceil(TILE)).max(1) * THREADS
}

/// The bits of the largest magnitude, as one U32.
pub(super) fn largest(tensor: &Tensor) -> Result<Tensor> {
    let x = Floats::new(tensor)?;
    let (count, largest) = (tensor.elem_count(), Tensor::zeros(1, DType::U32, x.device())?);
    // More groups would only queue at the one atomic.
    let threads = count.div_ceil(RUN).min(2048 * THREADS);
    // SAFETY: `x` has `count` values.
    unsafe {
        launch(x.device(), "find_largest", threads, &[&x.values, &x.encoding, &count, &largest])
    }?;
    Ok(largest)
}

/// Which results one pass over a matrix should give.
#[derive(Clone, Copy)]
pub(super) struct Pass {
    pub format: Format,
    pub plain: bool,
    pub transposed: bool,
    pub health: bool,
}

pub(super) struct PassResult {
    pub plain: Option<DeviceCodes>,
    pub transposed: Option<DeviceCodes>,
    /// Three I64: the bits of the maximum, and the numbers of values flushed and saturated.
    pub health: Option<Tensor>,
}

impl Pass {
    /// Casts `tensor`, as rows of its last dimension, under the scale of its own maximum.
    pub fn over(self, tensor: &Tensor) -> Result<PassResult> {
        let x = Floats::new(tensor)?;
        self.under(&x.values, &largest(&x.values)?)
    }

    /// The same under the scale of a maximum in the form that [`largest`] gives.
    pub fn under(self, tensor: &Tensor, largest: &Tensor) -> Result<PassResult> {
        let x = Floats::new(tensor)?;
        let (rows, cols, device) = (x.rows, x.width, x.device());
        let largest = largest.to_dtype(DType::U32)?.reshape(1)?;
        let decode = output(device, DType::F32, &[1])?;
        let allocate = |wanted: bool, rows: usize, cols: usize| {
            wanted.then(|| DeviceCodes::unset(rows, cols, self.format, &decode)).transpose()
        };
        let (plain, transposed) =
            (allocate(self.plain, rows, cols)?, allocate(self.transposed, cols, rows)?);
        let health = self.health.then(|| Tensor::zeros(3, DType::I64, device)).transpose()?;
        let codes = [&plain, &transposed].map(|matrix| Some(matrix.as_ref()?.codes.clone()));
        // SAFETY: `x` has these rows and columns, and the codes have them padded.
        unsafe {
            launch(
                device,
                "cast_to_fp8",
                tile_threads(rows, cols),
                &[
                    &x.values,
                    &x.encoding,
                    &rows,
                    &cols,
                    &largest,
                    &(self.format == Format::E5M2),
                    &codes[0],
                    &codes[1],
                    &decode,
                    &health,
                ],
            )
        }?;
        Ok(PassResult { plain, transposed, health })
    }
}

impl DeviceCodes {
    fn unset(rows: usize, cols: usize, format: Format, decode: &Tensor) -> Result<Self> {
        let codes = output(decode.device(), DType::U8, &[padded(rows), padded(cols)])?;
        Ok(Self { rows, cols, format, codes, decode: decode.clone(), _token: None })
    }

    pub(super) fn holding(self, token: Option<Arc<()>>) -> Self {
        Self { _token: token, ..self }
    }

    pub fn dims(&self) -> [usize; 2] {
        [self.rows, self.cols]
    }

    /// The inverse of [`Self::encoded`], for E4M3.
    pub fn assemble(Encoded { codes, scales }: &Encoded) -> Result<Self> {
        let (rows, cols) = codes.dims2()?;
        let whole = Tensor::zeros((padded(rows), padded(cols)), DType::U8, codes.device())?;
        if codes.elem_count() > 0 {
            whole.narrow(0, 0, rows)?.slice_set(&codes.contiguous()?, 1, 0)?;
        }
        let decode = vector(scales, 1)?.force_contiguous()?;
        Ok(Self { rows, cols, format: Format::E4M3, codes: whole, decode, _token: None })
    }

    /// The codes without their padding, and the factor that decodes them.
    pub fn encoded(&self) -> Result<Encoded> {
        Ok(Encoded { codes: self.unpadded(&self.codes)?, scales: self.decode.clone() })
    }

    fn unpadded(&self, matrix: &Tensor) -> Result<Tensor> {
        Ok(matrix.narrow(0, 0, self.rows)?.narrow(1, 0, self.cols)?)
    }

    pub(super) fn device(&self) -> &Device {
        self.codes.device()
    }

    pub fn transposed(&self) -> Result<Self> {
        let Self { rows, cols, codes, .. } = self;
        let turned = Self::unset(*cols, *rows, self.format, &self.decode)?;
        let threads = tile_threads(*rows, *cols);
        // SAFETY: both matrices are padded, and aligned as whole buffers are.
        unsafe {
            launch(self.device(), "transpose_codes", threads, &[codes, rows, cols, &turned.codes])
        }?;
        Ok(turned)
    }

    /// The padded codes' unscaled values, in F16.
    pub(super) fn widened(&self) -> Result<Tensor> {
        let (device, count) = (self.device(), self.codes.elem_count());
        let (halves, is_e5m2) =
            (output(device, DType::F16, self.codes.dims())?, self.format == Format::E5M2);
        // SAFETY: both have `count` values, a multiple of a run, and are aligned as whole buffers are.
        unsafe {
            launch(device, "widen_codes", count / RUN, &[&self.codes, &count, &is_e5m2, &halves])
        }?;
        Ok(halves)
    }

    pub fn dequantize(&self) -> Result<Tensor> {
        Ok(self.unpadded(&self.widened()?)?.to_dtype(DType::F32)?.broadcast_mul(&self.decode)?)
    }
}
