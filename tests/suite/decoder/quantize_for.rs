//! Training through a weight's rounding.

use msamp::WeightFormat;
use msamp::models::{DecoderWeights, GgufType};

use super::gguf::{exported, logits, open, wide};
use super::*;

#[test]
fn a_layer_multiplies_by_its_rounding_and_passes_the_gradient_straight_through() -> Result<()> {
    use candle_core::quantized::{GgmlDType, QTensor};
    let (weight, x, dy) = (normal(0, &[6, 64]), variable(1, &[40, 64]), normal(2, &[40, 6]));
    for is_lora in [false, true] {
        let varmap = map_of(&[("weight", &weight)]);
        let layer = nn::Linear::new(entry(&varmap, "weight").into_inner(), None);
        let mut dense = weight.clone();
        if is_lora {
            Adapters::attach(&varmap, Lora::new(2, 8.0), |_| true)?;
            stir(&varmap)?;
            dense = layer.weight();
        }
        let variables: Vec<_> =
            snapshot(&varmap).into_keys().filter(|name| name.contains("lora") == is_lora).collect();
        let gradients = || (layer.forward(&x)? * &dy)?.sum_all()?.backward();
        let smooth = gradients()?;
        msamp::quantize_for(&varmap, |_| Some(WeightFormat::Q4_0))?;
        let (found, rounded) =
            (gradients()?, QTensor::quantize(&dense.detach(), GgmlDType::Q4_0)?.dequantize(CPU)?);
        assert_eq!(values(&layer.weight()), values(&rounded));
        assert_close(&layer.forward(&x)?, &x.matmul(&rounded.t()?)?, 1e-5);
        assert_close(found.get(&x).unwrap(), &dy.matmul(&rounded)?, 1e-5);
        for variable in variables.iter().map(|name| entry(&varmap, name)) {
            assert_close(found.get(&variable).unwrap(), smooth.get(&variable).unwrap(), 1e-5);
        }
    }
    Ok(())
}

#[test]
fn every_export_is_the_very_model_that_was_trained() -> Result<()> {
    let plain = || Lora::new(4, 8.0);
    let cases = [
        ("llama", None, OptLevel::O0),
        ("qwen2", None, OptLevel::O2),
        ("llama", Some(plain().trainable_tokens([7])), OptLevel::O2),
        ("llama", Some(plain().targets(["v_proj", "embed_tokens"])), OptLevel::O2),
        ("qwen2", Some(plain().also_train(["lm_head"])), OptLevel::O0),
    ];
    for (family, lora, level) in cases {
        let (folder, output, mut varmap) =
            (wide(family, json!({}))?, tempfile::tempdir()?, VarMap::new());
        let model = Decoder::load(&folder, lora.is_none().then_some(&varmap), DType::F32, CPU)?;
        let adapters = lora
            .map(|lora| Adapters::attach(&model, lora, |name| name != "lm_head.weight"))
            .transpose()?;
        adapters.iter().for_each(|adapters| varmap = adapters.varmap().clone());
        model.quantize_for(GgufType::Q4_0)?;
        let (mut optimizer, before) =
            (optimizer_at(&varmap, level, rate(2e-3))?, scalar(&text_loss(&model)?));
        let next = |model: &Decoder| {
            values(&model.next_logits(&text(5).unwrap(), &mut Cache::new()).unwrap())
        };
        let first = next(&model);
        train(&model, &mut optimizer, 8)?;
        assert!(scalar(&text_loss(&model)?) < before - 0.2);

        let saved = match adapters {
            Some(adapters) => {
                adapters.save(&output, None)?;
                let weights = DecoderWeights::load(&folder)?;
                Adapters::load(&weights, &output)?;
                weights.quantize_for(GgufType::Q4_0).map(|()| weights)?
            }
            None => model
                .export(&output, ExportFormat::F32)
                .and_then(|()| DecoderWeights::load(&output))?,
        };
        for weights in [model.weights(), saved] {
            let file = open(exported(&weights, &output, GgufType::Q4_0)?)?;
            assert!(values(&logits(&file)?) == values(&logits(&model)?), "{family}");
            assert!(next(&file) == next(&model) && next(&file) != first);
        }
    }
    Ok(())
}

#[test]
fn the_gradient_of_all_weights_is_that_at_their_rounding() -> Result<()> {
    let (folder, output) = (wide("llama", json!({}))?, tempfile::tempdir()?);
    let varmaps = [VarMap::new(), VarMap::new()];
    let model = Decoder::load(&folder, Some(&varmaps[0]), DType::F32, CPU)?.with_recompute(true);
    model.quantize_for(GgufType::Q4_0)?;
    model.export(&output, ExportFormat::F32)?;
    let rounded = Decoder::load(&output, Some(&varmaps[1]), DType::F32, CPU)?;
    let grads = [text_loss(&model)?.backward()?, text_loss(&rounded)?.backward()?];
    for name in snapshot(&varmaps[0]).keys() {
        let [found, expected] =
            [0, 1].map(|index| grads[index].get(&entry(&varmaps[index], name)).unwrap());
        assert_close(found, expected, 1e-3);
    }
    Ok(())
}

#[test]
fn what_cannot_be_trained_through_is_refused() -> Result<()> {
    let folder = wide("llama", json!({}))?;
    for lora in [Lora::new(2, 2.0).dora(true), Lora::new(2, 2.0).dropout(0.1)] {
        let model = open(&folder)?;
        adapt(&model, lora)?;
        let before = values(&logits(&model)?);
        assert_fails!(model.quantize_for(GgufType::Q4_0), Error::ConflictingSettings { .. });
        assert_eq!(values(&logits(&model)?), before);
    }
    assert_fails!(constant("llama")?.quantize_for(GgufType::Q4_0), Error::Mismatch { .. });
    assert_fails!(
        nn::frozen_as_fp8(|| open(&folder))?.quantize_for(GgufType::Q4_0),
        Error::ConflictingSettings { .. }
    );
    let model = open(&folder)?;
    assert_fails!(model.quantize_for(GgufType::Q4KM), Error::InvalidArgument { .. });
    assert_fails!(msamp::quantize_for(&model, |_| None), Error::NoMatch { .. });
    model.quantize_for(GgufType::Q4_0)?;
    assert_fails!(
        Adapters::attach(&model, Lora::new(2, 2.0), |_| true),
        Error::ConflictingSettings { .. }
    );
    Ok(())
}
