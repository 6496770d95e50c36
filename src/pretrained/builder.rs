//! Answers a model's requests for tensors, and notes them.

use candle_core::{DType, Device, Result, Shape, Tensor, Var};
use candle_nn::Init;
use candle_nn::var_builder::SimpleBackend;

use super::Pretrained;
use crate::autograd::modes;
use crate::error::Error;
use crate::nn::seeded_var_builder;
use crate::sync::lock;

pub(super) struct Builder {
    pub source: Pretrained,
    pub makes_constants: bool,
}

impl Builder {
    fn may_be_new(&self, name: &str) -> bool {
        self.source.may_be_new.iter().any(|filter| filter(name))
    }

    /// The variable that an earlier request made. Anyone else's would keep its own values in silence.
    fn earlier(&self, name: &str) -> Result<Option<Tensor>> {
        let Some(var) = lock(self.source.varmap.data()).get(name).cloned() else { return Ok(None) };
        let log = lock(&self.source.log);
        if log.read.contains(name) || log.initialized.contains(name) {
            return Ok(Some(var.into_inner()));
        }
        Err(Error::mismatch(name, "the VarMap holds it already: give each model its own").into())
    }

    fn stored(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let missing = || Error::mismatch(name, "the model needs it, but the weight files lack it");
        let (file, key) = self.source.stored.get(name).ok_or_else(missing)?;
        file.tensor(key, dtype)?.to_device(device)
    }

    fn stored_dims(&self, name: &str) -> Option<&[usize]> {
        let (file, key) = self.source.stored.get(name)?;
        Some(&file.info(key).ok()?.shape)
    }
}

impl SimpleBackend for Builder {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        if modes::current().peeking {
            return self.stored(name, dtype, device);
        }
        match self.earlier(name)? {
            Some(tensor) if tensor.shape() == &shape => return Ok(tensor),
            Some(tensor) => {
                let reason = format!("the model needs both {:?} and {shape:?}", tensor.shape());
                return Err(Error::mismatch(name, reason).into());
            }
            None => {}
        }
        let found = match self.stored_dims(name) {
            Some(dims) if dims == shape.dims() => return self.get_unchecked(name, dtype, device),
            Some(dims) => format!("have {dims:?}"),
            None => "lack it".to_owned(),
        };
        if !self.may_be_new(name) {
            let reason = format!(
                "the model needs {shape:?}, but the weight files {found}. If it is new, pass it to `allow_new`"
            );
            return Err(Error::mismatch(name, reason).into());
        }
        let Pretrained { varmap, seed, log, .. } = &self.source;
        let tensor =
            seeded_var_builder(varmap, *seed, dtype, device).get_with_hints(shape, name, init)?;
        lock(log).initialized.insert(name.to_owned());
        Ok(tensor)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        if let Some(tensor) = self.earlier(name)? {
            return Ok(tensor);
        }
        let mut tensor = self.stored(name, dtype, device)?;
        if self.makes_constants && !self.may_be_new(name) {
            lock(&self.source.log).constants.push((name.to_owned(), tensor.id()));
        } else {
            let var = Var::from_tensor(&tensor)?;
            tensor = var.as_tensor().clone();
            lock(self.source.varmap.data()).insert(name.to_owned(), var);
        }
        lock(&self.source.log).read.insert(name.to_owned());
        Ok(tensor)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.source.stored.contains_key(name)
    }
}
