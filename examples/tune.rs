//! Fine-tunes a model from a Hugging Face folder on a text file, in FP8, and saves it for
//! transformers: `cargo run --release --example tune -- MODEL_DIR TEXT_FILE OUTPUT_DIR STEPS`.

use std::fs;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use msamp::models::{Decoder, Generation};
use msamp::nn::{self, Optimizer};
use tokenizers::{Result, Tokenizer};

const BATCH: usize = 4;
/// 64 inputs, and the token after the last.
const WINDOW: usize = 65;

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [source, text, output, steps] = &args[..] else {
        return Err("usage: tune MODEL_DIR TEXT_FILE OUTPUT_DIR STEPS".into());
    };
    let (source, output, steps) = (Path::new(source), Path::new(output), steps.parse::<u64>()?);
    if output.exists() {
        return Err(format!("{} exists already", output.display()).into());
    }

    let (varmap, device) = (nn::VarMap::new(), Device::Cpu);
    let model = Decoder::load(source, Some(&varmap), DType::F32, &device)?;
    let optimizer = nn::AdamW::new_lr(varmap.all_vars(), 5e-5)?;
    let (weights, mut optimizer) = msamp::initialize(&varmap, optimizer, msamp::OptLevel::O2)?;

    let mut tokenizer = Tokenizer::from_file(source.join("tokenizer.json"))?;
    tokenizer.with_padding(None).with_truncation(None)?;
    let tokens = tokenizer.encode(fs::read_to_string(text)?, true)?.get_ids().to_vec();
    if tokens.len() < BATCH * WINDOW {
        return Err(format!("{text} has fewer than {} tokens", BATCH * WINDOW).into());
    }

    fs::create_dir_all(output)?;
    for (step, batch) in (1..=steps).zip(tokens.chunks_exact(BATCH * WINDOW).cycle()) {
        let batch = Tensor::from_slice(batch, (BATCH, WINDOW), &device)?;
        // Each position's target is the token that follows it.
        let (ids, targets) = (batch.narrow(1, 0, WINDOW - 1)?, batch.narrow(1, 1, WINDOW - 1)?);
        let loss = model.loss(&ids, &targets)?;
        optimizer.backward_step(&loss)?;
        println!("step {step:3}  loss {:.4}", loss.to_scalar::<f32>()?);
    }
    let prompt = &tokens[..8];
    let sample = model.generate(prompt, &Generation::new(32))?;
    println!("{:?} -> {:?}", tokenizer.decode(prompt, false)?, tokenizer.decode(&sample, false)?);

    // 16 bits would erase most of the updates, and transformers rounds to the config's dtype.
    weights.export_as(output.join("model.safetensors"), DType::F32)?;
    let config = fs::read_to_string(source.join("config.json"))?;
    let config =
        config.replace("\"bfloat16\"", "\"float32\"").replace("\"float16\"", "\"float32\"");
    fs::write(output.join("config.json"), config)?;
    for name in [
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
        "generation_config.json",
    ] {
        if source.join(name).exists() {
            fs::copy(source.join(name), output.join(name))?;
        }
    }
    Ok(())
}
