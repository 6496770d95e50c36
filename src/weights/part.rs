//! One tensor that a model holds, and the values that an export gives it.

use std::sync::Arc;

use candle_core::{DType, Device, Tensor, TensorId};

use crate::autograd::attached;
use crate::backend::{Constant, HOST, Quantized, Weight, tensors};
use crate::error::{Error, Result};
use crate::file::Stored;
use crate::nn::adapter::{Adapter, Change, Substitute};
use crate::nn::{Linear, rounded};
use crate::param::{Given, Kind, Origin, Role, Slot};

#[derive(Clone)]
pub(crate) struct Part {
    /// That of the tensor which the model was built with.
    pub id: TensorId,
    pub dims: Vec<usize>,
    /// The layer's, which a master does not have.
    pub dtype: DType,
    pub device: Device,
    pub slot: Option<Arc<Slot>>,
    /// What it was made as, if it came from a `Pretrained`.
    pub given: Option<Given>,
    stored: Option<Stored>,
    /// Only without a slot, whose weight `initialize` may replace.
    tensor: Option<Tensor>,
}

impl Part {
    /// One that has no layer, and no values in memory.
    fn new(id: TensorId, dims: &[usize], dtype: DType, device: &Device) -> Self {
        let (dims, device) = (dims.to_vec(), device.clone());
        Self { id, dims, dtype, device, slot: None, given: None, stored: None, tensor: None }
            .found_as(id)
    }

    pub fn of_tensor(tensor: &Tensor) -> Self {
        Slot::find(tensor).map(Self::of_slot).unwrap_or_else(|| Self {
            tensor: Some(tensor.clone()),
            ..Self::new(tensor.id(), tensor.dims(), tensor.dtype(), tensor.device())
        })
    }

    pub fn of_slot(slot: Arc<Slot>) -> Self {
        let part = Self::new(slot.id, slot.shape.dims(), slot.dtype, &slot.device);
        Self { slot: Some(slot), ..part }
    }

    /// The constant `id` of `origin`, once for each layer that was built from it.
    pub fn of_constant(origin: &Origin, id: TensorId, given: &Given) -> Vec<Self> {
        let slots: Vec<_> = given.slots.iter().filter_map(|slot| slot.upgrade()).collect();
        if slots.is_empty() {
            let dims = &origin.stored[&given.name].dims;
            return vec![Self::new(id, dims, given.dtype, &given.device)];
        }
        slots.into_iter().map(|slot| Self::of_slot(slot).found_as(id)).collect()
    }

    /// With what its files know of the tensor `id`.
    fn found_as(self, id: TensorId) -> Self {
        let Some(origin) = attached::find::<Origin>(id) else { return self };
        let given = origin.given(id);
        let loaded = given.as_ref().filter(|given| given.kind != Kind::New);
        Self { stored: loaded.map(|given| origin.stored[&given.name].clone()), given, ..self }
    }

    pub fn has(&self, role: Role) -> bool {
        self.slot.as_ref().is_some_and(|slot| slot.has(role))
    }

    fn in_memory(&self) -> Option<Tensor> {
        match self.slot.as_ref().map(|slot| slot.weight()) {
            Some(Weight::Tensor(weight)) => Some(weight),
            Some(_) => None,
            None => self.tensor.clone(),
        }
    }

    pub fn variable(&self) -> Option<Tensor> {
        self.in_memory().filter(Tensor::is_variable)
    }

    /// What it was loaded from.
    pub fn stored(&self) -> Option<&Stored> {
        self.stored.as_ref()
    }

    /// Where a constant's values are stored, unless it has been given others.
    pub fn stored_constant(&self) -> Option<&Stored> {
        let is_replaced = self.slot.as_ref().is_some_and(|slot| slot.writes() > 0);
        self.stored.as_ref().filter(|_| !is_replaced && self.variable().is_none())
    }

    /// Its most exact values without any adapter, on any device. They come from its file, if it has one and
    /// memory has only their rounding.
    pub fn base_value(&self) -> Result<Tensor> {
        if let Some(slot) = self.slot.as_ref().filter(|slot| slot.is_sharded()) {
            return Err(Error::Sharded { name: slot.label() });
        }
        if let Some(variable) = self.variable() {
            return Ok(self.stored_original_of(&variable)?.unwrap_or_else(|| variable.detach()));
        }
        let is_read = self.is_read();
        let in_memory = match (self.in_memory(), &self.given) {
            (Some(tensor), Some(given)) if given.is_compact => Some(tensor.to_dtype(given.dtype)?),
            (tensor, _) => tensor,
        };
        match (in_memory, self.stored_constant(), &self.slot) {
            (Some(tensor), Some(stored), _)
                if is_read && holds(tensor.dtype(), stored.dtype()?) =>
            {
                Ok(tensor)
            }
            (_, Some(stored), _) => stored.read(),
            (Some(tensor), ..) => Ok(tensor.detach()),
            (.., Some(slot)) => slot.values(),
            _ => Err(Error::internal("a tensor is neither in memory nor in a file")),
        }
    }

    /// [`Self::base_value`], which stays quantized if its file has it so.
    pub fn base_weight(&self) -> Result<Weight> {
        let quantized =
            |stored: &&Stored| stored.gguf().is_some_and(|tensor| tensor.format.is_quantized());
        let Some(stored) = self.stored_constant().filter(quantized) else {
            return self.base_value().map(Weight::Tensor);
        };
        match &self.slot {
            Some(slot)
                if self.is_read()
                    && self.device.same_device(&HOST)
                    && self.is_held_exactly()?
                    && stored.new_rows.is_none() =>
            {
                Ok(slot.weight())
            }
            _ => stored.weight(),
        }
    }

    fn is_read(&self) -> bool {
        self.given.as_ref().is_none_or(|given| given.kind != Kind::Unread)
    }

    /// Whether its layer multiplies by the values that an export starts from.
    pub fn is_held_exactly(&self) -> Result<bool> {
        let Some(weight) = self.slot.as_ref().filter(|_| self.is_read()).map(|slot| slot.weight())
        else {
            return Ok(true);
        };
        let is_compact = self.given.as_ref().is_some_and(|given| given.is_compact);
        Ok(match (self.stored_constant(), weight.quantized(), weight.tensor()) {
            (Some(stored), Some(blocks), _) => blocks.format() == stored.format()?,
            (Some(stored), _, Some(tensor)) => is_compact || holds(tensor.dtype(), stored.dtype()?),
            _ => weight.cast().is_none(),
        })
    }

    /// The stored values, if `variable` is still just their rounding.
    fn stored_original_of(&self, variable: &Tensor) -> Result<Option<Tensor>> {
        let is_trained =
            self.slot.as_ref().is_some_and(|slot| slot.writes() > 0 && !slot.frozen.is_set());
        let stored = self
            .stored
            .as_ref()
            .filter(|stored| !is_trained && stored.file().require_unchanged().is_ok());
        let Some(stored) = stored.filter(|_| variable.dtype().is_float()) else { return Ok(None) };
        if holds(variable.dtype(), stored.dtype()?) {
            return Ok(None);
        }
        let original = stored.read()?;
        // A whole rounded copy of a large table would be the peak of a run's memory.
        for (exact, held) in tensors::chunks(&original)?.zip(tensors::chunks(variable)?) {
            if !tensors::same_values(&tensors::converted(&exact?, variable.dtype())?, &held?)? {
                return Ok(None);
            }
        }
        Ok((original.dims() == variable.dims()).then_some(original))
    }

    /// What is attached to its use as `role`.
    pub fn adapter(&self, role: Option<Role>) -> Option<Arc<Adapter>> {
        Adapter::of(self.slot.as_ref()?, role?)
    }

    /// The copy that trains in its place.
    pub fn trained_copy(&self, role: Option<Role>) -> Option<Self> {
        match self.adapter(role).as_deref() {
            Some(Adapter { change: Change::Whole(substitute), .. }) => {
                substitute.adapted.clone().map(Self::of_slot)
            }
            _ => {
                attached::find::<Substitute<Tensor>>(self.id)?.adapted.as_ref().map(Self::of_tensor)
            }
        }
    }

    pub fn is_adapted(&self, role: Option<Role>) -> bool {
        self.adapter(role).is_some() || self.trained_copy(role).is_some()
    }

    /// Whether its use as `role` trains through a rounding.
    pub fn has_target(&self, role: Option<Role>) -> bool {
        self.slot.as_ref().zip(role).is_some_and(|(slot, role)| slot.target(role).is_some())
    }

    /// That rounding, as the next forward will make it.
    fn rounded(&self, role: Option<Role>) -> Result<Option<Quantized>> {
        let part = self.trained_copy(role).unwrap_or_else(|| self.clone());
        let Some((slot, format)) =
            part.slot.as_ref().zip(role).and_then(|(slot, role)| Some((slot, slot.target(role)?)))
        else {
            return Ok(None);
        };
        let base = if part.is_read() { slot.values()? } else { part.base_value()? };
        rounded::round(&base, part.adapter(role), format).map(Some)
    }

    /// [`Self::value`], which stays quantized if it is.
    pub fn weight(&self, role: Option<Role>) -> Result<Weight> {
        if let Some(rounded) = self.rounded(role)? {
            return Ok(rounded.into());
        }
        if let Some(copy) = self.trained_copy(role) {
            return copy.base_value().map(Weight::Tensor);
        }
        let is_exact = self.stored_constant().is_some()
            || self
                .slot
                .as_ref()
                .is_none_or(|slot| !matches!(slot.weight(), Weight::Constant(Constant::Fp8(_))));
        if let Some(slot) = self.slot.as_ref().filter(|_| !is_exact) {
            return Err(Error::OnlyInFp8 { name: slot.label() });
        }
        match self.adapter(role) {
            Some(adapter) => {
                Ok(Weight::Tensor(adapter.merged(&self.base_value()?, Linear::master)?.detach()))
            }
            None => self.base_weight(),
        }
    }

    /// What every export writes for its use as `role`: the exact values, with any adapter merged in, and then
    /// rounded if it was trained so.
    pub fn value(&self, role: Option<Role>) -> Result<Tensor> {
        self.weight(role)?.exact_values()
    }

    /// The dtype in which no small change of a fine-tune is lost.
    pub fn precise_dtype(&self) -> DType {
        if matches!(self.dtype, DType::F16 | DType::BF16) { DType::F32 } else { self.dtype }
    }
}

/// Whether `dtype` has every value of `other`.
fn holds(dtype: DType, other: DType) -> bool {
    dtype == other
        || dtype.is_float() && other.is_float() && dtype.size_in_bytes() > other.size_in_bytes()
}
