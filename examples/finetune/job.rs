//! One run, from the flags to the saved model. Everything is checked before anything is written.

use anyhow::{Result, ensure};
use clap::{ArgMatches, FromArgMatches};

use crate::args::{Args, Settings};
use crate::data::{Dataset, Encoder, Shuffle};
use crate::hub::ModelFiles;
use crate::llama::Config;
use crate::output::{self, CHECKPOINT, Output, PLOT, Run};
use crate::progress::Progress;
use crate::trainer::Trainer;
use crate::{estimate, export, plot};

const HELD_OUT_BATCHES: usize = 8;

#[derive(Debug, PartialEq)]
pub enum Ending {
    Finished,
    Interrupted,
}

pub struct Job {
    files: ModelFiles,
    config: Config,
    encoder: Encoder,
    training: Dataset,
    held_out: Dataset,
    trainer: Trainer,
    output: Output,
    loss_before: f64,
}

fn load_data(settings: &Settings, encoder: &Encoder, config: &Config) -> Result<[Dataset; 2]> {
    let seq_len = settings.seq_len;
    let load = |path: Option<&std::path::Path>, needed: usize| {
        let data = Dataset::load(path, encoder, seq_len)?;
        let name = path.map_or("the built-in text".into(), |path| path.to_string_lossy());
        if data.cut > 0 || data.dropped > 0 {
            println!(
                "{name}: {} records cut at --seq-len {seq_len}; {} left out, with no answer before the cut",
                data.cut, data.dropped
            );
        }
        let found = data.len();
        ensure!(
            found >= needed,
            "{name} is too little data: it gives {found} example(s) at --seq-len {seq_len}, and {needed} are needed"
        );
        data.check_vocabulary(config.vocab_size).map(|()| data)
    };
    let mut training =
        load(settings.data.as_deref(), if settings.eval_data.is_some() { 1 } else { 2 })?;
    let held_out = match &settings.eval_data {
        Some(path) => load(Some(path), 1)?,
        None => training
            .split_off(training.len().div_ceil(10).min(HELD_OUT_BATCHES * settings.batch_size)),
    };
    println!(
        "data: {} examples ({} tokens) to train on, {} held out",
        training.len(),
        training.token_count(),
        held_out.len()
    );
    Ok([training, held_out])
}

impl Job {
    pub fn prepare(matches: &ArgMatches) -> Result<Self> {
        let args = Args::from_arg_matches(matches)?;
        let saved = if args.resume { output::saved_run(&args.output)? } else { None };
        let mut settings = args.settings.settled()?;
        match &saved {
            Some(saved) => settings = settings.resuming(&saved.settings, matches)?,
            None => output::check_free(&args.output, &settings, args.overwrite)?,
        }
        settings.validate()?;

        let files = ModelFiles::open(&settings.model)?;
        let config = Config::parse(&files.json("config.json")?)?;
        // Fetched now, so that saving cannot fail for want of a network.
        export::COPIED_FILES.into_iter().try_for_each(|name| files.find(name).map(drop))?;
        let encoder = Encoder::new(&files)?;
        let [training, held_out] = load_data(&settings, &encoder, &config)?;
        let run = Run { settings: settings.clone(), data_fingerprint: training.fingerprint() };
        let same_data =
            saved.as_ref().is_none_or(|saved| saved.data_fingerprint == run.data_fingerprint);
        ensure!(same_data, "the training data is not that of the run in {}", args.output.display());
        let bytes =
            estimate::peak_bytes(&config, &settings, settings.batch_size * training.longest());
        println!("memory: about {:.1} GiB at the peak", bytes / f64::from(1 << 30));

        let mut trainer = Trainer::new(&files, &config, settings)?;
        println!("{}", trainer.weights.report());
        let loss_before = trainer.evaluate(&held_out)?;
        println!("held-out loss before: {loss_before:.4}");
        show_sample("before", &trainer, &held_out, &encoder)?;

        let checkpoint = args.output.join(CHECKPOINT);
        if saved.is_some() && checkpoint.exists() {
            trainer.weights.load_checkpoint(&mut trainer.optimizer, &checkpoint)?;
            let (done, steps) = (trainer.steps_done(), trainer.settings.steps);
            ensure!(done <= steps, "the checkpoint is at step {done}, past --steps {steps}");
            println!("resuming after step {done}");
        } else if args.resume {
            println!("{} has no checkpoint: starting at the first step", args.output.display());
        }
        let output = Output::open(&args.output, &run, saved.map(|_| trainer.steps_done()))?;
        Ok(Self { files, config, encoder, training, held_out, trainer, output, loss_before })
    }

    /// Trains until the last step, or until `stop`, which is given the number of steps done.
    pub fn run(mut self, stop: &dyn Fn(usize) -> bool) -> Result<Ending> {
        if self.train(stop)? == Ending::Interrupted {
            let (done, folder) = (self.trainer.steps_done(), self.output.folder.display());
            println!("saved after step {done}: continue with --resume --output {folder}");
            return Ok(Ending::Interrupted);
        }
        let loss_after = self.trainer.evaluate(&self.held_out)?;
        println!("held-out loss after: {loss_after:.4} (before: {:.4})", self.loss_before);
        show_sample("after", &self.trainer, &self.held_out, &self.encoder)?;

        let training = self
            .output
            .history
            .iter()
            .filter_map(|metrics| Some((metrics.step as f64, metrics.loss?)))
            .collect();
        let held_out =
            vec![(0.0, self.loss_before), (self.trainer.steps_done() as f64, loss_after)];
        let curves = [
            ("training".to_owned(), training),
            ("held-out, before and after".to_owned(), held_out),
        ];
        export::save(self.trainer, &self.files, &self.config, &self.output.folder)?;
        output::write(
            &self.output.folder.join(PLOT),
            plot::loss_curves("Fine-tuning loss", &curves)?,
        )?;
        println!("saved to {}", self.output.folder.display());
        Ok(Ending::Finished)
    }

    fn train(&mut self, stop: &dyn Fn(usize) -> bool) -> Result<Ending> {
        let Settings { steps, seed, save_every, .. } = self.trainer.settings;
        let mut order = Shuffle::new(self.training.len(), seed);
        let mut progress = Progress::new(self.trainer.steps_done(), steps)?;
        for done in self.trainer.steps_done() + 1..=steps {
            let metrics = self.trainer.step(&self.training, &mut order)?;
            progress.show(&metrics);
            self.output.record(metrics)?;
            let stopping = stop(done) && done < steps;
            if stopping || save_every.is_some_and(|every| done % every == 0 || done == steps) {
                self.trainer.weights.save_checkpoint(
                    &self.trainer.optimizer,
                    self.output.folder.join(CHECKPOINT),
                )?;
            }
            if stopping {
                return Ok(Ending::Interrupted);
            }
        }
        Ok(Ending::Finished)
    }
}

fn show_sample(when: &str, trainer: &Trainer, held_out: &Dataset, encoder: &Encoder) -> Result<()> {
    if trainer.settings.sample_tokens > 0 {
        println!("sample {when}: {}", trainer.sample(&held_out.sample_prompt(), encoder)?);
    }
    Ok(())
}
