//! Which examples a step sees.

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

/// The order of the examples: a fresh shuffle each epoch, and a function of the seed alone, so that
/// a resumed run can start anywhere.
pub struct Shuffle {
    seed: u64,
    epoch: Option<usize>,
    order: Vec<u32>,
}

impl Shuffle {
    pub fn new(len: usize, seed: u64) -> Self {
        Self { seed, epoch: None, order: vec![0; len] }
    }

    pub fn at(&mut self, position: usize) -> usize {
        let (epoch, within) = (position / self.order.len(), position % self.order.len());
        if self.epoch.replace(epoch) != Some(epoch) {
            let mut generator = ChaCha8Rng::seed_from_u64(self.seed);
            generator.set_stream(epoch as u64);
            self.order.iter_mut().zip(0..).for_each(|(own, index)| *own = index);
            self.order.shuffle(&mut generator);
        }
        self.order[within] as usize
    }

    /// The examples of the micro-batch at `index`.
    pub fn batch(&mut self, index: usize, size: usize) -> Vec<usize> {
        (index * size..(index + 1) * size).map(|position| self.at(position)).collect()
    }
}
