//! Carries packed gradients in a `GradStore`, whose entries must have their tensor's shape and dtype.
//!
//! Each forward takes a fresh, tiny variable as an operand: its carrier. Backward gives the carrier
//! a gradient whose own graph node owns the packed values. So the store keeps them alive exactly as
//! long as it lives, they are never copied, and stores of different forwards merge with `extend`.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, TensorId, Var};

use super::weak_map::WeakMap;
use super::{Slot, graph, lock};
use crate::array::{Array, SparseRows};
use crate::context::{self, CHECKING, NO_GRAD};
use crate::error::{Error, Result};
use crate::host;
use crate::kernels::blocks::Encoding;

/// A shape that no model uses marks a carrier. candle allows at most eight dimensions.
const DIMS: [usize; 8] = [1, 1, 1, 1, 1, 1, 1, 3];

/// The value of a carrier's gradient on the CPU: too small to count in a norm, and changed by any
/// scaling.
const MARK: f32 = 1e-30;

static PARCELS: LazyLock<Mutex<WeakMap<Parcel>>> = LazyLock::new(Mutex::default);

pub(crate) enum Term {
    Packed(Arc<Array>),
    /// Makes the packed gradient from factors that are smaller than it.
    Deferred(Box<dyn Fn() -> Result<Array> + Send + Sync>),
    Rows(SparseRows),
}

/// One forward's share of one weight's gradient.
pub(crate) struct Contribution {
    pub slot: Arc<Slot>,
    pub term: Term,
    /// A checksum of the factors of a term that might have been deferred.
    pub factors_checksum: Option<u32>,
    /// A `HashMap` keeps no order.
    order: u64,
    seen: AtomicBool,
}

impl Contribution {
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
        self.slot.state().live_gradients -= 1;
        // The first backward pass of a second derivative is dropped on purpose.
        if !*self.seen.get_mut() && !context::second_order() && !std::thread::panicking() {
            self.slot.warn_of_unused_gradient();
        }
    }
}

type Parcel = Vec<Arc<Contribution>>;

pub(crate) fn new(device: &Device) -> Result<Tensor> {
    Ok(Var::zeros(&DIMS[..], DType::F32, device)?.into_inner())
}

/// How a forward that starts now packs its weight gradient.
pub(crate) fn encoding() -> Encoding {
    if CHECKING.get() { Encoding::F32 } else { Encoding::ScaledE4m3 }
}

pub(crate) fn is_carrier(tensor: &Tensor) -> bool {
    tensor.dims() == DIMS
}

/// The gradient to return for `carrier`, so that `term` reaches the optimizer of `slot`.
pub(crate) fn send(carrier: &Tensor, slot: &Arc<Slot>, term: Term) -> Result<Tensor> {
    send_with_checksum(carrier, slot, term, None)
}

/// [`send`] for a gradient that `product` makes from factors of `factor_bytes`.
///
/// A layer that is applied many times would hold a packed gradient for each. So once it has a few,
/// small factors are kept in their place. The optimizer gets the same bits either way, and orders
/// them by `checksum`, which gives `None` where the host cannot read the factors.
pub(crate) fn send_product(
    (carrier, slot): (&Tensor, &Arc<Slot>),
    factor_bytes: usize,
    checksum: impl FnOnce() -> Result<Option<u32>>,
    product: impl Fn() -> Result<Array> + Send + Sync + 'static,
) -> Result<Tensor> {
    let is_small = may_defer(slot, factor_bytes);
    let is_crowded = slot.state().live_gradients >= 2;
    let term = if is_small && is_crowded {
        Term::Deferred(Box::new(product))
    } else {
        Term::Packed(Arc::new(product()?))
    };
    send_with_checksum(carrier, slot, term, if is_small { checksum()? } else { None })
}

pub(crate) fn may_defer(slot: &Slot, factor_bytes: usize) -> bool {
    2 * factor_bytes < slot.shape.elem_count()
}

fn send_with_checksum(
    carrier: &Tensor,
    slot: &Arc<Slot>,
    term: Term,
    factors_checksum: Option<u32>,
) -> Result<Tensor> {
    static SENT: AtomicU64 = AtomicU64::new(0);
    slot.warn_if_unclaimed();
    slot.state().live_gradients += 1;
    let contribution = Contribution {
        slot: slot.clone(),
        term,
        factors_checksum,
        order: SENT.fetch_add(1, Ordering::Relaxed),
        seen: AtomicBool::new(false),
    };
    forward(carrier, vec![Arc::new(contribution)])
}

/// The gradient to return for `carrier`, so that it carries what another store received.
pub(crate) fn forward(carrier: &Tensor, parcel: Parcel) -> Result<Tensor> {
    let parcel = Arc::new(parcel);
    let owned = parcel.clone();
    let value = match carrier.device() {
        Device::Cpu => host::storage(vec![MARK; 3], DType::F32),
        _ => host::copied_storage(carrier)?,
    };
    let holder = context::with(&NO_GRAD, false, || {
        graph::attach("fp8-gradient", &[Some(carrier)], (value, &DIMS), move |_| {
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
    // Reading the value on another device would make the host wait for it.
    let is_marked =
        !entry.device().is_cpu() || host::with_f32([entry], |[values]| values == [MARK; 3])?;
    Ok(is_marked.then_some(holder))
}

/// Whether candle adds a variable's first gradient to zeros, instead of storing it as it is.
fn candle_adds_to_zeros() -> bool {
    fn probe() -> Result<bool> {
        let carrier = new(&Device::Cpu)?;
        let holder = forward(&carrier, Vec::new())?;
        let (id, value) = (holder.id(), host::storage(vec![0.0], DType::F32));
        let backward = move |_: graph::Backward| Ok(vec![Some(holder.clone())]);
        let loss = graph::attach("probe", &[Some(&carrier)], (value, &[]), backward)?;
        Ok(loss.backward()?.get(&carrier).is_some_and(|entry| entry.id() != id))
    }
    static ADDS: LazyLock<bool> = LazyLock::new(|| context::shielded(probe).unwrap_or(true));
    *ADDS
}
