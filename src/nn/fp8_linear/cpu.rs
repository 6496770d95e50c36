//! A converted layer on the CPU.

use std::sync::Arc;

use candle_core::Tensor;
use crc32fast::Hasher;

use crate::array::Array;
use crate::context::CHECKING;
use crate::error::Result;
use crate::fp8::Format;
use crate::host;
use crate::kernels::blocks::{Blocks, Encoding, Grid};
use crate::kernels::cast::{Elements, Fp8Tensor};
use crate::kernels::gemm::{self, Gemm, Matrix};
use crate::kernels::simd::Isa;
use crate::param::carrier;
use crate::param::graph::{self, Backward};
use crate::param::{Fp8Mode, Measured, Operand, Route, Slot, TensorHealth, Weight};

/// A GEMM operand, as backward keeps it.
#[derive(Clone)]
enum Factor {
    Fp8(Arc<Fp8Tensor>),
    /// For a head that is tied to an embedding, and in a gradient check.
    Precise(Tensor),
}

impl Factor {
    fn with<R>(&self, read: impl FnOnce(Elements) -> R) -> Result<R> {
        match self {
            Self::Fp8(codes) => Ok(read(codes.elements())),
            Self::Precise(tensor) => host::with_elements(tensor, read),
        }
    }

    fn size_in_bytes(&self) -> usize {
        match self {
            Self::Fp8(own) => own.codes.len(),
            Self::Precise(tensor) => tensor.elem_count() * tensor.dtype().size_in_bytes(),
        }
    }

    fn add_to(&self, hasher: &mut Hasher) -> Result<()> {
        match self {
            Self::Fp8(own) => {
                hasher.update(&own.codes);
                hasher.update(&own.decode.to_le_bytes());
                Ok(())
            }
            Self::Precise(tensor) => host::with_bytes(tensor, |bytes| hasher.update(bytes)),
        }
    }
}

/// What one forward and its backward share.
#[derive(Clone)]
struct Product {
    slot: Arc<Slot>,
    isa: Isa,
    engine: Gemm,
    fp8: bool,
    gradient_encoding: Encoding,
    rows: usize,
    inputs: usize,
    outputs: usize,
}

impl Product {
    fn new(slot: &Arc<Slot>, x: &Tensor) -> Result<Self> {
        let (outputs, inputs) = slot.shape.dims2()?;
        let rows = x.dims()[..x.rank() - 1].iter().product();
        let (isa, mode) = (Isa::selected()?, slot.fp8().filter(|_| !CHECKING.get()));
        let engine = match mode {
            Some(Fp8Mode { exact: false, .. }) => Gemm::for_fp8(isa),
            _ => Gemm::exact(isa),
        };
        Ok(Self {
            slot: slot.clone(),
            isa,
            engine,
            fp8: mode.is_some(),
            gradient_encoding: carrier::encoding(),
            rows,
            inputs,
            outputs,
        })
    }

    fn cast(&self, tensor: &Tensor, format: Format, operand: Operand) -> Result<Factor> {
        if !self.fp8 {
            return Ok(Factor::Precise(tensor.detach().contiguous()?));
        }
        host::with_elements(tensor, |values| {
            let codes = Fp8Tensor::quantize(self.isa, values, format);
            if self.slot.is_wanted(|wants| wants.health) {
                let health = TensorHealth::measure(self.isa, values, &codes);
                self.slot.record(operand, Measured::Known(health));
            }
            Factor::Fp8(match operand {
                Operand::Weight => self.slot.share_cast(codes),
                _ => Arc::new(codes),
            })
        })
    }

    /// Calls `multiply` with `a` as `[rows, a_cols]` and `b` as `[b_rows, inputs]`.
    fn with_matrices<R>(
        &self,
        (a, a_cols): (&Factor, usize),
        (b, b_rows): (&Factor, usize),
        multiply: impl FnOnce(Matrix, Matrix) -> R,
    ) -> Result<R> {
        // The weight's lock comes first, so that it queues behind a step.
        b.with(|b| {
            a.with(|a| {
                multiply(Matrix::new(a, self.rows, a_cols), Matrix::new(b, b_rows, self.inputs))
            })
        })?
    }

    fn output(&self, x: &Factor, w: &Factor, bias: Option<&[f32]>) -> Result<Vec<f32>> {
        self.with_matrices((x, self.inputs), (w, self.outputs), |x, w| {
            gemm::multiply(self.engine, x, w, bias)
        })
    }

    fn input_gradient(&self, dy: &Factor, w: &Factor) -> Result<Vec<f32>> {
        self.with_matrices((dy, self.outputs), (w, self.outputs), |dy, w| {
            gemm::multiply(self.engine, dy, w.t(), None)
        })
    }

    /// The gradient to return for `carrier`.
    fn send_weight_gradient(&self, carrier: &Tensor, dy: &Factor, x: &Factor) -> Result<Tensor> {
        let checksum = || {
            let mut hasher = Hasher::new();
            dy.add_to(&mut hasher)?;
            x.add_to(&mut hasher)?;
            Ok(Some(hasher.finalize()))
        };
        let bytes = dy.size_in_bytes() + x.size_in_bytes();
        let x = match x {
            // The caller's buffer may be written again before the step.
            Factor::Precise(x) if carrier::may_defer(&self.slot, bytes) => {
                Factor::Precise(x.force_contiguous()?)
            }
            x => x.clone(),
        };
        let (own, dy) = (self.clone(), dy.clone());
        carrier::send_product((carrier, &self.slot), bytes, checksum, move || {
            own.with_matrices((&dy, own.outputs), (&x, own.rows), |dy, x| {
                Array::Host(match own.gradient_encoding {
                    Encoding::ScaledE4m3 => gemm::multiply_to_fp8(own.engine, dy.t(), x.t()),
                    other => {
                        let values = gemm::multiply(own.engine, dy.t(), x.t(), None);
                        Blocks::encoded(own.isa, &values, Grid::of(own.slot.shape.dims()), other)
                    }
                })
            })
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

pub(super) fn forward(
    slot: &Arc<Slot>,
    route: Route,
    x: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let product = Product::new(slot, x)?;
    let input = product.cast(x, Format::E4M3, Operand::Input)?;
    let weight = match slot.weight() {
        Weight::Fp8(codes) => Factor::Fp8(codes.host()?),
        Weight::Tensor(master) => product.cast(&master, Format::E4M3, Operand::Weight)?,
    };
    let shifts = bias.map(|bias| host::with_f32([bias], |[bias]| bias.to_vec())).transpose()?;
    let y = product.output(&input, &weight, shifts.as_deref())?;
    let dims = [&x.dims()[..x.rank() - 1], &[product.outputs]].concat();

    let for_input = graph::tracks(x).then(|| (weight, x.detach()));
    let for_weight = route.operand().map(|carrier| (input, carrier.clone()));
    let for_bias = bias.filter(|bias| graph::tracks(bias)).map(Tensor::detach);
    let backward = move |Backward { dy, .. }: Backward| {
        let mut gradients = vec![None, None, None];
        let cast = product.cast(dy, Format::E5M2, Operand::OutputGradient)?;
        if let Some((weight, x)) = &for_input {
            gradients[0] = Some(host::tensor_like(product.input_gradient(&cast, weight)?, x));
        }
        if let Some((input, carrier)) = &for_weight {
            gradients[1] = Some(product.send_weight_gradient(carrier, &cast, input)?);
        }
        if let Some(bias) = &for_bias {
            gradients[2] = Some(host::with_f32([dy], |[dy]| bias_gradient(dy, bias))?);
        }
        Ok(gradients)
    };
    let value = (host::storage(y, x.dtype()), &dims[..]);
    graph::attach("fp8-linear", &[Some(x), route.operand(), bias], value, backward)
}
