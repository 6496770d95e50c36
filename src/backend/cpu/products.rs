use std::sync::Arc;

use candle_core::{DType, Device, Storage, Tensor};

use super::{Cpu, HostFactor, slices};
use crate::backend::tensors::{matrix_dims, untracked};
use crate::backend::{
    Arithmetic, Array, Cast, Casts, Encoded, Factor, HOST, Held, KeptCasts, Output, Products,
    Reading, Sum, refuse_fast_accumulation,
};
use crate::error::Result;
use crate::fp8::{Encoding, Format, Grid, NoiseKey, Recipe, Scaling};
use crate::kernels::blocks::Blocks;
use crate::kernels::cast::{self, Elements};
use crate::kernels::fp8_matrix::{self, Fp8Matrix};
use crate::kernels::gemm::{self, Gemm, Matrix};
use crate::sync::lock;

impl From<HostFactor> for Factor {
    fn from(own: HostFactor) -> Self {
        Self(Held::Cpu(own))
    }
}

impl Cpu {
    fn gemm(&self, arithmetic: Arithmetic) -> Gemm {
        match arithmetic {
            Arithmetic::Exact => Gemm::exact(self.isa),
            Arithmetic::Precise => Gemm::precise(self.isa),
            Arithmetic::Fastest | Arithmetic::FastAccumulation => Gemm::for_fp8(self.isa),
            Arithmetic::Int8 => Gemm::int8(self.isa),
        }
    }

    fn gemm_for(&self, [a, b]: [&HostFactor; 2], arithmetic: Arithmetic) -> Gemm {
        let is_served = match arithmetic {
            // So few rows do not repay rotating `b`.
            Arithmetic::Int8 => a.dims()[0] > 4,
            Arithmetic::Precise => true,
            _ => a.is_fp8() && b.is_fp8(),
        };
        let gemm = self.gemm(if is_served { arithmetic } else { Arithmetic::Exact });
        // Both products of backward, and no other, read their second operand turned.
        if b.is_transposed() { gemm.for_gradient() } else { gemm }
    }

    fn with_operands<R>(
        &self,
        [a, b]: [&Factor; 2],
        arithmetic: Arithmetic,
        multiply: impl FnOnce(Gemm, Matrix, Matrix) -> R,
    ) -> Result<R> {
        let (a, b) = (a.0.cpu()?, b.0.cpu()?);
        let gemm = self.gemm_for([a, b], arithmetic);
        // A weight is `b`. Its lock comes first, so that it queues behind a step.
        b.with_matrix(|b| a.with_matrix(|a| multiply(gemm, a, b)))?
    }

    fn health(&self, source: Elements, cast: &Fp8Matrix) -> Reading {
        let (flushed, saturated) = cast.count_losses(self.isa, source);
        let largest = cast::largest(self.isa, source).to_bits();
        Reading::known(vec![largest.into(), flushed as f64, saturated as f64])
    }
}

/// `cast`, or the equal one that an earlier forward still keeps.
fn shared(kept: Option<&KeptCasts>, cast: Fp8Matrix) -> Arc<Fp8Matrix> {
    let Some(kept) = kept else { return Arc::new(cast) };
    let earlier = lock(&kept.latest).upgrade();
    let shared = earlier.filter(|earlier| **earlier == cast).unwrap_or_else(|| Arc::new(cast));
    *lock(&kept.latest) = Arc::downgrade(&shared);
    shared
}

impl Products for Cpu {
    fn gemm_name(&self, device: &Device, arithmetic: Arithmetic) -> Result<&'static str> {
        refuse_fast_accumulation(device, arithmetic)?;
        Ok(self.gemm(arithmetic).name())
    }

    fn cast(&self, matrix: &Tensor, request: Cast) -> Result<Casts> {
        let Cast { format, recipe, kept, .. } = request;
        slices::with_elements(matrix, |values| {
            let dims = matrix_dims(matrix);
            let headroom =
                if request.shifts { fp8_matrix::headroom(self.isa, values) } else { 1.0 };
            let cast = |scaling| {
                let mut largest = fp8_matrix::largest(self.isa, values, dims, scaling);
                largest.iter_mut().for_each(|size| *size *= headroom);
                Fp8Matrix::cast_under(self.isa, values, dims, format, scaling, &largest)
            };
            let health = |cast: &Fp8Matrix| request.health.then(|| self.health(values, cast));
            let Some(across) = recipe.transposed_scaling() else {
                let both = cast(recipe.plain_scaling());
                let (health, both) = (health(&both), HostFactor::fp8(shared(kept, both)));
                let transposed = request.transposed.then(|| both.t().into());
                return Casts { plain: request.plain.then(|| both.into()), transposed, health };
            };
            let plain = request.plain.then(|| cast(recipe.plain_scaling()));
            // A second cast costs the same in backward, where nothing has to keep it.
            let transposed = (request.transposed && kept.is_none()).then(|| cast(across));
            Casts {
                health: plain.as_ref().or(transposed.as_ref()).and_then(health),
                plain: plain.map(|cast| HostFactor::fp8(Arc::new(cast)).into()),
                transposed: transposed.map(|cast| HostFactor::fp8(Arc::new(cast)).t().into()),
            }
        })
    }

    fn fastest_recipe(&self) -> Recipe {
        if Gemm::int8_pays(self.isa) { Recipe::Int8 } else { Recipe::PerTensor }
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

    fn codes(&self, factor: &Factor) -> Result<Tensor> {
        let cast = factor.0.cpu()?.plain_codes()?;
        Ok(Tensor::from_slice(&cast.codes, &cast.dims, &HOST)?)
    }

    fn scales(&self, factor: &Factor) -> Result<Tensor> {
        Ok(Tensor::new(&factor.0.cpu()?.plain_codes()?.scales[..], &HOST)?)
    }

    fn multiply(&self, a: &Factor, b: &Factor, output: Output) -> Result<Storage> {
        let bias = output.bias.map(slices::to_f32).transpose()?;
        let product = self.with_operands([a, b], output.arithmetic, |gemm, a, b| {
            gemm::multiply(gemm, a, b, bias.as_deref())
        })?;
        Ok(slices::storage(product, output.dtype))
    }

    fn multiply_sums(&self, sums: &[Sum]) -> Result<Vec<Storage>> {
        // An adapter's products are in f32, which at its rank is faster than rounding their operands.
        const SHALLOW: usize = 32;
        let (mut factors, mut gemms, mut addends) = (Vec::new(), Vec::new(), Vec::new());
        for (index, term) in sums.iter().flat_map(|sum| sum.terms.iter().enumerate()) {
            let (a, b) = (term.a.0.cpu()?, term.b.0.cpu()?);
            let is_shallow = index > 0 && a.dims()[1] <= SHALLOW;
            let is_thin = matches!(term.arithmetic, Arithmetic::Int8 | Arithmetic::Precise)
                && b.dims()[0] <= gemm::FEW_COLUMNS;
            gemms.push(self.gemm_for(
                [a, b],
                if is_shallow || is_thin { Arithmetic::Exact } else { term.arithmetic },
            ));
            factors.extend([b.clone(), a.clone()]);
        }
        for addend in sums.iter().flat_map(|sum| [sum.bias, sum.addend]).flatten() {
            addends.push(HostFactor::unrounded(&slices::widened(addend)?)?);
        }
        let results = HostFactor::with_matrices(&[factors, addends].concat(), |matrices| {
            let (pairs, addends) = matrices.split_at(2 * gemms.len());
            let mut terms = pairs
                .as_chunks()
                .0
                .iter()
                .zip(&gemms)
                .map(|(&[b, a], &gemm)| gemm::Term { gemm, a, b });
            let mut addends = addends.iter().map(|addend| slices::floats_of(addend.elements));
            let sums = sums.iter().map(|sum| gemm::Sum {
                terms: terms.by_ref().take(sum.terms.len()).collect(),
                bias: sum.bias.and_then(|_| addends.next()),
                addend: sum.addend.and_then(|_| addends.next()),
                width: slices::width(sum.dtype),
            });
            gemm::multiply_sums(&sums.collect::<Vec<_>>())
        })?;
        Ok(results
            .into_iter()
            .zip(sums)
            .map(|(result, sum)| slices::stored(result, sum.dtype))
            .collect())
    }

    fn multiply_packed(
        &self,
        a: &Factor,
        b: &Factor,
        encoding: Encoding,
        arithmetic: Arithmetic,
    ) -> Result<Array> {
        Ok(self.multiply_each_packed(&[a], b, encoding, arithmetic)?.remove(0))
    }

    fn multiply_each_packed(
        &self,
        all: &[&Factor],
        b: &Factor,
        encoding: Encoding,
        arithmetic: Arithmetic,
    ) -> Result<Vec<Array>> {
        let factors =
            [b].into_iter().chain(all.iter().copied()).map(|factor| factor.0.cpu().cloned());
        let factors = factors.collect::<Result<Vec<_>>>()?;
        let gemm = self.gemm_for([&factors[1], &factors[0]], arithmetic);
        let products = HostFactor::with_matrices(&factors, |matrices| {
            let (b, all) = (matrices[0], &matrices[1..]);
            if encoding == Encoding::ScaledE4m3 {
                return gemm::multiply_to_fp8(gemm, all, b);
            }
            let encoded = |&a: &Matrix| {
                let grid = Grid { rows: a.rows, cols: b.rows };
                Blocks::encoded(self.isa, &gemm::multiply(gemm, a, b, None), grid, encoding)
            };
            all.iter().map(encoded).collect()
        })?;
        Ok(products.into_iter().map(|blocks| Array(Held::Cpu(blocks))).collect())
    }

    fn add_product(
        &self,
        factors: [&Factor; 2],
        sum: &mut Array,
        arithmetic: Arithmetic,
        noise: NoiseKey,
    ) -> Result<()> {
        let sum = sum.0.cpu_mut()?;
        self.with_operands(factors, arithmetic, |gemm, a, b| {
            gemm::add_to_blocks(gemm, a, b, sum, noise)
        })
    }

    fn column_sums(&self, matrix: &Tensor, dtype: DType) -> Result<Tensor> {
        let [_, cols] = matrix_dims(matrix);
        let mut sums = vec![0.0; cols];
        slices::with_f32([matrix], |[values]| {
            values.chunks(cols.max(1)).for_each(|row| gemm::add(&mut sums, row));
        })?;
        Ok(untracked(slices::storage(sums, dtype), &[cols]))
    }

    fn largest(&self, matrix: &Tensor, scaling: Scaling) -> Result<Tensor> {
        let largest = slices::with_elements(matrix, |values| {
            fp8_matrix::largest(self.isa, values, matrix_dims(matrix), scaling)
        })?;
        Ok(Tensor::from_iter(largest.into_iter().map(f32::to_bits), &HOST)?)
    }

    fn encode_under(&self, rows: &Tensor, scaling: Scaling, largest: &Tensor) -> Result<Encoded> {
        let (dims, largest) = (matrix_dims(rows), bytemuck::cast_vec(largest.to_vec1::<u32>()?));
        let Fp8Matrix { codes, scales, .. } = slices::with_elements(rows, |values| {
            Fp8Matrix::cast_under(self.isa, values, dims, Format::E4M3, scaling, &largest)
        })?;
        let codes = Tensor::from_vec(codes, &dims, &HOST)?;
        Ok(Encoded { codes, scales: Tensor::new(scales, &HOST)? })
    }

    fn assemble(&self, encoded: &Encoded, scaling: Scaling) -> Result<Factor> {
        let factor = HostFactor::fp8(Arc::new(Fp8Matrix {
            dims: matrix_dims(&encoded.codes),
            format: Format::E4M3,
            scaling,
            scales: encoded.scales.to_vec1()?,
            codes: slices::with_bytes(&encoded.codes, <[u8]>::to_vec)?,
        }));
        Ok(if scaling == Scaling::Columns { factor.t() } else { factor }.into())
    }
}
