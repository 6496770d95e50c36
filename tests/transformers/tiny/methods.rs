//! Models without a PyTorch twin, whose methods of `Tensor` were replaced, against finite differences.

use anyhow::Result;
use candle_core::{DType, Module, Tensor};
use candle_transformers::models::mamba2;
use candle_transformers::models::segment_anything::image_encoder::ImageEncoderViT;
use msamp::nn::{VarBuilder, VarMap};
use serde_json::json;

use crate::decoders::parse;
use crate::fixture::{CPU, noise};
use crate::positions::fill_with_noise;

fn check<M>(
    build: impl FnOnce(VarBuilder) -> candle_core::Result<M>,
    forward: impl Fn(&M) -> candle_core::Result<Tensor>,
) -> Result<()> {
    let varmap = VarMap::new();
    let model = build(VarBuilder::from_varmap(&varmap, DType::F32, CPU))?;
    fill_with_noise(&varmap)?;
    let direction = noise("direction", forward(&model)?.dims())?;
    msamp::check_gradients(&varmap, || (forward(&model)? * &direction)?.sum_all())?.assert_passed();
    Ok(())
}

#[test]
fn mamba2_convolves_a_batch() -> Result<()> {
    let config = parse(&json!({
        "d_model": 8, "n_layer": 1, "vocab_size": 16, "d_state": 4, "expand": 2, "headdim": 4, "ngroups": 1,
    }))?;
    let ids = Tensor::new(&[[3u32, 7, 1, 9], [5, 5, 12, 2]], CPU)?;
    check(
        |vb| mamba2::Model::new(&config, vb),
        |model| {
            model.forward_prefill(&ids, &mut mamba2::State::new(2, &config, DType::F32, CPU)?, 4)
        },
    )
}

#[test]
fn sam_adds_relative_positions() -> Result<()> {
    let images = noise("images", &[1, 3, 8, 8])?;
    check(
        |vb| ImageEncoderViT::new(8, 4, 3, 8, 1, 2, 4, true, true, true, 0, &[0], vb),
        |model| model.forward(&images),
    )
}
