//! The model and its optimizer: one step, the held-out loss, and a sample.

use crate::distributed::{DataParallel, FsdpAdamW};
use crate::models::{Decoder, DecoderConfig, Generation, Lora};
use crate::optim::{AdamW, AnyAdam, ParamGroup, ParamsAdamW, Schedule};
use crate::{Fp8Model, nn};
use anyhow::{Result, anyhow};
use candle_core::{DType, Device, Tensor};

use super::args::Settings;
use super::output::Metrics;
use super::ranks::Ranks;
use crate::cli::data::{Batch, Dataset, Encoder, Shuffle};
use crate::cli::hub::ModelFiles;

pub struct Trainer {
    pub model: Decoder,
    pub weights: Fp8Model,
    pub optimizer: AnyAdam,
    pub settings: Settings,
    pub ranks: Ranks,
}

pub fn lora_alpha(rank: usize) -> usize {
    2 * rank
}

fn load(
    files: &ModelFiles,
    config: &DecoderConfig,
    settings: &Settings,
    (varmap, device): (&nn::VarMap, &Device),
) -> Result<Decoder> {
    let (paths, dtype) = (files.weights()?, settings.dtype.as_deref().unwrap_or("f32").parse()?);
    let build =
        |varmap| Decoder::new(config, nn::streaming_var_builder(&paths, varmap, dtype, device)?);
    let Some(rank) = settings.lora_rank else { return Ok(build(Some(varmap))?) };
    let base = if settings.f32 {
        build(None)?
    } else {
        nn::frozen_as_fp8_with(settings.recipe.parse()?, || build(None))?
    };
    let vb = nn::seeded_var_builder(varmap, settings.seed, dtype, device);
    Ok(base.with_lora(Lora::new(rank, lora_alpha(rank) as f64), vb)?)
}

impl Trainer {
    pub fn new(
        files: &ModelFiles,
        config: &DecoderConfig,
        settings: Settings,
        ranks: Ranks,
        device: &Device,
    ) -> Result<Self> {
        let varmap = nn::VarMap::new();
        let model =
            load(files, config, &settings, (&varmap, device))?.with_recompute(settings.recompute);

        let params = ParamsAdamW {
            lr: settings.lr.unwrap_or_default(),
            weight_decay: settings.weight_decay,
            ..Default::default()
        };
        let mut adamw = AdamW::from_varmap(&varmap, params)?;
        if settings.lora_rank.is_none() {
            adamw.add_group(ParamGroup::no_decay_on_norms_and_biases())?;
        }
        let transport = ranks.transport(device)?;
        let replicated = |optimizer: AnyAdam| match transport.clone() {
            Some(transport) => DataParallel::wrap(optimizer, &varmap, transport).map(AnyAdam::from),
            None => Ok(optimizer),
        };
        let (weights, mut optimizer) = if settings.f32 {
            (Fp8Model::new(&varmap), replicated(adamw.into())?)
        } else {
            let config = crate::Config::new(settings.opt_level.parse()?)
                .recipe(settings.recipe.parse()?)
                .second_moment_8bit(settings.second_moment_8bit)
                .exact_gemm(settings.exact_gemm)
                .fast_accumulation(settings.fast_accumulation);
            let (weights, optimizer) = crate::initialize_with(&varmap, adamw, config)?;
            match transport.clone().filter(|_| settings.shard) {
                Some(transport) => {
                    (weights, FsdpAdamW::wrap(optimizer, &varmap, transport)?.into())
                }
                None => (weights, replicated(optimizer.into())?),
            }
        };
        optimizer.configure(|options| {
            options.strict = true;
            options.seed = settings.seed;
            options.max_grad_norm = Some(settings.clip).filter(|&clip| clip > 0.0);
            options.schedule = Some(Schedule::constant(settings.warmup));
        })?;
        Ok(Self { model, weights, optimizer, settings, ranks })
    }

    pub fn steps_done(&self) -> usize {
        (self.optimizer.applied_steps() + self.optimizer.skipped_steps()) as usize
    }

    /// A step of `count` micro-batches, divided among the ranks. Every scored token counts the same.
    pub fn step(&mut self, data: &Dataset, order: &mut Shuffle, count: usize) -> Result<Metrics> {
        let (rank, ranks) = (self.ranks.rank(), self.ranks.count());
        let (size, step) = (self.settings.batch_size, self.steps_done());
        let batch = |index: usize| {
            data.batch(
                &(index * size..(index + 1) * size).map(|at| order.at(at)).collect::<Vec<_>>(),
            )
        };
        let batches =
            (step * count..(step + 1) * count).map(batch).collect::<Result<Vec<Batch>>>()?;
        let scored: usize = batches.iter().map(|batch| batch.scored).sum();
        let (mut losses, mut grads) = (Vec::new(), None);
        for batch in &batches[count * rank / ranks..count * (rank + 1) / ranks] {
            grads.take().map_or(Ok(()), |earlier| self.optimizer.accumulate(&earlier))?;
            // The optimizer takes the mean over the ranks.
            let share = (ranks * batch.scored) as f64 / scored as f64;
            let loss = (self.model.loss(&batch.ids, &batch.targets)? * share)?;
            grads = Some(crate::backward(&loss)?);
            losses.push(loss.detach());
        }
        let report = self.optimizer.step_with_report(&grads.unwrap_or_default())?;
        let own_loss = losses.iter().map(scalar).sum::<Result<f64>>()?;
        let mean_loss = self.ranks.sum(own_loss)? / ranks as f64;
        Ok(Metrics {
            step: step + 1,
            loss: Some(mean_loss).filter(|loss| loss.is_finite()),
            grad_norm: Some(report.grad_norm).filter(|norm| norm.is_finite()),
            lr: report.learning_rate,
            skipped: !report.applied(),
            tokens: batches.iter().map(|batch| batch.ids.elem_count()).sum(),
        })
    }

    /// The mean loss of a scored token.
    pub fn evaluate(&self, data: &Dataset) -> Result<f64> {
        let (mut sum, mut scored) = (0.0, 0);
        let all: Vec<_> = (0..data.len()).collect();
        for indexes in
            all.chunks(self.settings.batch_size).skip(self.ranks.rank()).step_by(self.ranks.count())
        {
            let batch = data.batch(indexes)?;
            sum += scalar(&nn::no_grad(|| self.model.loss(&batch.ids, &batch.targets))?)?
                * batch.scored as f64;
            scored += batch.scored;
        }
        Ok(self.ranks.sum(sum)? / self.ranks.sum(scored as f64)?)
    }

    /// The most likely continuation of `prompt`.
    pub fn sample(&self, prompt: &[u32], encoder: &Encoder) -> Result<String> {
        // A tokenizer may have more tokens than its model, which then never gives them.
        let stop =
            encoder.end_of_text.filter(|&id| (id as usize) < self.model.config().vocab_size());
        let generation = Generation::new(self.settings.sample_tokens).stop_tokens(stop);
        let generated = self.model.generate(prompt, &generation)?;
        let decode =
            |ids: &[u32]| encoder.tokenizer.decode(ids, false).map_err(|error| anyhow!(error));
        Ok(format!("{:?} -> {:?}", decode(prompt)?, decode(&generated)?))
    }
}

fn scalar(loss: &Tensor) -> Result<f64> {
    Ok(loss.to_dtype(DType::F32)?.to_scalar::<f32>()?.into())
}
