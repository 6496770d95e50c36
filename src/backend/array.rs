//! Block-scaled arrays on whichever device holds them, and their form as plain tensors.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use candle_core::{CpuStorage, DType, Device, Storage, Tensor};

use super::cuda::DeviceBlocks;
use super::{HOST, Held, SparseRows, tensors};
use crate::error::Result;
use crate::fp8::{Encoding, Grid};
use crate::kernels::blocks::Blocks;

/// The part of a back end that stores low-bit data. [`Array`] and [`SparseRows`] are its fronts.
pub(crate) trait Arrays {
    fn zeros(&self, encoding: Encoding, grid: Grid, device: &Device) -> Result<Array>;

    fn encode(&self, tensor: &Tensor, encoding: Encoding) -> Result<Array>;

    fn transcode(&self, array: &Array, encoding: Encoding) -> Result<Array>;

    fn decode(&self, array: &Array, dims: &[usize]) -> Result<Tensor> {
        let plain = self.transcode(array, Encoding::F32)?;
        tensors::from_bytes(&plain.parts(0..array.grid().rows)?[0], DType::F32, dims)
    }

    fn split_array(&self, array: &Array, rows: Range<usize>) -> Result<Vec<Tensor>>;

    fn join_array(&self, encoding: Encoding, grid: Grid, parts: &[Tensor]) -> Result<Array>;

    fn sum_rows(&self, indices: &Tensor, values: &Tensor, grid: Grid) -> Result<SparseRows>;

    fn split_rows(&self, rows: &SparseRows, grid: Grid) -> Result<[Tensor; 2]>;

    fn add_rows(&self, a: &SparseRows, b: &SparseRows, grid: Grid) -> Result<SparseRows> {
        let (a, b) = (self.split_rows(a, grid)?, self.split_rows(b, grid)?);
        self.sum_rows(&Tensor::cat(&[&a[0], &b[0]], 0)?, &Tensor::cat(&[&a[1], &b[1]], 0)?, grid)
    }

    /// A copy of a tensor's bytes, as `dims` values of `dtype`.
    fn reinterpret(&self, tensor: &Tensor, dtype: DType, dims: &[usize]) -> Result<Tensor>;

    /// The values of a contiguous tensor, where candle would take two copies to give them.
    fn copy_once(&self, _tensor: &Tensor) -> Result<Option<Storage>> {
        Ok(None)
    }

    /// Room for F32 values that nothing will read.
    fn unread(&self, len: usize, device: &Device) -> Result<Storage> {
        tensors::zeroed_storage(DType::F32, len, device)
    }

    /// Whether candle can make a tensor of no values there.
    fn has_empty_tensors(&self, _device: &Device) -> bool {
        true
    }

    /// A byte of a type that no op accepts.
    fn unusable(&self, _device: &Device) -> Result<Storage> {
        Ok(Storage::Cpu(CpuStorage::F4(vec![0])))
    }

    /// A copy of a tensor that is on the host and not empty, for which the host does not wait.
    fn upload(&self, tensor: &Tensor, device: &Device) -> Result<Tensor> {
        Ok(tensor.to_device(device)?)
    }

    /// An F32 weight in a 16-bit dtype that has all its values, if products then read it faster.
    fn exactly_in_16_bits(&self, _weight: &Tensor) -> Result<Option<Tensor>> {
        Ok(None)
    }

    /// A float tensor rounded to F32, and then to F16.
    fn narrow_to_f16(&self, tensor: &Tensor) -> Result<Tensor>;
}

/// A gradient or an array of the optimizer's state.
pub(crate) struct Array(pub(super) Held<Blocks, DeviceBlocks>);

/// An array as a file holds it.
pub(crate) struct Stored<B> {
    pub values: B,
    /// Empty if the encoding has none.
    pub scales: B,
}

impl Array {
    pub fn zeros(encoding: Encoding, grid: Grid, device: &Device) -> Result<Self> {
        super::of(device)?.zeros(encoding, grid, device)
    }

    /// A copy of a float tensor, rounded to nearest.
    pub fn encoded(tensor: &Tensor, encoding: Encoding) -> Result<Self> {
        super::of(tensor.device())?.encode(tensor, encoding)
    }

    pub fn transcoded(&self, encoding: Encoding) -> Result<Self> {
        self.0.backend()?.transcode(self, encoding)
    }

    /// The values as an F32 tensor of `dims`.
    pub fn decoded(&self, dims: &[usize]) -> Result<Tensor> {
        self.0.backend()?.decode(self, dims)
    }

    /// A copy with every value multiplied by `factor`, which is not negative. No code is rounded again.
    pub fn scaled(&self, factor: f64) -> Result<Self> {
        let (encoding, grid) = self.layout();
        if grid.len() == 0 || !encoding.is_scaled() {
            return Self::encoded(&(self.decoded(&[grid.rows, grid.cols])? * factor)?, encoding);
        }
        let mut parts = self.parts(0..grid.rows)?;
        parts[1] = (&parts[1] * factor)?;
        Self::from_parts(encoding, grid, &parts)
    }

    fn layout(&self) -> (Encoding, Grid) {
        match &self.0 {
            Held::Cpu(own) => (own.encoding, own.grid),
            Held::Cuda(own) => own.layout(),
        }
    }

    pub fn encoding(&self) -> Encoding {
        self.layout().0
    }

    pub fn grid(&self) -> Grid {
        self.layout().1
    }

    pub fn size_in_bytes(&self) -> usize {
        self.encoding().size_in_bytes(self.grid())
    }

    /// The dtype and the row length of each of [`Self::parts`].
    pub fn part_layouts(encoding: Encoding, grid: Grid) -> impl Iterator<Item = (DType, usize)> {
        let scales = encoding.is_scaled().then_some((DType::F32, grid.blocks_per_row()));
        [(DType::U8, grid.cols * encoding.width())].into_iter().chain(scales)
    }

    /// The bytes of some rows, and their scales if the encoding has any, as matrices.
    pub fn parts(&self, rows: Range<usize>) -> Result<Vec<Tensor>> {
        self.0.backend()?.split_array(self, rows)
    }

    /// The array of which `parts` are all the rows, on their device.
    pub fn from_parts(encoding: Encoding, grid: Grid, parts: &[Tensor]) -> Result<Self> {
        super::of(parts[0].device())?.join_array(encoding, grid, parts)
    }

    fn copied_to(&self, device: &Device) -> Result<Self> {
        let parts = self.parts(0..self.grid().rows)?.into_iter().map(|part| part.to_device(device));
        Self::from_parts(self.encoding(), self.grid(), &parts.collect::<Result<Vec<_>, _>>()?)
    }

    /// An array on `device` with the bytes that `fill` writes.
    pub fn filled(
        encoding: Encoding,
        grid: Grid,
        device: &Device,
        fill: impl FnOnce(Stored<&mut [u8]>) -> Result<()>,
    ) -> Result<Self> {
        let mut blocks = Blocks::zeros(encoding, grid);
        let span = blocks.as_mut();
        fill(Stored { values: span.bytes, scales: cast_slice_mut(span.scales) })?;
        let on_host = Self(Held::Cpu(blocks));
        if device.is_cpu() { Ok(on_host) } else { on_host.copied_to(device) }
    }

    /// Calls `read` with the array's bytes, on the host.
    pub fn with_stored<R>(&self, read: impl FnOnce(Stored<&[u8]>) -> R) -> Result<R> {
        let Held::Cpu(blocks) = &self.0 else { return self.copied_to(&HOST)?.with_stored(read) };
        let span = blocks.as_ref();
        Ok(read(Stored { values: span.bytes, scales: cast_slice(span.scales) }))
    }

    /// `None` where reading the values would make the host wait.
    pub fn checksum(&self) -> Option<u32> {
        let span = self.0.cpu().ok()?.as_ref();
        Some(checksum([span.bytes, cast_slice(span.scales)]))
    }
}

pub(super) fn checksum(parts: [&[u8]; 2]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    parts.into_iter().for_each(|part| hasher.update(part));
    hasher.finalize()
}
