//! The forward and backward of a converted layer.

use std::sync::Arc;

use candle_core::{Module, Tensor, Var};

use super::{Linear, require_float};
use crate::error::{Error, Result};
use crate::fp8::Format;
use crate::host;
use crate::kernels::blocks::{Blocks, Grid};
use crate::kernels::cast::{Elements, Fp8Tensor};
use crate::kernels::gemm::{self, Engine, Matrix};
use crate::kernels::simd::Isa;
use crate::param::carrier::{self, Term};
use crate::param::graph::{self, Backward};
use crate::param::{Fp8Mode, LayerHealth, Route, Slot, TensorHealth, Weight};

/// A linear layer whose three GEMMs take FP8 operands: E4M3 for the input and the weight, E5M2
/// for the output's gradient, each scaled by its own current maximum.
///
/// [`initialize`](crate::initialize) returns one for a single layer. It owns the weight from then
/// on: a VarMap behind the original layer no longer follows it.
///
/// Its weight gradient is stored in FP8, where `GradStore::get` does not find it. Read, clip and
/// accumulate it through the [optimizer](crate::optim::AnyAdam).
#[derive(Clone, Debug)]
pub struct Fp8Linear {
    pub(crate) layer: Linear,
    pub(crate) master: Var,
}

impl Fp8Linear {
    /// See [`Linear::weight`].
    pub fn weight(&self) -> Tensor {
        self.layer.weight()
    }

    /// The bias, which keeps its dtype.
    pub fn bias(&self) -> Option<&Tensor> {
        self.layer.bias()
    }

    /// The master weight: the variable to write to, or to give to a further low-bit optimizer.
    pub fn master(&self) -> &Var {
        &self.master
    }
}

impl Module for Fp8Linear {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        self.layer.forward(x)
    }
}

pub(super) fn frozen_slot(weight: &Tensor) -> Result<Arc<Slot>> {
    weight.dims2()?;
    let isa = Isa::selected()?;
    let codes =
        host::with_elements(weight, |values| Fp8Tensor::quantize(isa, values, Format::E4M3))?;
    let slot = Slot::private(weight);
    slot.state().weight = Weight::Fp8(Arc::new(codes));
    slot.state().fp8 = Some(Fp8Mode { isa, exact: false });
    Ok(slot)
}

pub(super) fn weight(slot: &Arc<Slot>) -> Result<Tensor> {
    let (isa, master) = match (slot.fp8(), slot.weight()) {
        (None, Weight::Tensor(weight)) => return Ok(graph::finish(weight)),
        (mode, Weight::Fp8(codes)) => {
            let values = codes.dequantize(mode.map_or(Isa::Portable, |mode| mode.isa));
            return Ok(host::untracked(host::storage(values, slot.dtype), slot.shape.dims()));
        }
        (Some(mode), Weight::Tensor(master)) => (mode.isa, master),
    };
    let value = master.detach().to_dtype(slot.dtype)?;
    let Route::Carried(carrier) = slot.route(|_| true)? else { return Ok(value) };
    let (slot, operand) = (slot.clone(), carrier.clone());
    let backward = move |Backward { output, dy }: Backward| {
        // candle's `weight()` follows the variable, so a caller may have kept this copy over a step.
        if !host::same_values(output, &master.detach().to_dtype(slot.dtype)?)? {
            return Err(Error::StaleVariable {
                name: slot.state().name.clone().unwrap_or_default(),
            });
        }
        let packed =
            host::with_f32([dy], |[values]| Blocks::packed(isa, values, Grid::of(dy.dims())))?;
        Ok(vec![Some(carrier::send(&carrier, &slot, Term::Blocks(Arc::new(packed)))?)])
    };
    let value = (host::copied_storage(&value)?, value.dims());
    graph::attach("fp8-weight", &[Some(&operand)], value, backward)
}

/// A GEMM operand, as backward keeps it.
#[derive(Clone)]
enum Operand {
    Fp8(Arc<Fp8Tensor>),
    /// For a head that is tied to an embedding.
    Precise(Tensor),
}

impl Operand {
    fn with<R>(&self, read: impl FnOnce(Elements) -> R) -> Result<R> {
        match self {
            Self::Fp8(codes) => Ok(read(codes.elements())),
            Self::Precise(tensor) => host::with_elements(tensor, read),
        }
    }
}

/// What one forward and its backward share.
struct Product {
    slot: Arc<Slot>,
    isa: Isa,
    engine: Engine,
    fp8: bool,
    rows: usize,
    inputs: usize,
    outputs: usize,
}

impl Product {
    fn new(slot: &Arc<Slot>, x: &Tensor) -> Result<Self> {
        require_float(x)?;
        let (outputs, inputs) = slot.shape.dims2()?;
        let rows = match x.dims().split_last() {
            Some((&last, leading)) if last == inputs => leading.iter().product(),
            _ => {
                let expected = format!("[.., {inputs}] for a weight of {:?}", slot.shape);
                return Err(Error::invalid(
                    "the input's shape",
                    format!("{:?}", x.shape()),
                    expected,
                ));
            }
        };
        let (isa, mode) = (Isa::selected()?, slot.fp8());
        let engine = match mode {
            Some(Fp8Mode { exact: false, .. }) => Engine::for_fp8(isa),
            _ => Engine::exact(isa),
        };
        Ok(Self { slot: slot.clone(), isa, engine, fp8: mode.is_some(), rows, inputs, outputs })
    }

    fn cast(
        &self,
        tensor: &Tensor,
        format: Format,
        record: fn(&mut LayerHealth) -> &mut Option<TensorHealth>,
    ) -> Result<Operand> {
        if !self.fp8 {
            return Ok(Operand::Precise(tensor.detach().contiguous()?));
        }
        host::with_elements(tensor, |values| {
            let codes = Fp8Tensor::quantize(self.isa, values, format);
            if self.slot.is_wanted(|wants| wants.health) {
                let health = TensorHealth::measure(self.isa, values, &codes);
                *record(&mut self.slot.state().health) = Some(health);
            }
            Operand::Fp8(Arc::new(codes))
        })
    }

    /// Calls `multiply` with `a` as `[rows, a_cols]` and `b` as `[b_rows, inputs]`.
    fn with_matrices<R>(
        &self,
        (a, a_cols): (&Operand, usize),
        (b, b_rows): (&Operand, usize),
        multiply: impl FnOnce(Matrix, Matrix) -> R,
    ) -> Result<R> {
        a.with(|a| {
            b.with(|b| {
                multiply(Matrix::new(a, self.rows, a_cols), Matrix::new(b, b_rows, self.inputs))
            })
        })?
    }

    fn output(&self, x: &Operand, w: &Operand, bias: Option<&[f32]>) -> Result<Vec<f32>> {
        self.with_matrices((x, self.inputs), (w, self.outputs), |x, w| {
            gemm::multiply(self.engine, x, w, bias)
        })
    }

    fn input_gradient(&self, dy: &Operand, w: &Operand) -> Result<Vec<f32>> {
        self.with_matrices((dy, self.outputs), (w, self.outputs), |dy, w| {
            gemm::multiply(self.engine, dy, w.t(), None)
        })
    }

    fn weight_gradient(&self, dy: &Operand, x: &Operand) -> Result<Blocks> {
        self.with_matrices((dy, self.outputs), (x, self.rows), |dy, x| {
            gemm::multiply_to_fp8(self.engine, dy.t(), x.t())
        })
    }
}

/// The sum of the rows of `dy`, as the gradient of `bias`.
fn bias_gradient(dy: &[f32], bias: &Tensor) -> Tensor {
    let mut sums = vec![0.0; bias.elem_count()];
    for row in dy.chunks(sums.len().max(1)) {
        sums.iter_mut().zip(row).for_each(|(sum, x)| *sum += x);
    }
    host::tensor_like(sums, bias)
}

/// The forward of a converted layer, or of a tied head, which multiplies in f32 and only stores
/// its weight gradient in FP8.
pub(super) fn forward(
    slot: &Arc<Slot>,
    route: Route,
    x: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let product = Product::new(slot, x)?;
    let input = product.cast(x, Format::E4M3, |health| &mut health.input)?;
    let weight = match slot.weight() {
        Weight::Fp8(codes) => Operand::Fp8(codes),
        Weight::Tensor(master) => {
            product.cast(&master, Format::E4M3, |health| &mut health.weight)?
        }
    };
    let y = match bias {
        Some(bias) => host::with_f32([bias], |[bias]| product.output(&input, &weight, Some(bias)))?,
        None => product.output(&input, &weight, None),
    }?;
    let dims = [&x.dims()[..x.rank() - 1], &[product.outputs]].concat();

    let for_input = graph::tracks(x).then(|| (weight, x.detach()));
    let for_weight = route.operand().map(|carrier| (input, carrier.clone()));
    let for_bias = bias.filter(|bias| graph::tracks(bias)).map(Tensor::detach);
    let backward = move |Backward { dy, .. }: Backward| {
        let mut gradients = vec![None, None, None];
        let cast = product.cast(dy, Format::E5M2, |health| &mut health.output_gradient)?;
        if let Some((weight, x)) = &for_input {
            gradients[0] = Some(host::tensor_like(product.input_gradient(&cast, weight)?, x));
        }
        if let Some((input, carrier)) = &for_weight {
            let term = Term::Blocks(Arc::new(product.weight_gradient(&cast, input)?));
            gradients[1] = Some(carrier::send(carrier, &product.slot, term)?);
        }
        if let Some(bias) = &for_bias {
            gradients[2] = Some(host::with_f32([dy], |[dy]| bias_gradient(dy, bias))?);
        }
        Ok(gradients)
    };
    let value = (host::storage(y, x.dtype()), &dims[..]);
    graph::attach("fp8-linear", &[Some(x), route.operand(), bias], value, backward)
}
