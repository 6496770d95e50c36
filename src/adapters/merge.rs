//! Adding adapters to the weights that they lie over.

use std::path::Path;
use std::rc::Rc;

use candle_core::{Tensor, Var};

use super::{Adapters, id_of, path_of, peft};
use crate::error::{Error, Result};
use crate::file;
use crate::nn::LowRank;
use crate::param::assign;
use crate::pretrained::export::{self, Exported};

fn merged(weight: &Tensor, adapter: &LowRank) -> Result<Tensor> {
    let delta = adapter.delta()?.to_device(weight.device())?;
    Ok((weight.detach().to_dtype(delta.dtype())? + delta)?)
}

impl Adapters {
    /// Adds each adapter to its layer's weight, and then [removes](Self::remove) them. A 16-bit weight
    /// rounds the smallest changes away.
    ///
    /// # Errors
    /// A layer whose weight is a constant: its FP8 values could not hold the change, so use
    /// [`Self::export_merged`]. The model then keeps its adapters.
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
            file::check_assignable(name, &merged(var, &own.adapter)?, var)?;
            planned.push((name, var, &own.adapter));
        }
        for (name, var, adapter) in planned {
            assign(name, var, &merged(var, adapter)?)?;
        }
        self.remove();
        Ok(())
    }

    /// Writes the whole model with the adapters added to its weights, atomically, and leaves the model as
    /// it is. A constant is read from its file again, so its FP8 rounding is not in the result.
    pub fn export_merged(&self, path: impl AsRef<Path>) -> Result<()> {
        let (mut tensors, variables) = (self.base.tensors()?, self.base.variables()?);
        for (name, own) in &self.layers {
            peft::tensor_names(path_of(name)).iter().for_each(|name| drop(tensors.remove(name)));
            let is_alias =
                |(other, var): &(&String, &Var)| *other != name && id_of(var) == own.slots[0].id;
            for name in variables.iter().filter(is_alias).map(|(other, _)| other).chain([name]) {
                let missing = || Error::UnknownVariable { name: name.clone() };
                let Exported { dims, read, .. } = tensors.remove(name).ok_or_else(missing)?;
                let adapter = own.adapter.clone();
                let read = Rc::new(move || merged(&read()?, &adapter));
                tensors.insert(name.clone(), Exported { dims, dtype: own.slots[0].dtype, read });
            }
        }
        export::write(tensors, path.as_ref())
    }
}
