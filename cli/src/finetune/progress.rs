//! A progress bar on a terminal, and plain lines in a log.

use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};

use super::output::Metrics;
use crate::console::note;

pub struct Progress {
    bar: ProgressBar,
    steps: usize,
    /// Of the steps alone, without scoring and saving.
    time: Duration,
    tokens: usize,
}

impl Progress {
    pub fn new(done: usize, steps: usize) -> Result<Self> {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len}  {msg}  {eta} left")?;
        let bar = ProgressBar::new(steps as u64).with_style(style).with_position(done as u64);
        bar.reset_eta();
        Ok(Self { bar, steps, time: Duration::ZERO, tokens: 0 })
    }

    pub fn show(&mut self, metrics: &Metrics, time: Duration) {
        self.time += time;
        self.tokens += metrics.tokens;
        let speed = self.tokens as f64 / self.time.as_secs_f64();
        let skipped = if metrics.skipped { " (skipped)" } else { "" };
        let message =
            format!("loss {:.4}{skipped}  {speed:.0} tokens/s", metrics.loss.unwrap_or(f64::NAN));
        if self.bar.is_hidden()
            && (metrics.step.is_multiple_of(self.steps.div_ceil(20)) || metrics.step == self.steps)
        {
            note!("step {}/{}  {message}", metrics.step, self.steps);
        }
        if let Some(loss) = metrics.held_out_loss {
            self.bar
                .suspend(|| note!("step {}/{}  held-out loss {loss:.4}", metrics.step, self.steps));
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
