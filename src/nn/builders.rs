//! Seeded initial weights, and a look at a builder's files that makes no variable.

use candle_core::{DType, Device, Result, Shape, Tensor, Var};
use candle_nn::init::NormalOrUniform;
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder, VarMap};

use crate::autograd::modes;
use crate::backend::{HOST, tensors};
use crate::error::Error;
use crate::fp8::NoiseKey;
use crate::sync::lock;

/// Like `VarBuilder::from_varmap`, but each new variable is a function of `seed` and its name.
/// candle's own CPU generator cannot be seeded.
pub fn seeded_var_builder(
    varmap: &VarMap,
    seed: u64,
    dtype: DType,
    device: &Device,
) -> VarBuilder<'static> {
    let backend = Seeded { varmap: varmap.clone(), key: NoiseKey::new(seed).named("initial") };
    VarBuilder::from_backend(Box::new(backend), dtype, device.clone())
}

/// Whether the weights behind `head` and `table` hold a `weight` of `shape` for each, with different values.
/// Tying the two would then lose the head's. It makes no variable.
pub fn is_stored_untied(
    head: &VarBuilder,
    table: &VarBuilder,
    shape: impl Into<Shape>,
) -> Result<bool> {
    if !head.contains_tensor("weight") || !table.contains_tensor("weight") {
        return Ok(false);
    }
    let shape = shape.into();
    let stored = |vb: &VarBuilder| {
        modes::with(|modes| modes.peeking = true, || vb.get(&shape, "weight"))?.to_device(&HOST)
    };
    Ok(!tensors::same_values(&stored(head)?, &stored(table)?)?)
}

/// The variable `name`, which `make` provides if the map lacks it.
fn variable(varmap: &VarMap, name: &str, make: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
    if let Some(existing) = lock(varmap.data()).get(name) {
        return Ok(existing.as_tensor().clone());
    }
    let made = Var::from_tensor(&make()?)?;
    Ok(lock(varmap.data()).entry(name.to_owned()).or_insert(made).as_tensor().clone())
}

fn with_shape(tensor: Tensor, shape: &Shape, name: &str) -> Result<Tensor> {
    if tensor.shape() == shape {
        return Ok(tensor);
    }
    Err(Error::mismatch(
        name,
        format!("has the shape {:?}, but the model needs {shape:?}", tensor.shape()),
    )
    .into())
}

struct Seeded {
    varmap: VarMap,
    key: NoiseKey,
}

impl SimpleBackend for Seeded {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let (normal, offset, spread) = match init {
            Init::Const(value) => (false, value, 0.0),
            Init::Randn { mean, stdev } => (true, mean, stdev),
            Init::Uniform { lo, up } => (false, lo, up - lo),
            Init::Kaiming { dist, fan, non_linearity } => {
                let deviation = non_linearity.gain() / (fan.for_shape(&shape) as f64).sqrt();
                match dist {
                    NormalOrUniform::Normal => (true, 0.0, deviation),
                    NormalOrUniform::Uniform => {
                        (false, -deviation * 3f64.sqrt(), deviation * 12f64.sqrt())
                    }
                }
            }
        };
        let key = self.key.named(name);
        let draw = |index: usize| {
            let key = key.child(index as u64);
            offset + spread * if normal { key.normal() } else { key.uniform() }
        };
        let make = || tensors::generated(shape.dims(), dtype, device, draw);
        with_shape(variable(&self.varmap, name, make)?, &shape, name)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        variable(
            &self.varmap,
            name,
            || Err(Error::UnknownVariable { name: name.to_owned() }.into()),
        )
    }

    fn contains_tensor(&self, name: &str) -> bool {
        lock(self.varmap.data()).contains_key(name)
    }
}
