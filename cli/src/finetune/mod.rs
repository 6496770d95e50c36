//! `msamp finetune`. `docs/finetune.md` is the manual.

mod args;
mod config_file;
mod inputs;
mod job;
mod lora_flags;
mod memory;
mod output;
mod progress;
mod ranks;
mod run;
mod save;
#[cfg(test)]
pub(super) mod tests;
mod trainer;

use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
pub use args::Args;
use clap::{ArgMatches, CommandFactory, FromArgMatches};
use inputs::Inputs;
use job::{Ending, Job};
use ranks::Ranks;
pub use run::Run;

use super::console::note;

const INTERRUPTED: u8 = 130;

static STOP: AtomicBool = AtomicBool::new(false);

fn run(matches: &ArgMatches, ranks: Ranks) -> Result<Ending> {
    let args = Args::from_arg_matches(matches)?;
    let inputs = Inputs::read(&args, matches, &ranks)?;
    if let Some(count) = args.preview {
        super::data::preview(&inputs.data.training, &inputs.encoder.vocabulary, count)?;
        return Ok(Ending::Finished);
    }
    let job = Job::prepare(inputs, ranks)?;
    // Until now there was nothing to save, and Ctrl-C ended the program at once.
    ctrlc::set_handler(move || {
        if STOP.swap(true, Ordering::Relaxed) {
            std::process::exit(INTERRUPTED.into());
        }
        note!("\nstopping after this step; press Ctrl-C again to stop without saving");
    })?;
    job.run(&|_| STOP.load(Ordering::Relaxed))
}

/// `words` are those after the command's name.
pub fn main(words: Vec<OsString>) -> ExitCode {
    let command = Args::command().bin_name("msamp finetune");
    let outcome = config_file::matches(command, words).and_then(|matches| launch(&matches));
    match outcome.map_err(anyhow::Error::downcast::<clap::Error>) {
        Ok(Ending::Finished) => ExitCode::SUCCESS,
        Ok(Ending::Interrupted) => ExitCode::from(INTERRUPTED),
        Err(Ok(usage)) => usage.exit(),
        Err(Err(error)) => super::exit_code(Err(error)),
    }
}

#[cfg(not(feature = "mpi"))]
fn launch(matches: &ArgMatches) -> Result<Ending> {
    let launched = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"].map(std::env::var);
    let is_alone = launched.iter().flatten().all(|size| size == "1");
    anyhow::ensure!(is_alone, "running under mpirun needs a build with `--features mpi`");
    run(matches, Ranks::default())
}

#[cfg(feature = "mpi")]
fn launch(matches: &ArgMatches) -> Result<Ending> {
    use msamp::distributed::{Collective, Mpi};
    let world = Mpi::start()?;
    if world.world_size() == 1 {
        return run(matches, Ranks::default());
    }
    run(matches, Ranks { group: Some(world.clone()) }).inspect_err(|error| {
        super::console::error(format_args!("error on rank {}: {error:#}", world.rank()));
        world.abort(1);
    })
}
