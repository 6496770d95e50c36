//! Image models that candle wrote for one image at a time.

use anyhow::Result;
use candle_core::{DType, Module, Tensor};
use candle_transformers::models::{beit, dinov2, dinov2reg4, eva2};
use msamp::nn::{self, VarBuilder, VarMap};

use crate::fixture::{CPU, noise};
use crate::positions::{assert_close, fill_with_noise};

/// A batch of two gives what its images give alone.
fn check<M: Module>(
    side: usize,
    build: impl FnOnce(VarBuilder) -> candle_core::Result<M>,
) -> Result<()> {
    let varmap = VarMap::new();
    let model = build(VarBuilder::from_varmap(&varmap, DType::F32, CPU))?;
    fill_with_noise(&varmap)?;
    let images = noise("images", &[2, 3, side, side])?;
    let logits = |images: &Tensor| nn::no_grad(|| model.forward(images));
    assert_close(&logits(&images)?.narrow(0, 1, 1)?, &logits(&images.narrow(0, 1, 1)?)?)
}

#[test]
fn beit() -> Result<()> {
    check(384, |vb| beit::BeitVisionTransformer::new(vb, 1, 4, 1))
}

#[test]
fn dinov2_with_its_own_names() -> Result<()> {
    check(28, |vb| dinov2::DinoVisionTransformer::new(vb, 1, 4, 1))
}

#[test]
fn dinov2reg4() -> Result<()> {
    check(518, |vb| dinov2reg4::DinoVisionTransformer::new(vb, 1, 4, 1))
}

#[test]
fn an_image_of_another_size_is_an_error() -> Result<()> {
    let vb = VarBuilder::zeros(DType::F32, CPU);
    let images = noise("images", &[1, 3, 28, 28])?;
    let errors = [
        dinov2reg4::DinoVisionTransformer::new(vb.clone(), 1, 4, 1)?.forward(&images),
        eva2::EVA2VisionTransformer::new(vb, 1, 64, 1)?.forward(&images),
    ];
    for error in errors {
        assert!(error.unwrap_err().to_string().contains("the images are 28 x 28"));
    }
    Ok(())
}

#[test]
fn eva2() -> Result<()> {
    check(448, |vb| eva2::EVA2VisionTransformer::new(vb, 1, 64, 1))
}
