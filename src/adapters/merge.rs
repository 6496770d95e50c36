//! Adding adapters to the weights that they lie over.

use std::path::Path;
use std::rc::Rc;

use candle_core::{DType, Tensor, Var};

use super::{Adapters, path_of, peft};
use crate::error::{Error, Result};
use crate::file;
use crate::nn::LowRank;
use crate::param::{Slot, assign};
use crate::pretrained::export::{self, Exported};

fn merged(weight: &Tensor, adapter: &LowRank) -> Result<Tensor> {
    let delta = adapter.delta()?.to_device(weight.device())?;
    Ok((weight.detach().to_dtype(delta.dtype())? + delta)?)
}

/// Fails if rounding `sum` to the 16 bits of `var` would erase much of what it adds to that.
fn require_change_kept(name: &str, var: &Var, sum: &Tensor) -> Result<()> {
    if var.dtype().size_in_bytes() > 2 {
        return Ok(());
    }
    let (before, rounded) = (var.detach().to_dtype(sum.dtype())?, sum.to_dtype(var.dtype())?);
    let change = (sum - &before)?;
    let dot =
        |other: &Tensor| (&change * other)?.sum_all()?.to_dtype(DType::F64)?.to_scalar::<f64>();
    if dot(&(rounded.to_dtype(sum.dtype())? - before)?)? >= 0.9 * dot(&change)? {
        return Ok(());
    }
    let dtype = var.dtype().as_str();
    Err(Error::mismatch(
        name,
        format!("{dtype} would round its adapter's change away: use `export_merged`"),
    ))
}

impl Adapters {
    /// Adds each adapter to its layer's weight, and then [removes](Self::remove) them.
    ///
    /// # Errors
    /// A layer whose weight cannot hold the change: a constant in FP8, or a 16-bit variable whose rounding
    /// would lose a tenth of it. Use [`Self::export_merged`]. The model then keeps its adapters.
    pub fn merge(&mut self) -> Result<()> {
        let (variables, mut planned) = (self.base.variables()?, Vec::new());
        for (name, own) in &self.layers {
            let constant = || {
                Error::mismatch(
                    name,
                    "it is a constant, which cannot take an adapter's change: use `export_merged`",
                )
            };
            let var = variables.get(name).ok_or_else(constant)?;
            let sum = merged(var, &own.adapter)?;
            file::check_assignable(name, &sum, var)?;
            require_change_kept(name, var, &sum)?;
            planned.push((var, &own.adapter));
        }
        for (var, adapter) in planned {
            assign(var, &merged(var, adapter)?)?;
        }
        self.remove();
        Ok(())
    }

    /// Writes the whole model with the adapters added to its weights, atomically, and leaves the model as
    /// it is. A constant is read from its file again, so its FP8 rounding is not in the result. The
    /// adapted weights are at least F32, because 16 bits would round small changes away.
    pub fn export_merged(&self, path: impl AsRef<Path>) -> Result<()> {
        let (mut tensors, variables) = (self.base.tensors()?, self.base.variables()?);
        for (name, own) in &self.layers {
            peft::tensor_names(path_of(name)).iter().for_each(|name| drop(tensors.remove(name)));
            let is_alias = |(other, var): &(&String, &Var)| {
                *other != name && Slot::id_of(var) == own.slots[0].id
            };
            for name in variables.iter().filter(is_alias).map(|(other, _)| other).chain([name]) {
                let missing = || Error::UnknownVariable { name: name.clone() };
                let Exported { dims, read, .. } = tensors.remove(name).ok_or_else(missing)?;
                let adapter = own.adapter.clone();
                let read = Rc::new(move || merged(&read()?, &adapter));
                let dtype = if own.slots[0].dtype == DType::F64 { DType::F64 } else { DType::F32 };
                tensors.insert(name.clone(), Exported { dims, dtype, read });
            }
        }
        export::write(tensors, path.as_ref())
    }
}
