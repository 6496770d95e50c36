//! Casting matrices to FP8 on the device.

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};

use super::{Argument, Floats, RUN, THREADS, WARP, launch, output, vector};
use crate::backend::Encoded;
use crate::error::Result;
use crate::fp8::{Format, Scaling};

/// As in `cast.cu`.
const TILE: usize = 64;

/// A matrix in FP8, padded with zeros to multiples of 16 rows and columns.
#[derive(Clone)]
pub(in crate::backend) struct DeviceCodes {
    pub(super) rows: usize,
    pub(super) cols: usize,
    pub(super) format: Format,
    pub(super) codes: Tensor,
    pub(super) scaling: Scaling,
    /// An F32 for each scale, in a buffer of its own because cuBLASLt wants it aligned.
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

/// For each scale, the bits of the largest magnitude, as U32.
pub(super) fn largest(tensor: &Tensor, scaling: Scaling) -> Result<Tensor> {
    /// The rows that one thread walks down.
    const STRIP: usize = 32;
    let Floats { values, encoding, rows, width } = Floats::new(tensor)?;
    let (count, device) = (rows * width, values.device());
    let largest = Tensor::zeros(scaling.count([rows, width]), DType::U32, device)?;
    // SAFETY: there are `rows` rows of `width` values, and a place in `largest` for each scale.
    unsafe {
        match scaling {
            Scaling::Whole => {
                // More groups would only queue at the one atomic.
                let threads = count.div_ceil(RUN).min(2048 * THREADS);
                launch(device, "find_largest", threads, &[&values, &encoding, &count, &largest])
            }
            Scaling::Rows => launch(
                device,
                "find_largest_of_rows",
                rows * WARP,
                &[&values, &encoding, &rows, &width, &largest],
            ),
            Scaling::Columns => launch(
                device,
                "find_largest_of_columns",
                rows.div_ceil(STRIP) * width.div_ceil(RUN),
                &[&values, &encoding, &rows, &width, &STRIP, &largest],
            ),
        }
    }?;
    Ok(largest)
}

/// Which results one pass over a matrix should give.
#[derive(Clone, Copy)]
pub(super) struct Pass {
    pub format: Format,
    pub scaling: Scaling,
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
    /// Casts `tensor`, as rows of its last dimension, under the scales of its own maxima.
    pub fn over(self, tensor: &Tensor) -> Result<PassResult> {
        let x = Floats::new(tensor)?;
        self.under(&x.values, &largest(&x.values, self.scaling)?)
    }

    /// The same under the scales of maxima in the form that [`largest`] gives.
    pub fn under(self, tensor: &Tensor, largest: &Tensor) -> Result<PassResult> {
        let (x, Self { format, scaling, .. }) = (Floats::new(tensor)?, self);
        let (rows, cols, device) = (x.rows, x.width, x.device());
        let count = scaling.count([rows, cols]);
        let (largest, decode) = (largest.reshape(count)?, output(device, DType::F32, &[count])?);
        let allocate = |wanted: bool, dims, scaling| {
            wanted.then(|| DeviceCodes::unset(dims, format, scaling, &decode)).transpose()
        };
        let plain = allocate(self.plain, [rows, cols], scaling)?;
        let transposed = allocate(self.transposed, [cols, rows], scaling.t())?;
        let health = self.health.then(|| Tensor::zeros(3, DType::I64, device)).transpose()?;
        let [codes, turned] = [&plain, &transposed].map(|own| Some(own.as_ref()?.codes.clone()));
        let (threads, is_e5m2) = (tile_threads(rows, cols), format == Format::E5M2);
        let matrix: [&dyn Argument; 4] = [&x.values, &x.encoding, &rows, &cols];
        if scaling == Scaling::Whole {
            let rest: [&dyn Argument; 6] = [&largest, &is_e5m2, &codes, &turned, &decode, &health];
            // SAFETY: `x` has these rows and columns, and the codes have them padded.
            unsafe { launch(device, "cast_to_fp8", threads, &[&matrix[..], &rest].concat()) }?;
        } else {
            let (encode, by_columns) =
                (output(device, DType::F32, &[count])?, scaling == Scaling::Columns);
            let rest: [&dyn Argument; 6] =
                [&encode, &by_columns, &is_e5m2, &codes, &turned, &health];
            // SAFETY: as above, and the three vectors have an entry for each row or each column.
            unsafe {
                launch(
                    device,
                    "fit_scales",
                    count,
                    &[&largest, &count, &is_e5m2, &encode, &decode],
                )?;
                launch(device, "cast_lines_to_fp8", threads, &[&matrix[..], &rest].concat())
            }?;
        }
        Ok(PassResult { plain, transposed, health })
    }
}

impl DeviceCodes {
    fn unset(dims: [usize; 2], format: Format, scaling: Scaling, decode: &Tensor) -> Result<Self> {
        let codes = output(decode.device(), DType::U8, &dims.map(padded))?;
        let [rows, cols] = dims;
        Ok(Self { rows, cols, format, codes, scaling, decode: decode.clone(), _token: None })
    }

    pub(super) fn holding(self, token: Option<Arc<()>>) -> Self {
        Self { _token: token, ..self }
    }

    pub fn scaling(&self) -> Scaling {
        self.scaling
    }

    pub fn dims(&self) -> [usize; 2] {
        [self.rows, self.cols]
    }

    /// The inverse of [`Self::encoded`], for E4M3.
    pub fn assemble(Encoded { codes, scales }: &Encoded, scaling: Scaling) -> Result<Self> {
        let (rows, cols) = codes.dims2()?;
        let whole = Tensor::zeros((padded(rows), padded(cols)), DType::U8, codes.device())?;
        if codes.elem_count() > 0 {
            whole.narrow(0, 0, rows)?.slice_set(&codes.contiguous()?, 1, 0)?;
        }
        let decode = match vector(scales, scaling.count([rows, cols]))? {
            none if none.elem_count() == 0 => none,
            scales => scales.force_contiguous()?,
        };
        Ok(Self { rows, cols, format: Format::E4M3, codes: whole, scaling, decode, _token: None })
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

    /// The scales of rows stay behind.
    pub fn transposed(&self) -> Result<Self> {
        let Self { rows, cols, codes, .. } = self;
        let (scaling, decode) = match self.scaling {
            Scaling::Rows => (Scaling::Whole, Tensor::ones(1, DType::F32, self.device())?),
            other => (other.t(), self.decode.clone()),
        };
        let turned = Self::unset([*cols, *rows], self.format, scaling, &decode)?;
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
        if self.rows * self.cols == 0 {
            return Ok(Tensor::zeros((self.rows, self.cols), DType::F32, self.device())?);
        }
        let decode = self.decode.unsqueeze(usize::from(self.scaling == Scaling::Rows))?;
        Ok(self.unpadded(&self.widened()?)?.to_dtype(DType::F32)?.broadcast_mul(&decode)?)
    }
}
