//! Saving adapters as PEFT does, and loading them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::Path;

use candle_core::{DType, Var};

use super::{Adapters, Base, fingerprint, path_of, peft};
use crate::error::{Error, Result, list, warn};
use crate::file::{self, TensorFile};
use crate::models::fields;
use crate::models::lora::PEFT_ROOT;
use crate::param::{Role, Slot, assign};
use crate::pretrained::export::{self, Exported, Tensors};
use crate::sync::lock;

impl Adapters {
    /// Writes `adapter_model.safetensors` and `adapter_config.json` into `folder`, for PEFT and for
    /// [`Self::load`]. `base_model` is the name that the config gives the base, such as its id on a hub.
    ///
    /// It warns if batch norm's statistics have changed since, as they do in training mode.
    ///
    /// # Errors
    /// A weight of the base that has changed since, which the files would lack.
    pub fn save(&self, folder: impl AsRef<Path>, base_model: Option<&str>) -> Result<()> {
        if self.layers.is_empty() {
            return Err(Error::invalid(
                "the adapters",
                "merged or removed",
                "attached to be saved",
            ));
        }
        let (folder, variables, mut tensors) =
            (folder.as_ref(), self.base.variables()?, Tensors::new());
        for (name, own) in &self.layers {
            let halves = [&own.adapter.down, &own.adapter.up];
            for (name, half) in peft::tensor_names(path_of(name)).into_iter().zip(halves) {
                let values = half.master()?;
                tensors.insert(name, Exported::of(values.clone(), values.dtype()));
            }
        }
        for name in &self.whole {
            let var =
                variables.get(name).ok_or_else(|| Error::UnknownVariable { name: name.clone() })?;
            let dtype = if var.dtype().is_float() && var.dtype().size_in_bytes() < 4 {
                DType::F32
            } else {
                var.dtype()
            };
            tensors.insert(format!("{PEFT_ROOT}.{name}"), Exported::of(var.detach(), dtype));
        }
        self.check_base(&variables)?;
        std::fs::create_dir_all(folder).map_err(Error::io(folder))?;
        export::write(tensors, &folder.join(peft::WEIGHTS))?;
        let targets: Vec<_> = self.adapted().map(|name| path_of(name).to_owned()).collect();
        let (config, path) =
            (peft::config(&self.lora, &targets, base_model), folder.join(peft::CONFIG));
        file::replace(&path, |mut out| write!(out, "{config:#}")).map_err(Error::io(&path))
    }

    fn check_base(&self, variables: &BTreeMap<String, Var>) -> Result<()> {
        let mut statistics = Vec::new();
        for (name, &before) in &self.frozen {
            let var = variables.get(name);
            if var.map(fingerprint).transpose()? == Some(before) {
                continue;
            }
            if !var.and_then(|var| Slot::find(var)).is_some_and(|slot| slot.has(Role::Statistic)) {
                let reason = "it has changed under the adapters, and their files would lack that: use \
                              `export_merged`. To keep the base as it is, use an optimizer of msamp::optim";
                return Err(Error::mismatch(name, reason));
            }
            statistics.push(name.clone());
        }
        if !statistics.is_empty() {
            warn(format_args!(
                "the saved adapter lacks the changes to {}: name such modules in `Lora::also_train`, or \
                 use `export_merged`",
                list(&statistics)
            ));
        }
        Ok(())
    }

    /// Attaches the adapters that [`Self::save`] or PEFT wrote to `folder`, to use or to train further.
    /// The modules that were saved whole replace the model's.
    ///
    /// # Errors
    /// Those of [`Self::attach`], a tensor that has no place in the model or is missing, and a variant
    /// other than plain or rank-stabilised LoRA. The files are checked before anything changes.
    pub fn load(base: impl Into<Base>, folder: impl AsRef<Path>) -> Result<Self> {
        let (base, path) = (base.into(), folder.as_ref().join(peft::CONFIG));
        let text = std::fs::read_to_string(&path).map_err(Error::io(&path))?;
        let mut lora =
            peft::settings(&fields::parse(&text).map_err(|error| Error::corrupt(&path, error))?)?;
        let file = TensorFile::open(&folder.as_ref().join(peft::WEIGHTS))?;
        let mut unplaced = BTreeSet::from_iter(file.names());
        // PEFT lists every usual name of a head, whichever the model has.
        lora.also_trained
            .retain(|module| unplaced.iter().any(|name| peft::is_in_module(name, module)));

        let mut is_adapted = BTreeSet::new();
        for (name, slots) in base.layers()? {
            let (names, (outputs, inputs)) =
                (peft::tensor_names(path_of(&name)), slots[0].shape.dims2()?);
            if names.iter().any(|name| unplaced.contains(name)) {
                for (name, dims) in names.iter().zip([[lora.rank, inputs], [outputs, lora.rank]]) {
                    file.check_assignable(name, (&dims, slots[0].dtype))?;
                    unplaced.remove(name);
                }
                is_adapted.insert(name);
            }
        }
        let (existing, mut writes) = (base.variables()?, Vec::new());
        for (name, var) in &existing {
            if lora.also_trained.iter().any(|module| peft::is_in_module(name, module)) {
                let key = format!("{PEFT_ROOT}.{name}");
                file.check_assignable(&key, (var.dims(), var.dtype()))?;
                writes.push((var, file.stored(&key)?));
                unplaced.remove(&key);
            }
        }
        if let Some(name) = unplaced.first() {
            let reason = "the adapter has it, but the model has no such Linear layer or variable";
            return Err(Error::mismatch(name, reason));
        }

        let (adapters, variables) = Self::prepare(base, lora, |name| is_adapted.contains(name))?;
        for (name, var) in lock(variables.data()).iter() {
            assign(var, &file.stored(name)?)?;
        }
        writes.into_iter().try_for_each(|(var, values)| assign(var, &values))?;
        adapters.install(&variables)
    }
}
