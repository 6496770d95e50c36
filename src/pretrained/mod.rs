//! Starting from weight files that fit the model only in part, and writing them back whole.

mod builder;
pub(crate) mod export;
mod report;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Mutex};

use builder::Builder;
use candle_core::{DType, Device, TensorId};
use candle_nn::{VarBuilder, VarMap};
pub use report::LoadReport;

use crate::error::{Error, Result};
use crate::file::TensorFile;
use crate::optim::weight_prefix;
use crate::param::Slot;
use crate::sync::lock;

type Filter = Arc<dyn Fn(&str) -> bool + Send + Sync>;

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
    /// Each tensor's file and its key there, by the model's name for it.
    stored: Arc<BTreeMap<String, (Arc<TensorFile>, String)>>,
    varmap: VarMap,
    may_be_new: Vec<Filter>,
    seed: u64,
    log: Arc<Mutex<Log>>,
}

/// What the model has asked for.
#[derive(Default)]
struct Log {
    read: BTreeSet<String>,
    initialized: BTreeSet<String>,
    /// That of the latest builder.
    dtype: Option<DType>,
    /// A name that is asked for twice gives two tensors.
    constants: Vec<(String, TensorId)>,
}

impl Pretrained {
    /// Opens safetensors files: one, the shards of one model, or a checkpoint, of which only the weights
    /// are read. The model's variables will go into `varmap`.
    pub fn open(paths: &[impl AsRef<Path>], varmap: &VarMap) -> Result<Self> {
        if paths.is_empty() {
            return Err(Error::invalid("the list of weight files", "empty", "one or more paths"));
        }
        let mut stored = BTreeMap::new();
        for path in paths {
            let file = Arc::new(TensorFile::open(path.as_ref())?);
            let prefix = weight_prefix(&file)?;
            for key in file.names() {
                let Some(name) = key.strip_prefix(prefix) else { continue };
                if let Some((other, _)) =
                    stored.insert(name.to_owned(), (file.clone(), key.clone()))
                {
                    let [first, second] = [&other, &file].map(|own| own.path.display());
                    return Err(Error::mismatch(
                        name,
                        format!("both {first} and {second} have it"),
                    ));
                }
            }
        }
        Ok(Self {
            stored: Arc::new(stored),
            varmap: varmap.clone(),
            may_be_new: Vec::new(),
            seed: 0,
            log: Arc::default(),
        })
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

    /// A builder that makes every tensor a variable. It reads each when a layer asks for it.
    pub fn variables(&self, dtype: DType, device: &Device) -> VarBuilder<'static> {
        self.builder(false, dtype, device)
    }

    /// A builder that makes variables only of what [`Self::allow_new`] matches. Inside
    /// [`frozen_as_fp8`](crate::nn::frozen_as_fp8), the other Linear weights take one byte each.
    pub fn constants(&self, dtype: DType, device: &Device) -> VarBuilder<'static> {
        self.builder(true, dtype, device)
    }

    fn builder(&self, makes_constants: bool, dtype: DType, device: &Device) -> VarBuilder<'static> {
        lock(&self.log).dtype = Some(dtype);
        let builder = Builder { source: self.clone(), makes_constants };
        VarBuilder::from_backend(Box::new(builder), dtype, device.clone())
    }

    /// What the model has read so far, and what it has not.
    pub fn report(&self) -> LoadReport {
        let log = lock(&self.log);
        LoadReport {
            loaded: log.read.iter().cloned().collect(),
            initialized: log.initialized.iter().cloned().collect(),
            unused: self.stored.keys().filter(|name| !log.read.contains(*name)).cloned().collect(),
        }
    }

    pub(crate) fn varmap(&self) -> &VarMap {
        &self.varmap
    }

    /// The living layers whose weights are constants of these files.
    pub(crate) fn constant_slots(&self) -> Vec<(String, Arc<Slot>)> {
        let constants = lock(&self.log).constants.clone();
        constants
            .into_iter()
            .filter_map(|(name, id)| Some((name, Slot::of_constant(id)?)))
            .collect()
    }
}

impl std::fmt::Debug for Pretrained {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pretrained").field("tensors", &self.stored.len()).finish_non_exhaustive()
    }
}
