//! Trains a small character-level transformer from scratch in each precision, and compares the
//! validation losses. `docs/performance.md` has the results.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use clap::Parser;
use msamp::models::{Decoder, DecoderConfig};
use msamp::nn::{self, Optimizer};
use msamp::optim::{AdamW, AnyAdam, ParamGroup, ParamsAdamW, Schedule};
use msamp::{Config, Fp8Model, OptLevel, Recipe};
use msamp_cli::{plot, text};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

const BATCH: usize = 12;
const TOKENS: usize = 64;

#[derive(Clone, Copy)]
struct Variant {
    name: &'static str,
    level: OptLevel,
    recipe: Recipe,
    second_moment_8bit: bool,
    factored: bool,
    beta1: f64,
    step_in_backward: bool,
}

const O2: Variant = Variant {
    name: "O2",
    level: OptLevel::O2,
    recipe: Recipe::PerTensor,
    second_moment_8bit: false,
    factored: false,
    beta1: 0.9,
    step_in_backward: false,
};
const FACTORED: Variant = Variant { name: "O2, factored", factored: true, ..O2 };

const VARIANTS: [Variant; 11] = [
    Variant { name: "f32", level: OptLevel::O0, ..O2 },
    Variant { name: "O1", level: OptLevel::O1, ..O2 },
    O2,
    Variant { name: "O2, 8-bit second moment", second_moment_8bit: true, ..O2 },
    Variant { name: "O2, per-row", recipe: Recipe::PerRow, ..O2 },
    Variant { name: "O2, int8", recipe: Recipe::Int8, ..O2 },
    Variant { name: "O2, beta1 0", beta1: 0.0, ..O2 },
    Variant { name: "O2, step in backward", step_in_backward: true, ..O2 },
    FACTORED,
    Variant { name: "O2, factored, beta1 0", beta1: 0.0, ..FACTORED },
    Variant { name: "O2, all three", beta1: 0.0, step_in_backward: true, ..FACTORED },
];

/// Compares training from scratch in f32, at O1, and at O2 under each recipe and option.
#[derive(Parser)]
struct Args {
    /// A text file; its last tenth is for validation
    text: PathBuf,
    #[arg(long, default_value_t = 2000, value_parser = clap::value_parser!(u64).range(20..))]
    steps: u64,
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..))]
    seeds: u64,
    /// Run only this row of the table. It may be repeated
    #[arg(long, value_name = "NAME", value_parser = VARIANTS.map(|own| own.name))]
    only: Vec<String>,
    /// Where to write the curves, as SVG
    #[arg(long, default_value = "convergence.svg")]
    plot: PathBuf,
}

struct Study {
    config: DecoderConfig,
    training: Vec<u32>,
    validation: Vec<u32>,
    steps: u64,
}

struct Outcome {
    /// Along the way, on part of the validation text.
    curve: Vec<(f64, f64)>,
    /// The final weights, scored in f32 and through the run's own layers.
    in_f32: f64,
    as_trained: f64,
}

fn loss_at(model: &Decoder, text: &[u32], starts: &[usize]) -> Result<Tensor> {
    let shifted = |by: usize| {
        let ids = starts.iter().flat_map(|start| &text[start + by..][..TOKENS]).copied().collect();
        Tensor::from_vec(ids, (starts.len(), TOKENS), &Device::Cpu)
    };
    Ok(model.loss(&shifted(0)?, &shifted(1)?)?)
}

impl Study {
    /// The mean loss over every `every`th window of the validation text.
    fn validate(&self, model: &Decoder, every: usize) -> Result<f64> {
        let starts: Vec<_> = (0..self.validation.len() - TOKENS).step_by(every * TOKENS).collect();
        let mut sum = 0.0;
        for batch in starts.chunks(BATCH) {
            let loss = nn::no_grad(|| loss_at(model, &self.validation, batch))?;
            sum += f64::from(loss.to_scalar::<f32>()?) * batch.len() as f64;
        }
        Ok(sum / starts.len() as f64)
    }

    fn model(&self, seed: u64) -> Result<(Decoder, nn::VarMap)> {
        let varmap = nn::VarMap::new();
        let vb = nn::seeded_var_builder(&varmap, seed, DType::F32, &Device::Cpu);
        Ok((Decoder::new(&self.config, vb)?, varmap))
    }

    /// A seed fixes the initial weights and the batches, the same for every precision.
    fn run(&self, seed: u64, variant: Variant) -> Result<Outcome> {
        let Variant { level, recipe, factored, beta1, step_in_backward, .. } = variant;
        // The table has 16 bits where `msamp finetune` would give it so few.
        let (model, varmap) = match factored || beta1 == 0.0 || step_in_backward {
            true => nn::weights_in_f16(|| self.model(seed))?,
            false => self.model(seed)?,
        };
        let mut adamw = AdamW::from_varmap(
            &varmap,
            ParamsAdamW { lr: 2e-3, beta1, weight_decay: 0.1, ..Default::default() },
        )?;
        adamw.set_group(ParamGroup::no_decay_on_norms_and_biases())?;
        let mut optimizer: AnyAdam = match level {
            OptLevel::O0 => adamw.into(),
            _ => {
                msamp::initialize_with(&varmap, adamw, Config::new(level).recipe(recipe))?.1.into()
            }
        };
        optimizer.configure(|options| {
            (options.seed, options.second_moment_8bit) = (seed, variant.second_moment_8bit);
            (options.factored, options.step_in_backward) = (factored, step_in_backward);
            options.max_grad_norm = (!step_in_backward).then_some(1.0);
            options.schedule = Some(Schedule::cosine(self.steps / 20, self.steps).with_floor(0.1));
        })?;
        let (mut generator, mut curve) = (ChaCha8Rng::seed_from_u64(seed), Vec::new());
        for step in 1..=self.steps {
            let starts =
                [(); BATCH].map(|()| generator.random_range(0..self.training.len() - TOKENS));
            optimizer.backward_step(&loss_at(&model, &self.training, &starts)?)?;
            if step % (self.steps / 20) == 0 {
                curve.push((step as f64, self.validate(&model, 16)?));
            }
        }
        let (plain, plain_varmap) = self.model(seed)?;
        Fp8Model::new(&plain_varmap).set(
            varmap
                .data()
                .lock()
                .expect("no thread panicked")
                .iter()
                .map(|(name, var)| (name, var.as_tensor())),
        )?;
        Ok(Outcome {
            curve,
            in_f32: self.validate(&plain, 1)?,
            as_trained: self.validate(&model, 1)?,
        })
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    let text = text::read(&args.text)?;
    let alphabet: Vec<char> = text.chars().collect::<BTreeSet<_>>().into_iter().collect();
    let mut training: Vec<u32> =
        text.chars().map(|c| alphabet.partition_point(|&other| other < c) as u32).collect();
    ensure!(training.len() > 20 * TOKENS, "{} is too short", args.text.display());
    let validation = training.split_off(training.len() * 9 / 10);
    let config = json!({
        "model_type": "llama", "vocab_size": alphabet.len(), "hidden_size": 128, "intermediate_size": 384,
        "num_hidden_layers": 3, "num_attention_heads": 4,
    });
    let config = DecoderConfig::from_json(&config.to_string())?;
    let study = Study { config, training, validation, steps: args.steps };

    println!(
        "| Precision | Each seed | Mean | Against the first | Scored through its own layers |\n|---|---|---|---|---|"
    );
    let (mut curves, mut baseline) = (Vec::new(), None);
    let is_chosen =
        |own: &Variant| args.only.is_empty() || args.only.iter().any(|name| name == own.name);
    for variant @ Variant { name, .. } in VARIANTS.into_iter().filter(is_chosen) {
        let runs =
            (0..args.seeds).map(|seed| study.run(seed, variant)).collect::<Result<Vec<_>>>()?;
        let mean =
            |of: &dyn Fn(&Outcome) -> f64| runs.iter().map(of).sum::<f64>() / runs.len() as f64;
        let (in_f32, as_trained) = (mean(&|run| run.in_f32), mean(&|run| run.as_trained));
        let baseline = *baseline.get_or_insert(in_f32);
        let [gap, own_gap] = [in_f32, as_trained].map(|loss| 100.0 * (loss / baseline - 1.0));
        let each: Vec<_> = runs.iter().map(|run| format!("{:.4}", run.in_f32)).collect();
        println!(
            "| {name} | {} | {in_f32:.4} | {gap:+.2}% | {as_trained:.4} ({own_gap:+.2}%) |",
            each.join(", ")
        );
        let points = runs[0]
            .curve
            .iter()
            .enumerate()
            .map(|(index, point)| (point.0, mean(&|run| run.curve[index].1)));
        curves.push((name.to_owned(), points.collect()));
    }
    Ok(std::fs::write(
        &args.plot,
        plot::panels(&[plot::Panel {
            title: "Validation loss, mean of the seeds",
            quantity: "loss",
            curves,
        }])?,
    )?)
}
