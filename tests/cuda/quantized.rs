//! Bases in llama.cpp's formats, and training for one.

use candle_core::quantized::{GgmlDType, QTensor, gguf_file};
use msamp::models::{Decoder, DecoderConfig, DecoderWeights, ExportFormat, GgufType};

use super::*;

#[test]
fn every_format_has_the_values_that_candle_gives_it() -> Result<()> {
    use GgmlDType::*;
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("table.gguf");
    for dtype in [Q8_0, Q6K, Q5_1, Q5K, Q5_0, Q4_1, Q4K, Q4_0, Q3K, Q2K] {
        let width = if dtype.block_size() == 32 { 288 } else { 512 };
        let stored = QTensor::quantize(&normal(0, &[3, width]), dtype)?;
        gguf_file::write(&mut std::fs::File::create(&path)?, &[], &[("weight", &stored)])?;
        let vb = Pretrained::open(&[&path], &VarMap::new())?.constants(DType::F32, &gpu());
        let (table, expected) = (nn::embedding(3, width, vb.clone())?, stored.dequantize(CPU)?);
        assert_eq!(
            values(&table.forward(&Tensor::new(&[2u32], vb.device())?)?),
            values(&expected.get(2)?),
            "{dtype:?}"
        );
        assert_eq!(
            values(&nn::linear_no_bias(width, 3, vb)?.weight()),
            values(&expected),
            "{dtype:?}"
        );
    }
    Ok(())
}

#[test]
fn adapters_learn_on_a_four_bit_base_and_through_a_rounding_as_on_the_cpu() -> Result<()> {
    let config = DecoderConfig::from_json(
        r#"{"model_type": "llama", "vocab_size": 24, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1,
            "num_attention_heads": 2, "tie_word_embeddings": true}"#,
    )?;
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("model.gguf");
    Decoder::new(&config, seeded(&VarMap::new(), 0))?.export(&folder, ExportFormat::Bf16)?;
    DecoderWeights::load(&folder)?.export_gguf(&file, GgufType::Q4_0, Vec::new())?;
    let (ids, targets) = (
        Tensor::arange(0u32, 16, CPU)?.unsqueeze(0)?,
        Tensor::arange(1u32, 17, CPU)?.unsqueeze(0)?,
    );
    for (path, level, dtype) in [
        (&*file, OptLevel::O0, DType::F32),
        (&file, OptLevel::O2, DType::BF16),
        (folder.path(), OptLevel::O2, DType::F32),
    ] {
        let (cpu, gpu) = on_both(|device| {
            let model = Decoder::load(path, None, dtype, device)?;
            let adapters =
                Adapters::attach(&model, Lora::new(4, 8.0), |name| name != "lm_head.weight")?;
            if path.is_dir() {
                model.quantize_for(GgufType::Q4_0)?;
            }
            let mut optimizer = optimizer_at(adapters.varmap(), level, rate(1e-2))?;
            let exact = || {
                anyhow::Ok(scalar(&nn::no_grad(|| {
                    nn::full_precision(|| model.loss(&ids, &targets))
                })?))
            };
            let before = exact()?;
            (0..6).try_for_each(|_| {
                anyhow::Ok(optimizer.backward_step(&model.loss(&ids, &targets)?)?)
            })?;
            Ok([before, before - exact()?])
        })?;
        let drift = if level == OptLevel::O0 { 0.002 } else { 0.15 };
        assert!(
            (gpu[0] / cpu[0] - 1.0).abs() < 0.01
                && cpu[1] > 1.0
                && (gpu[1] / cpu[1] - 1.0).abs() < drift,
            "{gpu:?}, against {cpu:?}"
        );
    }
    Ok(())
}
