//! One stream of generation from a model of any format, as `llama-bench` times it.

use anyhow::Result;
use candle_core::{DType, Device};
use msamp::models::{Cache, Decoder, Generation};
use serde_json::{Value, json};

use crate::median_seconds;

#[derive(clap::Args)]
pub struct Args {
    /// A folder or a GGUF file
    model: String,
    #[arg(long, default_value_t = 64)]
    tokens: usize,
    #[arg(long, default_value_t = 3)]
    runs: usize,
}

pub fn run(args: &Args) -> Result<Value> {
    let model = Decoder::load(&args.model, None, DType::F32, &Device::Cpu)?;
    let generation = Generation::new(args.tokens);
    let seconds = median_seconds(args.runs, || {
        let mut cache = Cache::new();
        Ok(model.stream(&[1], &generation, &mut cache)?.try_for_each(|token| token.map(drop))?)
    })?;
    Ok(json!({ "tokens_per_second": args.tokens as f64 / seconds }))
}
