//! A VarMap holds tensors, not layers. So each `nn` layer keeps its weight in a slot that can be
//! found from the tensor's id, and `initialize` switches the slot.

mod claims;
mod keys;
mod mode;
mod rounding;

use std::any::Any;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use candle_core::{DType, Device, Shape, Tensor, TensorId};
pub(crate) use claims::{Claim, Wants};
use keys::Replaced;
pub(crate) use mode::Fp8Mode;
use rounding::Target;

use super::carrier::Carrier;
use super::mirror::Mirror;
use super::{Measured, Operand, Origin, early};
use crate::autograd::frozen::Frozen;
use crate::autograd::modes;
use crate::autograd::{attached, graph};
use crate::backend::{Fp8Weight, KeptCasts, Reading, Weight};
use crate::error::{Error, Result};
use crate::fp8::Grid;
use crate::sync::lock;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    Linear,
    Table,
    /// Never given a gradient. The forward may update it.
    Statistic,
}

/// What a weight of an adapter knows of that adapter.
#[derive(Clone)]
pub(crate) struct Adapts {
    pub base: Weak<Slot>,
    /// The settings that its values make sense under, and that its shape does not show. Checkpoints hold this text.
    pub settings: String,
}

struct State {
    weight: Weight,
    name: Option<String>,
    fp8: Option<Fp8Mode>,
    tied_head: Option<Fp8Mode>,
    /// For a weight of an adapter.
    adapts: Option<Adapts>,
    /// What `nn` has attached to its uses, by [`Role`].
    adapters: [Option<Arc<dyn Any + Send + Sync>>; 3],
    /// What its uses are trained for, by [`Role`].
    targets: [Option<Target>; 3],
    /// Whether it is a constant that `initialize` converts.
    follows_initialize: bool,
    /// The latest cast of each [`Operand`].
    health: [Option<Measured>; 3],
    live_gradients: usize,
    roles: [bool; 3],
    /// One entry for each optimizer that trains the slot.
    claims: Vec<Arc<Wants>>,
    replaced: Replaced,
    writes: u64,
}

pub(crate) struct Slot {
    /// The id and shape of the tensor that the layer was built with.
    pub id: TensorId,
    pub shape: Shape,
    /// The layer's: that tensor's, or its builder's under `weights_in_f16`.
    pub dtype: DType,
    /// Whether it was built under `weights_in_f16`.
    pub is_built_narrow: bool,
    pub device: Device,
    /// The files that the weight was loaded from, which stay open for as long as the layer lives.
    pub origin: Option<Arc<Origin>>,
    pub frozen: Arc<Frozen>,
    pub kept_casts: KeptCasts,
    pub mirror: Mirror,
    state: Mutex<State>,
}

/// Where one forward sends its weight gradient.
#[derive(Clone)]
pub(crate) enum Route {
    Nowhere,
    /// To this tensor, as any candle op would.
    Dense(Tensor),
    /// Packed, to this carrier.
    Carried(Carrier),
}

impl Route {
    pub fn trains(&self) -> bool {
        !matches!(self, Self::Nowhere)
    }

    /// What a node takes as operands for it.
    pub fn operands(&self) -> Vec<Tensor> {
        match self {
            Self::Nowhere => Vec::new(),
            Self::Dense(weight) => vec![weight.clone()],
            Self::Carried(carrier) => carrier.operands(),
        }
    }
}

impl Slot {
    /// A slot that no other layer shares.
    pub fn private(tensor: &Tensor) -> Arc<Self> {
        Self::new(tensor, None)
    }

    fn new(tensor: &Tensor, narrowed_from: Option<DType>) -> Arc<Self> {
        let state = State {
            weight: Weight::Tensor(tensor.clone()),
            name: None,
            fp8: None,
            tied_head: None,
            adapts: None,
            adapters: Default::default(),
            targets: Default::default(),
            follows_initialize: false,
            health: Default::default(),
            live_gradients: 0,
            roles: [false; 3],
            claims: Vec::new(),
            replaced: Replaced::default(),
            writes: 0,
        };
        Arc::new(Self {
            id: tensor.id(),
            shape: tensor.shape().clone(),
            dtype: narrowed_from.unwrap_or(tensor.dtype()),
            is_built_narrow: narrowed_from.is_some(),
            device: tensor.device().clone(),
            origin: attached::find(tensor.id()),
            frozen: Frozen::of(tensor.id()),
            kept_casts: KeptCasts::default(),
            mirror: Mirror::default(),
            state: Mutex::new(state),
        })
    }

    /// The slot of `tensor`, made if no living layer has one.
    pub fn join(tensor: &Tensor, role: Role) -> Arc<Self> {
        Self::join_as(tensor, role, None)
    }

    /// [`Self::join`] with the layer's dtype, if it is built under `weights_in_f16`.
    pub fn join_as(tensor: &Tensor, role: Role, narrowed_from: Option<DType>) -> Arc<Self> {
        let slot = attached::find_or(tensor.id(), || Self::new(tensor, narrowed_from));
        slot.state().roles[role as usize] = true;
        Origin::note_slot(tensor.id(), &slot);
        slot
    }

    /// Finds a slot by its first tensor, or by the master that replaced it.
    pub fn find(tensor: &Tensor) -> Option<Arc<Self>> {
        Self::find_by_id(tensor.id())
    }

    pub fn find_by_id(id: TensorId) -> Option<Arc<Self>> {
        attached::find(id)
    }

    /// The id under which optimizers know a variable.
    pub fn id_of(variable: &Tensor) -> TensorId {
        Self::find(variable).map_or(variable.id(), |slot| slot.id)
    }

    pub fn grid(&self) -> Grid {
        Grid::of(self.shape.dims())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn has(&self, role: Role) -> bool {
        self.state().roles[role as usize]
    }

    pub fn weight(&self) -> Weight {
        self.state().weight.clone()
    }

    /// The weight's values outside the graph, as exact as the slot has them.
    pub fn values(&self) -> Result<Tensor> {
        match self.weight() {
            Weight::Sharded(_) => Err(Error::Sharded { name: self.label() }),
            weight => weight.exact_values(),
        }
    }

    /// Gives a new slot the weight that its tensor stands for.
    pub(super) fn start_with(&self, weight: Weight) {
        self.state().weight = weight;
    }

    /// Gives a constant weight other values, which are on its device.
    pub fn replace_constant(&self, values: Tensor) {
        let mut state = self.state();
        (state.weight, state.writes) = (Weight::Tensor(values), state.writes + 1);
    }

    /// Whether the weight is a tensor of another dtype than the layer's, which candle's ops cannot use.
    pub fn is_narrowed(&self) -> bool {
        matches!(&self.state().weight, Weight::Tensor(tensor) if tensor.dtype() != self.dtype)
    }

    pub fn fp8(&self) -> Option<Fp8Mode> {
        self.state().fp8
    }

    /// Known once `initialize` has seen the slot.
    pub fn name(&self) -> Option<String> {
        self.state().name.clone()
    }

    /// For a message.
    pub fn label(&self) -> String {
        self.name().unwrap_or_else(|| format!("the weight of {:?}", self.shape))
    }

    pub fn set_name(&self, name: &str) {
        self.state().name = Some(name.to_owned());
    }

    pub fn adapter<T: Any + Send + Sync>(&self, role: Role) -> Option<Arc<T>> {
        self.state().adapters[role as usize].clone()?.downcast().ok()
    }

    pub fn has_adapter(&self) -> bool {
        self.state().adapters.iter().any(Option::is_some)
    }

    pub fn set_adapter(&self, role: Role, adapter: Option<Arc<dyn Any + Send + Sync>>) {
        let _dropped_after_the_lock =
            std::mem::replace(&mut self.state().adapters[role as usize], adapter);
    }

    pub fn adapts(&self) -> Option<Adapts> {
        self.state().adapts.clone()
    }

    pub fn set_adapts(&self, adapts: Option<Adapts>) {
        self.state().adapts = adapts;
    }

    pub fn is_adapter(&self) -> bool {
        self.state().adapts.is_some()
    }

    pub fn is_sharded(&self) -> bool {
        matches!(self.state().weight, Weight::Sharded(_))
    }

    /// Replaces the weight by the FP8 copy of a master that the ranks hold between them.
    pub fn set_gathered(&self, codes: Fp8Weight) {
        self.state().weight = Weight::Sharded(codes);
    }

    /// The packed gradients that stores now hold for it.
    pub fn live_gradients(&self) -> usize {
        self.state().live_gradients
    }

    pub(super) fn count_gradient(&self) {
        self.state().live_gradients += 1;
    }

    pub(super) fn forget_gradient(&self) {
        self.state().live_gradients -= 1;
    }

    pub fn record(&self, operand: Operand, health: Measured) {
        self.state().health[operand as usize] = Some(health);
    }

    /// What [`Self::take_health`] needs fetched.
    pub fn health_readings(&self) -> Vec<Reading> {
        self.state().health.iter().flatten().map(|measured| measured.counts.clone()).collect()
    }

    /// The casts since the last call, by [`Operand`].
    pub fn take_health(&self) -> [Option<Measured>; 3] {
        std::mem::take(&mut self.state().health)
    }

    /// The route of a forward that can pack its gradient in the way that `want` names.
    pub fn route(self: &Arc<Self>, want: impl Fn(&Wants) -> bool) -> Result<Route> {
        self.refuse_foreign_step()?;
        let trains = !self.frozen.is_set();
        let carried = || Carrier::of_slot(self).map(Route::Carried);
        Ok(match self.weight() {
            Weight::Tensor(tensor) if trains && graph::tracks(&tensor) => {
                if self.is_wanted(want) || self.fp8().is_some() || tensor.dtype() != self.dtype {
                    carried()?
                } else {
                    Route::Dense(tensor)
                }
            }
            Weight::Sharded(_) if trains && !modes::current().no_grad => carried()?,
            _ => {
                if self.is_updated_early() {
                    early::note_constant_read(self.id);
                }
                Route::Nowhere
            }
        })
    }
}

impl std::fmt::Debug for Slot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mode = if self.fp8().is_some() { ", fp8" } else { "" };
        write!(f, "Weight[{:?}; {}{mode}]", self.shape, self.dtype.as_str())
    }
}
