//! How a builder gives a layer a weight in a format of its own, although a `VarBuilder` returns only tensors.
//!
//! Only the layers of `nn` ask in this way, so any other caller of the builder gets plain values.

use std::cell::RefCell;
use std::sync::Arc;

use candle_core::{DType, Tensor};

use super::{Role, Slot};
use crate::backend::{Weight, hollow};
use crate::error::{Error, Result};

struct Fetch {
    role: Role,
    /// The layer's.
    dtype: DType,
    served: Option<Arc<Slot>>,
}

thread_local! {
    static FETCH: RefCell<Option<Fetch>> = const { RefCell::new(None) };
}

/// Runs `get`, in which a layer asks its builder for its weight. It also gives the slot, if the builder made one.
pub(crate) fn of_layer<R>(
    role: Role,
    dtype: DType,
    get: impl FnOnce() -> R,
) -> (R, Option<Arc<Slot>>) {
    /// Ends the request after a panic too.
    struct Outer(Option<Fetch>);
    impl Drop for Outer {
        fn drop(&mut self) {
            FETCH.set(self.0.take());
        }
    }
    let _outer = Outer(FETCH.replace(Some(Fetch { role, dtype, served: None })));
    (get(), FETCH.take().and_then(|fetch| fetch.served))
}

pub(crate) fn is_for_a_layer() -> bool {
    FETCH.with_borrow(Option::is_some)
}

/// Answers the layer with `weight`, and gives its slot and the tensor by which it finds that. The tensor of a
/// quantized weight has no values. `note` sees it before the slot is made.
pub(crate) fn serve(weight: Weight, note: impl FnOnce(&Tensor)) -> Result<(Tensor, Arc<Slot>)> {
    let asked = FETCH.with_borrow(|fetch| fetch.as_ref().map(|fetch| (fetch.role, fetch.dtype)));
    let (role, dtype) =
        asked.ok_or_else(|| Error::internal("no layer has asked for this weight"))?;
    let tensor = match weight.quantized() {
        Some(blocks) => {
            let shell = Tensor::zeros((), dtype, blocks.device())?.broadcast_as(&blocks.dims())?;
            hollow::empty(&shell, 0)?;
            shell
        }
        None => weight.exact_values()?,
    };
    note(&tensor);
    let slot = Slot::join_as(&tensor, role, Some(dtype));
    if weight.quantized().is_some() {
        slot.start_with(weight);
    }
    FETCH.with_borrow_mut(|fetch| {
        fetch.iter_mut().for_each(|fetch| fetch.served = Some(slot.clone()))
    });
    Ok((tensor, slot))
}
