//! Learning the data's own tokens, each of which counts the same.

use anyhow::Result;
use msamp::models::PackedBatch;

use super::{HeldOut, LOSS, MicroBatch, Objective, Pass, Step, Tally};
use crate::score::Score;

pub struct Supervised;

impl Objective for Supervised {
    fn passes<'a>(&'a mut self, step: &'a Step, _: &mut Tally) -> Result<Vec<Pass<'a>>> {
        let scored = step.data.scored(step.items.iter().copied())?;
        let pass = |&MicroBatch { index, items }| {
            let batch = step.data.batch(items)?;
            let share = batch.scored as f64 / scored as f64;
            let loss = move |tally: &mut Tally| {
                tally.tokens += batch.positions();
                let PackedBatch { ids, targets, lengths } = &batch.packed;
                Ok(step.model.packed_loss(ids, targets, lengths)?)
            };
            Ok(Pass { batch: index, share, loss: Box::new(loss) })
        };
        step.batches.iter().map(pass).collect()
    }

    fn evaluate(&mut self, held_out: &HeldOut, tally: &mut Tally) -> Result<()> {
        let batches = held_out.batches.iter().map(|items| held_out.data.batch(items));
        let Score { sum, tokens } = Score::of(&held_out.weights, batches)?;
        tally.add(LOSS, sum / tokens.max(1) as f64, tokens);
        Ok(())
    }
}
