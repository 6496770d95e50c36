//! Learning a teacher's predictions, on the data's answers or on the student's own.

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};
use msamp::models::{Decoder, DecoderWeights, IGNORE_INDEX, PackedBatch};
use msamp::nn::{self, Linear, loss};

use super::sampler::{self, Sampler};
use super::{HeldOut, LOSS, Objective, Pass, Step, Tally, scalar, teacher};
use crate::data::{Batch, Dataset};
use crate::finetune::inputs::Inputs;
use crate::finetune::ranks::Ranks;
use crate::score::in_groups;

pub struct Distillation {
    teacher: Decoder,
    /// The same with nothing rounded, by which the held-out data are scored.
    stored_teacher: DecoderWeights,
    device: Device,
    divergence: loss::Divergence,
    label_weight: f64,
    /// Under `--on-policy`.
    sampler: Option<Sampler>,
    ranks: Ranks,
}

impl Distillation {
    pub fn new(inputs: &Inputs, ranks: &Ranks, device: &Device) -> Result<Self> {
        let (settings, flags) = (&inputs.run.settings, &inputs.run.settings.objective);
        let teacher = inputs.teacher.as_ref().context("the run has no teacher")?;
        let temperature = flags.temperature.unwrap_or_default();
        Ok(Self {
            teacher: teacher::load(teacher, settings, device).context("--teacher")?,
            stored_teacher: teacher.weights()?,
            device: device.clone(),
            divergence: loss::Divergence { temperature, reverse: flags.reverse_kl },
            label_weight: flags.label_weight.unwrap_or_default(),
            sampler: flags.on_policy.then(|| Sampler::new(inputs)).transpose()?,
            ranks: ranks.clone(),
        })
    }

    /// The text of each batch of items.
    fn texts(
        &self,
        model: &Decoder,
        data: &Dataset,
        batches: &[&[usize]],
        round: u64,
        tally: &mut Tally,
    ) -> Result<Vec<Batch>> {
        let Some(sampler) = &self.sampler else {
            tally.tokens +=
                batches.concat().into_iter().map(|item| data.positions(item)).sum::<usize>();
            return batches.iter().map(|items| data.batch(items)).collect();
        };
        let samples = sampler.draw(model, data, &batches.concat(), 1, round)?;
        samples.iter().for_each(|sample| sample.count_in(tally));
        let mut sequences = samples.iter().map(|sample| &sample.sequence);
        batches.iter().map(|items| Batch::of(sequences.by_ref().take(items.len()))).collect()
    }

    /// The student's mean loss. Each model is given as its head and what that reads.
    fn loss(
        &self,
        batch: &Batch,
        [student, teacher]: [(&Linear, &Tensor); 2],
        tally: &mut Tally,
    ) -> Result<Tensor> {
        let kl =
            loss::linear_kl_divergence(student, teacher, Some(&batch.mask()?), self.divergence)?;
        tally.add("kl", scalar(&kl)?, batch.scored);
        if self.label_weight == 0.0 {
            return Ok(kl);
        }
        let of_labels = loss::linear_cross_entropy(
            student.0,
            student.1,
            &batch.packed.targets,
            Some(IGNORE_INDEX),
        )?;
        tally.add("cross_entropy", scalar(&of_labels)?, batch.scored);
        Ok((kl + (of_labels * self.label_weight)?)?)
    }
}

impl Objective for Distillation {
    fn passes<'a>(&'a mut self, step: &'a Step, tally: &mut Tally) -> Result<Vec<Pass<'a>>> {
        let (this, items) = (&*self, Vec::from_iter(step.batches.iter().map(|batch| batch.items)));
        let texts = this.texts(step.model, step.data, &items, step.done as u64, tally)?;
        let scored = this.ranks.sum(texts.iter().map(|batch| batch.scored as f64).sum())?;
        let pass = |(batch, index): (Batch, usize)| {
            let share = batch.scored as f64 / scored;
            let loss = move |tally: &mut Tally| {
                let PackedBatch { ids, lengths, .. } = &batch.packed;
                let taught = nn::no_grad(|| this.teacher.packed_hidden_states(ids, lengths))?;
                let states = step.model.packed_hidden_states(ids, lengths)?;
                this.loss(
                    &batch,
                    [(step.model.head(), &states), (this.teacher.head(), &taught)],
                    tally,
                )
            };
            Pass { batch: index, share, loss: Box::new(loss) }
        };
        Ok(texts.into_iter().zip(step.batches.iter().map(|batch| batch.index)).map(pass).collect())
    }

    fn evaluate(&mut self, held_out: &HeldOut, tally: &mut Tally) -> Result<()> {
        let items = Vec::from_iter(held_out.batches.iter().map(Vec::as_slice));
        let texts =
            self.texts(held_out.sampler, held_out.data, &items, sampler::HELD_OUT, tally)?;
        in_groups(texts.into_iter().map(Ok), |group| {
            let packed = group.iter().map(|batch| &batch.packed);
            let (teacher, taught) = self.stored_teacher.hidden_states(packed, &self.device)?;
            let mut taught = taught.iter();
            held_out.weights.run(group.into_iter().map(Ok), |batch, head, states| {
                let taught = taught.next().context("the teacher has left out a batch")?;
                let loss = self.loss(&batch, [(head, states), (&teacher, taught)], tally)?;
                tally.add(LOSS, scalar(&loss)?, batch.scored);
                Ok(())
            })
        })
    }
}
