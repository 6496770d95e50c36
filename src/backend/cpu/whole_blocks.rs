use candle_core::{DType, Tensor};

use super::Cpu;
use super::slices::{stored, with_all_elements, with_elements};
use crate::backend::{
    CoreBackward, Curve, LazyMatrix, NormBackward, NormCall, Offer, Ops, Step, WholeBlocks, tensors,
};
use crate::error::Result;
use crate::kernels::gated::Gated;

impl WholeBlocks for Cpu {
    fn block_norm(&self, call: NormCall) -> Result<(LazyMatrix, NormBackward)> {
        let (normed, step) = Step::of(self.norm(call), call.x.dims())?;
        let backward = move |dy: &Tensor, residual: Option<&Tensor>| {
            let mut gradients = step.back(dy)?;
            if let Some(residual) = residual {
                gradients[0] = tensors::sum(&gradients[0], residual)?;
            }
            Ok(gradients.into_iter().map(Some).collect())
        };
        Ok((normed.into(), Box::new(backward)))
    }

    fn block_silu_mul(&self, gate: &Tensor, up: &Tensor) -> Result<(LazyMatrix, CoreBackward)> {
        let (gated, step) = Step::of(self.silu_mul(gate, up), gate.dims())?;
        let backward =
            move |dy: &Tensor| Ok(step.back(dy)?.into_iter().map(LazyMatrix::from).collect());
        Ok((gated.into(), Box::new(backward)))
    }

    fn block_gate_in_8_bits(
        &self,
        curve: Curve,
        operands: [&Tensor; 2],
    ) -> Offer<(LazyMatrix, CoreBackward)> {
        let dims = tensors::matrix_dims(operands[0]);
        let matrix =
            move |values, dtype| LazyMatrix::from(tensors::untracked(stored(values, dtype), &dims));
        let (y, saved) =
            with_all_elements(operands, |both| Gated::forward(self.isa, curve, both, dims))?;
        let backward = move |dy: &Tensor| {
            let gradients = with_elements(dy, |dy| saved.backward(dy))?;
            Ok(gradients.map(|gradient| matrix(gradient, DType::BF16)).into())
        };
        Ok(Some((matrix(y, operands[0].dtype()), Box::new(backward))))
    }

    fn attention_reads_its_output(&self) -> bool {
        false
    }
}
