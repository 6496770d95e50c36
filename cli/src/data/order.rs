//! Which examples a step sees.

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use crate::format::Format;

/// The order of the examples: a fresh shuffle each epoch, and a function of the seed alone, so that
/// a resumed run can start anywhere.
pub struct Order {
    examples: usize,
    per_step: usize,
    has_exact_epochs: bool,
    seed: u64,
    /// The epoch that `shuffled` is of.
    epoch: Option<usize>,
    shuffled: Vec<u32>,
}

impl Order {
    pub fn new(examples: usize, per_step: usize, seed: u64, format: Format) -> Self {
        let has_exact_epochs = format.has_exact_epochs();
        Self { examples, per_step, has_exact_epochs, seed, epoch: None, shuffled: Vec::new() }
    }

    /// The steps that so many passes over the examples take.
    pub fn steps_in(&self, epochs: f64) -> usize {
        let steps = |epochs: f64| (epochs * self.examples as f64 / self.per_step as f64).ceil();
        let whole = if self.has_exact_epochs { epochs.floor() } else { 0.0 };
        (whole * steps(1.0) + steps(epochs - whole)) as usize
    }

    /// The examples that the first `steps` see, repeats included.
    pub fn seen_in(&self, steps: usize) -> usize {
        if !self.has_exact_epochs {
            return steps * self.per_step;
        }
        let per_epoch = self.examples.div_ceil(self.per_step);
        steps / per_epoch * self.examples + steps % per_epoch * self.per_step
    }

    /// The examples of the step that follows `done` others.
    pub fn step(&mut self, done: usize) -> Vec<usize> {
        let positions = self.seen_in(done)..self.seen_in(done + 1);
        positions.map(|position| self.at(position)).collect()
    }

    fn at(&mut self, position: usize) -> usize {
        let (epoch, within) = (position / self.examples, position % self.examples);
        if self.epoch.replace(epoch) != Some(epoch) {
            let mut generator = ChaCha8Rng::seed_from_u64(self.seed);
            generator.set_stream(epoch as u64);
            self.shuffled = (0..self.examples as u32).collect();
            self.shuffled.shuffle(&mut generator);
        }
        self.shuffled[within] as usize
    }
}
