//! Generation, beside a plain read of as many bytes as the weights have.

use std::hint::black_box;
use std::time::Instant;

use anyhow::{Context, Result};
use candle_core::{DType, Device};
use msamp::models::{Cache, Decoder, Generation};
use msamp_cli::hub::ModelFiles;
use pulp::{Simd, WithSimd};
use serde_json::{Map, Value, json};

const STREAMS: usize = 16;
const SHORT_PROMPT: usize = 16;
const LONG_PROMPT: usize = 2048;
/// The tokens that are timed, after the one that the prompt gives.
const TOKENS: usize = 32;

#[derive(clap::Args)]
pub struct Args {
    /// A model that is stored in 16 bits
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
}

struct Read<'a>(&'a [u32]);

impl WithSimd for Read<'_> {
    type Output = u32;

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) -> u32 {
        self.0.iter().fold(0, |all, word| all ^ word)
    }
}

/// The seconds in which all threads read `words` once: the median of a few tries.
fn read_seconds(words: &[u32]) -> f64 {
    let once = |_| {
        let start = Instant::now();
        black_box(rayon::broadcast(|thread| {
            let share = words.len() / thread.num_threads();
            pulp::Arch::new().dispatch(Read(&words[thread.index() * share..][..share]))
        }));
        start.elapsed().as_secs_f64()
    };
    let mut seconds: Vec<_> = (0..15).map(once).collect();
    seconds.sort_by(f64::total_cmp);
    seconds[seconds.len() / 2]
}

/// The seconds of the first `untimed` items, and those of all the others.
fn seconds_of<T>(
    mut items: impl Iterator<Item = msamp::Result<T>>,
    untimed: usize,
) -> Result<[f64; 2]> {
    let start = Instant::now();
    items.by_ref().take(untimed).try_for_each(|item| item.map(drop))?;
    let first = start.elapsed();
    items.try_for_each(|item| item.map(drop))?;
    Ok([first.as_secs_f64(), (start.elapsed() - first).as_secs_f64()])
}

/// The measurements take turns, and each figure is the median of the rounds.
pub fn run(args: &Args) -> Result<Value> {
    let files = ModelFiles::open(&args.model)?.weights()?;
    let model =
        Decoder::load(files[0].parent().context("no folder")?, None, DType::F32, &Device::Cpu)?;
    let bytes: u64 = files.iter().map(|file| Ok(file.metadata()?.len())).sum::<Result<_>>()?;
    let words: Vec<u32> = (0..bytes as u32 / 4).collect();
    let prompt = |len: usize, row: usize| -> Vec<u32> {
        (0..len)
            .map(|at| ((at * at * 131 + 7 * row) % model.config().vocab_size()) as u32)
            .collect()
    };
    let prompts: Vec<_> = (0..STREAMS).map(|row| prompt(SHORT_PROMPT, row)).collect();
    let (long, generation, mut cache) =
        (prompt(LONG_PROMPT, 0), Generation::new(1 + TOKENS), Cache::new());
    let [prompt_seconds, _] = seconds_of(model.stream(&long, &generation, &mut cache)?, 1)?;

    let mut rounds = Vec::new();
    for _ in 0..args.rounds {
        let read = read_seconds(&words);
        let [_, one] = seconds_of(model.stream(&prompts[0], &generation, &mut Cache::new())?, 1)?;
        let [_, late] = seconds_of(model.stream(&long, &generation, &mut cache)?, 1)?;
        let batch = model.stream_batch(prompts.iter().map(|prompt| (&prompt[..], &generation)))?;
        let [_, many] = seconds_of(batch, STREAMS)?;
        rounds.push([
            ("read_gb_per_second", bytes as f64 / read / 1e9),
            ("share_of_bandwidth", read * TOKENS as f64 / one),
            ("one", TOKENS as f64 / one),
            ("late", TOKENS as f64 / late),
            ("many", (STREAMS * TOKENS) as f64 / many),
            ("late_over_start", late / one),
            ("many_over_one", STREAMS as f64 * one / many),
            ("prompt", LONG_PROMPT as f64 / prompt_seconds),
        ]);
    }
    let median = |index: usize| {
        let mut all: Vec<_> = rounds.iter().map(|round| round[index].1).collect();
        all.sort_by(f64::total_cmp);
        (rounds[0][index].0.to_owned(), json!(all[all.len() / 2]))
    };
    Ok((0..rounds[0].len()).map(median).collect::<Map<_, _>>().into())
}
