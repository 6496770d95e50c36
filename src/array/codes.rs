use std::sync::Arc;

use candle_core::{DType, Device, Tensor};

use super::on_another_device;
use crate::error::Result;
use crate::fp8::{Format, Scale};
use crate::host;
use crate::kernels::cast::{self, Fp8Tensor};
use crate::kernels::cuda::{self, Cast, DeviceCodes};
use crate::kernels::simd::Isa;

/// A weight matrix in E4M3 under one scale, ready to be multiplied.
#[derive(Clone)]
pub(crate) enum Codes {
    Host(Arc<Fp8Tensor>),
    Cuda(DeviceCodes),
}

impl Codes {
    /// The bits of the largest magnitude, as one U32 on the tensor's device. Such bits order as the
    /// magnitudes do.
    pub fn largest(isa: Isa, tensor: &Tensor) -> Result<Tensor> {
        if !tensor.device().is_cpu() {
            return cuda::largest(tensor);
        }
        let largest = host::with_elements(tensor, |values| cast::largest(isa, values))?;
        Ok(Tensor::new(&[largest.to_bits()], &Device::Cpu)?)
    }

    /// Casts a matrix, or some of its rows, under the scale of the whole one's [`Self::largest`].
    pub fn cast(isa: Isa, matrix: &Tensor, largest: &Tensor) -> Result<Self> {
        let format = Format::E4M3;
        if !matrix.device().is_cpu() {
            let cast = Cast { format, plain: true, transposed: false, health: false };
            return cast
                .under(matrix, largest)?
                .plain
                .map(Self::Cuda)
                .ok_or_else(on_another_device);
        }
        let Scale { encode, decode } =
            Scale::fitting(f32::from_bits(largest.reshape(())?.to_scalar()?), format.max);
        let codes =
            host::with_elements(matrix, |values| cast::encode(isa, values, format, encode))?;
        Ok(Self::Host(Arc::new(Fp8Tensor { codes, format, decode })))
    }

    /// The codes as a U8 matrix of `dims`, and the one F32 that decodes them.
    pub fn parts(&self, dims: &[usize]) -> Result<[Tensor; 2]> {
        match self {
            Self::Cuda(own) => own.parts(),
            Self::Host(own) => Ok([
                Tensor::from_slice(&own.codes, dims, &Device::Cpu)?,
                Tensor::new(&[own.decode], &Device::Cpu)?,
            ]),
        }
    }

    pub fn from_parts(codes: &Tensor, decode: &Tensor) -> Result<Self> {
        if !codes.device().is_cpu() {
            return DeviceCodes::from_parts(codes, decode).map(Self::Cuda);
        }
        let (codes, decode) =
            (host::with_bytes(codes, <[u8]>::to_vec)?, decode.reshape(())?.to_scalar()?);
        Ok(Self::Host(Arc::new(Fp8Tensor { codes, format: Format::E4M3, decode })))
    }

    pub fn dequantize(&self, isa: Isa, dtype: DType, dims: &[usize]) -> Result<Tensor> {
        match self {
            Self::Host(own) => Ok(host::untracked(host::storage(own.dequantize(isa), dtype), dims)),
            Self::Cuda(own) => host::converted(&own.dequantize()?, dtype),
        }
    }

    pub fn host(self) -> Result<Arc<Fp8Tensor>> {
        if let Self::Host(own) = self { Ok(own) } else { Err(on_another_device()) }
    }

    pub fn cuda(self) -> Result<DeviceCodes> {
        if let Self::Cuda(own) = self { Ok(own) } else { Err(on_another_device()) }
    }
}
