//! Answers a model's requests for tensors, and notes them.

use candle_core::{DType, Device, Result, Shape, Tensor, Var};
use candle_nn::Init;
use candle_nn::var_builder::SimpleBackend;

use super::Pretrained;
use crate::autograd::modes;
use crate::error::Error;
use crate::nn::seeded_var_builder;
use crate::param::{Given, Kind, Slot, fetch};
use crate::sync::lock;

pub(super) struct Builder {
    pub source: Pretrained,
    /// Of what it reads, unless that may be new.
    pub kind: Kind,
    pub model_dtype: DType,
}

impl Builder {
    fn may_be_new(&self, name: &str) -> bool {
        self.source.may_be_new.iter().any(|filter| filter(name))
    }

    /// The variable that an earlier request made. Anyone else's would keep its own values in silence.
    fn earlier(&self, name: &str) -> Result<Option<Tensor>> {
        let origin = &self.source.origin;
        let Some(var) = lock(origin.varmap.data()).get(name).cloned() else { return Ok(None) };
        if origin.given(Slot::id_of(&var)).is_some() {
            return Ok(Some(var.into_inner()));
        }
        Err(Error::mismatch(name, "is in the VarMap already: give each model a VarMap of its own")
            .into())
    }

    fn read(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        self.source.stored(name)?.read_as(dtype)?.to_device(device)
    }

    fn noted(&self, name: &str, kind: Kind, tensor: Tensor) -> Tensor {
        let (name, dtype, device) = (name.to_owned(), self.model_dtype, tensor.device().clone());
        self.source.origin.note(
            tensor.id(),
            Given { name, kind, dtype, is_compact: false, device, slots: Vec::new() },
        );
        tensor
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
            return self.read(name, dtype, device);
        }
        match self.earlier(name)? {
            Some(tensor) if tensor.shape() == &shape => return Ok(tensor),
            Some(tensor) => {
                let reason = format!("is needed both as {:?} and as {shape:?}", tensor.shape());
                return Err(Error::mismatch(name, reason).into());
            }
            None => {}
        }
        let origin = &self.source.origin;
        let found = match origin.stored.get(name) {
            Some(stored) if stored.dims == shape.dims() => {
                return self.get_unchecked(name, dtype, device);
            }
            Some(stored) => {
                format!("is {:?} in the weight files, but the model needs {shape:?}", stored.dims)
            }
            None => "is a part of the model, but is not in its weight files".to_owned(),
        };
        if !self.may_be_new(name) {
            return Err(Error::mismatch(
                name,
                format_args!("{found}. If it is new, pass it to `allow_new`"),
            )
            .into());
        }
        let seeded = seeded_var_builder(&origin.varmap, self.source.seed, dtype, device);
        Ok(self.noted(name, Kind::New, seeded.get_with_hints(shape, name, init)?))
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        if let Some(tensor) = self.earlier(name)? {
            return Ok(tensor);
        }
        let kind = if self.may_be_new(name) { Kind::Variable } else { self.kind };
        if kind == Kind::Constant
            && fetch::is_for_a_layer()
            && let Some(format) = self.source.format_of(name)?
        {
            let weight = self.source.stored(name)?.held_as(format, device)?;
            let (tensor, slot) =
                fetch::serve(weight, |tensor| drop(self.noted(name, kind, tensor.clone())))?;
            slot.follow_initialize();
            return Ok(tensor);
        }
        let tensor = match kind {
            Kind::Constant => self.read(name, dtype, device)?,
            Kind::Unread => {
                let stored = self.source.stored(name)?;
                stored.check_assignable((&stored.dims, dtype))?;
                Tensor::zeros((), dtype, device)?.broadcast_as(&stored.dims[..])?
            }
            Kind::Variable | Kind::New => {
                let var = Var::from_tensor(&self.read(name, dtype, device)?)?;
                lock(self.source.origin.varmap.data()).insert(name.to_owned(), var.clone());
                var.into_inner()
            }
        };
        Ok(self.noted(name, kind, tensor))
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.source.origin.stored.contains_key(name)
    }
}
