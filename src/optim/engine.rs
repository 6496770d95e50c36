use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use candle_core::backprop::GradStore;
use candle_core::{Device, Tensor, TensorId, Var};
use candle_nn::{Optimizer, VarMap};

use super::limits::LimitLog;
use super::parameter::{Accumulated, Parameter};
use super::params::Hyper;
use super::peers::Peers;
use super::{Options, ParamsFusedAdam, StepReport};
use crate::error::{Error, Result};
use crate::kernels::simd::Isa;
use crate::param::backward::first_order_backward;
use crate::param::{Slot, lock};
use crate::{OptLevel, host};

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Counts {
    pub applied: u64,
    pub skipped: u64,
    pub non_finite_in_a_row: u64,
}

/// The engine behind every optimizer of this crate, and the type that they all convert into, so
/// that a program can pick its precision at run time.
///
/// ```
/// # use candle_core::{DType, Device};
/// use msamp::optim::{AdamW, AnyAdam, ParamGroup, ParamsAdamW, Schedule};
/// # use msamp::{nn, OptLevel};
/// # let varmap = nn::VarMap::new();
/// # let layer = nn::linear(2, 2, nn::VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu))?;
/// # let use_fp8 = true;
/// let mut adamw = AdamW::from_varmap(&varmap, ParamsAdamW::default())?;
/// adamw.add_group(ParamGroup::no_decay_on_norms_and_biases())?;
/// adamw.configure(|options| {
///     options.max_grad_norm = Some(1.0);
///     options.schedule = Some(Schedule::cosine(100, 1_000));
/// })?;
/// let optimizer: AnyAdam = if use_fp8 {
///     msamp::initialize(&varmap, adamw, OptLevel::O2)?.1.into()
/// } else {
///     adamw.into()
/// };
/// # Ok::<(), msamp::Error>(())
/// ```
pub struct AnyAdam {
    /// Sorted by name, which fixes the order of sums.
    pub(crate) parameters: Vec<Parameter>,
    pub(super) positions: HashMap<TensorId, usize>,
    /// The memory of the variables, which a step writes and so must not also read as a gradient.
    pub(super) addresses: HashSet<usize>,
    /// The number of values in all the variables.
    pub(super) value_count: usize,
    /// The devices of the variables that are not on the CPU.
    pub(super) gpus: Vec<Device>,
    pub(crate) peers: Option<Arc<dyn Peers>>,
    pub(crate) isa: Isa,
    pub(crate) level: OptLevel,
    pub(crate) hyper: Hyper,
    pub(crate) options: Options,
    pub(crate) counts: Counts,
    pub(crate) micro_batches: u64,
    pub(super) warned_of_missing: bool,
    pub(super) warned_of_f16_gradient: AtomicBool,
    pub(super) limits: LimitLog,
    pub(crate) report: Option<StepReport>,
}

impl AnyAdam {
    /// Integer variables are dropped, as in candle, and so are repeats.
    pub(crate) fn build(vars: Vec<Var>, params: ParamsFusedAdam, level: OptLevel) -> Result<Self> {
        params.validate()?;
        let floats = vars.into_iter().filter(|var| var.dtype().is_float()).enumerate();
        let mut parameters = floats
            .map(|(position, var)| Parameter::new(var, position))
            .collect::<Result<Vec<_>>>()?;
        let mut seen = HashSet::new();
        parameters.retain(|parameter| seen.insert(parameter.id()));
        let mut engine = Self {
            parameters,
            positions: HashMap::new(),
            addresses: HashSet::new(),
            value_count: 0,
            gpus: Vec::new(),
            peers: None,
            isa: Isa::selected()?,
            level,
            hyper: params.into(),
            options: Options::default(),
            counts: Counts::default(),
            micro_batches: 0,
            warned_of_missing: false,
            warned_of_f16_gradient: AtomicBool::new(false),
            limits: LimitLog::default(),
            report: None,
        };
        // Converted layers know their names, which clash if they come from different models.
        let known = engine
            .parameters
            .iter()
            .filter_map(|own| Some((own.var.id(), own.slot()?.state().name.clone()?)));
        if engine.assign_names(known.collect()).is_err() {
            engine.reindex();
        }
        Ok(engine)
    }

    /// Must follow any change to the parameters, the level or the options.
    pub(crate) fn reindex(&mut self) {
        self.parameters.sort_by(|a, b| a.name.cmp(&b.name));
        self.parameters
            .iter_mut()
            .for_each(|parameter| parameter.renew_claim(self.level, &self.options));
        self.positions = self.parameters.iter().map(Parameter::id).zip(0..).collect();
        self.addresses =
            self.parameters.iter().map(|parameter| host::storage_address(&parameter.var)).collect();
        self.value_count = self.parameters.iter().map(|parameter| parameter.var.elem_count()).sum();
        self.gpus.clear();
        for device in self.parameters.iter().map(|parameter| parameter.var.device()) {
            if !device.is_cpu() && !self.gpus.iter().any(|known| known.same_device(device)) {
                self.gpus.push(device.clone());
            }
        }
    }

    pub(super) fn positions_on(&self, device: &Device) -> impl Iterator<Item = usize> {
        (0..self.parameters.len())
            .filter(|&at| self.parameters[at].var.device().same_device(device))
    }

    /// The number of ranks whose gradients a step averages.
    pub(super) fn world_size(&self) -> usize {
        self.peers.as_ref().map_or(1, |peers| peers.world_size())
    }

    /// Takes the names of the variables from `varmap`. Groups, checkpoints and repeatable rounding
    /// need names; `from_varmap` and `initialize` call this.
    pub fn name_variables(&mut self, varmap: &VarMap) -> Result<()> {
        let mut entries: Vec<_> =
            lock(varmap.data()).iter().map(|(name, var)| (name.clone(), var.id())).collect();
        // A variable under several names takes the first.
        entries.sort_by(|a, b| b.0.cmp(&a.0));
        self.assign_names(entries.into_iter().map(|(name, id)| (id, name)).collect())
    }

    /// Names a variable that is in no VarMap.
    pub fn name_variable(&mut self, var: &Var, name: &str) -> Result<()> {
        if !self.parameters.iter().any(|parameter| parameter.var.id() == var.id()) {
            return Err(Error::UnknownVariable { name: name.to_owned() });
        }
        self.assign_names(HashMap::from([(var.id(), name.to_owned())]))
    }

    fn assign_names(&mut self, names: HashMap<TensorId, String>) -> Result<()> {
        let mut seen = HashSet::new();
        for parameter in &self.parameters {
            let name = names.get(&parameter.var.id()).unwrap_or(&parameter.name);
            if !seen.insert(name) {
                return Err(Error::invalid(
                    format_args!("`{name}`"),
                    "the name of two variables",
                    "unique",
                ));
            }
        }
        for parameter in &mut self.parameters {
            names
                .get(&parameter.var.id())
                .into_iter()
                .for_each(|name| parameter.rename(name.clone()));
        }
        self.reindex();
        Ok(())
    }

    pub(crate) fn require_names(&self) -> Result<()> {
        let Some(parameter) = self.parameters.iter().find(|parameter| !parameter.named) else {
            return Ok(());
        };
        let expected = "named: build the optimizer with `from_varmap`, or call `name_variable`";
        Err(Error::invalid(format_args!("variable {}", parameter.name), "unnamed", expected))
    }

    pub(super) fn position(&self, name: &str) -> Result<usize> {
        let found = self.parameters.binary_search_by(|parameter| parameter.name.as_str().cmp(name));
        found.map_err(|_| Error::UnknownVariable { name: name.to_owned() })
    }

    pub(crate) fn position_of(&self, var: &Var) -> Option<usize> {
        self.positions.get(&Slot::find(var).map_or(var.id(), |slot| slot.id)).copied()
    }

    /// Changes the options, or leaves them as they were if the result is invalid. State that an
    /// option stores differently is converted by the next step.
    pub fn configure(&mut self, change: impl FnOnce(&mut Options)) -> Result<()> {
        let mut options = self.options.clone();
        change(&mut options);
        options.validate(self.level)?;
        self.options = options;
        self.reindex();
        Ok(())
    }

    /// The current options.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// O0 for a full-precision optimizer.
    pub fn level(&self) -> OptLevel {
        self.level
    }

    /// The names of the trained variables, sorted. One without a name shows as `#position`.
    pub fn variable_names(&self) -> impl Iterator<Item = &str> {
        self.parameters.iter().map(|parameter| parameter.name.as_str())
    }

    /// The steps that updated the weights.
    pub fn applied_steps(&self) -> u64 {
        self.counts.applied
    }

    /// The steps that did not.
    pub fn skipped_steps(&self) -> u64 {
        self.counts.skipped
    }

    /// The report of the latest step.
    pub fn last_report(&self) -> Option<&StepReport> {
        self.report.as_ref()
    }

    /// The bytes now held in moments, master copies and accumulated gradients.
    pub fn state_bytes(&self) -> usize {
        let bytes = |parameter: &Parameter| {
            let Accumulated { dense, rows } = &parameter.accumulated;
            let arrays = parameter.state.iter().flatten().chain(dense.as_deref());
            let rows = rows.as_ref().map_or(0, |rows| 4 * rows.count() * parameter.grid().cols);
            arrays.map(|array| array.size_in_bytes()).sum::<usize>() + rows
        };
        self.parameters.iter().map(bytes).sum()
    }

    /// The hyperparameters.
    pub fn params(&self) -> &ParamsFusedAdam {
        &self.hyper.fused
    }

    /// Replaces the hyperparameters. Invalid ones make the next step fail.
    pub fn set_params(&mut self, params: ParamsFusedAdam) {
        self.hyper = params.into();
    }
}

/// Built directly, it is at full precision.
impl Optimizer for AnyAdam {
    type Config = ParamsFusedAdam;

    fn new(vars: Vec<Var>, config: ParamsFusedAdam) -> candle_core::Result<Self> {
        Ok(Self::build(vars, config, OptLevel::O0)?)
    }

    fn step(&mut self, grads: &GradStore) -> candle_core::Result<()> {
        Ok(self.step_with_report(grads).map(drop)?)
    }

    fn learning_rate(&self) -> f64 {
        self.hyper.fused.lr
    }

    fn set_learning_rate(&mut self, lr: f64) {
        self.set_params(ParamsFusedAdam { lr, ..self.hyper.fused });
    }

    fn backward_step(&mut self, loss: &Tensor) -> candle_core::Result<()> {
        self.step(&first_order_backward(loss)?)
    }
}

impl std::fmt::Debug for AnyAdam {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("AnyAdam")
            .field("variables", &self.parameters.len())
            .field("level", &self.level)
            .field("params", &self.hyper.fused)
            .field("options", &self.options)
            .field("steps", &self.counts)
            .finish()
    }
}
