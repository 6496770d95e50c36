//! Carries packed gradients in a `GradStore`, whose entries must have their tensor's shape and dtype.
//!
//! Each forward takes a fresh, tiny variable as an operand: its carrier. Backward gives the carrier
//! a gradient whose own graph node owns the packed values. So the store keeps them alive exactly as
//! long as it lives, they are never copied, and stores of different forwards merge with `extend`.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use candle_core::backprop::GradStore;
use candle_core::op::BackpropOp;
use candle_core::{DType, Device, Tensor, TensorId};

use super::weak_map::WeakMap;
use super::{Slot, early};
use crate::autograd::graph::{self, CARRIER_DIMS, is_carrier};
use crate::autograd::modes::{self, CHECKING, NO_GRAD};
use crate::backend::{Array, Factor, HOST, SparseRows, device, tensors};
use crate::error::{Error, Result};
use crate::fp8::Encoding;
use crate::sync::{self, lock};

/// The value of a carrier's gradient, where the host can read it: too small to count in a norm, and
/// changed by any scaling.
const MARK: f32 = 1e-30;

static PARCELS: LazyLock<Mutex<WeakMap<Parcel>>> = LazyLock::new(Mutex::default);
static USERS: LazyLock<Mutex<WeakMap<Users>>> = LazyLock::new(Mutex::default);

/// The ids of the slots that a carrier's node reads in backward, or has gradients for.
type Users = Mutex<Vec<TensorId>>;

/// The node's backward must keep a clone.
#[derive(Clone)]
pub(crate) struct Carrier {
    pub tensor: Tensor,
    users: Arc<Users>,
}

impl Carrier {
    pub fn new(device: &Device, slots: Vec<TensorId>) -> Result<Self> {
        let carrier = Self { tensor: new_variable(device)?, users: Arc::new(Mutex::new(slots)) };
        lock(&USERS).insert(carrier.tensor.id(), &carrier.users);
        Ok(carrier)
    }

    /// Serves the slots of `other` too.
    pub fn absorb(&self, other: &Self) {
        lock(&self.users).append(&mut lock(&other.users));
    }

    /// The gradient to return for it, so that `piece` reaches the optimizer of `slot`.
    pub fn send(&self, slot: &Arc<Slot>, piece: Piece) -> Result<Tensor> {
        self.forward(vec![Contribution::new(slot, piece, None)])
    }

    /// The gradient to return for it, so that it carries `parcel`. An optimizer may update the slots at
    /// once, so the node must be done with their weights.
    pub fn forward(&self, parcel: Parcel) -> Result<Tensor> {
        holder(&self.tensor, early::offer(self.tensor.id(), parcel)?)
    }
}

/// The slots that a node of a graph serves, if it is a carrier.
pub(crate) fn slots_of(node: &Tensor) -> Option<Vec<TensorId>> {
    let users = is_carrier(node).then(|| lock(&USERS).get(node.id()))??;
    Some(lock(&users).clone())
}

pub(crate) enum Piece {
    Packed(Arc<Array>),
    /// Makes the packed gradient from factors that are smaller than it.
    Deferred(Box<dyn Fn() -> Result<Array> + Send + Sync>),
    Rows(SparseRows),
}

/// One forward's share of one weight's gradient.
pub(crate) struct Contribution {
    pub slot: Arc<Slot>,
    pub piece: Piece,
    /// A checksum of the factors of a piece that might have been deferred.
    factors_checksum: Option<u32>,
    /// A `HashMap` keeps no order.
    order: u64,
    seen: AtomicBool,
}

impl Contribution {
    fn new(slot: &Arc<Slot>, piece: Piece, factors_checksum: Option<u32>) -> Arc<Self> {
        static SENT: AtomicU64 = AtomicU64::new(0);
        slot.warn_if_unclaimed();
        slot.count_gradient();
        let (order, seen) = (SENT.fetch_add(1, Ordering::Relaxed), AtomicBool::new(false));
        Arc::new(Self { slot: slot.clone(), piece, factors_checksum, order, seen })
    }

    /// An order that does not depend on the threads. `None` where it would make the host wait.
    pub fn checksum(&self) -> Option<u32> {
        self.factors_checksum.or_else(|| match &self.piece {
            Piece::Packed(array) => array.checksum(),
            Piece::Rows(rows) => rows.checksum(),
            Piece::Deferred(_) => None,
        })
    }

    /// Notes that an optimizer has found this in a store, whether or not the weight is its own.
    pub fn mark_seen(&self, is_own: bool) {
        let was_seen = self.seen.swap(true, Ordering::Relaxed);
        if is_own {
            self.slot.note_used();
        } else if !was_seen {
            self.slot.note_passed_over();
        }
    }
}

impl Drop for Contribution {
    fn drop(&mut self) {
        self.slot.forget_gradient();
        // The first backward pass of a second derivative is dropped on purpose.
        if !*self.seen.get_mut() && !modes::second_order() && !std::thread::panicking() {
            self.slot.warn_of_unused_gradient();
        }
    }
}

pub(crate) type Parcel = Vec<Arc<Contribution>>;

fn new_variable(device: &Device) -> Result<Tensor> {
    let values = tensors::unread_storage(3, device)?;
    Ok(Tensor::from_storage(values, &CARRIER_DIMS, BackpropOp::none(), true))
}

/// How a forward that starts now packs the gradient of `slot`.
pub(crate) fn encoding(slot: &Slot) -> Encoding {
    let is_low_bit = slot.fp8().is_some() || slot.is_wanted(|wants| wants.packed);
    if is_low_bit && !CHECKING.get() { Encoding::ScaledE4m3 } else { Encoding::F32 }
}

/// The gradient that `product` makes of two factors.
///
/// A layer that is applied many times would hold a packed gradient for each. So once it has a few,
/// small factors are kept in their place. The optimizer gets the same bits either way.
pub(crate) fn contribution_of_product(
    slot: &Arc<Slot>,
    [dy, x]: [&Factor; 2],
    product: impl Fn(&Factor, &Factor) -> Result<Array> + Send + Sync + 'static,
) -> Result<Arc<Contribution>> {
    let is_small = 2 * (dy.size_in_bytes() + x.size_in_bytes()) < slot.shape.elem_count();
    let piece = if is_small && slot.live_gradients() >= 2 {
        // The caller's input may be written again before the step.
        let (dy, x) = (dy.clone(), x.unshared()?);
        Piece::Deferred(Box::new(move || product(&dy, &x)))
    } else {
        Piece::Packed(Arc::new(product(dy, x)?))
    };
    let checksum = if is_small { Factor::checksum([dy, x])? } else { None };
    Ok(Contribution::new(slot, piece, checksum))
}

/// A gradient for `carrier` whose graph node owns `parcel`.
fn holder(carrier: &Tensor, parcel: Parcel) -> Result<Tensor> {
    if graph::is_served_by_host(carrier) {
        return holder(&new_variable(&HOST)?, parcel);
    }
    let parcel = Arc::new(parcel);
    let owned = parcel.clone();
    let value = if device::is_queued(carrier.device()) {
        tensors::zeroed_storage(DType::F32, 3, carrier.device())?
    } else {
        tensors::copied_storage(&Tensor::new(&[MARK; 3], carrier.device())?)?
    };
    let holder = sync::with(&NO_GRAD, false, || {
        graph::attach("fp8-gradient", &[Some(carrier)], (value, &CARRIER_DIMS), move |_| {
            let _ = &owned;
            Err(Error::NoBackward { op: "an FP8 gradient", advice: "only first derivatives exist" })
        })
    })?;
    lock(&PARCELS).insert(holder.id(), &parcel);
    Ok(holder)
}

/// Everything that `grads` carries, in the order that it was computed.
///
/// Entries that the caller knows as its own are not looked at, which is faster.
pub(crate) fn receive(grads: &GradStore, is_own: impl Fn(TensorId) -> bool) -> Result<Parcel> {
    let mut received = Vec::new();
    let entries = grads.get_ids().filter(|&&id| !is_own(id)).filter_map(|&id| grads.get_id(id));
    for entry in entries.filter(|entry| is_carrier(entry)) {
        let parcel = holder_of(entry)?.and_then(|holder| lock(&PARCELS).get(holder));
        received.extend(parcel.ok_or(Error::AlteredGradients)?.iter().cloned());
    }
    received.sort_by_key(|contribution| contribution.order);
    Ok(received)
}

/// candle stores the holder, or `zeros + holder`. Anything else means that the entry was worked on.
fn holder_of(entry: &Tensor) -> Result<Option<TensorId>> {
    let holder = match entry.sorted_nodes()[..] {
        [holder, _carrier] => holder.id(),
        [_sum, holder, _carrier] if candle_adds_to_zeros() => holder.id(),
        _ => return Ok(None),
    };
    let is_marked = device::is_queued(entry.device())
        || entry.detach().flatten_all()?.to_dtype(DType::F32)?.to_vec1::<f32>()? == [MARK; 3];
    Ok(is_marked.then_some(holder))
}

/// Whether candle adds a variable's first gradient to zeros, instead of storing it as it is.
fn candle_adds_to_zeros() -> bool {
    fn probe() -> Result<bool> {
        let carrier = new_variable(&HOST)?;
        let holder = holder(&carrier, Vec::new())?;
        let (id, value) = (holder.id(), tensors::copied_storage(&Tensor::new(0f32, &HOST)?)?);
        let backward = move |_: graph::Backward| Ok(vec![Some(holder.clone())]);
        let loss = graph::attach("probe", &[Some(&carrier)], (value, &[]), backward)?;
        Ok(loss.backward()?.get(&carrier).is_some_and(|entry| entry.id() != id))
    }
    static ADDS: LazyLock<bool> = LazyLock::new(|| modes::shielded(probe).unwrap_or(true));
    *ADDS
}
