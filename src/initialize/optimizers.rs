use std::collections::HashSet;

use candle_core::backprop::GradStore;
use candle_core::{Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW, VarMap};

use crate::error::{Error, Result};
use crate::fp8::OptLevel;
use crate::optim::{Adam, AdamW, AnyAdam, DsAdam, FusedAdam, LbAdam, LbAdamW};

mod private {
    pub trait Sealed {}
}

/// What [`initialize`](crate::initialize) takes as an optimizer.
pub trait IntoLowBit: private::Sealed {
    /// What the optimizer comes back as.
    type Output;

    #[doc(hidden)]
    fn into_engine(self, varmap: &VarMap) -> Result<AnyAdam>;

    #[doc(hidden)]
    fn from_engine(optimizer: AnyAdam) -> Self::Output;
}

macro_rules! mapping {
    ($($from:ty => $to:ident, $into_engine:expr;)+) => {$(
        impl private::Sealed for $from {}

        impl IntoLowBit for $from {
            type Output = $to;

            fn into_engine(self, varmap: &VarMap) -> Result<AnyAdam> {
                let convert: fn(Self, &VarMap) -> Result<AnyAdam> = $into_engine;
                convert(self, varmap)
            }

            fn from_engine(optimizer: AnyAdam) -> $to {
                $to::around(optimizer)
            }
        }
    )+};
}

// `Option` has this one implementation, so that a bare `None` needs no type.
mapping! {
    Adam => LbAdam, |front, _| Ok(front.into());
    AdamW => LbAdamW, |front, _| Ok(front.into());
    FusedAdam => DsAdam, |front, _| Ok(front.into());
    candle_nn::AdamW => LbAdamW, from_candle;
    candle_nn::SGD => LbAdamW, |_, _| Err(Error::UnsupportedOptimizer { name: "SGD" });
    Option<candle_nn::AdamW> => LbAdamW, |optimizer, varmap| match optimizer {
        Some(optimizer) => from_candle(optimizer, varmap),
        None => AdamW::from_varmap(varmap, ParamsAdamW::default()).map(AnyAdam::from),
    };
}

/// candle's AdamW hides its variables and its step count. Its `Debug` text gives the counts, and
/// [`owns`] finds the variables.
fn from_candle(mut optimizer: candle_nn::AdamW, varmap: &VarMap) -> Result<AnyAdam> {
    let text = format!("{optimizer:?}");
    let steps =
        text.rsplit_once("step_t: ").and_then(|(_, rest)| rest.split(',').next()?.parse().ok());
    match steps {
        Some(0) => {}
        Some(steps) => return Err(Error::OptimizerAlreadyStepped { steps }),
        None => return Err(Error::UnsupportedOptimizer { name: "this release of candle's AdamW" }),
    }
    let (mut owned, mut seen) = (Vec::new(), HashSet::new());
    for var in varmap.all_vars() {
        if var.dtype().is_float() && seen.insert(var.id()) && owns(&mut optimizer, &var)? {
            owned.push(var);
        }
    }
    let count = text.matches("first_moment").count().abs_diff(owned.len());
    if count > 0 {
        return Err(Error::ForeignVariables { count });
    }
    let mut ours = AnyAdam::build(owned, optimizer.params().clone().into(), OptLevel::O0)?;
    ours.preset(|options| options.global_step = true)?;
    Ok(ours)
}

/// A step with a gradient of the wrong shape fails, before anything is written, exactly when the
/// optimizer owns the variable.
fn owns(optimizer: &mut candle_nn::AdamW, var: &Var) -> Result<bool> {
    let mut probe = GradStore::default();
    probe.insert(var, Tensor::zeros(vec![0; var.rank() + 1], var.dtype(), var.device())?);
    Ok(optimizer.step(&probe).is_err())
}
