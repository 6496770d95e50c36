use candle_core::{Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};

use super::{Linear, ops};
use crate::autograd::modes::NO_GRAD;
use crate::backend::device::apart;
use crate::error::Error;

/// A layer with a low-rank adapter: `base(x) + alpha / rank * B A x`.
///
/// The adapter's variables are `lora_A.weight` and `lora_B.weight`, named and initialised as in
/// PEFT, so the layer starts out equal to its base.
#[derive(Clone, Debug)]
pub struct LoraLinear {
    pub(super) base: Linear,
    pub(super) down: Linear,
    pub(super) up: Linear,
    pub(super) scale: f64,
    drop_p: f32,
}

impl LoraLinear {
    /// Puts an adapter of `rank` over `base`, with its variables from `vb`.
    pub fn new(base: Linear, rank: usize, alpha: f64, vb: VarBuilder) -> Result<Self> {
        if rank == 0 || !alpha.is_finite() {
            let found = format!("rank {rank} with alpha {alpha}");
            return Err(Error::invalid(
                "the adapter",
                found,
                "of rank 1 or more with a finite alpha",
            )
            .into());
        }
        let (outputs, inputs) = base.slot.shape.dims2()?;
        let bound = 1.0 / (inputs.max(1) as f64).sqrt();
        let down = vb.get_with_hints(
            (rank, inputs),
            "lora_A.weight",
            Init::Uniform { lo: -bound, up: bound },
        )?;
        let up = vb.get_with_hints((outputs, rank), "lora_B.weight", Init::Const(0.0))?;
        let (down, up) = (Linear::new(down, None), Linear::new(up, None));
        down.slot.set_base(&base.slot);
        up.slot.set_base(&base.slot);
        Ok(Self { base, down, up, scale: alpha / rank as f64, drop_p: 0.0 })
    }

    /// Applies [`dropout`](ops::dropout) to the adapter's input, and not to the base's, except
    /// under [`no_grad`](super::no_grad). `drop_p` must be in `[0, 1)`.
    pub fn with_dropout(self, drop_p: f32) -> Result<Self> {
        ops::require_probability(drop_p)?;
        Ok(Self { drop_p, ..self })
    }

    /// The probability of dropping an input in this forward, if there is any.
    pub(super) fn dropout(&self) -> Option<f32> {
        (self.drop_p > 0.0 && !NO_GRAD.get()).then_some(self.drop_p)
    }

    /// What the adapter adds to the base's weight, in F32 unless the adapter is F64. Add it to the original
    /// weight to merge the two.
    pub fn delta(&self) -> Result<Tensor> {
        let (up, down) = (self.up.master()?, self.down.master()?);
        apart(up.device(), || up.matmul(&down))? * self.scale
    }
}

impl Module for LoraLinear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let kept = self.dropout().map(|drop_p| ops::dropout(x, drop_p)).transpose()?;
        let low_rank = (self.down.forward(kept.as_ref().unwrap_or(x))? * self.scale)?;
        self.base.forward(x)? + self.up.forward(&low_rank)?
    }
}
