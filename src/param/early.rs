//! Hands packed gradients to an optimizer while backward is still running.

use std::cell::RefCell;
use std::sync::Arc;

use candle_core::TensorId;

use super::Parcel;
use crate::error::Result;

/// Is given each carrier's id and parcel, and returns what the store is still to hold.
pub(crate) type Taker = Arc<dyn Fn(TensorId, Parcel) -> Result<Parcel>>;

thread_local! {
    static TAKER: RefCell<Option<Taker>> = const { RefCell::new(None) };
    static CONSTANT_READS: RefCell<Option<Vec<TensorId>>> = const { RefCell::new(None) };
}

/// Runs a backward `pass` on this thread with `taker`, in place of an outer pass's.
pub(crate) fn with_taker<R>(taker: Option<Taker>, pass: impl FnOnce() -> R) -> R {
    crate::sync::with_owned(&TAKER, taker, pass).0
}

/// What is left of `parcel` once this thread's taker has seen it.
pub(super) fn offer(carrier: TensorId, parcel: Parcel) -> Result<Parcel> {
    match TAKER.with_borrow(Clone::clone) {
        Some(taker) => taker(carrier, parcel),
        None => Ok(parcel),
    }
}

/// Runs `work`, and lists the slots that it read as constants although backward may update them.
pub(crate) fn constant_reads<R>(work: impl FnOnce() -> R) -> (R, Vec<TensorId>) {
    let (result, slots) = crate::sync::with_owned(&CONSTANT_READS, Some(Vec::new()), work);
    (result, slots.unwrap_or_default())
}

pub(super) fn note_constant_read(slot: TensorId) {
    CONSTANT_READS.with_borrow_mut(|slots| slots.iter_mut().for_each(|slots| slots.push(slot)));
}
