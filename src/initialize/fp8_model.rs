use std::collections::HashMap;
use std::path::Path;

use candle_core::{DType, Tensor, TensorId, Var};
use candle_nn::VarMap;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Report;
use crate::error::{Error, Result};
use crate::file;
use crate::fp8::OptLevel;
use crate::optim::{AnyAdam, user_data};
use crate::param::{Slot, assign};
use crate::weights::export::Export;
use crate::weights::{Pretrained, variables_of};

/// A handle on a VarMap, for its report, weights and checkpoints. Dropping it is harmless.
///
/// Unlike `VarMap`'s own, its writes convert dtypes, and either all happen or none does.
#[derive(Clone)]
pub struct Fp8Model {
    varmap: VarMap,
    report: Report,
    /// The dtype that each master weight had before it was converted.
    original_dtypes: HashMap<TensorId, DType>,
}

impl Fp8Model {
    /// A handle on any VarMap, initialized or not. It converts nothing.
    pub fn new(varmap: &VarMap) -> Self {
        let mut report = Report { level: OptLevel::O0, ..Report::default() };
        report.count_weights(varmap);
        Self::with_report(varmap.clone(), report)
    }

    pub(crate) fn with_report(varmap: VarMap, report: Report) -> Self {
        let original = |var: Var| Some((var.id(), Slot::find(&var)?.dtype));
        Self {
            original_dtypes: varmap.all_vars().into_iter().filter_map(original).collect(),
            varmap,
            report,
        }
    }

    /// What the call to `initialize` that returned this handle did.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// Overwrites every variable from what [`Pretrained::open`] takes: a safetensors file, an index of shards, a
    /// folder or a checkpoint. Other tensors there are passed over, as in candle.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<()> {
        Pretrained::open(&[path], &self.varmap)?.load_into_variables()
    }

    /// Writes the named variables.
    pub fn set<K: AsRef<str>, V: AsRef<Tensor>>(
        &self,
        values: impl IntoIterator<Item = (K, V)>,
    ) -> Result<()> {
        let variables = variables_of(&self.varmap)?;
        let mut writes = Vec::new();
        for (name, value) in values {
            let (name, value) = (name.as_ref(), value.as_ref().detach());
            let var = variables
                .get(name)
                .ok_or_else(|| Error::UnknownVariable { name: name.to_owned() })?;
            file::check_assignable(name, &value, var)?;
            // A value may be a view of a variable that an earlier write changes.
            writes.push((var, value.to_device(var.device())?.force_contiguous()?));
        }
        writes.into_iter().try_for_each(|(var, value)| assign(var, &value))
    }

    /// Writes the variables to a safetensors file, atomically, in the dtypes that the model was
    /// built with. A BF16 model with master weights is written in F32, because rounding those to BF16
    /// would erase the small changes of a fine-tune. [`Self::export_as`] sets the dtype.
    ///
    /// A model with [`Adapters`](crate::Adapters) is written whole, with them merged in.
    ///
    /// # Errors
    /// A 16-bit variable whose training is in the optimizer's F32 copy, under `f32_master`.
    pub fn export(&self, path: impl AsRef<Path>) -> Result<()> {
        self.write(path.as_ref(), None, None)
    }

    /// [`Self::export`] with every float variable in `dtype`: F32, F16 or BF16.
    ///
    /// Under `f32_master`, the F32 copy of a 16-bit variable is the optimizer's, and this writes its
    /// rounding. [`Self::export_gathered`] writes the full values.
    pub fn export_as(&self, path: impl AsRef<Path>, dtype: DType) -> Result<()> {
        self.write(path.as_ref(), Some(dtype), None)
    }

    /// [`Self::export_as`] for a [distributed](crate::distributed) job: every rank calls it, and rank
    /// 0 writes the file, with the sharded weights whole.
    ///
    /// In one process too, it writes the optimizer's F32 copies of 16-bit variables.
    pub fn export_gathered(
        &self,
        optimizer: &AnyAdam,
        path: impl AsRef<Path>,
        dtype: DType,
    ) -> Result<()> {
        self.write(path.as_ref(), Some(dtype), Some(optimizer))
    }

    fn write(&self, path: &Path, dtype: Option<DType>, optimizer: Option<&AnyAdam>) -> Result<()> {
        let export = Export {
            only_variables: true,
            dtype,
            optimizer,
            built_dtypes: Some(&self.original_dtypes),
        };
        export.write(&(&self.varmap).into(), path)
    }

    /// [`AnyAdam::save_checkpoint`], with the variables that the optimizer does not train as well.
    pub fn save_checkpoint(&self, optimizer: &AnyAdam, path: impl AsRef<Path>) -> Result<()> {
        optimizer.save(Some(&self.varmap), path.as_ref(), Ok(None))
    }

    /// [`Self::save_checkpoint`] with a value of your own in the same file; see
    /// [`AnyAdam::save_checkpoint_with`].
    pub fn save_checkpoint_with<T: Serialize + DeserializeOwned>(
        &self,
        optimizer: &AnyAdam,
        path: impl AsRef<Path>,
        data: &T,
    ) -> Result<()> {
        optimizer.save(Some(&self.varmap), path.as_ref(), user_data::encode(data).map(Some))
    }

    /// Restores what [`Self::save_checkpoint`] wrote; see [`AnyAdam::load_checkpoint`].
    pub fn load_checkpoint(&self, optimizer: &mut AnyAdam, path: impl AsRef<Path>) -> Result<()> {
        optimizer.load(Some(&self.varmap), path.as_ref(), |_| Ok(()))
    }

    /// Restores what [`Self::save_checkpoint_with`] wrote, and returns its value; see
    /// [`AnyAdam::load_checkpoint_with`].
    pub fn load_checkpoint_with<T: DeserializeOwned>(
        &self,
        optimizer: &mut AnyAdam,
        path: impl AsRef<Path>,
    ) -> Result<T> {
        let path = path.as_ref();
        optimizer.load(Some(&self.varmap), path, |text| user_data::decode(text, path))
    }
}

impl std::fmt::Debug for Fp8Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Fp8Model").field("report", &self.report).finish_non_exhaustive()
    }
}
