//! Takes variables' gradients past candle, which would add each to a fresh tensor of zeros.

use std::cell::RefCell;
use std::collections::HashMap;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, TensorId};

use crate::backend::tensors;

type Taken = HashMap<TensorId, Tensor>;

thread_local! {
    static TAKEN: RefCell<Option<Taken>> = const { RefCell::new(None) };
}

/// Runs the backward `pass`, and puts in its store what [`take`] was given meanwhile.
pub(super) fn around(pass: impl FnOnce() -> Result<GradStore>) -> Result<GradStore> {
    /// Puts back an outer pass's gradients, even on a panic.
    struct Outer(Option<Taken>);
    impl Drop for Outer {
        fn drop(&mut self) {
            TAKEN.set(self.0.take());
        }
    }
    let _outer = Outer(TAKEN.replace(Some(Taken::new())));
    let mut grads = pass()?;
    for (id, gradient) in TAKEN.take().unwrap_or_default() {
        let sum = plus(grads.get_id(id), gradient)?;
        grads.insert_id(id, sum);
    }
    Ok(grads)
}

/// Takes a gradient of `variable`, during [`around`].
pub(super) fn take(variable: &Tensor, gradient: Tensor) -> Result<()> {
    let earlier = TAKEN.with_borrow_mut(|taken| taken.as_mut()?.remove(&variable.id()));
    let sum = plus(earlier.as_ref(), gradient)?;
    TAKEN.with_borrow_mut(|taken| {
        taken.as_mut().expect("a first-order pass collects").insert(variable.id(), sum);
    });
    Ok(())
}

fn plus(earlier: Option<&Tensor>, gradient: Tensor) -> Result<Tensor> {
    Ok(match earlier {
        Some(earlier) => tensors::sum(earlier, &gradient)?,
        None => gradient,
    })
}
