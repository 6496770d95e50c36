use std::sync::Arc;

use candle_core::{Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};

use super::{Linear, ops};
use crate::autograd::frozen::Hold;
use crate::autograd::modes;
use crate::backend::device::apart;
use crate::error::Error;
use crate::param::Slot;

/// A layer with a low-rank adapter: `base(x) + alpha / rank * B A x`.
///
/// The adapter's variables are `lora_A.weight` and `lora_B.weight`, named and initialised as in
/// PEFT, so the layer starts out equal to its base. [`Adapters`](crate::Adapters) adapts a model
/// without a change to its code.
#[derive(Clone, Debug)]
pub struct LoraLinear {
    pub(super) base: Linear,
    pub(super) adapter: Arc<LowRank>,
}

/// What an adapter adds to a layer's output.
#[derive(Clone, Debug)]
pub(crate) struct LowRank {
    pub down: Linear,
    pub up: Linear,
    pub scale: f64,
    pub drop_p: f32,
    /// They keep the model frozen for as long as an adapter is attached to it.
    pub _pins: Arc<[Hold]>,
}

impl LowRank {
    pub fn new(base: &Arc<Slot>, rank: usize, alpha: f64, vb: VarBuilder) -> Result<Self> {
        if rank == 0 || !alpha.is_finite() {
            let found = format!("rank {rank} with alpha {alpha}");
            return Err(Error::invalid(
                "the adapter",
                found,
                "of rank 1 or more with a finite alpha",
            )
            .into());
        }
        let (outputs, inputs) = base.shape.dims2()?;
        let bound = 1.0 / (inputs.max(1) as f64).sqrt();
        let down = vb.get_with_hints(
            (rank, inputs),
            "lora_A.weight",
            Init::Uniform { lo: -bound, up: bound },
        )?;
        let up = vb.get_with_hints((outputs, rank), "lora_B.weight", Init::Const(0.0))?;
        let (down, up) = (Linear::new(down, None), Linear::new(up, None));
        down.slot.set_base(base);
        up.slot.set_base(base);
        Ok(Self { down, up, scale: alpha / rank as f64, drop_p: 0.0, _pins: Arc::default() })
    }

    /// The probability of dropping an input in this forward, if there is any.
    pub(super) fn dropout(&self) -> Option<f32> {
        (self.drop_p > 0.0 && !modes::current().no_grad).then_some(self.drop_p)
    }

    /// See [`LoraLinear::delta`].
    pub fn delta(&self) -> Result<Tensor> {
        let (up, down) = (self.up.master()?, self.down.master()?);
        apart(up.device(), || up.matmul(&down))? * self.scale
    }

    /// [`Self::delta`] in the layer's dtype, and in the graph.
    pub(super) fn weight(&self) -> Result<Tensor> {
        let (up, down) = (self.up.try_weight()?, self.down.try_weight()?);
        super::precision::in_f32([&up, &down], |[up, down]| {
            apart(up.device(), || up.matmul(down))? * self.scale
        })
    }

    /// `base(x)` with the adapter's share.
    pub(super) fn forward(
        &self,
        x: &Tensor,
        base: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Tensor> {
        let kept = self.dropout().map(|drop_p| ops::dropout(x, drop_p)).transpose()?;
        let low_rank = (self.down.forward(kept.as_ref().unwrap_or(x))? * self.scale)?;
        base()? + self.up.forward(&low_rank)?
    }
}

impl LoraLinear {
    /// Puts an adapter of `rank` over `base`, with its variables from `vb`.
    pub fn new(base: Linear, rank: usize, alpha: f64, vb: VarBuilder) -> Result<Self> {
        Ok(Self { adapter: Arc::new(LowRank::new(&base.slot, rank, alpha, vb)?), base })
    }

    /// Applies [`dropout`](ops::dropout) to the adapter's input, and not to the base's, except
    /// under [`no_grad`](super::no_grad). `drop_p` must be in `[0, 1)`.
    pub fn with_dropout(mut self, drop_p: f32) -> Result<Self> {
        ops::require_probability(drop_p)?;
        Arc::make_mut(&mut self.adapter).drop_p = drop_p;
        Ok(self)
    }

    /// What the adapter adds to the base's weight, in F32 unless the adapter is F64. Add it to the original
    /// weight to merge the two.
    pub fn delta(&self) -> Result<Tensor> {
        self.adapter.delta()
    }
}

impl Module for LoraLinear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        if modes::current().without_adapters {
            return self.base.forward(x);
        }
        self.adapter.forward(x, || self.base.forward(x))
    }
}
