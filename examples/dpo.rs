//! Teaches a language model to prefer one answer to another, with DPO on LoRA adapters in FP8.
//!
//! ```sh
//! cargo run --release --example dpo              # a tiny model, offline
//! cargo run --release --example dpo -- smollm2/  # a folder from Hugging Face
//! ```

use std::path::{Path, PathBuf};

use anyhow::{Error, Result};
use candle_core::{DType, Device, Tensor};
use msamp::models::{Decoder, IGNORE_INDEX, Lora};
use msamp::nn::{self, Optimizer};
use msamp::{Adapters, OptLevel};
use tokenizers::Tokenizer;

const TINY_MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/models/llama");
const BETA: f64 = 0.1;

/// A prompt, the answer that is chosen, and the one that is rejected.
const PAIRS: [[&str; 3]; 3] = [
    ["Is the lamp lit?", " Yes, since dusk.", " Go and look."],
    ["When is high tide?", " At six, I believe.", " Who cares?"],
    ["May I climb the tower?", " Of course, follow me.", " No."],
];

/// Prompts with their answers, side by side in one row.
struct Answers {
    ids: Tensor,
    targets: Tensor,
    lengths: Vec<usize>,
}

impl Answers {
    /// `side` is 1 for the chosen answers, and 2 for the rejected ones.
    fn new(tokenizer: &Tokenizer, side: usize) -> Result<Self> {
        let (mut ids, mut targets, mut lengths) = (Vec::new(), Vec::new(), Vec::new());
        for pair in PAIRS {
            let prompt = tokenizer.encode(pair[0], true).map_err(Error::msg)?;
            let answer = tokenizer.encode(pair[side], false).map_err(Error::msg)?;
            let all = [prompt.get_ids(), answer.get_ids()].concat();
            // Each target is the next token, and only those of the answer count.
            ids.extend_from_slice(&all[..all.len() - 1]);
            targets.extend(vec![IGNORE_INDEX; prompt.len() - 1]);
            targets.extend(answer.get_ids().iter().copied().map(i64::from));
            lengths.push(all.len() - 1);
        }
        let ids = Tensor::new(ids, &Device::Cpu)?.unsqueeze(0)?;
        Ok(Self { ids, targets: Tensor::new(targets, &Device::Cpu)?.unsqueeze(0)?, lengths })
    }

    /// One for each answer.
    fn log_probs(&self, model: &Decoder) -> Result<Tensor> {
        let of_tokens = model.packed_token_log_probs(&self.ids, &self.targets, &self.lengths)?;
        Ok(nn::loss::sequence_sums(&of_tokens, &self.lengths)?)
    }
}

fn main() -> Result<()> {
    train(&std::env::args_os().nth(1).map_or(TINY_MODEL.into(), PathBuf::from)).map(drop)
}

/// Returns the loss of each step.
fn train(folder: &Path) -> Result<Vec<f32>> {
    let model = Decoder::load(folder, None, DType::F32, &Device::Cpu)?;
    let mut tokenizer = Tokenizer::from_file(folder.join("tokenizer.json")).map_err(Error::msg)?;
    tokenizer.with_padding(None).with_truncation(None).map_err(Error::msg)?;
    let [chosen, rejected] = [Answers::new(&tokenizer, 1)?, Answers::new(&tokenizer, 2)?];

    let adapters =
        Adapters::attach(&model, Lora::new(8, 16.0).seed(0), |name| name != "lm_head.weight")?;
    let optimizer = nn::AdamW::new_lr(adapters.varmap().all_vars(), 5e-4)?;
    let (_, mut optimizer) = msamp::initialize(adapters.varmap(), optimizer, OptLevel::O2)?;

    // With its adapters off, the model is its own reference.
    let reference =
        |answers: &Answers| nn::no_grad(|| nn::without_adapters(|| answers.log_probs(&model)));
    let (reference_chosen, reference_rejected) = (reference(&chosen)?, reference(&rejected)?);
    let mut losses = Vec::new();
    for step in 1..=20 {
        let (chosen, rejected) = (chosen.log_probs(&model)?, rejected.log_probs(&model)?);
        let loss = nn::loss::dpo(&chosen, &rejected, &reference_chosen, &reference_rejected, BETA)?;
        optimizer.backward_step(&loss)?;
        losses.push(loss.to_scalar::<f32>()?);
        println!("step {step:2}  loss {:.4}", losses[step - 1]);
    }
    Ok(losses)
}

#[test]
fn the_loss_falls_from_ln_2() -> Result<()> {
    let losses = train(Path::new(TINY_MODEL))?;
    assert!((losses[0] - 2f32.ln()).abs() < 1e-5 && losses[19] < 0.5, "{losses:?}");
    Ok(())
}
