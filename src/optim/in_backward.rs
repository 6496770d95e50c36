//! A step that updates each converted layer during backward, once its gradient is complete.
//!
//! The graph's carriers say how many nodes use each weight. When the last of them is done, nothing
//! reads the weight again, and it has all the terms that an ordinary step would sum.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use candle_core::backprop::GradStore;
use candle_core::{Tensor, TensorId};

use super::any_adam::Counts;
use super::step::Outcome;
use super::{AnyAdam, SkipReason};
use crate::autograd::backward::{first_order_backward, with_deep_stack};
use crate::backend::{Gate, GradientSum, Reading, device};
use crate::error::{Error, Result};
use crate::param::carrier::Users;
use crate::param::{Contribution, Parcel, add_pieces, early};
use crate::sync::lock;

/// A weight whose gradient is not complete yet.
#[derive(Default)]
struct Waiting {
    nodes: usize,
    terms: Parcel,
}

/// Variables of one site that were handed to it together.
struct Batch {
    site: usize,
    /// Each one's position, and its count of updates until then.
    variables: Vec<(usize, u64)>,
    squared_norms: Reading,
}

#[derive(Default)]
struct Pass {
    /// For each carrier that is still to come, the positions of its waiting weights.
    carriers: HashMap<TensorId, Vec<usize>>,
    waiting: HashMap<usize, Waiting>,
    /// One for each site.
    gates: Vec<Gate>,
    batches: Vec<Batch>,
}

impl Pass {
    /// Reads the graph of `loss`, and fails where an ordinary step would refuse to begin.
    fn plan(optimizer: &mut AnyAdam, loss: &Tensor) -> Result<Self> {
        let gates = optimizer.sites.iter().map(|_| Gate::default()).collect();
        let (mut pass, nodes) =
            (Self { gates, ..Self::default() }, with_deep_stack(|| loss.sorted_nodes()));
        let leaves: HashSet<_> =
            nodes.iter().filter(|node| node.is_variable()).map(|node| node.id()).collect();
        let is_leaf: Vec<_> =
            optimizer.variables.iter().map(|own| leaves.contains(&own.var.id())).collect();
        let mut is_reached = is_leaf.clone();
        for node in nodes {
            let Some(Users { slots, .. }) = Users::of(node) else { continue };
            let mut positions: Vec<_> =
                slots.iter().filter_map(|id| optimizer.positions.get(id).copied()).collect();
            positions.iter().for_each(|&at| is_reached[at] = true);
            // candle's own ops may read a leaf or a table until backward ends.
            positions.retain(|&at| {
                let variable = &optimizer.variables[at];
                !is_leaf[at] && variable.converted_slot().is_some() && !variable.is_frozen()
            });
            positions.iter().for_each(|&at| pass.waiting.entry(at).or_default().nodes += 1);
            pass.carriers.insert(node.id(), positions);
        }
        optimizer.check(is_reached.into_iter())?;
        Ok(pass)
    }

    /// Keeps the waiting weights' part of `parcel`, updates those that it completes, and returns the rest.
    fn take(
        &mut self,
        optimizer: &mut AnyAdam,
        carrier: TensorId,
        parcel: Parcel,
    ) -> Result<Parcel> {
        let Some(positions) = self.carriers.remove(&carrier) else { return Ok(parcel) };
        let mut rest = Vec::new();
        for contribution in parcel {
            let position = optimizer.positions.get(&contribution.slot.id);
            match position.and_then(|at| Some((*at, self.waiting.get_mut(at)?))) {
                Some((at, waiting)) => {
                    optimizer.variables[at].require_current(&contribution)?;
                    waiting.terms.push(contribution);
                }
                None => rest.push(contribution),
            }
        }
        for at in &positions {
            self.waiting.entry(*at).and_modify(|waiting| waiting.nodes -= 1);
        }
        self.update(
            optimizer,
            positions.into_iter().filter(|at| self.waiting[at].nodes == 0).collect(),
        )?;
        Ok(rest)
    }

    fn update(&mut self, optimizer: &mut AnyAdam, mut complete: Vec<usize>) -> Result<()> {
        complete.sort_by_key(|&at| (optimizer.site_of[at], at));
        let mut sums = Vec::new();
        for at in complete {
            if let Some(waiting) = self.waiting.remove(&at).filter(|own| !own.terms.is_empty()) {
                let mut sum = GradientSum::default();
                let pieces = Contribution::pieces(&waiting.terms, false);
                add_pieces(&waiting.terms[0].slot, pieces, &mut sum)?;
                sums.push((at, sum));
            }
        }
        while let Some(site) = sums.first().map(|(at, _)| optimizer.site_of[*at]) {
            let mut own: Vec<_> =
                sums.extract_if(.., |(at, _)| optimizer.site_of[*at] == site).collect();
            let squared_norms = optimizer.measure_in_backward(site, &mut own)?;
            let variables =
                own.iter().map(|&(at, _)| (at, optimizer.variables[at].steps)).collect();
            let gradients: Vec<_> = own.iter().map(|(at, sum)| (*at, sum)).collect();
            let gated = Some((&squared_norms, &mut self.gates[site]));
            if let Err(error) = optimizer.update_site(site, &gradients, 1.0, gated) {
                take_back(optimizer, variables);
                return Err(error);
            }
            self.batches.push(Batch { site, variables, squared_norms });
        }
        Ok(())
    }

    fn readings(&self) -> Vec<Reading> {
        self.batches.iter().map(|batch| batch.squared_norms.clone()).collect()
    }

    /// Once the readings are fetched: the names of the weights that changed, sorted.
    fn settle(&self, optimizer: &mut AnyAdam) -> Vec<String> {
        let (mut is_shut, mut updated) = (vec![false; self.gates.len()], Vec::new());
        for Batch { site, variables, squared_norms } in &self.batches {
            is_shut[*site] |=
                !squared_norms.values().unwrap_or_default().iter().all(|norm| norm.is_finite());
            if is_shut[*site] {
                take_back(optimizer, variables.clone());
            } else {
                updated
                    .extend(variables.iter().map(|&(at, _)| optimizer.variables[at].name.clone()));
            }
        }
        updated.sort();
        updated
    }

    /// Applies what backward has left in `grads`, unless any gradient of the step was not finite.
    fn finish(&mut self, optimizer: &mut AnyAdam, grads: &GradStore) -> Result<()> {
        self.update(optimizer, self.waiting.keys().copied().collect())?;
        let (all, mut norms) = optimizer.gather_and_measure(grads, &self.readings())?;
        let mut has_gradient: Vec<_> = all.iter().map(|terms| !terms.is_empty()).collect();
        for Batch { variables, squared_norms, .. } in &self.batches {
            for (&(at, _), &norm) in
                variables.iter().zip(squared_norms.values().unwrap_or_default())
            {
                // A recomputed block has used a layer that its first run did not.
                if std::mem::replace(&mut has_gradient[at], true) {
                    return Err(Error::RecomputeMismatch);
                }
                norms[at] = norm;
            }
        }
        let missing_gradients = optimizer.check(has_gradient.into_iter())?;
        optimizer.refuse_underflow(&norms)?;
        let outcome = Outcome {
            missing_gradients,
            updated_before_skip: self.settle(optimizer),
            ..Outcome::default()
        };
        optimizer.apply_checked(&all, &norms, outcome).map(drop)
    }

    /// After an error or a panic, counts and reports the step if it has changed a weight.
    fn abandon(&self, optimizer: &mut AnyAdam) {
        // A device that fails here too has lost its weights, whatever the report says.
        let _ = optimizer.fetch_with_counts(&self.readings());
        let updated_before_skip = self.settle(optimizer);
        if !updated_before_skip.is_empty() {
            optimizer.finish(
                Some(SkipReason::Failed),
                Outcome { updated_before_skip, ..Outcome::default() },
            );
        }
    }
}

/// Puts back the counts of updates that were begun and did not happen.
fn take_back(optimizer: &mut AnyAdam, variables: Vec<(usize, u64)>) {
    for (at, steps) in variables {
        let variable = &mut optimizer.variables[at];
        variable.steps = steps;
        if steps == 0 {
            variable.state = Default::default();
        }
    }
}

/// candle's graph takes no borrowed value, so the optimizer moves here for a pass. Even after a panic,
/// it goes home with a report of what has changed.
struct Lent<'a> {
    home: &'a mut AnyAdam,
    counts_before: Counts,
    away: Arc<Mutex<(AnyAdam, Pass)>>,
}

impl Drop for Lent<'_> {
    fn drop(&mut self) {
        let (optimizer, pass) = &mut *lock(&self.away);
        if optimizer.counts == self.counts_before {
            pass.abandon(optimizer);
        }
        std::mem::swap(self.home, optimizer);
    }
}

impl AnyAdam {
    /// Fails under `step_in_backward`, which rules out `call`.
    pub(super) fn refuse_in_backward(&self, call: &str) -> Result<()> {
        if !self.options.step_in_backward {
            return Ok(());
        }
        Err(Error::conflict(
            call,
            "`step_in_backward`",
            "under that option, only `backward_step` trains",
        ))
    }

    pub(super) fn step_in_backward(&mut self, loss: &Tensor) -> Result<()> {
        device::among_steps(self.has_queued_site() || device::is_queued(loss.device()), || {
            let (pass, counts_before) = (Pass::plan(self, loss)?, self.counts);
            let stand_in = Self::build(Vec::new(), self.params().clone(), self.level)?;
            let away = Arc::new(Mutex::new((std::mem::replace(self, stand_in), pass)));
            let lent = Lent { home: self, counts_before, away: away.clone() };
            let taker = Arc::new(move |carrier, parcel| {
                let (optimizer, pass) = &mut *lock(&away);
                pass.take(optimizer, carrier, parcel)
            });
            let grads = early::with_taker(Some(taker), || first_order_backward(loss));
            let (optimizer, pass) = &mut *lock(&lent.away);
            pass.finish(optimizer, &grads?)
        })
    }
}
