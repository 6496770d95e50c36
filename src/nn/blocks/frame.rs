//! What all blocks are: `x + output(core(inputs(norm(x))))`, perhaps with a norm on the output.

use candle_core::{DType, Module, Tensor};

use super::Norm;
use super::projection::{Group, Input, Projection};
use crate::autograd::graph;
use crate::backend::tensors::{self, matrix_dims, untracked};
use crate::backend::{self, Backend, CoreBackward, LazyMatrix, NormBackward, NormCall, Reuse};
use crate::error::{Error, Result};
use crate::nn::node::{Operands, Place};
use crate::nn::{Linear, ops_for, require_float};

#[derive(Clone, Debug)]
pub(super) struct Frame {
    norm: Norm,
    /// Whether the norm follows the residual instead.
    pub is_post_norm: bool,
    pub output_norm: Option<Norm>,
    /// The layers that read the norm, and then the output layer.
    pub projections: Vec<Projection>,
}

impl Frame {
    pub fn new(norm: Norm, projections: Vec<Projection>) -> Result<Self> {
        let shape = norm.layer.weight().shape();
        if shape.rank() != 1
            || shape.elem_count() == 0
            || norm.layer.bias().is_some_and(|own| own.shape() != shape)
        {
            return Err(Error::shape(
                "the weight or the bias of a block's norm",
                norm.layer.bias().map_or(shape.dims(), Tensor::dims),
                "[width] for both",
            ));
        }
        Ok(Self { norm, is_post_norm: false, output_norm: None, projections })
    }

    pub fn width(&self) -> usize {
        self.norm.layer.weight().elem_count()
    }

    fn parts(&self) -> (&[Projection], &[Projection]) {
        self.projections.split_at(self.projections.len() - 1)
    }

    fn layers(&self) -> impl Iterator<Item = Linear> {
        self.projections.iter().flat_map(Projection::layers)
    }

    pub fn check(&self, x: &Tensor) -> Result<()> {
        require_float(x)?;
        if x.dims().last() == Some(&self.width()) {
            return Ok(());
        }
        Err(Error::shape("a block's input", x.dims(), format_args!("[.., {}]", self.width())))
    }

    /// The block from the layers and ops of `nn`, each a graph node.
    pub fn composed(
        &self,
        x: &Tensor,
        core: impl FnOnce(&[Tensor]) -> candle_core::Result<Tensor>,
    ) -> candle_core::Result<Tensor> {
        let (inputs, output) = self.parts();
        let normed = if self.is_post_norm { x.clone() } else { self.norm.forward(x)? };
        let operands = inputs.iter().map(|layer| layer.forward(&normed));
        let mixed = core(&operands.collect::<candle_core::Result<Vec<_>>>()?)?;
        self.finished(self.joined(x, output[0].forward(&mixed)?)?)
    }

    fn finished(&self, sum: Tensor) -> candle_core::Result<Tensor> {
        if self.is_post_norm { self.norm.forward(&sum) } else { Ok(sum) }
    }

    fn joined(&self, x: &Tensor, branch: Tensor) -> candle_core::Result<Tensor> {
        let branch = match &self.output_norm {
            Some(norm) => norm.forward(&branch)?,
            None => branch,
        };
        Ok(graph::finish((x + branch)?))
    }

    /// Whether [`Self::fused`] can serve `x`, beside the core's `constants`.
    pub fn can_fuse(&self, x: &Tensor, constants: &[&Tensor]) -> Result<bool> {
        let biases = self
            .projections
            .iter()
            .filter_map(|projection| projection.0.bias())
            .chain(self.norm.layer.bias());
        let tensors: Vec<_> = [x, self.norm.layer.weight()]
            .into_iter()
            .chain(biases)
            .chain(constants.iter().copied())
            .collect();
        let is_served = |layer: Linear| {
            layer.slot.device.same_device(x.device())
                && matches!(layer.slot.dtype, DType::F32 | DType::F16 | DType::BF16)
        };
        Ok(self.layers().all(is_served)
            && self.projections.iter().all(Projection::fits_a_group)
            && ops_for(&tensors)?.serves_blocks(x.device(), self.is_rounded())?)
    }

    /// Whether every product's operands are rounded, an adapter's too.
    fn is_rounded(&self) -> bool {
        self.layers().all(|layer| layer.rounds_operands())
    }

    /// The dtype between a block's products. Its rounding is small beside that of their operands.
    fn inner_dtype(&self) -> DType {
        if self.projections.iter().all(|projection| projection.0.in_use().rounds_operands()) {
            DType::BF16
        } else {
            DType::F32
        }
    }

    /// The block as one graph node, but for a norm that follows its layers.
    ///
    /// `core` is given a matrix from each input layer. Its backward gives their gradients, and then
    /// one for each of its `gains` that is tracked.
    pub fn fused(
        &self,
        name: &'static str,
        x: &Tensor,
        gains: &[Tensor],
        core: impl FnOnce(&dyn Backend, &[Tensor]) -> Result<(LazyMatrix, CoreBackward)>,
    ) -> candle_core::Result<Tensor> {
        if self.is_post_norm {
            return self.finished(self.node(
                name,
                &self.projections[0].0.sources.enter(x)?,
                gains,
                core,
            )?);
        }
        self.norm.layer.sources().run("LayerNorm", x, |x| self.node(name, x, gains, core))
    }

    /// What the input layers read, its backward, and the places of `x`, the gain and the bias.
    fn input_norm(
        &self,
        backend: &dyn Backend,
        x: &Tensor,
        dtype: DType,
        operands: &mut Operands,
    ) -> Result<(LazyMatrix, NormBackward, [Option<Place>; 3])> {
        if self.is_post_norm {
            let (shape, own_dtype) = (x.shape().clone(), x.dtype());
            let backward = move |dy: &Tensor, residual: Option<&Tensor>| {
                let dx = dy.reshape(&shape)?;
                let sum = |residual| tensors::sum(&dx, &tensors::converted(residual, DType::F32)?);
                Ok(vec![Some(residual.map_or(Ok(dx.clone()), sum)?.to_dtype(own_dtype)?)])
            };
            return Ok((x.clone().into(), Box::new(backward), [operands.add(x), None, None]));
        }
        let (weight, bias) = (&self.norm.gain()?, self.norm.bias());
        let bias = bias.as_ref();
        let places =
            [operands.add(x), operands.add(weight), bias.and_then(|own| operands.add(own))];
        let call = NormCall {
            x,
            weight,
            bias,
            eps: self.norm.layer.eps() as f32,
            remove_mean: self.norm.layer.remove_mean(),
            dtype,
            trains_weight: places[1].is_some(),
            trains_bias: places[2].is_some(),
        };
        let (normed, backward) = backend.block_norm(call)?;
        Ok((normed, backward, places))
    }

    fn node(
        &self,
        name: &'static str,
        x: &Tensor,
        gains: &[Tensor],
        core: impl FnOnce(&dyn Backend, &[Tensor]) -> Result<(LazyMatrix, CoreBackward)>,
    ) -> candle_core::Result<Tensor> {
        let (backend, reuse) = (backend::of(x.device())?, Reuse::begin());
        let ((inputs, output), dtype) = (self.parts(), self.inner_dtype());
        let mut operands = Operands::default();
        let (normed, norm, places) = self.input_norm(backend, x, dtype, &mut operands)?;
        let gains: Vec<_> = gains.iter().filter_map(|gain| operands.add(gain)).collect();

        let is_tracked = places.iter().any(Option::is_some);
        let input = Input { x: normed, is_tracked, residual: None, dtype };
        let (values, first) = Group::forward(backend, inputs, input, &mut operands)?;
        let as_matrix = |(values, layer): (_, &Projection)| {
            untracked(values, &[matrix_dims(x)[0], layer.0.slot.shape.dims()[0]])
        };
        let (mixed, core) =
            core(backend, &values.into_iter().zip(inputs).map(as_matrix).collect::<Vec<_>>())?;
        let (adds_input, input_count) = (self.output_norm.is_none(), inputs.len());
        let input = Input {
            x: mixed,
            is_tracked: first.is_tracked() || !gains.is_empty(),
            residual: adds_input.then_some(x),
            dtype: x.dtype(),
        };
        let (mut y, last) = Group::forward(backend, output, input, &mut operands)?;

        let y = operands.attach(name, (y.remove(0), x.dims()), move |dy, gradients| {
            let _ = &reuse;
            let Some(d_mixed) = last.backward(vec![dy.clone().into()], dtype, gradients)? else {
                return Ok(());
            };
            let mut d_inputs = core(&d_mixed)?;
            for (&place, gradient) in gains.iter().zip(d_inputs.split_off(input_count)) {
                gradients.set(Some(place), gradient.values()?);
            }
            let Some(d_normed) = first.backward(d_inputs, DType::F32, gradients)? else {
                return Ok(());
            };
            let own = norm(&d_normed, (adds_input && places[0].is_some()).then_some(dy))?;
            for (place, gradient) in places.into_iter().zip(own) {
                gradient.into_iter().for_each(|gradient| gradients.set(place, gradient));
            }
            Ok(())
        })?;
        let y = self.layers().try_fold(y, |y, layer| layer.sources.guard("Linear", y))?;
        if adds_input { Ok(y) } else { self.joined(x, y) }
    }
}
