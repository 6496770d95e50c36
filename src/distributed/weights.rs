//! Keeping the ranks' weights the same: the first broadcast, and sharding.

use candle_core::Var;
use candle_nn::VarMap;

use super::team::{Team, buckets};
use crate::backend::{self, Cast, Fp8Weight};
use crate::error::{Error, Result};
use crate::fp8::Format;
use crate::optim::{AnyAdam, Shard};
use crate::param::{Fp8Mode, placeholder};
use crate::sync::lock;

/// What takes the place of one master.
struct Sharded {
    rows: Var,
    shard: Shard,
    /// For the layer.
    codes: Fp8Weight,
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

    /// Keeps only this rank's rows of the master of each layer that multiplies in FP8.
    pub(super) fn shard(&self, optimizer: &mut AnyAdam, varmap: &VarMap) -> Result<()> {
        optimizer.edit_variables(|variables| {
            // Running out of memory must come before the first change.
            let mut planned = Vec::new();
            for variable in variables.iter_mut().filter(|variable| !variable.is_dormant()) {
                if let Some(slot) = variable.slot().cloned()
                    && let Some(mode) = slot.fp8().filter(|mode| !mode.is_unrounded)
                {
                    if slot.has_target() {
                        return Err(Error::conflict(
                            "sharding",
                            "`quantize_for`",
                            "no rank would have a whole weight to round",
                        ));
                    }
                    planned.push((self.plan_shard(variable.var(), mode)?, slot, variable));
                }
            }
            for (Sharded { rows, shard, codes, stand_in }, slot, variable) in planned {
                slot.shard(codes, &stand_in)?;
                let mut entries = lock(varmap.data());
                for entry in entries.values_mut().filter(|var| var.id() == shard.master) {
                    *entry = stand_in.clone();
                }
                variable.replace_by_shard(rows, shard);
            }
            Ok(())
        })
    }

    fn plan_shard(&self, master: &Var, mode: Fp8Mode) -> Result<Sharded> {
        let range = self.part(master.dim(0)?, self.rank);
        let rows = master.detach().narrow(0, range.start, range.len())?;
        let rows = match rows.elem_count() {
            0 => Var::zeros(rows.shape(), rows.dtype(), rows.device())?,
            _ => Var::from_tensor(&rows)?,
        };
        let transposed = mode.recipe.transposed_scaling().is_some();
        let shifts = mode.shifts(master.elem_count());
        let request = Cast { transposed, shifts, ..Cast::to(Format::E4M3, mode.recipe) };
        let mut casts = backend::of(&self.device)?.cast(master, request)?;
        let codes = Fp8Weight { plain: casts.take_plain(), transposed: casts.transposed };
        let stand_in = placeholder::new()?;
        let dims = master.dims().to_vec();
        let shard = Shard { rows: range, dims, master: master.id(), placeholder: stand_in.id() };
        Ok(Sharded { rows, shard, codes, stand_in })
    }
}
