use std::sync::Arc;

use super::Decoder;
use super::cache::ModelId;
use crate::nn::{LoraLinear, VarBuilder};
use crate::{Error, Result};

/// Far above any rank in use, and low enough that an adapter's size cannot overflow.
const LARGEST_RANK: usize = 1 << 16;

/// The low-rank adapters that [`Decoder::with_lora`] adds.
#[derive(Clone, Debug)]
pub struct Lora {
    rank: usize,
    alpha: f64,
}

impl Lora {
    /// An adapter on every projection of every block, scaled by `alpha / rank`.
    pub fn new(rank: usize, alpha: f64) -> Self {
        Self { rank, alpha }
    }
}

impl Decoder {
    /// Adds adapters, with their variables from `vb`, which must have the model's dtype and device.
    ///
    /// They have PEFT's names, such as
    /// `base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight`. To train them alone, build
    /// the model from constants: [`Self::load`] without a `VarMap`.
    pub fn with_lora(mut self, lora: Lora, vb: VarBuilder) -> Result<Self> {
        if !self.adapters().is_empty() {
            return Err(Error::invalid("the model", "already adapted", "given `with_lora` once"));
        }
        if !(1..=LARGEST_RANK).contains(&lora.rank) {
            let expected = format!("from 1 to {LARGEST_RANK}");
            return Err(Error::invalid("LoRA's rank", lora.rank, expected));
        }
        if vb.dtype() != self.dtype || !vb.device().same_device(self.device()) {
            let found = format!("{:?} on {:?}", vb.dtype(), vb.device().location());
            let expected = format!("{:?} on {:?}", self.dtype, self.device().location());
            return Err(Error::invalid("the adapters' VarBuilder", found, expected));
        }
        let vb = vb.pp("base_model.model");
        for block in &mut self.blocks {
            for (path, projection) in Arc::make_mut(block).projections_mut() {
                let base = projection.base().clone();
                *projection = LoraLinear::new(base, lora.rank, lora.alpha, vb.pp(path))?.into();
            }
        }
        // Loaded adapters change the keys and values, so the base's caches no longer hold.
        self.id = ModelId::unique();
        Ok(self)
    }

    /// Each adapted layer, with the name of the weight that its [`delta`](LoraLinear::delta) adds
    /// to, such as `model.layers.0.self_attn.q_proj.weight`.
    pub fn adapters(&self) -> Vec<(String, LoraLinear)> {
        let projections = self.blocks.iter().flat_map(|block| block.projections());
        projections
            .filter_map(|(path, own)| Some((format!("{path}.weight"), own.adapter().ok()?.clone())))
            .collect()
    }
}
