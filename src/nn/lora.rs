use candle_core::{DType, Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};

use super::{Linear, working_dtype};
use crate::backend::Weight;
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
        Ok(Self { base, down, up, scale: alpha / rank as f64 })
    }

    /// What the adapter adds to the base's weight, in F32 unless the adapter is F64. Add it to the original
    /// weight to merge the two.
    pub fn delta(&self) -> Result<Tensor> {
        // `weight()` would round a master to the layer's dtype, or give a sharded one's FP8 copy.
        let master = |layer: &Linear| match layer.slot.weight() {
            Weight::Tensor(master) => master.detach().to_dtype(working_dtype(&master)),
            Weight::Fp8(_) if layer.slot.is_sharded() => {
                let name = layer.slot.name().unwrap_or_default();
                Err(Error::Sharded { name }.into())
            }
            Weight::Fp8(_) => layer.try_weight()?.to_dtype(DType::F32),
        };
        let (up, down) = (master(&self.up)?, master(&self.down)?);
        apart(up.device(), || up.matmul(&down))? * self.scale
    }
}

impl Module for LoraLinear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.base.forward(x)? + self.up.forward(&(self.down.forward(x)? * self.scale)?)?
    }
}
