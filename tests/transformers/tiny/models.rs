//! Builds the model of each case, with its inputs.

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Module, Tensor};
use candle_transformers::Mode;
use candle_transformers::models::{
    bert, clip, dinov2, qwen2, resnet, siglip, t5, vit, whisper, xlm_roberta,
};
use msamp::nn::{VarBuilder, VarMap};
use serde_json::Value;

use crate::decoders::{self, Logits, parse};
use crate::fixture::{CPU, Case};
use crate::images;

pub type Forward = Box<dyn FnMut() -> candle_core::Result<Tensor>>;

/// The number of classes of each classifier.
pub const CLASSES: usize = 5;

pub struct Model {
    pub varmap: VarMap,
    pub forward: Forward,
}

impl Model {
    pub fn of(name: &str, case: &Case) -> Result<Self> {
        let varmap = case.weights()?;
        let forward = build(name, case, VarBuilder::from_varmap(&varmap, DType::F32, CPU))?;
        // Depth Anything never runs the head of its DINOv2.
        varmap.data().lock().unwrap().retain(|name, _| !name.starts_with("backbone.classifier."));
        for name in varmap.data().lock().unwrap().keys() {
            ensure!(case.variables.contains_key(name), "PyTorch's model has no `{name}`");
        }
        Ok(Self { varmap, forward })
    }
}

pub fn module_of(name: &str) -> &str {
    name.split_once('/').map_or(name, |(module, _)| module)
}

fn build(name: &str, case: &Case, vb: VarBuilder<'static>) -> Result<Forward> {
    let config = &case.config;
    let (ids, mask) = (case.input("input_ids"), case.input("attention_mask"));
    let (images, answer) = (case.input("pixel_values"), case.input("decoder_input_ids"));
    Ok(match module_of(name) {
        "bert" if name != "bert" => {
            let model = bert::BertForMaskedLM::load(vb, &parse(config)?)?;
            let (ids, types, mask) = (ids?, case.input("token_type_ids")?, mask?);
            Box::new(move || model.forward(&ids, &types, Some(&mask)))
        }
        "bert" => {
            let model = bert::BertModel::load(vb, &parse(config)?)?;
            let (ids, types, mask) = (ids?, case.input("token_type_ids")?, mask?);
            Box::new(move || model.forward(&ids, &types, Some(&mask)))
        }
        "clip" => {
            let model = clip::ClipModel::new(vb, &clip_config(config)?)?;
            let (images, ids) = (images?, ids?);
            Box::new(move || Ok(model.forward(&images, &ids)?.0))
        }
        "depth_anything_v2" => classifier(images::depth_anything(config, vb)?, images?),
        "dinov2" => classifier(dinov2::from_transformers(&parse(config)?, CLASSES, vb)?, images?),
        crate::PART => images::part(name, config, vb, images?)?,
        "qwen2" if mask.is_ok() => {
            let (mut model, ids, mask) = (qwen2::Model::new(&parse(config)?, vb)?, ids?, mask?);
            Box::new(move || {
                model.clear_kv_cache();
                model.forward(&ids, 0, Some(&mask))
            })
        }
        "resnet" if name == "resnet/training" => {
            classifier(Mode::training().build(|| resnet::resnet18(CLASSES, vb))?, images?)
        }
        "resnet" => classifier(resnet::resnet18(CLASSES, vb)?, images?),
        "segformer" => classifier(images::segformer(config, vb)?, images?),
        "siglip" => {
            let (model, images, ids) = (siglip::Model::new(&parse(config)?, vb)?, images?, ids?);
            Box::new(move || Ok(model.forward(&images, &ids)?.0))
        }
        "t5" => {
            let mut model = t5::T5ForConditionalGeneration::load(vb, &parse(config)?)?;
            let (ids, mask, answer) = (ids?, mask?, answer?);
            Box::new(move || model.forward_all(&ids, Some(&mask), &answer))
        }
        "vit" => {
            let model = vit::Model::new(&parse(config)?, CLASSES, vb)?;
            classifier(move |images: &Tensor| model.forward(images), images?)
        }
        "whisper" => {
            let mut model = whisper::model::Whisper::load(&vb, parse(config)?)?;
            let (mel, answer) = (case.input("input_features")?, answer?);
            Box::new(move || model.forward_all(&mel, &answer))
        }
        "xlm_roberta" => {
            let model = xlm_roberta::XLMRobertaForMaskedLM::new(&parse(config)?, vb)?;
            let (ids, types, mask) = (ids?, case.input("token_type_ids")?, mask?);
            Box::new(move || model.forward(&ids, &mask, &types, None, None, None))
        }
        module => {
            let (mut decoder, ids) = (decoders::build(module, config, vb)?, ids?);
            Box::new(move || decoder(Logits::All, &ids))
        }
    })
}

pub fn classifier(model: impl Module + 'static, images: Tensor) -> Forward {
    Box::new(move || model.forward(&images))
}

fn clip_config(config: &Value) -> Result<clip::ClipConfig> {
    let size = |path: &str| -> Result<usize> { parse(config.pointer(path).context("no size")?) };
    let mut clip = clip::ClipConfig::vit_base_patch32();
    let text = &mut clip.text_config;
    text.vocab_size = size("/text_config/vocab_size")?;
    text.embed_dim = size("/text_config/hidden_size")?;
    text.intermediate_size = size("/text_config/intermediate_size")?;
    text.max_position_embeddings = size("/text_config/max_position_embeddings")?;
    text.num_hidden_layers = size("/text_config/num_hidden_layers")?;
    text.num_attention_heads = size("/text_config/num_attention_heads")?;
    text.projection_dim = size("/projection_dim")?;
    let vision = &mut clip.vision_config;
    vision.embed_dim = size("/vision_config/hidden_size")?;
    vision.intermediate_size = size("/vision_config/intermediate_size")?;
    vision.num_hidden_layers = size("/vision_config/num_hidden_layers")?;
    vision.num_attention_heads = size("/vision_config/num_attention_heads")?;
    vision.image_size = size("/vision_config/image_size")?;
    vision.patch_size = size("/vision_config/patch_size")?;
    vision.projection_dim = size("/projection_dim")?;
    Ok(clip)
}
