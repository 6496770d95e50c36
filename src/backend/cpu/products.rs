use std::sync::Arc;

use candle_core::{DType, Device, Storage, Tensor};

use super::{Cpu, HostFactor, slices};
use crate::backend::tensors::{matrix_dims, untracked};
use crate::backend::{
    Array, Cast, Casts, Encoded, Factor, HOST, Held, KeptCasts, Output, Products, Reading,
};
use crate::error::Result;
use crate::fp8::{Encoding, Format, Grid, Scale};
use crate::kernels::blocks::Blocks;
use crate::kernels::cast::{self, Elements, Fp8Tensor};
use crate::kernels::gemm::{self, Gemm, Matrix};
use crate::sync::lock;

impl From<HostFactor> for Factor {
    fn from(own: HostFactor) -> Self {
        Self(Held::Cpu(own))
    }
}

impl Cpu {
    fn gemm(&self, exact: bool) -> Gemm {
        if exact { Gemm::exact(self.isa) } else { Gemm::for_fp8(self.isa) }
    }

    fn with_operands<R>(
        &self,
        [a, b]: [&Factor; 2],
        exact: bool,
        multiply: impl FnOnce(Gemm, Matrix, Matrix) -> R,
    ) -> Result<R> {
        let (a, b) = (a.0.cpu()?, b.0.cpu()?);
        let gemm = self.gemm(exact || !a.is_fp8() || !b.is_fp8());
        // A weight is `b`. Its lock comes first, so that it queues behind a step.
        b.with_matrix(|b| a.with_matrix(|a| multiply(gemm, a, b)))?
    }

    fn health(&self, source: Elements, cast: &Fp8Tensor) -> Reading {
        let (flushed, saturated) = cast.count_losses(self.isa, source);
        let largest = cast::largest(self.isa, source).to_bits();
        Reading::known(vec![largest.into(), flushed as f64, saturated as f64])
    }
}

/// `cast`, or the equal one that an earlier forward still keeps.
fn shared(kept: Option<&KeptCasts>, cast: Fp8Tensor) -> Arc<Fp8Tensor> {
    let Some(kept) = kept else { return Arc::new(cast) };
    let earlier = lock(&kept.latest).upgrade();
    let shared = earlier.filter(|earlier| **earlier == cast).unwrap_or_else(|| Arc::new(cast));
    *lock(&kept.latest) = Arc::downgrade(&shared);
    shared
}

impl Products for Cpu {
    fn gemm_name(&self, _: &Device, exact: bool) -> Result<&'static str> {
        Ok(self.gemm(exact).name())
    }

    fn cast(&self, matrix: &Tensor, request: Cast) -> Result<Casts> {
        slices::with_elements(matrix, |values| {
            let cast = Fp8Tensor::quantize(self.isa, values, request.format);
            let health = request.health.then(|| self.health(values, &cast));
            let plain = HostFactor::fp8(shared(request.kept, cast), matrix_dims(matrix));
            let transposed = request.transposed.then(|| plain.t().into());
            Casts { plain: request.plain.then(|| plain.into()), transposed, health }
        })
    }

    fn multiplies_unrounded(&self) -> bool {
        true
    }

    fn unrounded(&self, matrix: &Tensor) -> Result<Factor> {
        HostFactor::unrounded(matrix).map(Factor::from)
    }

    fn transpose(&self, factor: &Factor) -> Result<Factor> {
        Ok(factor.0.cpu()?.t().into())
    }

    fn dequantize(&self, factor: &Factor, dtype: DType) -> Result<Tensor> {
        let values = factor.0.cpu()?.plain_codes()?.dequantize(self.isa);
        Ok(untracked(slices::storage(values, dtype), &factor.dims()))
    }

    fn multiply(&self, a: &Factor, b: &Factor, output: Output) -> Result<Storage> {
        let bias = output.bias.map(slices::to_f32).transpose()?;
        let product = self.with_operands([a, b], output.exact, |gemm, a, b| {
            gemm::multiply(gemm, a, b, bias.as_deref())
        })?;
        Ok(slices::storage(product, output.dtype))
    }

    fn multiply_packed(
        &self,
        a: &Factor,
        b: &Factor,
        encoding: Encoding,
        exact: bool,
    ) -> Result<Array> {
        let blocks = self.with_operands([a, b], exact, |gemm, a, b| {
            if encoding == Encoding::ScaledE4m3 {
                return gemm::multiply_to_fp8(gemm, a, b);
            }
            let grid = Grid { rows: a.rows, cols: b.rows };
            Blocks::encoded(self.isa, &gemm::multiply(gemm, a, b, None), grid, encoding)
        })?;
        Ok(Array(Held::Cpu(blocks)))
    }

    fn column_sums(&self, matrix: &Tensor, dtype: DType) -> Result<Tensor> {
        let [_, cols] = matrix_dims(matrix);
        let mut sums = vec![0.0; cols];
        slices::with_f32([matrix], |[values]| {
            values.chunks(cols.max(1)).for_each(|row| gemm::add(&mut sums, row));
        })?;
        Ok(untracked(slices::storage(sums, dtype), &[cols]))
    }

    fn largest(&self, matrix: &Tensor) -> Result<Tensor> {
        let largest = slices::with_elements(matrix, |values| cast::largest(self.isa, values))?;
        Ok(Tensor::new(&[largest.to_bits()], &HOST)?)
    }

    fn encode_under(&self, rows: &Tensor, largest: &Tensor) -> Result<Encoded> {
        let format = Format::E4M3;
        let scale = Scale::fitting(f32::from_bits(largest.reshape(())?.to_scalar()?), format.max);
        let codes = slices::with_elements(rows, |values| {
            cast::encode(self.isa, values, format, scale.encode)
        })?;
        Ok(Encoded {
            codes: Tensor::from_vec(codes, rows.shape(), &HOST)?,
            scales: Tensor::new(&[scale.decode], &HOST)?,
        })
    }

    fn assemble(&self, encoded: &Encoded) -> Result<Factor> {
        let cast = Fp8Tensor {
            codes: slices::with_bytes(&encoded.codes, <[u8]>::to_vec)?,
            format: Format::E4M3,
            decode: encoded.scales.reshape(())?.to_scalar()?,
        };
        Ok(HostFactor::fp8(Arc::new(cast), matrix_dims(&encoded.codes)).into())
    }
}
