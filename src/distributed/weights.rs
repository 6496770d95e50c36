//! Keeping the ranks' weights the same: the first broadcast, sharding, and gathering as FP8.

use candle_core::{DType, Tensor, Var};
use candle_nn::VarMap;

use super::message::{self, stacked};
use super::team::{Team, buckets};
use crate::array::Codes;
use crate::error::Result;
use crate::optim::AnyAdam;
use crate::optim::parameter::{Parameter, Shard};
use crate::param::{Weight, lock, placeholder};

impl Team {
    /// Gives every rank the values that rank 0 has.
    pub(super) fn broadcast(&self, vars: &[Var]) -> Result<()> {
        for bucket in buckets(vars, |var| var.elem_count()) {
            let sent = bucket.iter().filter(|_| self.rank == 0).map(|var| var.detach());
            let mut incoming = self.all_gather(&sent.collect::<Vec<_>>())?;
            for var in bucket.iter().filter(|var| self.rank > 0 && var.elem_count() > 0) {
                var.set(&incoming[0].tensor(var.dtype(), var.dims())?.to_device(var.device())?)?;
            }
        }
        Ok(())
    }

    /// Keeps only this rank's rows of each converted layer's master.
    pub(super) fn shard(&self, engine: &mut AnyAdam, varmap: &VarMap) -> Result<()> {
        // A GPU's memory may run out, so all that is new is made before the first change.
        let mut parts = Vec::new();
        for parameter in &mut engine.parameters {
            let Some(slot) = parameter.slot().filter(|slot| slot.fp8().is_some()).cloned() else {
                continue;
            };
            let master = &parameter.var;
            let rows = self.part(master.dim(0)?, self.rank);
            let own = master.detach().narrow(0, rows.start, rows.len())?;
            let own = match own.elem_count() {
                0 => Var::zeros(own.shape(), own.dtype(), own.device())?,
                _ => Var::from_tensor(&own)?,
            };
            let codes = Codes::cast(engine.isa, master, &Codes::largest(engine.isa, master)?)?;
            parts.push((parameter, slot, rows, own, codes, placeholder::new()?));
        }
        for (parameter, slot, rows, own, codes, stand_in) in parts {
            let master = std::mem::replace(&mut parameter.var, own);
            let dims = master.dims().to_vec();
            parameter.shard =
                Some(Shard { rows, dims, master: master.id(), placeholder: stand_in.id() });
            let mut state = slot.state();
            (state.weight, state.sharded) = (Weight::Fp8(codes), true);
            let mut entries = lock(varmap.data());
            entries
                .values_mut()
                .filter(|var| var.id() == master.id())
                .for_each(|var| *var = stand_in.clone());
        }
        engine.reindex();
        Ok(())
    }

    /// Gives each sharded layer the FP8 weight that a cast of its whole master would.
    pub(super) fn gather_weights(&self, engine: &AnyAdam) -> Result<()> {
        let sharded: Vec<_> = engine.parameters.iter().filter(|own| own.shard.is_some()).collect();
        if sharded.is_empty() {
            return Ok(());
        }
        let own = sharded.iter().map(|own| Codes::largest(engine.isa, &own.var));
        let mut incoming = self.all_gather(&own.collect::<Result<Vec<_>>>()?)?;
        let all = incoming.iter_mut().map(|reader| reader.tensor(DType::U32, &[1, sharded.len()]));
        let agreed = stacked(all.collect::<Result<_>>()?)?.max(0)?;
        message::finish(incoming)?;

        let numbered: Vec<_> = sharded.into_iter().enumerate().collect();
        for bucket in buckets(&numbered, |(_, own)| own.whole_grid().len()) {
            let cast = |&(index, own): &(usize, &Parameter)| {
                Codes::cast(engine.isa, &own.var, &agreed.narrow(0, index, 1)?)?
                    .parts(own.var.dims())
            };
            let parts = bucket.iter().map(cast).collect::<Result<Vec<_>>>()?;
            let codes: Vec<Tensor> = parts.iter().map(|[codes, _]| codes.clone()).collect();
            let mut incoming = self.all_gather(&codes)?;
            for ((_, own), [_, decode]) in bucket.iter().zip(&parts) {
                let grid = own.whole_grid();
                let rows = incoming.iter_mut().enumerate().map(|(rank, reader)| {
                    reader.tensor(DType::U8, &[self.part(grid.rows, rank).len(), grid.cols])
                });
                let whole = Codes::from_parts(&stacked(rows.collect::<Result<_>>()?)?, decode)?;
                if let Some(slot) = own.slot() {
                    slot.state().weight = Weight::Fp8(whole);
                }
            }
            message::finish(incoming)?;
        }
        Ok(())
    }
}
