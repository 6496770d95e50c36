//! Measuring the loss around the variables, and judging what that says of their gradients.
//!
//! A short step drowns in rounding, and a long one meets curvature and kinks. So agreement at any
//! length confirms a direction, and only the same disagreement at three lengths faults it.

use super::variable::{Direction, Variable, epsilon};
use crate::error::Result;

/// The first step is to change the loss by this many times its noise.
const SIGNAL: f64 = 400.0;

/// The longest step, as a share of the variable's norm.
const LONGEST: f64 = 0.25;

/// The variables that move together, until a disagreement has them checked one by one.
pub(super) const GROUP: usize = 8;

/// In rising order of gravity: a variable gets the gravest of its directions'.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Verdict {
    Unresolved,
    Right,
    NoEffect,
    Cut,
    Wrong,
}

/// The loss on both sides of a step.
struct Trial {
    predicted: f64,
    /// The smallest [`Step::typical`](super::variable::Step) of the variables that moved.
    typical: f64,
    /// Half the difference of the two sides.
    measured: f64,
    /// How far their mean is from the loss between them.
    bend: f64,
}

impl Trial {
    fn miss(&self) -> f64 {
        self.measured - self.predicted
    }

    fn is_flat(&self) -> bool {
        self.measured == 0.0 && self.bend == 0.0
    }
}

pub(super) struct Differences<'a> {
    pub loss: &'a mut dyn FnMut() -> Result<f64>,
    /// The loss with no variable moved.
    pub centre: f64,
    /// By how much rounding changes the loss.
    pub noise: f64,
}

impl Differences<'_> {
    /// Moves each variable by its length, `times` over.
    fn trial(
        &mut self,
        moves: &[(&Variable, f64)],
        direction: Direction,
        times: f64,
    ) -> Result<Trial> {
        let steps = moves.iter().map(|(variable, length)| variable.step(direction, *length, times));
        let steps = steps.collect::<Result<Vec<_>>>()?;
        let mut at = |sign: f64| {
            steps.iter().try_for_each(|step| step.take(sign))?;
            (self.loss)()
        };
        let (ahead, behind) = (at(1.0)?, at(-1.0)?);
        Ok(Trial {
            predicted: steps.iter().map(|step| step.predicted).sum(),
            typical: steps.iter().map(|step| step.typical).fold(f64::INFINITY, f64::min),
            measured: (ahead - behind) / 2.0,
            bend: ((ahead + behind) / 2.0 - self.centre).abs(),
        })
    }

    /// Raises the noise to what steps of `epsilon` show, which are too short to bend the loss.
    pub fn measure_noise(&mut self, variables: &[&Variable], epsilon: f64) -> Result<()> {
        let moves: Vec<_> = variables.iter().map(|&own| (own, epsilon * own.weight_norm)).collect();
        for number in 10..14 {
            self.noise = self.noise.max(self.trial(&moves, Direction::Random(number), 1.0)?.bend);
        }
        Ok(())
    }

    /// The length that gives [`SIGNAL`], which may be beyond [`LONGEST`].
    fn first_length(&self, variable: &Variable, direction: Direction) -> f64 {
        SIGNAL * self.noise / variable.slope(direction)
    }

    /// Noise alone must not be able to pass for agreement.
    fn agrees(&self, trial: &Trial, tolerance: f64) -> bool {
        trial.miss().abs() <= tolerance * trial.typical && trial.typical >= 16.0 * self.noise
    }

    /// The verdict on each of `variables`, which have gradients, along `direction`.
    pub fn judge_all(
        &mut self,
        variables: &[&Variable],
        direction: Direction,
    ) -> Result<Vec<Verdict>> {
        let is_strong =
            |own: &Variable| self.first_length(own, direction) <= LONGEST / 4.0 * own.weight_norm;
        let strong: Vec<_> = (0..variables.len()).filter(|&at| is_strong(variables[at])).collect();
        let mut verdicts = vec![None; variables.len()];
        for group in strong.chunks(GROUP).filter(|group| group.len() > 1) {
            let members = || group.iter().map(|&at| variables[at]);
            // Unequal lengths keep two opposite faults from cancelling.
            let length = |(own, rank)| {
                (own, self.first_length(own, direction) * (1.0 + 0.15 * f64::from(rank)))
            };
            let moves: Vec<_> = members().zip(0..).map(length).collect();
            let tolerance = members().map(|own| own.tolerance()).fold(1.0, f64::min);
            let trial = self.trial(&moves, direction, 1.0)?;
            if self.agrees(&trial, tolerance) {
                group.iter().for_each(|&at| verdicts[at] = Some(Verdict::Right));
            }
        }
        let alone = |(verdict, variable): (Option<Verdict>, &&Variable)| {
            verdict.map_or_else(|| self.judge(variable, direction), Ok)
        };
        verdicts.into_iter().zip(variables).map(alone).collect()
    }

    fn judge(&mut self, variable: &Variable, direction: Direction) -> Result<Verdict> {
        let (tolerance, longest) = (variable.tolerance(), LONGEST * variable.weight_norm);
        let mut first = self.first_length(variable, direction).min(longest);
        // Far below one of its dtype's steps, few values move. That can confirm, but not fault.
        let steady = (2.0 * epsilon(variable.var.dtype()) * variable.weight_norm).min(longest);
        if first < steady {
            let trial = self.trial(&[(variable, first)], direction, 1.0)?;
            if self.agrees(&trial, tolerance) {
                return Ok(Verdict::Right);
            }
            first = steady;
        }
        let mut trials = Vec::new();
        // The shortest serve a gradient that is far too small, whose first step is too long.
        for length in [1.0, 4.0, 0.25, 16.0, 0.0625, 1.0 / 64.0].map(|factor| factor * first) {
            if length > longest {
                continue;
            }
            // Multiples of one rounded step all have the same direction.
            let unit = length.min(first / 4.0);
            let trial = self.trial(&[(variable, unit)], direction, (length / unit).round())?;
            if self.agrees(&trial, tolerance) {
                return Ok(Verdict::Right);
            }
            trials.push((length, trial));
        }
        trials.sort_by(|a, b| a.0.total_cmp(&b.0));
        let is_clear =
            |trial: &Trial| trial.miss().abs() > tolerance * trial.typical + 4.0 * self.noise;
        if trials.iter().all(|(_, trial)| trial.is_flat()) {
            let expected_a_change =
                trials.iter().any(|(_, trial)| trial.predicted.abs() > 16.0 * self.noise);
            return Ok(if expected_a_change { Verdict::NoEffect } else { Verdict::Unresolved });
        }
        let is_lasting = |three: &[(f64, Trial)]| {
            let is_proportional = |of: fn(&Trial) -> f64| {
                let rate = of(&three[1].1) / three[1].0;
                three.iter().all(|(length, trial)| {
                    (of(trial) - rate * length).abs() <= 0.4 * (rate * length).abs() + self.noise
                })
            };
            // At a kink the two sides differ by as much as their mean is off.
            let is_straight =
                |trial: &Trial| trial.miss().abs() > 2.0 * trial.bend && !trial.is_flat();
            three.iter().all(|(_, trial)| is_clear(trial))
                && three.iter().any(|(_, trial)| is_straight(trial))
                && is_proportional(Trial::miss)
                // A loss that has levelled off also misses in proportion.
                && is_proportional(|trial| trial.measured)
        };
        Ok(if trials.windows(3).any(is_lasting) { Verdict::Wrong } else { Verdict::Unresolved })
    }

    /// The verdict on each of `variables`, whose gradients are absent or all zeros.
    pub fn judge_absent(&mut self, variables: &[&Variable]) -> Result<Vec<Verdict>> {
        let mut verdicts = Vec::new();
        for group in variables.chunks(GROUP) {
            let has_effect = group.len() == 1 || self.largest_change(group)? > 0.0;
            for &variable in group {
                let change = if has_effect { self.largest_change(&[variable])? } else { 0.0 };
                // A gradient of zeros may be right, and the change only rounding.
                let limit = if variable.gradient.is_some() { 16.0 } else { 1.0 } * self.noise;
                verdicts.push(if change > limit {
                    Verdict::Cut
                } else if change > 0.0 && variable.gradient.is_some() {
                    Verdict::Unresolved
                } else {
                    Verdict::NoEffect
                });
            }
        }
        Ok(verdicts)
    }

    fn largest_change(&mut self, variables: &[&Variable]) -> Result<f64> {
        let mut largest = 0f64;
        for (number, share) in [(0, 0.01), (1, 0.1)] {
            let moves: Vec<_> =
                variables.iter().map(|&own| (own, share * own.weight_norm)).collect();
            let trial = self.trial(&moves, Direction::Random(number), 1.0)?;
            let change = trial.measured.abs() + trial.bend;
            largest = largest.max(if change.is_nan() { f64::INFINITY } else { change });
        }
        Ok(largest)
    }
}
