use std::sync::Arc;

use candle_core::{DType, Device, Storage, Tensor};

use super::cast::{self, Pass, PassResult};
use super::gemm::Gemm;
use super::{Cuda, DeviceCodes, norm};
use crate::backend::tensors::{converted, copied_storage, untracked};
use crate::backend::{
    Arithmetic, Array, Arrays, Cast, Casts, Encoded, Factor, Held, Output, Products, Reading,
};
use crate::error::{Error, Result};
use crate::fp8::{Encoding, Format, Recipe, Scaling};

/// The transposes of one weight that graphs may hold at once.
const KEPT_TRANSPOSES: usize = 2;

impl From<DeviceCodes> for Factor {
    fn from(own: DeviceCodes) -> Self {
        Self(Held::Cuda(own))
    }
}

fn is_exact(device: &Device, arithmetic: Arithmetic) -> Result<bool> {
    if arithmetic == Arithmetic::Int8 {
        let device = format!("{:?}", device.location());
        return Err(Error::UnsupportedRecipe { recipe: Recipe::Int8.to_string(), device });
    }
    Ok(arithmetic == Arithmetic::Exact)
}

impl Products for Cuda {
    fn gemm_name(&self, device: &Device, arithmetic: Arithmetic) -> Result<&'static str> {
        Ok(Gemm::on(device, is_exact(device, arithmetic)?)?.name())
    }

    /// A transpose is a copy here, because cuBLASLt transposes no FP8 itself.
    fn cast(&self, matrix: &Tensor, request: Cast) -> Result<Casts> {
        let Cast { format, recipe, plain, health, kept, .. } = request;
        let is_crowded = kept.is_some_and(|kept| Arc::strong_count(&kept.tokens) > KEPT_TRANSPOSES);
        let transposed = request.transposed && !is_crowded;
        let pass = Pass { format, scaling: recipe.plain_scaling(), plain, transposed, health };
        let cast = match recipe.transposed_scaling().filter(|_| transposed) {
            None => pass.over(matrix)?,
            Some(scaling) if !plain => Pass { scaling, ..pass }.over(matrix)?,
            Some(scaling) => {
                let across = Pass { scaling, plain: false, health: false, ..pass }.over(matrix)?;
                let along = Pass { transposed: false, ..pass }.over(matrix)?;
                PassResult { transposed: across.transposed, ..along }
            }
        };
        let token = kept.map(|kept| kept.tokens.clone());
        Ok(Casts {
            plain: cast.plain.map(Factor::from),
            transposed: cast.transposed.map(|codes| codes.holding(token).into()),
            health: cast.health.map(Reading::queued),
        })
    }

    fn transpose(&self, factor: &Factor) -> Result<Factor> {
        factor.0.cuda()?.transposed().map(Factor::from)
    }

    fn dequantize(&self, factor: &Factor, dtype: DType) -> Result<Tensor> {
        converted(&factor.0.cuda()?.dequantize()?, dtype)
    }

    fn codes(&self, factor: &Factor) -> Result<Tensor> {
        let codes = factor.0.cuda()?.encoded()?.codes;
        Ok(untracked(copied_storage(&codes)?, codes.dims()))
    }

    fn scales(&self, factor: &Factor) -> Result<Tensor> {
        Ok(factor.0.cuda()?.decode.clone())
    }

    fn multiply(&self, a: &Factor, b: &Factor, output: Output) -> Result<Storage> {
        if output.dtype == DType::F64 {
            let product = self.multiply(a, b, Output { dtype: DType::F32, ..output })?;
            let product = untracked(product, &[a.dims()[0], b.dims()[0]]);
            return copied_storage(&converted(&product, DType::F64)?);
        }
        let (a, b) = (a.0.cuda()?, b.0.cuda()?);
        // Tensor cores do not take E5M2 on both sides.
        let is_widened = is_exact(a.device(), output.arithmetic)?
            || (a.format == Format::E5M2 && b.format == Format::E5M2);
        Gemm::on(a.device(), is_widened)?.multiply([a, b], output.bias, output.dtype)
    }

    fn multiply_packed(
        &self,
        a: &Factor,
        b: &Factor,
        encoding: Encoding,
        arithmetic: Arithmetic,
    ) -> Result<Array> {
        let product = self.multiply(a, b, Output { dtype: DType::F32, bias: None, arithmetic })?;
        self.encode(&untracked(product, &[a.dims()[0], b.dims()[0]]), encoding)
    }

    fn column_sums(&self, matrix: &Tensor, dtype: DType) -> Result<Tensor> {
        converted(&norm::column_sums(matrix)?, dtype)
    }

    fn largest(&self, matrix: &Tensor, scaling: Scaling) -> Result<Tensor> {
        cast::largest(matrix, scaling)
    }

    fn encode_under(&self, rows: &Tensor, scaling: Scaling, largest: &Tensor) -> Result<Encoded> {
        let format = Format::E4M3;
        let pass = Pass { format, scaling, plain: true, transposed: false, health: false };
        pass.under(rows, largest)?.plain.expect("it was asked for").encoded()
    }

    fn assemble(&self, encoded: &Encoded, scaling: Scaling) -> Result<Factor> {
        let codes = DeviceCodes::assemble(encoded, scaling)?;
        Ok(if scaling == Scaling::Columns { codes.transposed()? } else { codes }.into())
    }
}
