//! One run, from the flags to the saved model. Everything is checked before anything is written.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{ArgMatches, FromArgMatches};

use super::args::{Args, Settings};
use super::inputs::Inputs;
use super::output::{self, CHECKPOINT, Output, PLOT, Run};
use super::progress::Progress;
use super::ranks::{Ranks, say};
use super::trainer::Trainer;
use super::{estimate, export};
use crate::cli::data::Shuffle;
use crate::cli::device::open_device;
use crate::cli::plot;

#[derive(Debug, PartialEq)]
pub enum Ending {
    Finished,
    Interrupted,
}

pub struct Job {
    inputs: Inputs,
    trainer: Trainer,
    folder: PathBuf,
    /// Only rank 0 writes.
    output: Option<Output>,
    loss_before: f64,
}

impl Job {
    pub fn prepare(matches: &ArgMatches, ranks: Ranks) -> Result<Self> {
        let args = Args::from_arg_matches(matches)?;
        let inputs = ranks.leader_first(|| Inputs::read(&args, matches, &ranks))?;
        let Inputs { run: Run { settings, .. }, files, config, .. } = &inputs;
        let shared = Settings { device: String::new(), ..settings.clone() };
        let shared = serde_json::to_string(&(
            shared,
            inputs.run.data_fingerprint,
            inputs.held_out.fingerprint(),
        ))?;
        ensure!(ranks.all_have(&shared)?, "the ranks have different flags or data");
        let device = open_device(&settings.device)?;
        let tokens = settings.batch_size * inputs.training.longest();
        let gib =
            estimate::peak_bytes(config, settings, tokens, ranks.count()) / f64::from(1 << 30);
        let each = if ranks.count() > 1 {
            format!(", on each of {} ranks", ranks.count())
        } else {
            String::new()
        };
        let bound = if device.is_cpu() { "about" } else { "likely more than" };
        say!(ranks, "memory: {bound} {gib:.1} GiB at the peak{each}");

        let mut trainer = Trainer::new(files, config, settings.clone(), ranks.clone(), &device)?;
        say!(ranks, "{}", trainer.weights.report());
        let loss_before = trainer.evaluate(&inputs.held_out)?;
        say!(ranks, "held-out loss before: {loss_before:.4}");
        show_sample("before", &trainer, &inputs)?;

        let (folder, checkpoint) = (args.output.clone(), args.output.join(CHECKPOINT));
        if inputs.resumes && checkpoint.exists() {
            trainer.weights.load_checkpoint(&mut trainer.optimizer, &checkpoint)?;
            let (done, steps) = (trainer.steps_done(), trainer.settings.steps);
            ensure!(done <= steps, "the checkpoint is at step {done}, past --steps {steps}");
            say!(ranks, "resuming after step {done}");
        } else if args.resume {
            say!(ranks, "{} has no checkpoint: starting at the first step", folder.display());
        }
        let done = inputs.resumes.then(|| trainer.steps_done());
        let output = ranks.leads().then(|| Output::open(&folder, &inputs.run, done)).transpose()?;
        Ok(Self { inputs, trainer, folder, output, loss_before })
    }

    /// Trains until the last step, or until `stop`, which is given the number of steps done.
    pub fn run(mut self, stop: &dyn Fn(usize) -> bool) -> Result<Ending> {
        let ending = self.train(stop)?;
        let Self { inputs, trainer, folder, output, loss_before } = self;
        let (done, ranks) = (trainer.steps_done(), trainer.ranks.clone());
        if ending == Ending::Interrupted {
            say!(
                ranks,
                "saved after step {done}: continue with --resume --output {}",
                folder.display()
            );
            return Ok(ending);
        }
        let loss_after = trainer.evaluate(&inputs.held_out)?;
        say!(ranks, "held-out loss after: {loss_after:.4} (before: {loss_before:.4})");
        show_sample("after", &trainer, &inputs)?;
        export::save(trainer, &inputs.files, &folder)?;

        let Some(output) = output else { return Ok(ending) };
        let training =
            output.history.iter().filter_map(|metrics| Some((metrics.step as f64, metrics.loss?)));
        let curves = [
            ("training".to_owned(), training.collect()),
            (
                "held-out, before and after".to_owned(),
                vec![(0.0, loss_before), (done as f64, loss_after)],
            ),
        ];
        output::write(&folder.join(PLOT), plot::loss_curves("Fine-tuning loss", &curves)?)?;
        println!("saved to {}", folder.display());
        Ok(ending)
    }

    fn train(&mut self, stop: &dyn Fn(usize) -> bool) -> Result<Ending> {
        let Self { inputs: Inputs { training, run, .. }, trainer, folder, output, .. } = self;
        let Settings { steps, seed, save_every, .. } = trainer.settings;
        let mut order = Shuffle::new(training.len(), seed);
        let mut progress =
            output.is_some().then(|| Progress::new(trainer.steps_done(), steps)).transpose()?;
        for done in trainer.steps_done() + 1..=steps {
            let metrics = trainer.step(training, &mut order, run.micro_batches)?;
            if let (Some(progress), Some(output)) = (&mut progress, output.as_mut()) {
                progress.show(&metrics);
                output.record(metrics)?;
            }
            let stopping = trainer.ranks.sum(stop(done).into())? > 0.0 && done < steps;
            if stopping || save_every.is_some_and(|every| done % every == 0 || done == steps) {
                trainer.weights.save_checkpoint(&trainer.optimizer, folder.join(CHECKPOINT))?;
            }
            if stopping {
                return Ok(Ending::Interrupted);
            }
        }
        Ok(Ending::Finished)
    }
}

fn show_sample(when: &str, trainer: &Trainer, inputs: &Inputs) -> Result<()> {
    if trainer.settings.sample_tokens > 0 {
        let prompt = inputs.held_out.sample_prompt();
        say!(trainer.ranks, "sample {when}: {}", trainer.sample(&prompt, &inputs.encoder)?);
    }
    Ok(())
}
