//! Builds the image models and parts whose names or layout differ from PyTorch's.

use std::sync::Arc;

use anyhow::{Result, bail};
use candle_core::{DType, Module, Tensor};
use candle_transformers::models::depth_anything_v2::{DepthAnythingV2, DepthAnythingV2Config};
use candle_transformers::models::wuerstchen::paella_vq::MixingResidualBlock;
use candle_transformers::models::{dinov2, paddleocr_vl, segformer, vit};
use candle_transformers::stock::smooth_bicubic;
use msamp::nn::{self, VarBuilder, VarMap};
use serde_json::{Value, json};

use crate::decoders::parse;
use crate::fixture::{CPU, noise};
use crate::models::{CLASSES, Forward, classifier};
use crate::positions::fill_with_noise;

/// With the classes in the last dimension.
pub fn segformer(config: &Value, vb: VarBuilder) -> Result<nn::Func<'static>> {
    let model = segformer::SemanticSegmentationModel::new(&parse(config)?, CLASSES, vb)?;
    Ok(nn::func(move |images| model.forward(images)?.permute((0, 2, 3, 1))))
}

/// transformers' name for one of the original's, which candle keeps.
fn depth_name(name: &str) -> String {
    let mut name = name.to_owned();
    let mut rename = |from: &str, to: &str| name = name.replace(from, to);
    for index in 0..4 {
        let (layer, stage) = (index + 1, format!("neck.reassemble_stage.layers.{index}"));
        rename(&format!("projects.{index}"), &format!("{stage}.projection"));
        rename(&format!("resize_layers.{index}"), &format!("{stage}.resize"));
        rename(&format!("scratch.layer{layer}_rn"), &format!("neck.convs.{index}"));
        let fusion = format!("neck.fusion_stage.layers.{}", 3 - index);
        rename(&format!("scratch.refinenet{layer}"), &fusion);
    }
    for (from, to) in [
        ("depth_head.", ""),
        ("resConfUnit", "residual_layer"),
        (".conv1", ".convolution1"),
        (".conv2", ".convolution2"),
        ("out_conv", "projection"),
        ("scratch.output_conv1", "head.conv1"),
        ("scratch.output_conv2.0", "head.conv2"),
        ("scratch.output_conv2.2", "head.conv3"),
    ] {
        rename(from, to);
    }
    name
}

pub fn depth_anything(config: &Value, vb: VarBuilder<'static>) -> Result<DepthAnythingV2> {
    let vb = vb.rename_f(depth_name);
    let backbone =
        dinov2::from_transformers(&parse(&config["backbone_config"])?, 1, vb.pp("backbone"))?;
    let (widths, features) =
        (parse(&config["neck_hidden_sizes"])?, parse(&config["fusion_hidden_size"])?);
    let sizes =
        DepthAnythingV2Config::new(widths, 32, features, false, false, vec![0, 1, 2, 3], 12, 3);
    Ok(DepthAnythingV2::new(Arc::new(backbone), sizes, vb)?)
}

pub fn part(name: &str, config: &Value, vb: VarBuilder, images: Tensor) -> Result<Forward> {
    Ok(match name {
        "part/vit_positions" => {
            let embeddings = vit::Embeddings::new(&parse(config)?, false, vb)?;
            Box::new(move || embeddings.forward(&images, None, true))
        }
        "part/wuerstchen_block" => classifier(MixingResidualBlock::new(4, 16, vb)?, images),
        "part/wuerstchen_resizing" => {
            let offset = vb.get((3, 11, 4), "offset")?;
            Box::new(move || smooth_bicubic(&images.broadcast_add(&offset)?, 4, 9))
        }
        _ => bail!("{name} is no part"),
    })
}

/// A grid of 3 x 3 positions serves an image of 2 x 4 patches.
#[test]
fn paddleocr_trains_the_positions_that_it_resizes() -> Result<()> {
    let vision = json!({
        "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1,
        "image_size": 6, "patch_size": 2,
    });
    let config = parse(&json!({
        "vision_config": vision, "vocab_size": 2, "hidden_size": 8, "num_hidden_layers": 0,
        "max_position_embeddings": 2,
    }))?;
    let varmap = VarMap::new();
    let vb = VarBuilder::from_varmap(&varmap, DType::F32, CPU);
    let model = paddleocr_vl::PaddleOCRVLModel::new(&config, vb)?;
    fill_with_noise(&varmap)?;
    varmap.data().lock().unwrap().retain(|name, _| name.contains(".position_embedding."));
    let (images, grid) = (noise("images", &[1, 3, 4, 8])?, Tensor::new(&[[1u32, 2, 4]], CPU)?);
    let direction = noise("direction", model.encode_image(&images, &grid)?.dims())?;
    let loss = || (model.encode_image(&images, &grid)? * &direction)?.sum_all();
    msamp::check_gradients(&varmap, loss)?.assert_passed();
    Ok(())
}
