//! The one loader: weight files that a model is built from, and that may fit it only in part.

mod builder;
mod paths;
mod report;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use builder::Builder;
use candle_core::{DType, Device};
use candle_nn::{VarBuilder, VarMap};
pub use report::LoadReport;

use super::adapters::peft;
use super::export::Export;
use super::variables_of;
use crate::autograd::attached;
use crate::error::{Error, Result};
use crate::file::gguf::{self, Gguf};
use crate::file::{Stored, TensorFile};
use crate::fp8::WeightFormat;
use crate::optim::weights_in;
use crate::param::{Kind, Origin, assign};
use crate::sync::lock;

type Filter = Arc<dyn Fn(&str) -> bool + Send + Sync>;
type Formats = Arc<dyn Fn(&str, WeightFormat) -> WeightFormat + Send + Sync>;

/// Weight files to build a model from, perhaps under a new head.
///
/// ```
/// # use candle_core::{DType, Device};
/// # use msamp::nn::{self, VarBuilder, VarMap};
/// use msamp::Pretrained;
/// # let model = |classes, vb: VarBuilder| candle_core::Result::Ok((nn::linear(4, 4, vb.pp("body"))?, nn::linear(4, classes, vb.pp("fc"))?));
/// # let (folder, old) = (tempfile::tempdir().unwrap(), VarMap::new());
/// # let path = folder.path().join("model.safetensors");
/// # model(1000, VarBuilder::from_varmap(&old, DType::F32, &Device::Cpu))?;
/// # old.save(&path)?;
///
/// let varmap = VarMap::new();
/// let weights = Pretrained::open(&[path], &varmap)?.allow_new(|name| name.starts_with("fc."));
/// let model = model(10, weights.variables(DType::F32, &Device::Cpu))?;
/// assert_eq!(weights.report().initialized, ["fc.bias", "fc.weight"]);
/// # Ok::<(), msamp::Error>(())
/// ```
#[derive(Clone)]
pub struct Pretrained {
    pub(crate) origin: Arc<Origin>,
    may_be_new: Vec<Filter>,
    seed: u64,
    formats: Option<Formats>,
}

impl Pretrained {
    /// Opens a model's weights, whose variables will go into `varmap`. Each path is one of these:
    ///
    /// - a safetensors file, or one shard of a model;
    /// - an index of shards, such as `model.safetensors.index.json`;
    /// - a folder with `model.safetensors` or that index;
    /// - a checkpoint, of which only the weights are read;
    /// - a GGUF file, or any part of a split one. Its tensors have llama.cpp's names, which
    ///   [`DecoderConfig::open_weights`](crate::models::DecoderConfig::open_weights) changes to those of transformers.
    ///
    /// The files stay open for as long as the model lives, because an export reads frozen weights again.
    pub fn open(paths: &[impl AsRef<Path>], varmap: &VarMap) -> Result<Self> {
        if paths.is_empty() {
            return Err(Error::invalid("the number of weight files", 0, "at least 1"));
        }
        let (mut all, mut parts): (BTreeMap<String, Stored>, _) = (BTreeMap::new(), Vec::new());
        for path in paths {
            for file in paths::files_at(path.as_ref())? {
                let weights = match gguf::is_gguf(&file) {
                    true if parts.contains(&file) => continue,
                    true => {
                        let Gguf { paths, tensors, .. } = Gguf::open(&file)?;
                        parts.extend(paths);
                        tensors.into_iter().map(|(name, tensor)| (name, tensor.into())).collect()
                    }
                    false => weights_in(TensorFile::open(&file)?, varmap)?,
                };
                for (name, stored) in weights {
                    if let Some(other) = all.insert(name.clone(), stored) {
                        let (first, second) = (other.file().path.display(), file.display());
                        return Err(Error::mismatch(
                            name,
                            format_args!("is in both {first} and {second}"),
                        ));
                    }
                }
            }
        }
        // A model that is built from such a checkpoint would be the base, without its training.
        let of_checkpoints = all.iter().filter(|(name, stored)| stored.key() != **name);
        let names = of_checkpoints.map(|(name, _)| name);
        require_attached(
            names.filter(|name| peft::is_adapter_variable(name) && peft::is_low_rank(name)),
            varmap,
        )?;
        Ok(Self {
            origin: Origin::new(all, varmap),
            may_be_new: Vec::new(),
            seed: 0,
            formats: None,
        })
    }

    /// The files that an index of shards lists, sorted, whether they are beside it yet or not.
    pub fn shards(index: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        paths::shards(index.as_ref())
    }

    /// Initializes a variable whose name passes `filter` if the files lack it, or have it in another
    /// shape. For any other that stays an error, so that a wrong prefix cannot give a random model.
    pub fn allow_new(mut self, filter: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.may_be_new.push(Arc::new(filter));
        self
    }

    /// Seeds the new variables; 0 by default.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Has [`Self::constants`] hold each Linear weight and embedding table in a format. `choose` is given its name and
    /// the format of its file. Without this call, those of a GGUF file are held as they are stored.
    ///
    /// Rows that are no multiple of 256 long take Q5_0 in place of Q4_K, and Q8_0 in place of another K-quant.
    /// Rows that are no multiple of 32 long stay as they are stored.
    ///
    /// Such layers multiply in f32 until [`initialize`](crate::initialize) converts them. Unless that is given a
    /// recipe, they get [the device's fastest](crate::Recipe::fastest_on).
    ///
    /// ```
    /// # use candle_core::{DType, Device};
    /// # use msamp::{Pretrained, WeightFormat, nn};
    /// # let (folder, old, varmap) = (tempfile::tempdir().unwrap(), nn::VarMap::new(), nn::VarMap::new());
    /// # let path = folder.path().join("model.safetensors");
    /// # nn::linear(256, 4, nn::VarBuilder::from_varmap(&old, DType::F32, &Device::Cpu))?;
    /// # old.save(&path)?;
    /// let weights = Pretrained::open(&[path], &varmap)?.hold_as(|_, _| WeightFormat::Q4K);
    /// let layer = nn::linear(256, 4, weights.constants(DType::F32, &Device::Cpu))?;
    /// # Ok::<(), msamp::Error>(())
    /// ```
    pub fn hold_as(
        self,
        choose: impl Fn(&str, WeightFormat) -> WeightFormat + Send + Sync + 'static,
    ) -> Self {
        Self { formats: Some(Arc::new(choose)), ..self }
    }

    /// The format in which [`Self::constants`] holds each matrix that has one, by name.
    pub fn formats(&self) -> Result<BTreeMap<String, WeightFormat>> {
        let named = |name: &String| {
            Some(self.format_of(name).transpose()?.map(|format| (name.clone(), format)))
        };
        self.origin.stored.keys().filter_map(named).collect()
    }

    fn format_of(&self, name: &str) -> Result<Option<WeightFormat>> {
        let stored = self.stored(name)?;
        if stored.dims.len() != 2 || self.formats.is_none() && stored.gguf().is_none() {
            return Ok(None);
        }
        let own = stored.format()?;
        stored.format_for(self.formats.as_ref().map_or(own, |choose| choose(name, own))).map(Some)
    }

    /// A builder that makes every tensor a variable. It reads each when a layer asks for it.
    pub fn variables(&self, dtype: DType, device: &Device) -> VarBuilder<'static> {
        self.builder(Kind::Variable, dtype, device)
    }

    /// A builder that makes variables only of what [`Self::allow_new`] matches. With
    /// [`Self::hold_as`], the other matrices take a byte a weight or less.
    pub fn constants(&self, dtype: DType, device: &Device) -> VarBuilder<'static> {
        self.builder(Kind::Constant, dtype, device)
    }

    pub(crate) fn builder(&self, kind: Kind, dtype: DType, device: &Device) -> VarBuilder<'static> {
        // A VarMap leads to the files through its variables, but a model of constants has none.
        if kind != Kind::Variable {
            attached::set(&self.origin.varmap, &self.origin);
        }
        let builder = Builder { source: self.clone(), kind, model_dtype: dtype };
        VarBuilder::from_backend(Box::new(builder), dtype, device.clone())
    }

    /// What the model has read so far, and what it has not.
    pub fn report(&self) -> LoadReport {
        let (mut loaded, mut initialized) = (BTreeSet::new(), BTreeSet::new());
        for (_, given) in self.origin.all_given() {
            if given.kind == Kind::New { &mut initialized } else { &mut loaded }.insert(given.name);
        }
        LoadReport {
            unused: self
                .origin
                .stored
                .keys()
                .filter(|name| !loaded.contains(*name))
                .cloned()
                .collect(),
            loaded: loaded.into_iter().collect(),
            initialized: initialized.into_iter().collect(),
        }
    }

    /// Writes the whole model to one safetensors file, atomically.
    ///
    /// The variables have the dtypes that they were built with. As in
    /// [`Fp8Model::export`](crate::Fp8Model::export), a BF16 model with master weights is written in F32.
    /// [`Adapters`](crate::Adapters) are merged into their weights, in F32. Every other tensor of the files is
    /// copied, but an unused copy of an embedding table, such as a tied head, gets the trained table.
    pub fn export(&self, path: impl AsRef<Path>) -> Result<()> {
        Export::default().write(&self.into(), path.as_ref())
    }

    pub(crate) fn stored(&self, name: &str) -> Result<&Stored> {
        let missing =
            || Error::mismatch(name, "is a part of the model, but is not in its weight files");
        self.origin.stored.get(name).ok_or_else(missing)
    }

    /// The same files, with a `change` to the list of their tensors. No model has read from the result.
    pub(crate) fn changed(&self, change: impl FnOnce(&mut BTreeMap<String, Stored>)) -> Self {
        let mut stored = self.origin.stored.clone();
        change(&mut stored);
        Self { origin: Origin::new(stored, &self.origin.varmap), ..self.clone() }
    }

    /// Overwrites all the variables that the VarMap has already, or none.
    pub(crate) fn load_into_variables(&self) -> Result<()> {
        let variables = variables_of(&self.origin.varmap)?;
        let is_of_adapter =
            |name: &&String| peft::is_adapter_variable(name) || peft::is_low_rank(name);
        require_attached(self.origin.stored.keys().filter(is_of_adapter), &self.origin.varmap)?;
        for (name, var) in &variables {
            self.stored(name)?.check_assignable((var.dims(), var.dtype()))?;
        }
        variables.iter().try_for_each(|(name, var)| assign(var, &self.stored(name)?.read()?))
    }

    /// Takes the variables that the builders have made out of the VarMap again.
    pub(crate) fn take_back_variables(&self) {
        lock(self.origin.varmap.data()).retain(|_, var| self.origin.given(var.id()).is_none());
    }
}

/// Fails if one of `names` is not in `varmap`. They are those of adapters.
fn require_attached<'a>(
    mut names: impl Iterator<Item = &'a String>,
    varmap: &VarMap,
) -> Result<()> {
    let variables = lock(varmap.data());
    let Some(name) = names.find(|name| !variables.contains_key(*name)) else {
        return Ok(());
    };
    let reason = "belongs to an adapter that the model lacks: build the base model, attach the adapters, and \
                  then call `Fp8Model::load`";
    Err(Error::mismatch(name, reason))
}

impl std::fmt::Debug for Pretrained {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pretrained")
            .field("tensors", &self.origin.stored.len())
            .finish_non_exhaustive()
    }
}
