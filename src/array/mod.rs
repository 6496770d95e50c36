//! Low-bit data on whichever device holds it, and its form as plain tensors.

mod bytes;
mod codes;
mod rows;

use std::borrow::Cow;
use std::ops::Range;

use bytemuck::cast_slice_mut;
pub(crate) use bytes::{from_bytes, to_bytes};
use candle_core::{DType, Device, Tensor};
pub(crate) use codes::Codes;
pub(crate) use rows::SparseRows;

use crate::error::{Error, Result};
use crate::host::{self, Locked};
use crate::kernels::blocks::{Blocks, Encoding, Grid};
use crate::kernels::cuda::DeviceBlocks;
use crate::kernels::simd::Isa;

/// A gradient or an array of the optimizer's state.
pub(crate) enum Array {
    Host(Blocks),
    Cuda(DeviceBlocks),
}

fn on_another_device() -> Error {
    Error::mismatch("a gradient", "it is not on its variable's device")
}

impl Array {
    pub fn zeros(encoding: Encoding, grid: Grid, device: &Device) -> Result<Self> {
        Ok(match device {
            Device::Cpu => Self::Host(Blocks::zeros(encoding, grid)),
            _ => Self::Cuda(DeviceBlocks::zeros(encoding, grid, device)?),
        })
    }

    /// A copy of a float tensor, rounded to nearest.
    pub fn encoded(isa: Isa, tensor: &Tensor, encoding: Encoding) -> Result<Self> {
        if !tensor.device().is_cpu() {
            return DeviceBlocks::of(tensor)?.transcoded(encoding).map(Self::Cuda);
        }
        let (values, grid) = (tensor.detach().contiguous()?, Grid::of(tensor.dims()));
        Ok(Self::Host(Blocks::transcoded(isa, Locked::new(&values)?.blocks(), grid, encoding)))
    }

    pub fn transcoded(&self, isa: Isa, encoding: Encoding) -> Result<Self> {
        Ok(match self {
            Self::Host(own) => {
                Self::Host(Blocks::transcoded(isa, own.as_ref(), own.grid, encoding))
            }
            Self::Cuda(own) => Self::Cuda(own.transcoded(encoding)?),
        })
    }

    /// The values as an F32 tensor of `dims`.
    pub fn decoded(&self, isa: Isa, dims: &[usize]) -> Result<Tensor> {
        let plain = self.transcoded(isa, Encoding::F32)?;
        from_bytes(&plain.parts(0..self.grid().rows)?[0], DType::F32, dims)
    }

    pub fn encoding(&self) -> Encoding {
        match self {
            Self::Host(own) => own.encoding,
            Self::Cuda(own) => own.layout().0,
        }
    }

    pub fn grid(&self) -> Grid {
        match self {
            Self::Host(own) => own.grid,
            Self::Cuda(own) => own.layout().1,
        }
    }

    pub fn size_in_bytes(&self) -> usize {
        self.encoding().size_in_bytes(self.grid())
    }

    pub fn host(&self) -> Result<&Blocks> {
        if let Self::Host(own) = self { Ok(own) } else { Err(on_another_device()) }
    }

    pub fn host_mut(&mut self) -> Result<&mut Blocks> {
        if let Self::Host(own) = self { Ok(own) } else { Err(on_another_device()) }
    }

    pub fn cuda(&self) -> Result<DeviceBlocks> {
        if let Self::Cuda(own) = self { Ok(own.clone()) } else { Err(on_another_device()) }
    }

    /// The dtype and the row length of each of [`Self::parts`].
    pub fn part_layouts(encoding: Encoding, grid: Grid) -> impl Iterator<Item = (DType, usize)> {
        let scales = encoding.is_scaled().then_some((DType::F32, grid.blocks_per_row()));
        [(DType::U8, grid.cols * encoding.width())].into_iter().chain(scales)
    }

    /// The bytes of some rows, and their scales if the encoding has any, as matrices.
    pub fn parts(&self, rows: Range<usize>) -> Result<Vec<Tensor>> {
        let own = match self {
            Self::Host(own) => own,
            Self::Cuda(own) => {
                return own
                    .parts()
                    .map(|part| Ok(part.narrow(0, rows.start, rows.len())?))
                    .collect();
            }
        };
        let stored = [own.as_ref().bytes, bytemuck::cast_slice(own.as_ref().scales)];
        let part = |((dtype, len), stored): ((DType, usize), &[u8])| {
            let stride = len * dtype.size_in_bytes();
            bytes::on_host(
                &stored[rows.start * stride..rows.end * stride],
                dtype,
                &[rows.len(), len],
            )
        };
        Self::part_layouts(own.encoding, own.grid).zip(stored).map(part).collect()
    }

    /// The array of which `parts` are all the rows, on their device.
    pub fn from_parts(encoding: Encoding, grid: Grid, parts: &[Tensor]) -> Result<Self> {
        if !parts[0].device().is_cpu() {
            return DeviceBlocks::from_parts(encoding, grid, parts).map(Self::Cuda);
        }
        let mut own = Blocks::zeros(encoding, grid);
        let span = own.as_mut();
        for (target, part) in [span.bytes, cast_slice_mut(span.scales)].into_iter().zip(parts) {
            host::with_bytes(part, |bytes| target.copy_from_slice(bytes))?;
        }
        Ok(Self::Host(own))
    }

    fn copied_to(&self, device: &Device) -> Result<Self> {
        let parts = self.parts(0..self.grid().rows)?.into_iter().map(|part| part.to_device(device));
        Self::from_parts(self.encoding(), self.grid(), &parts.collect::<Result<Vec<_>, _>>()?)
    }

    pub fn from_host(blocks: Blocks, device: &Device) -> Result<Self> {
        if device.is_cpu() { Ok(Self::Host(blocks)) } else { Self::Host(blocks).copied_to(device) }
    }

    pub fn to_host(&self) -> Result<Cow<'_, Blocks>> {
        if let Self::Host(own) = self {
            return Ok(Cow::Borrowed(own));
        }
        match self.copied_to(&Device::Cpu)? {
            Self::Host(copy) => Ok(Cow::Owned(copy)),
            Self::Cuda(_) => Err(on_another_device()),
        }
    }
}
