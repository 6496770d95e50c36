//! Keeping the ranks' weights the same: the first broadcast, sharding, and gathering as FP8.

use candle_core::{DType, Tensor, Var};
use candle_nn::VarMap;

use super::message::{self, stacked};
use super::team::{Team, buckets};
use crate::backend::{self, Cast, Encoded, Factor};
use crate::error::Result;
use crate::fp8::Format;
use crate::optim::{AnyAdam, Shard, TrainedVar};
use crate::param::placeholder;
use crate::sync::lock;

/// What takes the place of one master.
struct Sharded {
    rows: Var,
    shard: Shard,
    /// For the layer.
    codes: Factor,
    /// For the VarMap.
    stand_in: Var,
}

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
    pub(super) fn shard(&self, optimizer: &mut AnyAdam, varmap: &VarMap) -> Result<()> {
        optimizer.edit_variables(|variables| {
            // Running out of memory must come before the first change.
            let mut planned = Vec::new();
            for variable in variables {
                if let Some(slot) = variable.converted_slot().cloned() {
                    planned.push((self.plan_shard(variable.var())?, slot, variable));
                }
            }
            for (Sharded { rows, shard, codes, stand_in }, slot, variable) in planned {
                slot.set_gathered(codes);
                let mut entries = lock(varmap.data());
                for entry in entries.values_mut().filter(|var| var.id() == shard.master) {
                    *entry = stand_in.clone();
                }
                variable.replace_by_shard(rows, shard);
            }
            Ok(())
        })
    }

    fn plan_shard(&self, master: &Var) -> Result<Sharded> {
        let range = self.part(master.dim(0)?, self.rank);
        let rows = master.detach().narrow(0, range.start, range.len())?;
        let rows = match rows.elem_count() {
            0 => Var::zeros(rows.shape(), rows.dtype(), rows.device())?,
            _ => Var::from_tensor(&rows)?,
        };
        let codes = backend::of(&self.device)?.cast(master, Cast::to(Format::E4M3))?.take_plain();
        let stand_in = placeholder::new()?;
        let dims = master.dims().to_vec();
        let shard = Shard { rows: range, dims, master: master.id(), placeholder: stand_in.id() };
        Ok(Sharded { rows, shard, codes, stand_in })
    }

    /// Gives each sharded layer the FP8 weight that a cast of its whole master would.
    pub(super) fn gather_weights(&self, optimizer: &AnyAdam) -> Result<()> {
        let sharded: Vec<_> =
            optimizer.variables().iter().filter(|own| own.shard().is_some()).collect();
        if sharded.is_empty() {
            return Ok(());
        }
        let backend = backend::of(&self.device)?;
        let own = sharded.iter().map(|own| backend.largest(own.var()));
        let mut incoming = self.all_gather(&own.collect::<Result<Vec<_>>>()?)?;
        let all = incoming.iter_mut().map(|reader| reader.tensor(DType::U32, &[1, sharded.len()]));
        let agreed = stacked(all.collect::<Result<_>>()?)?.max(0)?;
        message::finish(incoming)?;

        let numbered: Vec<_> = sharded.into_iter().enumerate().collect();
        for bucket in buckets(&numbered, |(_, own)| own.whole_grid().len()) {
            let cast = |&(index, own): &(usize, &TrainedVar)| {
                backend.encode_under(own.var(), &agreed.narrow(0, index, 1)?)
            };
            let parts = bucket.iter().map(cast).collect::<Result<Vec<_>>>()?;
            let codes: Vec<Tensor> = parts.iter().map(|part| part.codes.clone()).collect();
            let mut incoming = self.all_gather(&codes)?;
            for ((_, own), Encoded { scales, .. }) in bucket.iter().zip(parts) {
                let grid = own.whole_grid();
                let rows = incoming.iter_mut().enumerate().map(|(rank, reader)| {
                    reader.tensor(DType::U8, &[self.part(grid.rows, rank).len(), grid.cols])
                });
                let codes = stacked(rows.collect::<Result<_>>()?)?;
                if let Some(slot) = own.slot() {
                    slot.set_gathered(backend.assemble(&Encoded { codes, scales })?);
                }
            }
            message::finish(incoming)?;
        }
        Ok(())
    }
}
