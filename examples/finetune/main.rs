//! Fine-tunes a Llama or Qwen2 model in FP8. `docs/finetune.md` is the manual.

mod args;
mod data;
mod estimate;
mod export;
#[path = "../common/hub.rs"]
mod hub;
mod job;
mod llama;
mod output;
#[path = "../common/plot.rs"]
mod plot;
mod progress;
#[path = "../common/records.rs"]
mod records;
#[cfg(test)]
mod tests;
#[path = "../common/text.rs"]
mod text;
mod trainer;

use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::CommandFactory;
use job::{Ending, Job};

const INTERRUPTED: u8 = 130;

static STOP: AtomicBool = AtomicBool::new(false);

fn run() -> anyhow::Result<Ending> {
    let job = Job::prepare(&args::Args::command().get_matches())?;
    // Until now there was nothing to save, and Ctrl-C ended the program at once.
    ctrlc::set_handler(|| {
        if STOP.swap(true, Ordering::Relaxed) {
            std::process::exit(INTERRUPTED.into());
        }
        eprintln!("\nstopping after this step; press Ctrl-C again to stop without saving");
    })?;
    job.run(&|_| STOP.load(Ordering::Relaxed))
}

fn main() -> ExitCode {
    match run() {
        Ok(Ending::Finished) => ExitCode::SUCCESS,
        Ok(Ending::Interrupted) => ExitCode::from(INTERRUPTED),
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
