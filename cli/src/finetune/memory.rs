//! Whether a run fits the machine, and if not, the flags with which it would.

use anyhow::{Result, bail};

use super::args::Settings;
use super::inputs::Inputs;
use crate::console::{note, say};
use crate::data::Shuffle;
use crate::device::{Room, open_device};
use msamp::OptLevel;
use msamp::models::Training;

const GIB: f64 = (1u64 << 30) as f64;
/// The micro-batches among which the estimate looks for the largest.
const BATCHES_ESTIMATED: usize = 10_000;

/// Changes the settings, and gives the flags that would.
type Saving = fn(&mut Settings) -> String;

/// From the least lossy to the most. The first two change at most the rounding.
const SAVINGS: [Saving; 9] = [
    |own| switch(&mut own.recompute, "--recompute"),
    |own| {
        own.grad_accum = own.grad_accum.saturating_mul(std::mem::replace(&mut own.batch_size, 1));
        format!("--batch-size 1 --grad-accum {}", own.grad_accum)
    },
    |own| {
        own.opt_level = OptLevel::O2.to_string();
        if std::mem::take(&mut own.f32) {
            "--opt-level O2 (in place of --f32)"
        } else {
            "--opt-level O2"
        }
        .to_owned()
    },
    |own| switch(&mut own.second_moment_8bit, "--second-moment-8bit"),
    |own| {
        own.clip = 0.0;
        switch(&mut own.step_in_backward, "--step-in-backward")
    },
    |own| match std::mem::take(&mut own.second_moment_8bit) {
        true => switch(&mut own.factored, "--factored (in place of --second-moment-8bit)"),
        false => switch(&mut own.factored, "--factored"),
    },
    |own| {
        own.beta1 = 0.0;
        "--beta1 0".to_owned()
    },
    |own| {
        (own.batch_size, own.grad_accum) = (1, 1);
        "--batch-size 1 --grad-accum 1".to_owned()
    },
    |own| format!("--lora-rank {}", own.adapters.lora_rank.insert(8)),
];

fn switch(setting: &mut bool, flag: &str) -> String {
    *setting = true;
    flag.to_owned()
}

struct Estimator<'a> {
    inputs: &'a Inputs,
    ranks: usize,
    /// In the largest micro-batch of the run's own size, and in the longest example.
    tokens: [usize; 2],
}

impl Estimator<'_> {
    /// One process's peak bytes.
    fn bytes(&self, settings: &Settings) -> Result<f64> {
        let Inputs { source, run, .. } = self.inputs;
        let config = &source.config;
        let level = if settings.f32 { OptLevel::O0 } else { settings.opt_level.parse()? };
        let is_resized = settings.batch_size != run.settings.batch_size;
        let mut training = Training::new(level, self.tokens[usize::from(is_resized)]);
        training.options.second_moment_8bit = settings.second_moment_8bit;
        training.options.factored = settings.factored;
        training.options.step_in_backward = settings.step_in_backward;
        training.dtype = settings.dtype()?;
        training.recipe = settings.recipe.parse()?;
        training.beta1 = settings.beta1;
        training.weights_in_f16 = settings.has_f16_weights();
        training.recompute = settings.recompute;
        // A resumed run keeps its micro-batches on any number of ranks.
        training.accumulates = if self.inputs.resumes {
            run.micro_batches > self.ranks
        } else {
            settings.grad_accum > 1
        };
        training.lora = settings.lora(source);
        (training.ranks, training.sharded) = (self.ranks, settings.shard);
        let in_training = config.training_bytes(&training)? as f64;

        // Scoring adapters reads the base again, as it is stored, a block at a time.
        let mut in_scoring = 0.0;
        if settings.is_lora() && !settings.f32 {
            (training.tokens, training.recompute) = (0, true);
            in_scoring = (config.training_bytes(&training)? + config.streaming_bytes()) as f64;
        }
        // The program, the kernels' scratch space and the tokenizer.
        let fixed =
            if settings.device == "cpu" { 50e6 + 800.0 * config.vocab_size() as f64 } else { 0.0 };
        Ok(fixed + in_training.max(in_scoring))
    }

    /// What to do about a run that needs more than `limit`. No set of flags is named while one
    /// without the most lossy of them would do.
    fn advice(&self, limit: f64) -> String {
        // A saved run can change only the first.
        let usable = if self.inputs.resumes { 1 } else { SAVINGS.len() };
        let tried = (1..1usize << usable).filter_map(|chosen| {
            let mut settings = self.inputs.run.settings.clone();
            let savings = SAVINGS.iter().enumerate().filter(|(bit, _)| chosen >> bit & 1 == 1);
            let flags: Vec<_> = savings.map(|(_, save)| save(&mut settings)).collect();
            settings.validate(self.ranks).ok()?;
            Some((flags.join(" "), self.bytes(&settings).ok()?))
        });
        let mut least = f64::INFINITY;
        for (flags, bytes) in tried {
            if bytes <= limit {
                return format!("With {flags}, it would take about {:.1} GiB", bytes / GIB);
            }
            least = least.min(bytes);
        }
        format!("No flags bring it under {:.1} GiB", least / GIB)
    }
}

/// Shows the estimate. It fails if the run cannot fit, and warns if others have taken the room.
pub fn check(inputs: &Inputs, ranks: usize, max_gib: Option<f64>) -> Result<()> {
    let (settings, data) = (&inputs.run.settings, &inputs.data.training);
    let (device, mut order) =
        (open_device(&settings.device)?, Shuffle::new(data.len(), settings.seed));
    let size = |index| {
        order.batch(index, settings.batch_size).iter().map(|&own| data.positions(own)).sum()
    };
    let batches = BATCHES_ESTIMATED.min(settings.steps * inputs.run.micro_batches);
    let tokens = [(0..batches).map(size).max().unwrap_or(0), data.longest()];
    let estimator = Estimator { inputs, ranks, tokens };
    let bytes = estimator.bytes(settings)?;
    let each = if ranks > 1 { format!(", on each of {ranks} ranks") } else { String::new() };
    let bound = if device.is_cpu() { "about" } else { "likely more than" };
    say!("memory: {bound} {:.2} GiB at the peak{each}", bytes / GIB);

    let given = max_gib.map(|gib| Room { total: gib * GIB, free: gib * GIB });
    let Some(Room { total, free }) = given.or_else(|| Room::on(&device)) else { return Ok(()) };
    // With no steps, there is no optimizer state and no gradient.
    if (settings.steps == 0 && given.is_none()) || bytes <= free {
        return Ok(());
    }
    let (needed, advice) = (bytes / GIB, estimator.advice(free));
    if bytes > total {
        let limit = if given.is_some() { "--max-memory is" } else { "this process has room for" };
        let otherwise =
            if given.is_some() { "" } else { ". To try it as it is, raise --max-memory" };
        bail!(
            "the run needs {bound} {needed:.1} GiB, and {limit} {:.1}. {advice}{otherwise}",
            total / GIB
        );
    }
    note!("warning: only {:.1} GiB are free now, so the run may be ended. {advice}", free / GIB);
    Ok(())
}
