//! A quantized matrix on the device, which is decoded for each use.

use candle_core::{DType, Device, Tensor};

use super::floats::served;
use super::{launch, output, runs_of_rows};
use crate::backend::tensors::{self, converted};
use crate::error::Result;
use crate::fp8::WeightFormat;
use crate::kernels::quantized::{Layout, QuantizedMatrix};

#[derive(Clone)]
pub(in crate::backend) struct DeviceQuantized {
    pub format: WeightFormat,
    pub dims: [usize; 2],
    /// As on the host.
    words: Tensor,
}

impl DeviceQuantized {
    pub fn upload(matrix: &QuantizedMatrix, device: &Device) -> Result<Self> {
        Ok(Self {
            format: matrix.format,
            dims: matrix.dims,
            words: Tensor::new(matrix.words(), device)?,
        })
    }

    pub fn device(&self) -> &Device {
        self.words.device()
    }

    /// All rows, or those at some I64 indexes, of which one value stands for a row of zeros.
    pub fn decode(&self, chosen: Option<(&Tensor, i64)>, dtype: DType) -> Result<Tensor> {
        let ([height, width], layout) = (self.dims, Layout::of(self.format));
        let (indexes, padding) =
            (chosen.map(|(indexes, _)| indexes.clone()), chosen.map_or(-1, |(_, padding)| padding));
        let count = indexes.as_ref().map_or(height, Tensor::elem_count);
        let (out, encoding) = (
            output(self.device(), served(dtype), &[count, width])?,
            tensors::encoding(served(dtype))?,
        );
        // SAFETY: the words have this layout, `out` has a row for each index, and the kernel checks each index.
        unsafe {
            launch(
                self.device(),
                "decode_quantized",
                runs_of_rows(count, width),
                &[
                    &self.words,
                    &height,
                    &width,
                    &layout.row_words(width),
                    &layout.scale_words(),
                    &layout.low_bits,
                    &layout.high_bits,
                    &layout.is_nested,
                    &layout.is_fine,
                    &(layout.offset as usize),
                    &indexes,
                    &count,
                    &padding,
                    &out,
                    &encoding,
                ],
            )
        }?;
        converted(&out, dtype)
    }
}
