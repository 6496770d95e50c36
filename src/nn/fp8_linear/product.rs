//! The three products of a layer, on any back end.

use std::sync::Arc;

use candle_core::{DType, Tensor};

use crate::autograd::graph::{self, Backward};
use crate::backend::tensors::{converted, untracked};
use crate::backend::{self, Backend, Cast, Casts, Factor, Output, Weight};
use crate::error::Result;
use crate::fp8::{Encoding, Format};
use crate::param::{Fp8Mode, Measured, Operand, Route, Slot, carrier};

/// Which factors of a matrix are needed.
#[derive(Clone, Copy)]
struct Needs {
    plain: bool,
    transposed: bool,
}

/// What one forward and its backward share.
pub(super) struct Product {
    slot: Arc<Slot>,
    backend: &'static dyn Backend,
    /// `None` if nothing is rounded, as for a head that is tied to an embedding.
    mode: Option<Fp8Mode>,
    gradient_encoding: Encoding,
}

/// What backward needs for the input's gradient.
struct ForInput {
    dims: Vec<usize>,
    dtype: DType,
    weight: Weight,
    /// `None` if it is to be made from `weight`.
    weight_t: Option<Factor>,
}

impl Product {
    /// `None` if the back end leaves such a product to candle.
    pub fn new(slot: &Arc<Slot>, mode: Option<Fp8Mode>) -> Result<Option<Self>> {
        let backend = backend::of(&slot.device)?;
        let is_served = mode.is_some() || backend.multiplies_unrounded();
        let gradient_encoding = carrier::encoding();
        Ok(is_served.then(|| Self { slot: slot.clone(), backend, mode, gradient_encoding }))
    }

    /// `y = x W^T + b`, `dx = dy W` and `dW = dy^T x`.
    pub fn forward(self, route: Route, x: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let (tracks_input, operand) = (graph::tracks(x), route.operand().cloned());
        let needs = Needs { plain: true, transposed: operand.is_some() };
        let mut input = self.cast(x, Operand::Input, needs)?;
        let weight = self.slot.weight();
        let (w, weight_t) = match &weight {
            Weight::Fp8(codes) => (codes.plain.clone(), codes.transposed.clone()),
            Weight::Tensor(master) => {
                let needs = Needs { plain: true, transposed: tracks_input };
                let mut casts = self.cast(master, Operand::Weight, needs)?;
                (casts.take_plain(), casts.transposed)
            }
        };
        let output = Output { bias, ..self.output(x.dtype()) };
        let y = self.backend.multiply(&input.take_plain(), &w, output)?;
        let dims = [&x.dims()[..x.rank() - 1], &w.dims()[..1]].concat();

        let for_input = tracks_input.then(|| ForInput {
            dims: x.dims().to_vec(),
            dtype: x.dtype(),
            weight,
            weight_t,
        });
        let bias_dtype = bias.filter(|bias| graph::tracks(bias)).map(Tensor::dtype);
        let backward = move |Backward { dy, .. }: Backward| {
            let mut gradients = vec![None, None, None];
            let needs =
                Needs { plain: for_input.is_some(), transposed: input.transposed.is_some() };
            let casts = self.cast_output_gradient(dy, for_input.as_ref(), needs)?;
            if let (Some(saved), Some(dy)) = (&for_input, &casts.plain) {
                gradients[0] = Some(self.input_gradient(saved, dy)?);
            }
            if let (Some(dy_t), Some(x_t)) = (&casts.transposed, &input.transposed) {
                gradients[1] = self.weight_gradient(&route, dy_t, x_t)?;
            }
            if let Some(dtype) = bias_dtype {
                gradients[2] = Some(self.backend.column_sums(dy, dtype)?);
            }
            Ok(gradients)
        };
        graph::attach("fp8-linear", &[Some(x), operand.as_ref(), bias], (y, &dims), backward)
    }

    fn output(&self, dtype: DType) -> Output<'static> {
        Output { dtype, bias: None, exact: self.mode.is_none_or(|mode| mode.exact) }
    }

    fn cast(&self, matrix: &Tensor, operand: Operand, needs: Needs) -> Result<Casts> {
        let Needs { plain, transposed } = needs;
        let Some(Fp8Mode { recipe, .. }) = self.mode else {
            let factor = self.backend.unrounded(matrix)?;
            let transposed = transposed.then(|| self.backend.transpose(&factor)).transpose()?;
            return Ok(Casts { plain: plain.then_some(factor), transposed, health: None });
        };
        let format = match operand {
            Operand::Input | Operand::Weight => Format::E4M3,
            Operand::OutputGradient => recipe.gradient_format(),
        };
        let is_forwards_weight = matches!(operand, Operand::Weight) && plain;
        let kept = is_forwards_weight.then_some(&self.slot.kept_casts);
        let health = self.slot.is_wanted(|wants| wants.health);
        let mut casts =
            self.backend.cast(matrix, Cast { format, recipe, plain, transposed, health, kept })?;
        if let Some(counts) = casts.health.take() {
            self.slot.record(operand, Measured { counts, len: matrix.elem_count() });
        }
        Ok(casts)
    }

    /// A frozen weight has scales only for its rows, across which the input's gradient sums. So they
    /// go into `dy` before that is cast, and the weight stays at one byte a value.
    fn cast_output_gradient(
        &self,
        dy: &Tensor,
        saved: Option<&ForInput>,
        needs: Needs,
    ) -> Result<Casts> {
        let scales = match saved {
            Some(ForInput { weight: Weight::Fp8(codes), weight_t: None, .. })
                if codes.plain.has_row_scales() && dy.elem_count() > 0 =>
            {
                self.backend.scales(&codes.plain)?
            }
            _ => return self.cast(dy, Operand::OutputGradient, needs),
        };
        assert!(!needs.transposed, "such a weight has no gradient");
        let scaled = converted(dy, DType::F32)?.broadcast_mul(&scales)?;
        self.cast(&scaled, Operand::OutputGradient, needs)
    }

    fn input_gradient(&self, saved: &ForInput, dy: &Factor) -> Result<Tensor> {
        let weight_t = match (&saved.weight_t, &saved.weight) {
            (Some(kept), _) => kept.clone(),
            // Keeping its transpose might have doubled a weight that exists only in FP8.
            (None, Weight::Fp8(codes)) => self.backend.transpose(&codes.plain)?,
            (None, Weight::Tensor(master)) => {
                let needs = Needs { plain: false, transposed: true };
                self.cast(master, Operand::Weight, needs)?.take_transposed()
            }
        };
        let dx = self.backend.multiply(dy, &weight_t, self.output(saved.dtype))?;
        Ok(untracked(dx, &saved.dims))
    }

    /// The gradient to return for the operand of `route`.
    fn weight_gradient(
        &self,
        route: &Route,
        dy_t: &Factor,
        x_t: &Factor,
    ) -> Result<Option<Tensor>> {
        let carrier = match route {
            Route::Nowhere => return Ok(None),
            Route::Dense(weight) => {
                let dense = self.backend.multiply(dy_t, x_t, self.output(weight.dtype()))?;
                return Ok(Some(untracked(dense, weight.dims())));
            }
            Route::Carried(carrier) => carrier,
        };
        let (backend, encoding) = (self.backend, self.gradient_encoding);
        let exact = self.output(DType::F32).exact;
        let product = move |a: &Factor, b: &Factor| backend.multiply_packed(a, b, encoding, exact);
        carrier::send_product(carrier, &self.slot, [dy_t, x_t], product).map(Some)
    }
}
