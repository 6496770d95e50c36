//! A VarMap holds tensors, not layers. So each `nn` layer keeps its weight in a slot that can be
//! found from the tensor's id, and `initialize` switches the slot.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, Weak};

use candle_core::{DType, Device, Shape, Tensor, TensorId};

use super::weak_map::WeakMap;
use super::{Measured, Operand, carrier, graph, lock};
use crate::array::Codes;
use crate::context::NO_GRAD;
use crate::error::{Result, warn};
use crate::kernels::cast::Fp8Tensor;
use crate::kernels::simd::Isa;

static SLOTS: LazyLock<Mutex<WeakMap<Slot>>> = LazyLock::new(Mutex::default);

/// The weights found with an unused gradient since an optimizer last used one.
static UNUSED_IN_A_ROW: AtomicU32 = AtomicU32::new(0);

#[derive(Clone, Copy)]
pub(crate) enum Role {
    Linear,
    Table,
    /// Updated by the forward, and never given a gradient.
    Statistic,
}

#[derive(Clone)]
pub(crate) enum Weight {
    Tensor(Tensor),
    /// A frozen or sharded weight, of which the layer keeps nothing else.
    Fp8(Codes),
}

/// How a converted layer multiplies.
#[derive(Clone, Copy)]
pub(crate) struct Fp8Mode {
    pub isa: Isa,
    pub exact: bool,
}

/// What an optimizer asks of the slots it trains.
#[derive(Clone, Copy, Default)]
pub(crate) struct Wants {
    /// A lookup's gradient as rows.
    pub rows: bool,
    /// The gradient of a head that is tied to a table as FP8.
    pub packed: bool,
    pub health: bool,
}

pub(crate) struct State {
    pub weight: Weight,
    pub name: Option<String>,
    pub fp8: Option<Fp8Mode>,
    pub frozen: bool,
    /// Trained although it is FP8: the ranks hold its master between them.
    pub sharded: bool,
    /// The latest cast of each [`Operand`].
    pub health: [Option<Measured>; 3],
    /// The packed gradients that stores now hold for it.
    pub live_gradients: usize,
    /// The weight's latest cast on the CPU, while a graph keeps that alive.
    latest_cast: Weak<Fp8Tensor>,
    roles: [bool; 3],
    /// One entry for each optimizer that trains the slot.
    claims: Vec<Arc<Wants>>,
    /// How many more of its gradients other optimizers may pass over before that draws a warning.
    /// Networks that train in turn do so for a while.
    patience: u32,
    warned: bool,
}

pub(crate) struct Slot {
    /// The id, shape and dtype of the tensor that the layer was built with.
    pub id: TensorId,
    pub shape: Shape,
    pub dtype: DType,
    pub device: Device,
    /// Each graph that keeps a cast of the weight on a GPU holds a clone.
    pub kept_casts: Arc<()>,
    state: Mutex<State>,
}

/// Where one forward sends its weight gradient.
pub(crate) enum Route {
    Nowhere,
    /// To this tensor, as any candle op would.
    Dense(Tensor),
    /// Packed, to this carrier.
    Carried(Tensor),
}

impl Route {
    pub fn operand(&self) -> Option<&Tensor> {
        match self {
            Self::Nowhere => None,
            Self::Dense(tensor) | Self::Carried(tensor) => Some(tensor),
        }
    }
}

impl Slot {
    /// A slot that no other layer shares.
    pub fn private(tensor: &Tensor) -> Arc<Self> {
        let state = State {
            weight: Weight::Tensor(tensor.clone()),
            name: None,
            fp8: None,
            frozen: false,
            sharded: false,
            health: Default::default(),
            live_gradients: 0,
            latest_cast: Weak::new(),
            roles: [false; 3],
            claims: Vec::new(),
            patience: 2,
            warned: false,
        };
        Arc::new(Self {
            id: tensor.id(),
            shape: tensor.shape().clone(),
            dtype: tensor.dtype(),
            device: tensor.device().clone(),
            kept_casts: Arc::default(),
            state: Mutex::new(state),
        })
    }

    /// The slot of `tensor`, made if no living layer has one.
    pub fn join(tensor: &Tensor, role: Role) -> Arc<Self> {
        let mut slots = lock(&SLOTS);
        let slot = slots.get(tensor.id()).unwrap_or_else(|| Self::private(tensor));
        slots.insert(tensor.id(), &slot);
        slot.state().roles[role as usize] = true;
        slot
    }

    /// Finds a slot by its first tensor, or by the master that replaced it.
    pub fn find(tensor: &Tensor) -> Option<Arc<Self>> {
        lock(&SLOTS).get(tensor.id())
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn has(&self, role: Role) -> bool {
        self.state().roles[role as usize]
    }

    pub fn weight(&self) -> Weight {
        self.state().weight.clone()
    }

    pub fn fp8(&self) -> Option<Fp8Mode> {
        self.state().fp8
    }

    pub fn replace_weight(self: &Arc<Self>, master: &Tensor) {
        lock(&SLOTS).insert(master.id(), self);
        self.state().weight = Weight::Tensor(master.clone());
    }

    pub fn is_wanted(&self, want: impl Fn(&Wants) -> bool) -> bool {
        self.state().claims.iter().any(|claim| want(claim))
    }

    pub fn record(&self, operand: Operand, health: Measured) {
        self.state().health[operand as usize] = Some(health);
    }

    /// `cast`, or the equal one that an earlier forward still keeps.
    pub fn share_cast(&self, cast: Fp8Tensor) -> Arc<Fp8Tensor> {
        let earlier = self.state().latest_cast.upgrade();
        let is_equal = |own: &Arc<Fp8Tensor>| own.decode == cast.decode && own.codes == cast.codes;
        let shared = earlier.filter(is_equal).unwrap_or_else(|| Arc::new(cast));
        self.state().latest_cast = Arc::downgrade(&shared);
        shared
    }

    /// The route of a forward that can pack its gradient in the way that `want` names.
    pub fn route(&self, want: impl Fn(&Wants) -> bool) -> Result<Route> {
        let wanted = self.is_wanted(want);
        let state = self.state();
        Ok(match &state.weight {
            Weight::Tensor(tensor) if graph::tracks(tensor) && !state.frozen => {
                if wanted || state.fp8.is_some() {
                    Route::Carried(carrier::new(&self.device)?)
                } else {
                    Route::Dense(tensor.clone())
                }
            }
            Weight::Fp8(_) if state.sharded && !NO_GRAD.get() => {
                Route::Carried(carrier::new(&self.device)?)
            }
            _ => Route::Nowhere,
        })
    }

    /// candle's optimizers cannot see a packed gradient, and would skip the weight in silence.
    pub fn warn_if_unclaimed(&self) {
        let mut state = self.state();
        if state.claims.is_empty() && !std::mem::replace(&mut state.warned, true) {
            let name = state.name.clone().unwrap_or_default();
            drop(state);
            warn(format_args!(
                "`{name}` has an FP8 gradient but no optimizer from msamp::optim holds it, so it \
                 will not train: keep the optimizer that `initialize` returned"
            ));
        }
    }

    pub fn note_used(&self) {
        self.state().patience = 1000;
        UNUSED_IN_A_ROW.store(0, Ordering::Relaxed);
    }

    pub fn note_passed_over(&self) {
        let mut state = self.state();
        state.patience = state.patience.saturating_sub(1);
        if state.patience == 0 {
            drop(state);
            self.warn_of_unused_gradient();
        }
    }

    /// The optimizer that holds the slot is alive, but the gradient went elsewhere.
    pub fn warn_of_unused_gradient(&self) {
        // One dropped store would otherwise name every layer of the model.
        const NAMED: u32 = 4;
        let mut state = self.state();
        if state.claims.is_empty() || std::mem::replace(&mut state.warned, true) {
            return;
        }
        let name = state.name.clone().unwrap_or_else(|| format!("{:?}", self.shape));
        drop(state);
        if UNUSED_IN_A_ROW.fetch_add(1, Ordering::Relaxed) < NAMED {
            warn(format_args!(
                "a gradient of `{name}` was dropped unused, and perhaps those of other weights. If \
                 it should train, step the optimizer from msamp::optim that holds it: candle's \
                 optimizers cannot see FP8 or sparse gradients"
            ));
        }
    }
}

impl std::fmt::Debug for Slot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mode = if self.fp8().is_some() { ", fp8" } else { "" };
        write!(f, "Weight[{:?}; {}{mode}]", self.shape, self.dtype.as_str())
    }
}

/// An optimizer's hold on a slot. Once it is dropped, a table has ordinary gradients again.
pub(crate) struct Claim {
    pub slot: Arc<Slot>,
    wants: Arc<Wants>,
}

impl Claim {
    pub fn new(slot: Arc<Slot>, wants: Wants) -> Self {
        let wants = Arc::new(wants);
        slot.state().claims.push(wants.clone());
        Self { slot, wants }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.slot.state().claims.retain(|claim| !Arc::ptr_eq(claim, &self.wants));
    }
}
