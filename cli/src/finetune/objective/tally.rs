//! The means that an objective logs.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::finetune::ranks::Ranks;

pub const LOSS: &str = "loss";
pub(super) const CHOSEN: &str = "chosen_reward";
pub(super) const REJECTED: &str = "rejected_reward";

/// Means by their names.
pub type Measures = BTreeMap<String, f64>;

/// What one rank has seen of a step, or of the held-out data.
#[derive(Default)]
pub struct Tally {
    /// The positions that it has run.
    pub tokens: usize,
    /// A weighted sum, and its weight.
    sums: BTreeMap<&'static str, [f64; 2]>,
}

impl Tally {
    /// `mean` is that of `count` values.
    pub fn add(&mut self, name: &'static str, mean: f64, count: usize) {
        let [sum, weight] = self.sums.entry(name).or_default();
        *sum += mean * count as f64;
        *weight += count as f64;
    }

    /// The means over all the ranks.
    pub fn means(&self, ranks: &Ranks) -> Result<Measures> {
        // JSON has no NaN.
        let as_bits =
            self.sums.iter().map(|(&name, sums)| (name.to_owned(), sums.map(f64::to_bits)));
        let mut totals: BTreeMap<String, [f64; 2]> = BTreeMap::new();
        for (name, [sum, weight]) in ranks.gather_all(&Vec::from_iter(as_bits))?.concat() {
            let total = totals.entry(name).or_default();
            *total = [total[0] + f64::from_bits(sum), total[1] + f64::from_bits(weight)];
        }
        let mut means: Measures =
            totals.into_iter().map(|(name, [sum, weight])| (name, sum / weight)).collect();
        if let (Some(chosen), Some(rejected)) = (means.get(CHOSEN), means.get(REJECTED)) {
            means.insert("margin".to_owned(), chosen - rejected);
        }
        Ok(means)
    }
}
