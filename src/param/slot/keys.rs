//! The variables under which a program may look for a weight's gradient.
//!
//! A variable that a master has replaced loses its values, so that reading or writing it fails. It stays a
//! key, because the program may have listed it before `initialize`.

use std::sync::Arc;

use candle_core::Tensor;

use super::Slot;
use crate::autograd::attached;
use crate::backend::{Fp8Weight, Weight, device, hollow, tensors};
use crate::error::{Error, Result};
use crate::param::mirror;

#[derive(Default)]
pub(super) struct Replaced {
    /// The layer's first variable comes first.
    variables: Vec<Tensor>,
    loan: Option<Loan>,
}

/// The layer's first variable has values again, or still.
#[derive(Clone, Copy)]
struct Loan {
    checksum: u32,
    /// The [count of writes](Slot::writes) up to which it keeps them.
    last_write: u64,
}

fn checksum(tensor: &Tensor) -> Result<u32> {
    tensors::with_bytes(tensor, crc32fast::hash)
}

impl Slot {
    /// The weight, unless it is FP8, and then the variables that it has replaced.
    pub fn keys(&self) -> Vec<Tensor> {
        let state = self.state();
        let current = if let Weight::Tensor(own) = &state.weight { Some(own) } else { None };
        current.into_iter().chain(&state.replaced.variables).cloned().collect()
    }

    /// With `lends`, the replaced variable keeps its values for as long as they are the weight's.
    pub fn replace_weight(self: &Arc<Self>, master: &Tensor, lends: bool) -> Result<()> {
        attached::set(master.id(), self);
        match self.weight() {
            Weight::Tensor(first) if first.id() != master.id() => self.retire(first, lends)?,
            _ => {}
        }
        self.state().weight = Weight::Tensor(master.clone());
        Ok(())
    }

    /// Replaces the master, which the ranks hold between them from now on, by its FP8 copy.
    pub fn shard(&self, codes: Fp8Weight, placeholder: &Tensor) -> Result<()> {
        if let Weight::Tensor(master) = self.weight() {
            self.retire(master, false)?;
        }
        self.set_gathered(codes);
        self.state().replaced.variables.push(placeholder.clone());
        Ok(())
    }

    fn retire(&self, weight: Tensor, lends: bool) -> Result<()> {
        if lends {
            let loan = Loan { checksum: checksum(&weight)?, last_write: self.writes() };
            self.state().replaced.loan = Some(loan);
        } else {
            hollow::empty(&weight, 0)?;
        }
        self.state().replaced.variables.push(weight);
        self.mirror.forget_node();
        Ok(())
    }

    /// After a plain `loss.backward()`, until its step or the next loss, the key of the layer's dtype, with
    /// the weight's values. It keeps them until the step after that one.
    pub fn lend_key(&self) -> Result<Option<Tensor>> {
        if !self.mirror.has_shown_since_step()
            || self.live_gradients() == 0
            || mirror::is_building_a_loss()
        {
            return Ok(None);
        }
        self.require_unwritten_loan()?;
        let keys = self.keys();
        let [master, first] = &keys[..] else {
            return Ok(keys.into_iter().find(|key| key.dtype() == self.dtype));
        };
        self.mirror.note_loan();
        hollow::fill(first, &tensors::converted(master, self.dtype)?)?;
        let loan = Loan { checksum: checksum(first)?, last_write: self.writes() + 1 };
        self.state().replaced.loan = Some(loan);
        Ok(Some(first.clone()))
    }

    /// Fails if the program has written to the variable that it was lent, which the layer does not follow.
    pub fn require_unwritten_loan(&self) -> Result<()> {
        let Some(loan) = self.state().replaced.loan else { return Ok(()) };
        let first = self.state().replaced.variables[0].clone();
        if checksum(&first)? == loan.checksum {
            return Ok(());
        }
        self.state().replaced.loan = None;
        hollow::empty(&first, self.writes())?;
        Err(Error::StaleVariable { name: self.label() })
    }

    /// How often msamp has written the weight.
    pub fn writes(&self) -> u64 {
        self.state().writes
    }

    /// msamp is about to write the weight, in a step or from a file.
    pub fn note_write(&self) -> Result<()> {
        self.mirror.note_write();
        let mut state = self.state();
        state.writes += 1;
        if state.replaced.loan.is_some_and(|loan| loan.last_write >= state.writes) {
            return Ok(());
        }
        let has_changed = state.replaced.loan.take().is_some() || !device::is_queued(&self.device);
        let (first, round) = (state.replaced.variables.first().cloned(), state.writes);
        drop(state);
        first.filter(|_| has_changed).map_or(Ok(()), |first| hollow::empty(&first, round))
    }
}
