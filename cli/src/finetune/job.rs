//! One run, from its inputs to the saved model. Everything is checked before anything is written.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::args::Settings;
use super::inputs::Inputs;
use super::output::{BEST, BEST_SCORE, Best, CHECKPOINT, Output, PLOT};
use super::progress::Progress;
use super::ranks::Ranks;
use super::run::Run;
use super::save;
use super::trainer::Trainer;
use crate::console::{quoted, say};
use crate::data::Shuffle;
use crate::device::open_device;
use crate::{folder, plot};
use msamp::models::Generation;

/// A run that skips so many steps in a row will not recover.
const MOST_SKIPPED: usize = 20;

#[derive(Debug, PartialEq)]
pub enum Ending {
    Finished,
    Interrupted,
}

pub struct Job {
    inputs: Inputs,
    trainer: Trainer,
    order: Shuffle,
    /// Only rank 0 writes.
    output: Option<Output>,
    loss_before: f64,
}

impl Job {
    pub fn prepare(inputs: Inputs, ranks: Ranks) -> Result<Self> {
        let Inputs { run, source, data, folder, .. } = &inputs;
        let shared = Run {
            settings: Settings { device: String::new(), ..run.settings.clone() },
            ..run.clone()
        };
        ensure!(
            ranks.all_have(&serde_json::to_string(&shared)?)?,
            "the ranks have different flags, models or data"
        );
        let device = open_device(&run.settings.device)?;
        let order = Shuffle::new(data.training.len(), run.settings.seed);

        let mut trainer = Trainer::new(source, run.settings.clone(), ranks.clone(), &device)?;
        say!("{}", trainer.weights.report().summary());
        let loss_before = trainer.evaluate(source, &data.held_out, folder)?;
        ensure!(
            loss_before.is_finite(),
            "the held-out loss is {loss_before} before training: {} has weights that are not finite",
            run.settings.adapters.adapter.as_ref().unwrap_or(&run.settings.model)
        );
        say!("held-out loss before: {loss_before:.4}");
        show_sample("before", &trainer, &inputs)?;

        let checkpoint = folder.join(CHECKPOINT);
        if inputs.resumes && checkpoint.exists() {
            trainer.weights.load_checkpoint(&mut trainer.optimizer, &checkpoint)?;
            let (done, steps) = (trainer.steps_done(), trainer.settings.steps);
            ensure!(done <= steps, "the checkpoint is at step {done}, past --steps {steps}");
            say!("resuming after step {done}");
        } else if inputs.resumes {
            say!("{} has no checkpoint: starting at the first step", folder.display());
        }
        let done = inputs.resumes.then(|| trainer.steps_done());
        let output = ranks.leads().then(|| Output::open(folder, run, done)).transpose()?;
        Ok(Self { inputs, trainer, order, output, loss_before })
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
        let Settings { steps, save_every, eval_every, .. } = self.trainer.settings;
        let first = self.trainer.steps_done() + 1;
        let mut progress =
            self.output.is_some().then(|| Progress::new(first - 1, steps)).transpose()?;
        let mut skipped_in_a_row = 0;
        for done in first..=steps {
            let is_due = |every: usize| done.is_multiple_of(every) || done == steps;
            let started = Instant::now();
            let mut metrics = self.trainer.step(
                &self.inputs.data.training,
                &mut self.order,
                self.inputs.run.micro_batches,
            )?;
            let time = started.elapsed();
            skipped_in_a_row = if metrics.skipped { skipped_in_a_row + 1 } else { 0 };
            if eval_every.is_some_and(is_due) {
                metrics.held_out_loss =
                    Some(self.evaluate_and_keep_best()?).filter(|loss| loss.is_finite());
            }
            if let (Some(progress), Some(output)) = (&mut progress, &mut self.output) {
                progress.show(&metrics, time);
                output.record(metrics)?;
            }
            ensure!(
                skipped_in_a_row < MOST_SKIPPED,
                "{MOST_SKIPPED} steps in a row were skipped, so no model is saved: {CAUSES}"
            );
            let Trainer { weights, optimizer, ranks, .. } = &self.trainer;
            let stopping = ranks.sum(stop(done).into())? > 0.0 && done < steps;
            if stopping || save_every.is_some_and(is_due) {
                weights.save_checkpoint(optimizer, self.inputs.folder.join(CHECKPOINT))?;
            }
            if stopping {
                return Ok(Ending::Interrupted);
            }
        }
        Ok(Ending::Finished)
    }

    fn evaluate(&self) -> Result<f64> {
        self.trainer.evaluate(&self.inputs.source, &self.inputs.data.held_out, &self.inputs.folder)
    }

    fn evaluate_and_keep_best(&mut self) -> Result<f64> {
        let held_out_loss = self.evaluate()?;
        let lowest = self.output.as_ref().and_then(|output| output.best);
        if held_out_loss
            < self.trainer.ranks.of_leader(lowest.map_or(f64::INFINITY, |own| own.held_out_loss))?
        {
            let folder = self.inputs.folder.join(BEST);
            save::weights(&self.trainer, &self.inputs, &folder)?;
            if let Some(output) = &mut self.output {
                output.best = Some(Best { step: self.trainer.steps_done(), held_out_loss });
                folder::write_json(&folder.join(BEST_SCORE), &output.best)?;
            }
        }
        Ok(held_out_loss)
    }

    fn finish(self) -> Result<()> {
        let (done, loss_after) = (self.trainer.steps_done(), self.evaluate()?);
        let Self { mut inputs, trainer, output, loss_before, .. } = self;
        ensure!(
            loss_after.is_finite(),
            "the held-out loss is {loss_after}, so no model is saved: {CAUSES}"
        );
        say!("held-out loss after: {loss_after:.4} (before: {loss_before:.4})");
        show_sample("after", &trainer, &inputs)?;
        save::weights(&trainer, &inputs, &inputs.folder)?;
        let merged = inputs.run.settings.adapters.merge.then(|| trainer.model.weights());
        drop(trainer);

        let Some(output) = output else { return Ok(()) };
        inputs.run.finished_steps = Some(done);
        inputs.run.save(&inputs.folder)?;
        if let Some(merged) = merged {
            save::merge(&merged, &inputs.folder)?;
        }
        let history = || output.history.iter().map(|own| (own.step as f64, own));
        let training = history().filter_map(|(step, own)| Some((step, own.loss?)));
        let between = history()
            .filter_map(|(step, own)| Some((step, own.held_out_loss.filter(|_| own.step < done)?)));
        let held_out =
            [(0.0, loss_before)].into_iter().chain(between).chain([(done as f64, loss_after)]);
        let curves = [
            ("training".to_owned(), training.collect()),
            ("held-out".to_owned(), held_out.collect()),
        ];
        folder::write(&inputs.folder.join(PLOT), plot::loss_curves("Fine-tuning loss", &curves)?)?;
        show_uses(&inputs, output.best.filter(|best| best.step != done));
        Ok(())
    }
}

const CAUSES: &str = "the model has weights that are not finite, or --lr is too high";

/// The most likely continuation of a held-out prompt.
fn show_sample(when: &str, trainer: &Trainer, inputs: &Inputs) -> Result<()> {
    if trainer.settings.sample_tokens > 0 {
        let (prompt, vocabulary) =
            (inputs.data.held_out.sample_prompt()?, &inputs.encoder.vocabulary);
        let stops = inputs.source.stop_tokens(vocabulary, inputs.template())?;
        let generated = trainer.model.generate(
            &prompt,
            &Generation::new(trainer.settings.sample_tokens).stop_tokens(stops),
        )?;
        say!(
            "sample {when}: {:?} -> {:?}",
            vocabulary.decode(&prompt)?,
            vocabulary.decode(&generated)?
        );
    }
    Ok(())
}

fn show_uses(inputs: &Inputs, earlier_best: Option<Best>) {
    let Inputs { folder, run: Run { settings, .. }, .. } = inputs;
    say!("saved to {}", folder.display());
    if let Some(Best { step, held_out_loss }) = earlier_best {
        say!(
            "the lowest held-out loss, {held_out_loss:.4} at step {step}, is that of {}",
            folder.join(BEST).display()
        );
    }
    let (word, file) = (quoted(folder), quoted(&folder.join("model.gguf")));
    let way = if inputs.data.has_chats { "" } else { " --raw" };
    let reader = if settings.is_lora() && !settings.adapters.merge {
        "PEFT loads the adapter"
    } else {
        "transformers loads the folder"
    };
    say!("{reader} as it is. With the msamp program:");
    say!("  msamp generate {word}{way}");
    say!("  msamp export {word} --format gguf --output {file}");
}
