//! Fine-tunes a Llama or Qwen2 model in FP8. `docs/finetune.md` is the manual.

mod args;
mod estimate;
mod export;
mod inputs;
mod job;
mod output;
mod progress;
mod ranks;
#[cfg(test)]
pub(super) mod tests;
mod trainer;

use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::{ArgMatches, CommandFactory};
use job::{Ending, Job};
use ranks::Ranks;

const INTERRUPTED: u8 = 130;

static STOP: AtomicBool = AtomicBool::new(false);

fn run(matches: &ArgMatches, ranks: Ranks) -> anyhow::Result<Ending> {
    let leads = ranks.leads();
    let job = Job::prepare(matches, ranks)?;
    // Until now there was nothing to save, and Ctrl-C ended the program at once.
    ctrlc::set_handler(move || {
        if STOP.swap(true, Ordering::Relaxed) {
            std::process::exit(INTERRUPTED.into());
        }
        if leads {
            eprintln!("\nstopping after this step; press Ctrl-C again to stop without saving");
        }
    })?;
    job.run(&|_| STOP.load(Ordering::Relaxed))
}

fn exit_code(outcome: anyhow::Result<Ending>) -> ExitCode {
    match outcome {
        Ok(Ending::Finished) => ExitCode::SUCCESS,
        Ok(Ending::Interrupted) => ExitCode::from(INTERRUPTED),
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

#[cfg(not(feature = "mpi"))]
pub fn main() -> ExitCode {
    let matches = args::Args::command().get_matches();
    let launched = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"].map(std::env::var);
    if launched.iter().flatten().any(|size| size != "1") {
        return exit_code(Err(anyhow::anyhow!(
            "running under mpirun needs a build with `--features mpi`"
        )));
    }
    exit_code(run(&matches, Ranks::default()))
}

#[cfg(feature = "mpi")]
pub fn main() -> ExitCode {
    use crate::distributed::{Collective, Mpi};
    let matches = args::Args::command().get_matches();
    let world = match Mpi::start() {
        Ok(world) if world.world_size() == 1 => return exit_code(run(&matches, Ranks::default())),
        Ok(world) => world,
        Err(error) => return exit_code(Err(error.into())),
    };
    let outcome = run(&matches, Ranks { group: Some(world.clone()) });
    if let Err(error) = outcome {
        eprintln!("error on rank {}: {error:#}", world.rank());
        world.abort(1);
    }
    exit_code(outcome)
}
