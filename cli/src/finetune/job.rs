//! One run, from its inputs to the saved model. Everything is checked before anything is written.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::args::Settings;
use super::inputs::Inputs;
use super::metrics::{History, Log};
use super::output::{self, Best, Output};
use super::progress::Progress;
use super::ranks::Ranks;
use super::run::Run;
use super::samples::Samples;
use super::save;
use super::trainer::Trainer;
use super::verdict::{self, CAUSES};
use crate::console::{quoted, say};
use crate::destination::{Folder, is_of_model};
use crate::device::open_device;
use crate::folder::{self, BEST, CHECKPOINT, PLOT};
use crate::score::Score;

/// A run that skips so many steps in a row will not recover.
const MOST_SKIPPED: usize = 20;

#[derive(Debug, PartialEq)]
pub enum Ending {
    Finished,
    Interrupted,
}

/// The loss on the held-out data.
struct HeldOut {
    before: f64,
    /// The lowest so far, or what a resumed run has kept as that.
    best: Best,
    /// The latest, with its step.
    last: Best,
    /// What one scoring takes.
    time: Duration,
}

pub struct Job {
    inputs: Inputs,
    trainer: Trainer,
    /// Only rank 0 has these.
    output: Option<Output>,
    log: Option<Log>,
    held_out: HeldOut,
    samples: Samples,
}

fn is_of_best(name: &str) -> bool {
    Path::new(name).starts_with(BEST)
}

impl Job {
    /// Rank 0 passes the `output` that it has locked.
    pub fn prepare(inputs: Inputs, output: Option<Output>, ranks: Ranks) -> Result<Self> {
        let Inputs { run, source, data, .. } = &inputs;
        let shared = Run {
            settings: Settings { device: String::new(), ..run.settings.clone() },
            ..run.clone()
        };
        ensure!(
            ranks.all_have(&serde_json::to_string(&shared)?)?,
            "the ranks have different flags, models or data"
        );
        let trainer =
            Trainer::new(source, run.settings.clone(), ranks, &open_device(&run.settings.device)?)?;
        say!("{}", trainer.weights.report().summary());
        let started = Instant::now();
        let before = trainer.evaluate(source, &data.held_out, Path::new(""))?;
        ensure!(
            before.is_finite(),
            "the held-out loss is {before} before training: {} has weights that are not finite",
            run.settings.adapters.adapter.as_ref().unwrap_or(&run.settings.model)
        );
        say!("held-out loss before: {before:.4}");
        let start = Best { step: 0, held_out_loss: before };
        let held_out = HeldOut { before, best: start, last: start, time: started.elapsed() };
        let samples = Samples::new(&inputs, &trainer.model)?;
        let mut job = Self { inputs, trainer, output, log: None, held_out, samples };
        job.begin()?;
        Ok(job)
    }

    /// Where the run's files are.
    fn home(&self) -> PathBuf {
        let of_leader = self.output.as_ref().map(|output| output.home().path.clone());
        of_leader.unwrap_or_else(|| output::home_of(&self.inputs.folder))
    }

    /// Every rank takes part in `write`, and rank 0's files are swapped in.
    fn publish(
        &self,
        outdated: impl Fn(&str) -> bool,
        write: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        match &self.output {
            Some(output) => output.home().publish(outdated, write),
            None => write(&Folder::stage_of(&self.home())),
        }
    }

    /// Whether `--eval-every` was given, and so `best/` is to be there whichever step is the best.
    fn always_keeps_best(&self) -> bool {
        self.inputs.run.settings.eval_every.is_some() && !self.inputs.run.chosen.eval_every
    }

    /// Takes up the run where it was, and writes its first files.
    fn begin(&mut self) -> Result<()> {
        let (home, resumes) = (self.home(), self.inputs.saved.is_some());
        if let Some(notice) = self.output.as_ref().and_then(Output::notice) {
            say!("{notice}");
        }
        if !resumes {
            self.publish(
                |_| true,
                |stage| self.output.as_ref().map_or(Ok(()), |_| self.inputs.run.save(stage)),
            )?;
        }
        let kept = if resumes { self.kept_best(&home)? } else { None };
        match kept {
            Some(kept) => self.held_out.best = kept,
            None if self.always_keeps_best() => self.save_best()?,
            None => {}
        }
        if resumes {
            self.load_checkpoint(&home)?;
        }
        // The weights with which it had finished are about to be replaced.
        let Run { finished_steps, settings, .. } = &self.inputs.run;
        if *finished_steps == Some(self.trainer.steps_done()) && settings.eval_every.is_some() {
            self.evaluate_and_keep_best()?;
        }
        let Some(output) = &self.output else { return Ok(()) };
        let history = History::read(&home, self.trainer.steps_done(), self.held_out.before);
        let best = Some(self.held_out.best).filter(|best| best.step > 0);
        output.home().publish(
            |_| false,
            |stage| {
                best.map_or(Ok(()), |best| best.save(stage))?;
                history.save(stage).and_then(|()| self.inputs.run.save(stage))
            },
        )?;
        self.log = Some(Log::open(&home, history)?);
        Ok(())
    }

    /// The best weights of a resumed run. They are scored again if the held-out data have changed.
    fn kept_best(&self, home: &Path) -> Result<Option<Best>> {
        let Inputs { run, saved, data, .. } = &self.inputs;
        let kept = Best::saved_in(home)?;
        let is_current = saved
            .as_ref()
            .is_some_and(|saved| saved.held_out_fingerprint == run.held_out_fingerprint);
        let Some(Best { step, .. }) = kept.filter(|_| !is_current) else { return Ok(kept) };
        let (weights, batches) = (
            save::reopened(run, &home.join(BEST))?.weights()?,
            data.held_out.batches(run.settings.batch_size),
        );
        let Score { sum, tokens } =
            Score::of(&weights, &open_device(&run.settings.device)?, batches)?;
        Ok(Some(Best { step, held_out_loss: self.trainer.ranks.of_leader(sum / tokens as f64)? }))
    }

    fn load_checkpoint(&mut self, home: &Path) -> Result<()> {
        let checkpoint = home.join(CHECKPOINT);
        if !checkpoint.exists() {
            say!("{} has no checkpoint: starting at the first step", home.display());
            return Ok(());
        }
        self.trainer.load_checkpoint(&checkpoint, &self.inputs.run)?;
        let (done, steps) = (self.trainer.steps_done(), self.trainer.settings.steps());
        ensure!(done <= steps, "the checkpoint is at step {done}, past --steps {steps}");
        say!("resuming after step {done}");
        Ok(())
    }

    /// Trains until the last step, or until `stop`, which is given the number of steps done.
    pub fn run(mut self, stop: &dyn Fn(usize) -> bool) -> Result<Ending> {
        let ending = self.train(stop);
        let (done, skipped) = (self.trainer.steps_done(), self.trainer.optimizer.skipped_steps());
        say!("steps: {done} done, {skipped} of them skipped for a gradient that was not finite");
        if ending? == Ending::Interrupted {
            say!(
                "saved after step {done}: continue with --resume --output {}",
                quoted(&self.inputs.folder)
            );
            return Ok(Ending::Interrupted);
        }
        ensure!(
            done == 0 || skipped < done as u64,
            "every step was skipped, so no model is saved: {CAUSES}"
        );
        self.finish().map(|()| Ending::Finished)
    }

    fn train(&mut self, stop: &dyn Fn(usize) -> bool) -> Result<Ending> {
        let (Settings { save_every, eval_every, .. }, steps) =
            (self.trainer.settings.clone(), self.trainer.settings.steps());
        let first = self.trainer.steps_done() + 1;
        let progress = self
            .output
            .as_ref()
            .map(|_| Progress::new(&self.inputs, first - 1, self.held_out.time));
        let (mut progress, mut skipped_in_a_row) = (progress.transpose()?, 0);
        for done in first..=steps {
            let is_due = |every: usize| done.is_multiple_of(every) || done == steps;
            let (started, examples) = (Instant::now(), self.inputs.order.step(done - 1));
            let mut metrics = self.trainer.step(
                &self.inputs.data.training,
                &examples,
                self.inputs.run.micro_batches,
            )?;
            let time = started.elapsed();
            skipped_in_a_row = if metrics.skipped { skipped_in_a_row + 1 } else { 0 };
            if eval_every.is_some_and(is_due) {
                metrics.held_out_loss =
                    Some(self.evaluate_and_keep_best()?).filter(|loss| loss.is_finite());
            }
            if let (Some(progress), Some(log)) = (&mut progress, &mut self.log) {
                progress.show(&metrics, time);
                log.record(metrics)?;
            }
            ensure!(
                skipped_in_a_row < MOST_SKIPPED,
                "{MOST_SKIPPED} steps in a row were skipped, so no model is saved: {CAUSES}"
            );
            let stopping = self.trainer.ranks.sum(stop(done).into())? > 0.0 && done < steps;
            if stopping || save_every.is_some_and(is_due) {
                self.publish(
                    |_| false,
                    |stage| self.trainer.save_checkpoint(&stage.join(CHECKPOINT), &self.inputs.run),
                )?;
            }
            if stopping {
                return Ok(Ending::Interrupted);
            }
        }
        Ok(Ending::Finished)
    }

    /// The held-out loss of the weights as they are now.
    fn evaluate(&mut self) -> Result<f64> {
        let (Inputs { source, data, .. }, step) = (&self.inputs, self.trainer.steps_done());
        if self.held_out.last.step != step {
            let score = |scratch: &Path| self.trainer.evaluate(source, &data.held_out, scratch);
            let held_out_loss = match &self.output {
                Some(output) => output.home().scratch(score)?,
                None => score(&Folder::stage_of(&self.home()))?,
            };
            self.held_out.last = Best { step, held_out_loss };
        }
        Ok(self.held_out.last.held_out_loss)
    }

    fn evaluate_and_keep_best(&mut self) -> Result<f64> {
        let loss = self.evaluate()?;
        let is_last = self.trainer.steps_done() == self.trainer.settings.steps();
        if loss < self.held_out.best.held_out_loss && (!is_last || self.always_keeps_best()) {
            self.held_out.best = self.held_out.last;
            self.save_best()?;
        }
        Ok(loss)
    }

    fn save_best(&self) -> Result<()> {
        self.publish(is_of_best, |stage| {
            save::weights(&self.trainer, &self.inputs, &stage.join(BEST))?;
            self.output.as_ref().map_or(Ok(()), |_| self.held_out.best.save(stage))
        })
    }

    fn finish(mut self) -> Result<()> {
        let (done, after) = (self.trainer.steps_done(), self.evaluate()?);
        let HeldOut { before, best, .. } = self.held_out;
        verdict::require_sound(&self.inputs, before, after, best, &self.home())?;
        say!("held-out loss after: {after:.4} (before: {before:.4})");
        self.samples.show(&self.inputs, &self.trainer.model)?;

        let best = if best.held_out_loss < before {
            best
        } else {
            Best { step: 0, held_out_loss: before }
        };
        let better = Some(best).filter(|best| best.held_out_loss < after);
        // What a finished run has handed over stays.
        let Run { chosen, finished_steps, .. } = self.inputs.run;
        let is_best_spare = better.is_none() && chosen.eval_every && finished_steps.is_none();
        let plot = self.log.take().map(|log| log.finish(done, after)).transpose()?;
        self.inputs.run.finished_steps = Some(done);
        self.publish(
            |name| is_of_model(name) || is_best_spare && is_of_best(name),
            |stage| {
                save::weights(&self.trainer, &self.inputs, stage)?;
                let Some(plot) = plot else { return Ok(()) };
                folder::write(&stage.join(PLOT), plot).and_then(|()| self.inputs.run.save(stage))
            },
        )?;

        // A merge has the memory to itself.
        let Self { inputs, output, trainer, .. } = self;
        drop(trainer);
        let Some(mut output) = output else { return Ok(()) };
        save::complete(&inputs.run, &mut output).with_context(|| {
            format!(
                "the training is saved: finish with --resume --output {}",
                quoted(&inputs.folder)
            )
        })?;
        verdict::show_uses(&inputs, better);
        Ok(())
    }
}
