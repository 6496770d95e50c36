//! What a user does with a pretrained model.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::Result;
use candle_core::{Tensor, safetensors};
use msamp::models::Lora;
use msamp::nn::{self, AdamW, Optimizer};
use msamp::optim::AnyAdam;
use msamp::{Adapters, Config, Fp8Model, OptLevel};
use serde_json::{Value, json};

use crate::model::{CLASSES, Job, Model, is_head};

const STEPS: usize = 5;

fn initialize(model: &Model, rate: f64, config: Config) -> Result<(Fp8Model, AnyAdam)> {
    let adam = AdamW::new_lr(model.varmap.all_vars(), rate)?;
    let (handle, mut optimizer) = msamp::initialize_with(&model.varmap, adam, config)?;
    optimizer.configure(|options| options.strict = true)?;
    Ok((handle, optimizer.into()))
}

/// Trains for a few steps, and returns the loss before and after.
fn descend(model: &mut Model, optimizer: &mut AnyAdam) -> Result<[f32; 2]> {
    let before = model.evaluate()?;
    for _ in 0..STEPS {
        optimizer.backward_step(&model.loss()?)?;
    }
    Ok([before, model.evaluate()?])
}

fn save_logits(job: &Job, model: &mut Model) -> Result<()> {
    Ok(model.exact_logits()?.save_safetensors("logits", job.work.join("logits.safetensors"))?)
}

/// The loss and gradients in f32, then all the weights trained at O2 and exported.
pub fn train(job: &Job) -> Result<Value> {
    let mut model = job.load(if job.module == "resnet" { 1000 } else { CLASSES })?;
    let variables = model.varmap.data().lock().unwrap().clone();
    let new = model.weights.report().initialized;
    let new: HashMap<_, _> = new.iter().map(|name| (name, variables[name].detach())).collect();
    safetensors::save(&new, job.work.join("new.safetensors"))?;

    let loss = model.loss()?;
    let grads = msamp::backward(&loss)?;
    let gradients: HashMap<&String, Tensor> = variables
        .iter()
        .filter_map(|(name, variable)| Some((name, grads.get(variable)?.clone())))
        .collect();
    safetensors::save(&gradients, job.work.join("gradients.safetensors"))?;
    let loss = loss.to_scalar::<f32>()?;

    let rate = if job.module == "t5" { 2e-4 } else { 1e-5 };
    let (handle, mut optimizer) = initialize(&model, rate, Config::new(OptLevel::O2))?;
    let losses = descend(&mut model, &mut optimizer)?;
    save_logits(job, &mut model)?;
    model.weights.export(job.work.join("whole.safetensors"))?;
    handle.export(job.work.join("variables.safetensors"))?;
    let report = handle.report();
    let share = report.fp8_values as f64 / report.model_values as f64;
    Ok(json!({ "loss": loss, "losses": losses, "share": share }))
}

pub fn train_adapters(job: &Job) -> Result<Value> {
    let mut model = job.load(CLASSES)?;
    let lora = match job.module.as_str() {
        "t5" => Lora::new(4, 8.0).targets(["q", "v"]),
        _ => Lora::new(4, 8.0).targets(["fc1", "fc2"]).also_train(["classifier"]),
    };
    let adapters = Adapters::attach(&model.weights, lora, |_| true)?;
    let (_, mut optimizer) = initialize(&model, 1e-3, Config::new(OptLevel::O2))?;
    let losses = descend(&mut model, &mut optimizer)?;
    save_logits(job, &mut model)?;
    adapters.save(job.work.join("ours"), None)?;
    adapters.export_merged(job.work.join("merged.safetensors"))?;
    Ok(json!({ "losses": losses }))
}

pub fn load_adapters(job: &Job) -> Result<Value> {
    let mut model = job.load(CLASSES)?;
    let adapters = Adapters::load(&model.weights, job.work.join("theirs"))?;
    save_logits(job, &mut model)?;
    Ok(json!({ "layers": adapters.adapted().count() }))
}

/// Trains a new head alone, and times a step and a forward in turns.
pub fn probe(job: &Job) -> Result<Value> {
    let mut model = job.load(CLASSES)?;
    let config = Config::new(OptLevel::O2).freeze(|name| !is_head(name));
    let (_, mut optimizer) = initialize(&model, 1e-3, config)?;
    let losses = descend(&mut model, &mut optimizer)?;
    let (mut step, mut forward) = (f64::INFINITY, f64::INFINITY);
    for _ in 0..STEPS {
        let start = Instant::now();
        optimizer.backward_step(&model.loss()?)?;
        step = step.min(start.elapsed().as_secs_f64());
        let start = Instant::now();
        nn::no_grad(|| model.loss())?;
        forward = forward.min(start.elapsed().as_secs_f64());
    }
    model.weights.export(job.work.join("whole.safetensors"))?;
    let new = model.weights.report().initialized;
    Ok(json!({ "losses": losses, "step": step, "forward": forward, "new": new }))
}
