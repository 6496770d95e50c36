//! The loss of data under weights as they are stored, with none of FP8's rounding.

use anyhow::Result;
use candle_core::{DType, Device};

use super::data::Batch;
use super::model::Model;
use crate::models::streamed::streamed_losses;
use crate::models::{Decoder, DecoderConfig, Lora};
use crate::nn::VarBuilder;

/// The tokens whose states go through the blocks together.
const GROUP_TOKENS: usize = 16 << 10;

#[derive(Default)]
pub struct Score {
    pub sum: f64,
    pub tokens: usize,
}

impl Score {
    pub fn add(&mut self, mean_loss: f64, batch: &Batch) {
        self.sum += mean_loss * batch.scored as f64;
        self.tokens += batch.scored;
    }

    /// Of a model's files, and its adapter's.
    pub fn of(
        model: &Model,
        device: &Device,
        batches: impl Iterator<Item = Result<Batch>>,
    ) -> Result<Self> {
        let vb = model.adapter.as_ref().map(|own| own.builder(DType::F32, device)).transpose()?;
        let adapters = model.adapter.as_ref().map(|own| &own.lora).zip(vb.as_ref());
        Self::streamed(
            &model.config,
            &model.builder(None, DType::F32, device)?,
            adapters,
            None,
            batches,
        )
    }

    /// It has one block in memory at a time.
    pub fn streamed(
        config: &DecoderConfig,
        base: &VarBuilder,
        adapters: Option<(&Lora, &VarBuilder)>,
        frozen: Option<&Decoder>,
        batches: impl Iterator<Item = Result<Batch>>,
    ) -> Result<Self> {
        let (mut batches, mut score) = (batches.peekable(), Self::default());
        while batches.peek().is_some() {
            let (mut group, mut tokens) = (Vec::new(), 0);
            while let Some(batch) = batches.next_if(|_| tokens < GROUP_TOKENS).transpose()? {
                tokens += batch.packed.ids.elem_count();
                group.push(batch);
            }
            let packed: Vec<_> = group.iter().map(|batch| &batch.packed).collect();
            let losses = streamed_losses(config, base, adapters, frozen, &packed)?;
            losses.into_iter().zip(&group).for_each(|(loss, batch)| score.add(loss, batch));
        }
        Ok(score)
    }
}
