//! A step of a real model in each of the loops that a program may write.

use std::time::Instant;

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};
use msamp::OptLevel;
use msamp::models::{Decoder, DecoderConfig};
use msamp::nn::{self, Optimizer};
use msamp_cli::hub::ModelFiles;
use serde_json::{Map, Value, json};

const LOOPS: [&str; 4] = ["backward_step", "clip_grad_norm", "plain", "by_hand"];
/// Below the norm of any step, so that each is clipped.
const MAX_NORM: f64 = 0.1;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    #[arg(long, default_value_t = 5)]
    rounds: usize,
}

fn clip_by_hand(vars: &[Var], grads: &mut GradStore) -> Result<()> {
    let mut sum = 0.0;
    for gradient in vars.iter().filter_map(|var| grads.get(var)) {
        sum += gradient.to_dtype(DType::F32)?.sqr()?.sum_all()?.to_scalar::<f32>()?;
    }
    for var in vars {
        if let Some(gradient) = grads.get(var) {
            grads.insert(var, (gradient * (MAX_NORM / f64::from(sum).sqrt()))?);
        }
    }
    Ok(())
}

/// The loops take turns on one model. Each figure is the median of its time over `backward_step`'s.
pub fn run(args: &Args) -> Result<Value> {
    let (files, varmap) = (ModelFiles::open(&args.model)?, nn::VarMap::new());
    let config = DecoderConfig::from_json(&files.json("config.json")?.to_string())?;
    let vb = files.pretrained(&varmap)?.variables(DType::F32, &Device::Cpu);
    let model = Decoder::new(&config, vb)?;
    let adamw = nn::AdamW::new_lr(varmap.all_vars(), 1e-5)?;
    let mut optimizer = msamp::initialize(&varmap, adamw, OptLevel::O2)?.1;
    let text = Tensor::rand(0f32, config.vocab_size() as f32 - 1.0, (4, 129), &Device::Cpu)?;
    let text = text.to_dtype(DType::U32)?;
    let mut seconds = |name: &str| -> Result<f64> {
        let start = Instant::now();
        let loss = model.loss(&text.narrow(1, 0, 128)?, &text.narrow(1, 1, 128)?)?;
        match name {
            "backward_step" => optimizer.backward_step(&loss)?,
            "clip_grad_norm" => {
                let mut grads = msamp::backward(&loss)?;
                optimizer.clip_grad_norm(&mut grads, MAX_NORM)?;
                optimizer.step(&grads)?;
            }
            _ => {
                let mut grads = loss.backward()?;
                if name == "by_hand" {
                    clip_by_hand(&varmap.all_vars(), &mut grads)?;
                }
                optimizer.step(&grads)?;
            }
        }
        Ok(start.elapsed().as_secs_f64())
    };
    // The first round warms up.
    let rounds = (0..=args.rounds).map(|_| LOOPS.into_iter().map(&mut seconds).collect());
    let rounds: Vec<Vec<f64>> = rounds.collect::<Result<_>>()?;
    let median = |(index, name): (usize, &str)| {
        let mut ratios: Vec<_> = rounds[1..].iter().map(|round| round[index] / round[0]).collect();
        ratios.sort_by(f64::total_cmp);
        (name.to_owned(), json!(ratios.get(ratios.len() / 2)))
    };
    Ok(LOOPS.into_iter().enumerate().map(median).collect::<Map<_, _>>().into())
}
