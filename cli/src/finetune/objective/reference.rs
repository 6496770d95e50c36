//! The log-probabilities of the data's answers under the model that the run began with.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};

use crate::finetune::args::Settings;
use crate::finetune::ranks::Ranks;
use crate::folder::REFERENCE;

/// An item's good answer and its bad one, and then each of those of another item after its prompt.
pub const ANSWERS: usize = 4;

const TENSOR: &str = "log_probs";

/// Whether switching the adapters off gives the model that the run began with.
pub fn is_the_base(settings: &Settings) -> bool {
    settings.adapters.lora_rank.is_some() && settings.adapters.adapter.is_none()
}

/// A value for each of an item's [`ANSWERS`], at `item * ANSWERS + answer`. It is NaN until it is known.
pub struct Table(Vec<f32>);

impl Table {
    pub fn new(items: usize) -> Self {
        Self(vec![f32::NAN; items * ANSWERS])
    }

    pub fn knows(&self, item: usize) -> bool {
        self.0[item * ANSWERS..][..ANSWERS].iter().any(|value| !value.is_nan())
    }

    pub fn at(&self, places: &[usize]) -> Vec<f32> {
        places.iter().map(|&place| self.0[place]).collect()
    }

    /// Takes those of `values` that it does not know yet.
    pub fn learn(&mut self, places: &[usize], values: &[f32]) {
        for (&place, &value) in places.iter().zip(values) {
            if self.0[place].is_nan() {
                self.0[place] = value;
            }
        }
    }

    /// Gives each rank what any of them knows.
    pub fn share(&mut self, ranks: &Ranks) -> Result<()> {
        for bytes in ranks.gather_bytes(bytemuck::cast_slice(&self.0))? {
            let values: Vec<f32> = bytemuck::pod_collect_to_vec(&bytes);
            self.learn(&Vec::from_iter(0..values.len()), &values);
        }
        Ok(())
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        let tensors = HashMap::from([(TENSOR, Tensor::new(&self.0[..], &Device::Cpu)?)]);
        candle_core::safetensors::save(&tensors, folder.join(REFERENCE))
            .with_context(|| format!("cannot write {REFERENCE}"))
    }

    /// Takes what `folder` has saved, if anything.
    pub fn load(&mut self, folder: &Path) -> Result<()> {
        let path = folder.join(REFERENCE);
        if !path.exists() {
            return Ok(());
        }
        let read = || {
            let tensors = candle_core::safetensors::load(&path, &Device::Cpu)?;
            let values = tensors.get(TENSOR).context("it has other tensors")?.to_vec1()?;
            ensure!(values.len() == self.0.len(), "it is that of other data");
            Ok(values)
        };
        self.0 = read().with_context(|| {
            format!("{} is damaged: remove it, and the run computes it again", path.display())
        })?;
        Ok(())
    }
}
