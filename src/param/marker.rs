//! What `msamp::backward` leaves under a weight whose gradient is packed.
//!
//! With no entry, a hand-written loop would pass the weight over in silence. A marker says that it is F32
//! and holds two F64 values, so that reading it fails. The first is infinite, for a loop that reads it all
//! the same. The second is a sum that `GradStore::extend` keeps true, and that any other edit spoils.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{CpuStorage, DType, Storage, Tensor};

use super::{Contribution, Parcel, Piece, Shown, carrier};
use crate::autograd::backward::{self as pass, Reader};
use crate::backend::{Array, HOST, hollow};
use crate::error::Result;
use crate::fp8::Encoding;

const DIMS: [usize; 8] = [1, 1, 1, 1, 1, 1, 1, 2];

/// `loss.backward()` at one byte a gradient, and on a stack that is large enough for any model.
///
/// The gradients of converted layers and low-bit embeddings stay packed, for the calls of
/// [the optimizer](crate::optim::AnyAdam): `step`, `accumulate`, `clip_grad_norm`, `grad_norm` and
/// `gradient`. Their entries in the store fail when they are read, and a step fails if one was scaled or
/// added by hand. A loop that does such things needs a plain `loss.backward()`.
///
/// candle walks the graph recursively, and overflows a 2 MiB thread at about 55 transformer layers
/// in an unoptimised build. The optimizers' `backward_step` grows the stack too.
///
/// # Errors
/// Those of candle, and [`Error::WrongGradient`](crate::Error::WrongGradient) in a model's first pass.
pub fn backward(loss: &Tensor) -> candle_core::Result<GradStore> {
    let mut grads = pass::run(loss, Reader::Program)?;
    let mut by_slot: HashMap<_, Parcel> = HashMap::new();
    for contribution in carrier::receive(&grads, |_| false)?.parcel {
        by_slot.entry(contribution.slot.id).or_default().push(contribution);
    }
    by_slot.into_values().try_for_each(|parcel| mark(&mut grads, parcel))?;
    Ok(grads)
}

/// `parcel` is all that `grads` carries for one weight.
fn mark(grads: &mut GradStore, mut parcel: Parcel) -> Result<()> {
    let slot = parcel[0].slot.clone();
    let keys = slot.keys();
    // What candle's own ops gave the variable is only a part of its gradient, so it joins the rest.
    for entry in keys.iter().filter_map(|key| grads.remove(key)).collect::<Vec<_>>() {
        slot.mirror.note_dense_term(&entry);
        let piece = Piece::Packed(Arc::new(Array::encoded(&entry, Encoding::F32)?));
        let contribution = Contribution::new(&slot, piece);
        carrier::add_to(grads, vec![contribution.clone()])?;
        parcel.push(contribution);
    }
    for contribution in &parcel {
        contribution.shown.get_or_init(|| Shown::Marker);
    }
    let marker = Tensor::zeros(&DIMS, DType::F32, &HOST)?;
    let values = vec![f64::INFINITY, tag(&parcel)];
    hollow::replace_storage(&marker, Storage::Cpu(CpuStorage::F64(values)));
    keys.iter().for_each(|key| drop(grads.insert(key, marker.clone())));
    Ok(())
}

/// A sum of whole numbers, which F64 adds exactly.
fn tag(parcel: &[Arc<Contribution>]) -> f64 {
    parcel.iter().map(|contribution| (1 + contribution.order % (1 << 32)) as f64).sum()
}

pub(crate) fn is_marker(entry: &Tensor) -> bool {
    entry.dims() == DIMS
}

/// Whether `marker` is the one of `parcel`, or the sum of those of its parts.
pub(crate) fn stands_for(marker: &Tensor, parcel: &[Arc<Contribution>]) -> bool {
    let values = marker.flatten_all().and_then(|flat| flat.to_vec1::<f64>());
    values.is_ok_and(|values| values == [f64::INFINITY, tag(parcel)])
}
