//! Carries packed gradients in a `GradStore`, whose entries must have their tensor's shape and dtype.
//!
//! Each forward takes a fresh, tiny variable as an operand: its carrier. Backward gives the carrier
//! a gradient whose own graph node owns the packed values. So the store keeps them alive exactly as
//! long as it lives, they are never copied, and stores of different forwards merge with `extend`.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, TensorId, Var};

use super::weak_map::WeakMap;
use super::{Slot, graph, lock};
use crate::array::{Array, SparseRows};
use crate::context::{self, NO_GRAD};
use crate::error::{Error, Result};
use crate::host;

/// A shape that no model uses marks a carrier. candle allows at most eight dimensions.
const DIMS: [usize; 8] = [1, 1, 1, 1, 1, 1, 1, 3];

static PARCELS: LazyLock<Mutex<WeakMap<Parcel>>> = LazyLock::new(Mutex::default);

pub(crate) enum Term {
    Packed(Arc<Array>),
    Rows(SparseRows),
}

/// One forward's share of one weight's gradient.
pub(crate) struct Contribution {
    pub slot: Arc<Slot>,
    pub term: Term,
    /// Fixes the order of summation, which a `HashMap` would not.
    order: u64,
}

type Parcel = Vec<Arc<Contribution>>;

pub(crate) fn new(device: &Device) -> Result<Tensor> {
    Ok(Var::zeros(&DIMS[..], DType::F32, device)?.into_inner())
}

pub(crate) fn is_carrier(tensor: &Tensor) -> bool {
    tensor.dims() == DIMS
}

/// The gradient to return for `carrier`, so that `term` reaches the optimizer of `slot`.
pub(crate) fn send(carrier: &Tensor, slot: &Arc<Slot>, term: Term) -> Result<Tensor> {
    static SENT: AtomicU64 = AtomicU64::new(0);
    slot.warn_if_unclaimed();
    let order = SENT.fetch_add(1, Ordering::Relaxed);
    forward(carrier, vec![Arc::new(Contribution { slot: slot.clone(), term, order })])
}

/// The gradient to return for `carrier`, so that it carries what another store received.
pub(crate) fn forward(carrier: &Tensor, parcel: Parcel) -> Result<Tensor> {
    let parcel = Arc::new(parcel);
    let owned = parcel.clone();
    let value = host::copied_storage(carrier)?;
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
        // candle stores `zeros + holder`. Any other graph means that the entry was worked on.
        let parcel = match entry.sorted_nodes()[..] {
            [_sum, holder, _carrier] => lock(&PARCELS).get(holder.id()),
            _ => None,
        };
        received.extend(parcel.ok_or(Error::AlteredGradients)?.iter().cloned());
    }
    received.sort_by_key(|contribution| contribution.order);
    Ok(received)
}
