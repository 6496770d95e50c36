//! The model and its optimizer: one step, the held-out loss, and checkpoints.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};

use super::args::Settings;
use super::base::{self, BaseFormat};
use super::defaults::rate_ratios;
use super::metrics::Metrics;
use super::ranks::Ranks;
use super::run::Run;
use crate::data::{Batch, Dataset};
use crate::model::Model;
use crate::score::Score;
use msamp::distributed::{DataParallel, FsdpAdamW};
use msamp::models::PackedBatch;
use msamp::models::{Decoder, DecoderWeights};
use msamp::nn::Optimizer;
use msamp::optim::{AdamW, AnyAdam, ParamGroup, ParamsAdamW};
use msamp::{Adapters, Fp8Model, Pretrained, nn};

pub struct Trainer {
    pub model: Decoder,
    pub adapters: Option<Adapters>,
    pub weights: Fp8Model,
    pub optimizer: AnyAdam,
    pub settings: Settings,
    pub ranks: Ranks,
    device: Device,
}

fn load(
    source: &Model,
    settings: &Settings,
    varmap: &nn::VarMap,
    device: &Device,
) -> Result<(Decoder, Option<Adapters>)> {
    let (files, dtype) = (source.pretrained(varmap)?, settings.dtype()?);
    let Some(lora) = settings.lora(source) else {
        let build = || Decoder::new(&source.config, files.variables(dtype, device));
        return Ok((
            if settings.has_f16_weights() { nn::weights_in_f16(build) } else { build() }?,
            None,
        ));
    };
    let model = base::load(settings, source, files, device)?;
    let adapters = Adapters::attach(&model, lora, |name| {
        name != "lm_head.weight" || settings.adapters.names_its_layers()
    })?;
    Ok((model, Some(adapters)))
}

impl Trainer {
    pub fn new(source: &Model, settings: Settings, ranks: Ranks, device: &Device) -> Result<Self> {
        let varmap = nn::VarMap::new();
        let (model, adapters) = load(source, &settings, &varmap, device)?;
        let model = model.with_recompute(settings.recompute);
        settings.quantize_for.map_or(Ok(()), |target| model.quantize_for(target.into()))?;

        let params = ParamsAdamW {
            lr: settings.lr(),
            beta1: settings.beta1,
            weight_decay: settings.weight_decay,
            ..Default::default()
        };
        let mut adamw = AdamW::from_varmap(&varmap, params)?;
        if varmap.all_vars().iter().any(|var| var.rank() < 2) {
            adamw.set_group(ParamGroup::no_decay_on_norms_and_biases())?;
        }
        for (end, ratio) in rate_ratios(&settings, source) {
            adamw.set_group(ParamGroup::matching(|name| name.ends_with(end)).lr_ratio(ratio))?;
        }
        let transport = ranks.transport(device)?;
        let replicated = |optimizer: AnyAdam| match transport.clone() {
            Some(transport) => DataParallel::wrap(optimizer, &varmap, transport).map(AnyAdam::from),
            None => Ok(optimizer),
        };
        let (weights, mut optimizer) = if settings.f32 {
            (Fp8Model::new(&varmap), replicated(adamw.into())?)
        } else {
            let config = msamp::Config::new(settings.opt_level.parse()?)
                .recipe(settings.recipe()?)
                .second_moment_8bit(settings.second_moment_8bit)
                .factored(settings.factored)
                .step_in_backward(settings.step_in_backward)
                .exact_gemm(settings.exact_gemm)
                .fast_accumulation(settings.fast_accumulation);
            let (weights, optimizer) = msamp::initialize_with(&varmap, adamw, config)?;
            match transport.clone().filter(|_| settings.shard) {
                Some(transport) => {
                    (weights, FsdpAdamW::wrap(optimizer, &varmap, transport)?.into())
                }
                None => (weights, replicated(optimizer.into())?),
            }
        };
        let schedule = settings.schedule()?;
        optimizer.configure(|options| {
            options.strict = true;
            options.seed = settings.seed;
            options.max_grad_norm = Some(settings.clip).filter(|&clip| clip > 0.0);
            options.schedule = Some(schedule);
        })?;
        Ok(Self { model, adapters, weights, optimizer, settings, ranks, device: device.clone() })
    }

    pub fn steps_done(&self) -> usize {
        (self.optimizer.applied_steps() + self.optimizer.skipped_steps()) as usize
    }

    pub fn save_checkpoint(&self, path: &Path, run: &Run) -> Result<()> {
        Ok(self.weights.save_checkpoint_with(&self.optimizer, path, &run.id)?)
    }

    /// Fails unless the checkpoint is that of `run`.
    pub fn load_checkpoint(&mut self, path: &Path, run: &Run) -> Result<()> {
        let is_its_own =
            match self.weights.load_checkpoint_with::<Option<u32>>(&mut self.optimizer, path) {
                Ok(id) => id == run.id,
                // An older one has no id, and its rate is all that there is to go by.
                Err(_) => {
                    self.weights.load_checkpoint(&mut self.optimizer, path)?;
                    !run.format()?.names_its_checkpoints()
                        && self.optimizer.learning_rate() == self.settings.lr()
                }
            };
        ensure!(is_its_own, "{} is the checkpoint of another run", path.display());
        Ok(())
    }

    /// A step on `examples`, in at most `count` micro-batches that are divided among the ranks. Every scored
    /// token counts the same.
    pub fn step(&mut self, data: &Dataset, examples: &[usize], count: usize) -> Result<Metrics> {
        let (rank, ranks, step) = (self.ranks.rank(), self.ranks.count(), self.steps_done());
        let batches = examples.chunks(self.settings.batch_size).zip(step * count..);
        let (scored, made) = (
            data.scored(examples.iter().copied())?,
            examples.len().div_ceil(self.settings.batch_size),
        );
        let (mut losses, share) = (Vec::new(), made * rank / ranks..made * (rank + 1) / ranks);
        for (batch, index) in batches.take(share.end).skip(share.start) {
            let batch = data.batch(batch)?;
            // The masks are the same on any number of ranks.
            nn::seed_dropout(self.settings.seed.rotate_left(32) ^ index as u64);
            // The optimizer takes the mean over the ranks.
            let loss = (self.loss(&batch)? * ((ranks * batch.scored) as f64 / scored as f64))?;
            losses.push(loss.detach());
            if losses.len() < share.len() {
                self.optimizer.backward_accumulate(&loss)?;
            } else {
                self.optimizer.backward_step(&loss)?;
            }
        }
        if share.is_empty() {
            self.optimizer.step(&Default::default())?;
        }
        let report = self.optimizer.last_report().context("the step has left no report")?;
        let own_loss = losses.iter().map(scalar).sum::<Result<f64>>()?;
        let mean_loss = self.ranks.sum(own_loss)? / ranks as f64;
        Ok(Metrics {
            step: step + 1,
            loss: Some(mean_loss).filter(|loss| loss.is_finite()),
            grad_norm: Some(report.grad_norm).filter(|norm| norm.is_finite()),
            lr: report.learning_rate,
            skipped: !report.applied(),
            updated_layers: Some(report.updated_before_skip.len()).filter(|&count| count > 0),
            tokens: examples.iter().map(|&index| data.positions(index)).sum(),
            held_out_loss: None,
        })
    }

    fn loss(&self, batch: &Batch) -> msamp::Result<Tensor> {
        let PackedBatch { ids, targets, lengths } = &batch.packed;
        self.model.packed_loss(ids, targets, lengths)
    }

    /// The mean loss of a scored token, under the weights that would be saved and not their FP8
    /// copies. Sharded weights are gathered into a file in `scratch` for it.
    pub fn evaluate(&self, source: &Model, data: &Dataset, scratch: &Path) -> Result<f64> {
        let all = || data.batches(self.settings.batch_size);
        let own = all().skip(self.ranks.rank()).step_by(self.ranks.count());
        let score = match &self.adapters {
            // The base in memory is rounded, so this reads it from its files.
            Some(_) if BaseFormat::of(&self.settings, source) != BaseFormat::Original => {
                Score::of(&self.model.weights(), &self.device, own)?
            }
            _ if self.settings.shard && self.steps_done() == 0 => {
                Score::of(&source.weights()?, &self.device, own)?
            }
            _ if self.settings.shard => {
                self.score_gathered(&scratch.join("gathered.safetensors"), all())?
            }
            _ => {
                let mut score = Score::default();
                for batch in own {
                    let batch = batch?;
                    score.add(
                        scalar(&nn::no_grad(|| nn::full_precision(|| self.loss(&batch)))?)?,
                        &batch,
                    );
                }
                score
            }
        };
        Ok(self.ranks.sum(score.sum)? / self.ranks.sum(score.tokens as f64)?)
    }

    /// Only rank 0 has the file, so it scores all the batches.
    fn score_gathered(
        &self,
        path: &Path,
        batches: impl Iterator<Item = Result<Batch>>,
    ) -> Result<Score> {
        self.weights.export_gathered(&self.optimizer, path, DType::F32)?;
        if !self.ranks.leads() {
            return Ok(Score::default());
        }
        let whole = DecoderWeights::new(
            self.model.config(),
            &Pretrained::open(&[path], &nn::VarMap::new())?,
        )?;
        Score::of(&whole, &self.device, batches)
    }
}

fn scalar(loss: &Tensor) -> Result<f64> {
    Ok(loss.to_dtype(DType::F32)?.to_scalar::<f32>()?.into())
}
