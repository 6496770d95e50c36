//! msamp's side of `scripts/stock_real.py`, which has PyTorch judge what this writes.
//!
//! Usage: real TASK MODULE MODEL_FOLDER WORK_FOLDER. The batch is read from the work folder, tensors
//! are written there, and figures are printed as JSON.

mod model;
mod tasks;

use anyhow::{Result, bail};

use model::Job;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [task, module, model, work] = &arguments[..] else {
        bail!("usage: real TASK MODULE MODEL_FOLDER WORK_FOLDER")
    };
    let job = Job { module: module.clone(), model: model.into(), work: work.into() };
    let figures = match task.as_str() {
        "train" => tasks::train(&job),
        "train-adapters" => tasks::train_adapters(&job),
        "load-adapters" => tasks::load_adapters(&job),
        "probe" => tasks::probe(&job),
        _ => bail!("no task is named {task}"),
    }?;
    println!("{figures}");
    Ok(())
}
