//! One tensor of a GGUF file.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Tensor};

use super::header::Listed;
use crate::backend::tensors::from_bytes;
use crate::backend::{HOST, Quantized, Weight, block_bytes, device};
use crate::error::{Error, Result};
use crate::file::OpenFile;
use crate::fp8::WeightFormat::{self, *};

/// The types that msamp reads, by their numbers in a file.
const TYPES: [(u32, WeightFormat); 13] = [
    (0, F32),
    (1, F16),
    (30, Bf16),
    (8, Q8_0),
    (6, Q5_0),
    (7, Q5_1),
    (2, Q4_0),
    (3, Q4_1),
    (10, Q2K),
    (11, Q3K),
    (12, Q4K),
    (13, Q5K),
    (14, Q6K),
];

/// The others, to name in an error.
#[rustfmt::skip]
const OTHER_TYPES: [(u32, &str); 20] = [
    (9, "Q8_1"), (15, "Q8_K"), (16, "IQ2_XXS"), (17, "IQ2_XS"), (18, "IQ3_XXS"), (19, "IQ1_S"), (20, "IQ4_NL"),
    (21, "IQ3_S"), (22, "IQ2_S"), (23, "IQ4_XS"), (24, "I8"), (25, "I16"), (26, "I32"), (27, "I64"), (28, "F64"),
    (29, "IQ1_M"), (34, "TQ1_0"), (35, "TQ2_0"), (39, "MXFP4"), (40, "NVFP4"),
];

#[derive(Clone)]
pub(crate) struct GgufTensor {
    pub file: Arc<OpenFile>,
    pub name: String,
    pub format: WeightFormat,
    pub dims: Vec<usize>,
    pub(super) bytes: Range<u64>,
    /// The width of its heads, if the file has each head's two halves interleaved.
    pub interleaved_heads: Option<usize>,
    /// Whether the file has each value plus one.
    pub is_plus_one: bool,
}

impl GgufTensor {
    /// It fails unless the file has all its bytes, in a type that msamp reads.
    pub(super) fn new(
        file: &Arc<OpenFile>,
        data_start: u64,
        Listed { name, dims, type_id, offset }: Listed,
    ) -> Result<Self> {
        let Some(&(_, format)) = TYPES.iter().find(|(id, _)| *id == type_id) else {
            let known = OTHER_TYPES.iter().find(|(id, _)| *id == type_id);
            let kind =
                known.map_or(format!("the unknown type {type_id}"), |(_, kind)| (*kind).to_owned());
            let supported = TYPES.map(|(_, format)| format.to_string()).join(", ");
            return Err(Error::unreadable(
                &file.path,
                format_args!("`{name}` in {kind}"),
                supported,
            ));
        };
        let (len, block_len) = (
            dims.iter().fold(1, |len: u64, &dim| len.saturating_mul(dim)),
            format.block_len() as u64,
        );
        if len == 0 || !dims[dims.len() - 1].is_multiple_of(block_len) {
            return Err(Error::corrupt(
                &file.path,
                format_args!("`{name}` has the shape {dims:?}, which {format} cannot hold"),
            ));
        }
        let start = data_start.saturating_add(offset);
        let end =
            start.saturating_add((len / block_len).saturating_mul(block_bytes(format) as u64));
        if end > file.size {
            let reason = format_args!(
                "it is cut short: `{name}` ends at byte {end}, and the file at {}",
                file.size
            );
            return Err(Error::corrupt(&file.path, reason));
        }
        let dims = dims.into_iter().map(|dim| dim as usize).collect();
        Ok(Self {
            file: file.clone(),
            name,
            format,
            dims,
            bytes: start..end,
            interleaved_heads: None,
            is_plus_one: false,
        })
    }

    /// That of its exact values.
    pub fn dtype(&self) -> DType {
        self.format.dtype()
    }

    /// On the host, in the file's own order. Only a matrix stays quantized.
    pub fn as_in_file(&self) -> Result<Weight> {
        self.file.require_unchanged()?;
        let (len, cols) = (self.dims.iter().product::<usize>(), self.dims[self.dims.len() - 1]);
        if !self.format.is_quantized() {
            device::prepare_heap(len * block_bytes(self.format));
            let mut bytes = vec![0u8; len * block_bytes(self.format)];
            self.file.read_at(self.bytes.start, &mut bytes)?;
            let bytes = Tensor::new(bytes, &HOST)?;
            return from_bytes(&bytes, self.dtype(), &self.dims).map(Weight::Tensor);
        }
        let read = |offset: usize, out: &mut [u8]| {
            self.file.read_at(self.bytes.start + offset as u64, out)
        };
        let blocks = Quantized::read(self.format, [len / cols, cols], read)?;
        if self.dims.len() == 2 {
            return Ok(blocks.into());
        }
        Ok(Weight::Tensor(blocks.values(DType::F32)?.reshape(&self.dims[..])?))
    }

    /// On the host, as transformers would have it. Its heads divide its rows.
    pub fn read(&self) -> Result<Weight> {
        let mut weight = self.as_in_file()?;
        if let Some(width) = self.interleaved_heads {
            let source = |row: usize| {
                row - row % width + 2 * (row % (width / 2)) + row % width / (width / 2)
            };
            weight = match weight.quantized() {
                Some(blocks) => blocks.reordered(source)?.into(),
                None => {
                    let order =
                        Tensor::from_iter((0..self.dims[0]).map(|row| source(row) as u32), &HOST)?;
                    Weight::Tensor(weight.exact_values()?.index_select(&order, 0)?)
                }
            };
        }
        if self.is_plus_one {
            weight = Weight::Tensor((weight.exact_values()? - 1.0)?);
        }
        Ok(weight)
    }
}
