//! One graph node over any number of layers, whose packed gradients share a carrier.

use candle_core::{DType, Storage, Tensor};

use super::fp8_linear::WeightGradients;
use crate::autograd::graph::{self, Backward};
use crate::backend::Gradients;
use crate::backend::tensors::{self, converted};
use crate::error::Result;
use crate::param::carrier::Carrier;

/// Where the gradient of one of the [`Operands`] goes.
#[derive(Clone, Copy)]
pub(super) struct Place(usize);

/// The tensors that a node gives gradients.
#[derive(Default)]
pub(super) struct Operands {
    tensors: Vec<Tensor>,
    carrier: Option<Carrier>,
}

/// What one backward has computed.
pub(super) struct Collected {
    dense: Gradients,
    pub of_weights: WeightGradients,
}

impl Operands {
    /// `None` if `tensor` needs no gradient. Each tensor has one place, however often it is added.
    pub fn add(&mut self, tensor: &Tensor) -> Option<Place> {
        graph::tracks(tensor).then(|| {
            Place(self.tensors.iter().position(|known| known.id() == tensor.id()).unwrap_or_else(
                || {
                    self.tensors.push(tensor.clone());
                    self.tensors.len() - 1
                },
            ))
        })
    }

    /// The first one serves all layers.
    pub fn add_carrier(&mut self, carrier: Carrier) {
        match &self.carrier {
            Some(first) => first.absorb(&carrier),
            None => self.carrier = Some(carrier),
        }
    }

    /// A tensor of `value`. `backward` is given its gradient.
    pub fn attach(
        self,
        name: &'static str,
        value: (Storage, &[usize]),
        backward: impl Fn(&Tensor, &mut Collected) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        self.carrier.iter().for_each(Carrier::note_forward);
        let carried = self.carrier.as_ref().map(Carrier::operands).unwrap_or_default();
        let inputs: Vec<_> = self.tensors.iter().chain(&carried).map(Some).collect();
        let (dtypes, carrier) =
            (Vec::from_iter(self.tensors.iter().map(Tensor::dtype)), self.carrier.clone());
        graph::attach(name, &inputs, value, move |Backward { dy, .. }| {
            let mut collected = Collected {
                dense: vec![None; dtypes.len()],
                of_weights: WeightGradients::default(),
            };
            backward(dy, &mut collected)?;
            let Collected { mut dense, of_weights } = collected;
            for (gradient, &dtype) in dense.iter_mut().zip(&dtypes) {
                if let Some(sum) = gradient.as_mut().filter(|sum| sum.dtype() != dtype) {
                    *sum = converted(sum, dtype)?;
                }
            }
            if let Some(carrier) = &carrier {
                dense.extend(carrier.forward(of_weights.finish()?)?);
            }
            Ok(dense)
        })
    }
}

impl Collected {
    /// A place's gradients, such as those of a node's chunks, are summed in at least f32.
    pub fn add(&mut self, place: Option<Place>, gradient: Tensor) -> Result<()> {
        let Some(Place(index)) = place else { return Ok(()) };
        let wide = if gradient.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        self.dense[index] = Some(match self.dense[index].take() {
            Some(sum) => tensors::sum(&converted(&sum, wide)?, &converted(&gradient, wide)?)?,
            None => gradient,
        });
        Ok(())
    }
}
