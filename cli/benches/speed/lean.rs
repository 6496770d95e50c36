//! A step under each option that saves memory, against O2's. They differ by less than the machine
//! does from one minute to the next, so all take turns in one process.

use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use msamp::models::{Decoder, DecoderConfig};
use msamp::nn::{self, Optimizer};
use msamp::optim::{AdamW, ParamsAdamW};
use msamp::{Config, OptLevel};
use msamp_cli::hub::ModelFiles;
use serde_json::{Value, json};

/// The name, `factored`, `beta1` and `step_in_backward`.
const VARIANTS: [(&str, bool, f64, bool); 6] = [
    ("o2", false, 0.9, false),
    ("no_momentum", false, 0.0, false),
    ("in_backward", false, 0.9, true),
    ("factored", true, 0.9, false),
    ("factored_no_momentum", true, 0.0, false),
    ("all_three", true, 0.0, true),
];

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M")]
    model: String,
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
}

/// For each variant, the median over the rounds of its time over O2's, at 4 x 128 tokens.
pub fn run(args: &Args) -> Result<Value> {
    let files = ModelFiles::open(&args.model)?;
    let config = DecoderConfig::from_json(&files.json("config.json")?.to_string())?;
    let mut runs = Vec::new();
    for (name, factored, beta1, in_backward) in VARIANTS {
        let varmap = nn::VarMap::new();
        let vb = files.pretrained(&varmap)?.variables(DType::F32, &Device::Cpu);
        let build = || Decoder::new(&config, vb);
        let model = if name == "o2" { build() } else { nn::weights_in_f16(build) }?;
        let adamw =
            AdamW::from_varmap(&varmap, ParamsAdamW { lr: 2e-5, beta1, ..Default::default() })?;
        let options = Config::new(OptLevel::O2).factored(factored).step_in_backward(in_backward);
        runs.push((name, model, msamp::initialize_with(&varmap, adamw, options)?.1, Vec::new()));
    }
    let tokens = (0..4 * 129).map(|at| ((at * at * 131 + 7) % config.vocab_size()) as u32);
    let tokens = Tensor::from_iter(tokens, &Device::Cpu)?.reshape((4, 129))?;
    let (ids, targets) = (tokens.narrow(1, 0, 128)?, tokens.narrow(1, 1, 128)?);
    // The first round allocates the state. The order turns, because a step inherits the heap of the last.
    for round in 0..=args.rounds {
        for turn in 0..runs.len() {
            let at = (if round % 2 == 0 { turn } else { runs.len() - 1 - turn }
                + usize::from(round))
                % runs.len();
            let (_, model, optimizer, times) = &mut runs[at];
            let start = Instant::now();
            optimizer.backward_step(&model.loss(&ids, &targets)?)?;
            times.extend((round > 0).then(|| start.elapsed().as_secs_f64()));
        }
    }
    let mut figures = json!({});
    for (name, _, optimizer, times) in &runs {
        ensure!(optimizer.skipped_steps() == 0, "a skipped step would make the timing too good");
        let mut ratios: Vec<_> = times.iter().zip(&runs[0].3).map(|(own, o2)| own / o2).collect();
        ratios.sort_by(f64::total_cmp);
        figures[name] = json!(ratios[ratios.len() / 2]);
    }
    Ok(figures)
}
