//! `msamp finetune`. `docs/finetune.md` is the manual.

mod args;
mod base;
mod config_file;
mod defaults;
mod inputs;
mod job;
mod lora_flags;
mod memory;
mod metrics;
mod objective;
mod output;
mod progress;
mod ranks;
mod resume;
mod run;
mod samples;
mod save;
mod tensorboard;
#[cfg(test)]
pub(super) mod tests;
mod token_rows;
mod trainer;
mod verdict;

use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
pub use args::Args;
use clap::{ArgMatches, CommandFactory, FromArgMatches};
use inputs::{Inputs, Request};
use job::{Ending, Job};
use output::Output;
use ranks::Ranks;
pub use run::Run;

use super::console::{self, note, say};
use super::destination;

const INTERRUPTED: u8 = 130;

static STOP: AtomicBool = AtomicBool::new(false);

/// `None` if there is no step to take.
fn prepare(matches: &ArgMatches, ranks: Ranks) -> Result<Option<Job>> {
    if !ranks.leads() {
        console::silence();
    }
    let args = Args::from_arg_matches(matches)?;
    let (folder, writes) =
        (destination::resolve(&args.output)?, ranks.leads() && args.preview.is_none());
    let mut output = (writes && args.resume).then(|| Output::of_saved_run(&folder)).transpose()?;
    let request = Request::new(folder, &args, matches, &ranks)?;
    let finished = output.as_mut().map(|output| finish_if_trained(&request, output));
    if ranks.of_leader((finished.transpose()? == Some(true)).into())? > 0.0 {
        return Ok(None);
    }

    let mut inputs = ranks.leader_first(|| Inputs::read(request, &args, matches))?;
    if let Some(count) = args.preview {
        super::data::preview(&inputs.data.training, &inputs.encoder.vocabulary, count)?;
        return Ok(None);
    }
    inputs.complete(&args, matches, &ranks)?;
    if writes && !args.resume {
        output = Some(Output::for_new_run(&inputs.folder, &inputs.files, &args)?);
    }
    Job::prepare(inputs, output, ranks).map(Some)
}

/// Does what a kill or a full disk has left undone after the last step, and says whether that was all.
fn finish_if_trained(
    Request { run, saved, folder }: &Request,
    output: &mut Output,
) -> Result<bool> {
    let length = |run: &Run| (run.settings.steps, run.settings.epochs);
    let keeps_length = saved.as_ref().map(length) == Some(length(run));
    if keeps_length && run.finished_steps == run.settings.steps && save::is_pending(run, output) {
        save::complete(run, output)?;
        say!("saved to {}", folder.display());
        return Ok(true);
    }
    run.require_checkpoint(&output.home().path).map(|()| false)
}

fn run(matches: &ArgMatches, ranks: Ranks) -> Result<Ending> {
    let Some(job) = prepare(matches, ranks)? else { return Ok(Ending::Finished) };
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
