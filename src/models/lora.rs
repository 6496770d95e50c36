use std::sync::Arc;

use super::block::Block;
use super::cache::ModelId;
use super::layout::block_path;
use super::{Decoder, DecoderConfig};
use crate::nn::{LoraLinear, VarBuilder, ops};
use crate::{Error, Result};

/// What PEFT puts before the path of an adapted layer.
pub(crate) const PEFT_ROOT: &str = "base_model.model";

/// Far above any rank in use, and low enough that an adapter's size cannot overflow.
const LARGEST_RANK: usize = 1 << 16;

/// The low-rank adapters that [`Decoder::with_lora`] and [`Adapters::attach`](crate::Adapters::attach) add.
#[derive(Clone, Debug)]
pub struct Lora {
    pub(crate) rank: usize,
    pub(crate) alpha: f64,
    pub(crate) drop_p: f32,
    pub(crate) targets: Option<Vec<String>>,
    pub(crate) also_trained: Vec<String>,
    pub(crate) seed: Option<u64>,
}

impl Lora {
    /// Adapters scaled by `alpha / rank`. A [`Decoder`] gets one on every projection of every block.
    pub fn new(rank: usize, alpha: f64) -> Self {
        Self { rank, alpha, drop_p: 0.0, targets: None, also_trained: Vec::new(), seed: None }
    }

    /// Dropout on each adapter's input, except under [`no_grad`](crate::nn::no_grad).
    pub fn dropout(self, drop_p: f32) -> Self {
        Self { drop_p, ..self }
    }

    /// Adapts only the projections whose paths end in one of `names`, as PEFT's `target_modules`
    /// does: `q_proj`, or `layers.0.mlp.up_proj`. Each name must match one.
    pub fn targets(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { targets: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// For [`Adapters`](crate::Adapters): trains and saves whole the modules whose paths end in one of
    /// `names`, such as a new `classifier`, as PEFT's `modules_to_save` does. Each name must match one.
    pub fn also_train(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { also_trained: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// For [`Adapters`](crate::Adapters): seeds the initial values; 0 by default.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Whether the projection at `path` gets an adapter.
    pub(crate) fn adapts(&self, path: &str) -> bool {
        self.targets.as_ref().is_none_or(|names| names.iter().any(|name| ends_in(path, name)))
    }

    pub(crate) fn validate_numbers(&self) -> Result<()> {
        if !(1..=LARGEST_RANK).contains(&self.rank) {
            return Err(Error::invalid(
                "LoRA's rank",
                self.rank,
                format!("from 1 to {LARGEST_RANK}"),
            ));
        }
        if !self.alpha.is_finite() {
            return Err(Error::invalid("LoRA's alpha", self.alpha, "finite"));
        }
        ops::require_probability(self.drop_p)
    }

    pub(crate) fn validate(&self, config: &DecoderConfig) -> Result<()> {
        self.validate_numbers()?;
        if self.seed.is_some() || !self.also_trained.is_empty() {
            let expected = "unset for `with_lora`, whose VarBuilder gives the variables";
            return Err(Error::invalid("`seed` or `also_train`", "set", expected));
        }
        let kinds = config.projections().map(|shape| shape.name);
        let is_known = |name: &&String| {
            let mut blocks = (0..config.num_hidden_layers()).map(block_path);
            blocks.any(|block| kinds.iter().any(|kind| ends_in(&format!("{block}.{kind}"), name)))
        };
        let unknown = match self.targets.as_deref() {
            Some([]) => Some("missing"),
            names => names.into_iter().flatten().find(|name| !is_known(name)).map(String::as_str),
        };
        unknown.map_or(Ok(()), |name| {
            let kinds = kinds.map(|kind| kind.rsplit('.').next().unwrap_or(kind)).join(", ");
            Err(Error::invalid(
                "a LoRA target",
                name,
                format!("a projection of the blocks: {kinds}"),
            ))
        })
    }

    /// `vb` is at the root of the adapters' names.
    pub(super) fn attach(&self, block: &mut Block, vb: &VarBuilder) -> Result<()> {
        for (path, projection) in block.projections_mut().filter(|(path, _)| self.adapts(path)) {
            let (base, vb) = (projection.base().clone(), vb.pp(PEFT_ROOT).pp(path));
            *projection =
                LoraLinear::new(base, self.rank, self.alpha, vb)?.with_dropout(self.drop_p)?.into();
        }
        Ok(())
    }
}

pub(crate) fn ends_in(path: &str, name: &str) -> bool {
    path.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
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
        lora.validate(self.config())?;
        if vb.dtype() != self.dtype || !vb.device().same_device(self.device()) {
            let found = format!("{:?} on {:?}", vb.dtype(), vb.device().location());
            let expected = format!("{:?} on {:?}", self.dtype, self.device().location());
            return Err(Error::invalid("the adapters' VarBuilder", found, expected));
        }
        for block in &mut self.blocks {
            lora.attach(Arc::make_mut(block), &vb)?;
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
