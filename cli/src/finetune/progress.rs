//! A progress bar on a terminal, and plain lines in a log.

use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};

use super::inputs::Inputs;
use super::metrics::{Metrics, watched};
use super::objective::LOSS;
use crate::console::{note, say};

/// The first step sets the optimizer up, so the time is judged by the second, unless one takes longer than this.
const LONG_STEP: Duration = Duration::from_secs(30);

pub struct Progress {
    bar: ProgressBar,
    steps: usize,
    /// Of the steps alone, without scoring and saving.
    time: Duration,
    tokens: usize,
    /// All that is to do, until its time has been told: the tokens of the steps, and the time of the scoring.
    untold: Option<(f64, Duration)>,
}

fn roughly(seconds: f64) -> String {
    match seconds {
        ..90.0 => format!("{:.0} s", seconds.max(1.0)),
        ..5400.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}

impl Progress {
    /// `scoring` is the time of one pass over the held-out data.
    pub fn new(
        Inputs { run, data, order, .. }: &Inputs,
        done: usize,
        scoring: Duration,
    ) -> Result<Self> {
        let (steps, data) = (run.settings.steps(), &data.training);
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len}  {msg}  {eta} left")?;
        let bar = ProgressBar::new(steps as u64).with_style(style).with_position(done as u64);
        bar.reset_eta();
        let passes = (order.seen_in(steps) - order.seen_in(done)) as f64 / data.len() as f64;
        let scorings =
            run.settings.eval_every.map_or(1, |every| steps.div_ceil(every) - done / every);
        let untold = Some((
            passes * data.token_count() as f64,
            scoring.saturating_mul(scorings.try_into().unwrap_or(u32::MAX)),
        ));
        Ok(Self { bar, steps, time: Duration::ZERO, tokens: 0, untold })
    }

    /// Once, after a step that took `time` for so many tokens of the data.
    fn tell_time(&mut self, metrics: &Metrics, read: usize, time: Duration) {
        let is_telling =
            self.tokens > metrics.tokens || time > LONG_STEP || metrics.step == self.steps;
        if let Some((tokens, scoring)) = self.untold.take_if(|_| is_telling) {
            let seconds = tokens * time.as_secs_f64() / read as f64 + scoring.as_secs_f64();
            self.bar.suspend(|| {
                say!(
                    "time: about {} is expected, by the speed of step {}",
                    roughly(seconds),
                    metrics.step
                )
            });
        }
    }

    /// `read` counts the step's tokens of the data, without any that the model has drawn.
    pub fn show(&mut self, metrics: &Metrics, read: usize, time: Duration) {
        self.time += time;
        self.tokens += metrics.tokens;
        self.tell_time(metrics, read, time);
        let speed = self.tokens as f64 / self.time.as_secs_f64();
        let skipped = if metrics.skipped { " (skipped)" } else { "" };
        let message = format!(
            "loss {:.4}{skipped}{}  {speed:.0} tokens/s",
            metrics.loss.unwrap_or(f64::NAN),
            watched(&metrics.measures)
        );
        if self.bar.is_hidden()
            && (metrics.step.is_multiple_of(self.steps.div_ceil(20)) || metrics.step == self.steps)
        {
            note!("step {}/{}  {message}", metrics.step, self.steps);
        }
        let held_out = metrics.held_out();
        if let Some(loss) = held_out.get(LOSS) {
            let (step, others) = (metrics.step, watched(&held_out));
            self.bar
                .suspend(|| note!("step {step}/{}  held-out loss {loss:.4}{others}", self.steps));
        }
        self.bar.set_message(message);
        self.bar.set_position(metrics.step as u64);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.abandon();
    }
}
