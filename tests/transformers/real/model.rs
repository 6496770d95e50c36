//! A model from its weights file, with the job's batch.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use candle_core::{DType, Device, Module, Tensor};
use candle_transformers::models::{bert, dinov2, resnet, t5, whisper};
use msamp::Pretrained;
use msamp::nn::{self, VarMap};

/// Of a new head.
pub const CLASSES: usize = 10;

pub struct Job {
    pub module: String,
    pub model: PathBuf,
    pub work: PathBuf,
}

pub struct Model {
    pub varmap: VarMap,
    pub weights: Pretrained,
    forward: Box<dyn FnMut() -> candle_core::Result<Tensor>>,
    labels: Tensor,
}

pub fn is_head(name: &str) -> bool {
    name.starts_with("fc.") || name.starts_with("classifier.")
}

impl Job {
    fn config<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        Ok(serde_json::from_slice(&std::fs::read(self.model.join("config.json"))?)?)
    }

    /// `classes` is for the classifiers. A head of another size in the file is replaced.
    pub fn load(&self, classes: usize) -> Result<Model> {
        let varmap = VarMap::new();
        let file = self.model.join("model.safetensors");
        let weights = Pretrained::open(&[file], &varmap)?.allow_new(is_head);
        let vb = weights.variables(DType::F32, &Device::Cpu);
        let batch = self.work.join("batch.safetensors");
        let batch = candle_core::safetensors::load(batch, &Device::Cpu)?;
        let input = |name: &str| batch.get(name).cloned().with_context(|| format!("no {name}"));
        let (images, answer) = (input("pixel_values"), input("decoder_input_ids"));

        let forward: Box<dyn FnMut() -> _> = match self.module.as_str() {
            "t5" => {
                let mut model = t5::T5ForConditionalGeneration::load(vb, &self.config()?)?;
                let (ids, mask, answer) = (input("input_ids")?, input("attention_mask")?, answer?);
                Box::new(move || model.forward_all(&ids, Some(&mask), &answer))
            }
            "bert" => {
                let model = bert::BertForMaskedLM::load(vb, &self.config()?)?;
                let (ids, types) = (input("input_ids")?, input("token_type_ids")?);
                let mask = input("attention_mask")?;
                Box::new(move || model.forward(&ids, &types, Some(&mask)))
            }
            "whisper" => {
                let mut model = whisper::model::Whisper::load(&vb, self.config()?)?;
                let (mel, answer) = (input("input_features")?, answer?);
                Box::new(move || model.forward_all(&mel, &answer))
            }
            "resnet" => {
                let (model, images) = (resnet::resnet18(classes, vb)?, images?);
                Box::new(move || model.forward(&images))
            }
            "dinov2" => {
                let model = dinov2::from_transformers(&self.config()?, classes, vb)?;
                let images = images?;
                Box::new(move || model.forward(&images))
            }
            other => bail!("no model is named {other}"),
        };
        Ok(Model { varmap, weights, forward, labels: input("labels")?.flatten_all()? })
    }
}

impl Model {
    pub fn loss(&mut self) -> Result<Tensor> {
        let logits = (self.forward)()?.reshape((self.labels.elem_count(), ()))?;
        Ok(nn::loss::cross_entropy_ignoring(&logits, &self.labels, -100)?)
    }

    pub fn evaluate(&mut self) -> Result<f32> {
        Ok(nn::no_grad(|| self.loss())?.to_scalar()?)
    }

    /// With nothing cast to FP8, as PyTorch computes them from the same weights.
    pub fn exact_logits(&mut self) -> Result<Tensor> {
        Ok(nn::no_grad(|| nn::full_precision(&mut self.forward))?)
    }
}
