//! The named optimizers: a precision and a type of hyperparameters each, over [`AnyAdam`].

use candle_core::Var;
use candle_nn::{Optimizer, ParamsAdamW, VarMap};

use super::{AnyAdam, ParamsAdam, ParamsFusedAdam};
use crate::error::{Error, Result};
use crate::fp8::OptLevel;

/// Makes a newtype of [`AnyAdam`] an `Optimizer` that dereferences and converts to it.
macro_rules! optimizer_front {
    ($name:ident, $params:ty, $new:expr) => {
        impl candle_nn::Optimizer for $name {
            type Config = $params;

            fn new(vars: Vec<candle_core::Var>, config: $params) -> candle_core::Result<Self> {
                let new: fn(Vec<candle_core::Var>, $params) -> $crate::Result<AnyAdam> = $new;
                Ok(Self(new(vars, config)?))
            }

            fn step(
                &mut self,
                grads: &candle_core::backprop::GradStore,
            ) -> candle_core::Result<()> {
                self.0.step(grads)
            }

            fn learning_rate(&self) -> f64 {
                self.0.learning_rate()
            }

            fn set_learning_rate(&mut self, lr: f64) {
                self.0.set_learning_rate(lr);
            }

            fn backward_step(&mut self, loss: &candle_core::Tensor) -> candle_core::Result<()> {
                self.0.backward_step(loss)
            }
        }

        impl std::ops::Deref for $name {
            type Target = AnyAdam;
            fn deref(&self) -> &AnyAdam {
                &self.0
            }
        }

        impl std::ops::DerefMut for $name {
            fn deref_mut(&mut self) -> &mut AnyAdam {
                &mut self.0
            }
        }

        impl From<$name> for AnyAdam {
            fn from(front: $name) -> Self {
                front.0
            }
        }
    };
}
pub(crate) use optimizer_front;

macro_rules! front {
    ($(#[$doc:meta])* $name:ident, $params:ident, $view:ident, $level:ident) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name(AnyAdam);

        impl $name {
            /// An optimizer over all of `varmap`, which knows its variables' names.
            pub fn from_varmap(varmap: &VarMap, params: $params) -> Result<Self> {
                let mut optimizer = AnyAdam::build(varmap.all_vars(), params.into(), OptLevel::$level)?;
                optimizer.name_variables(varmap)?;
                Ok(Self(optimizer))
            }

            /// An optimizer with the default hyperparameters but for the learning rate.
            pub fn new_lr(vars: Vec<Var>, learning_rate: f64) -> candle_core::Result<Self> {
                Self::new(vars, $params { lr: learning_rate, ..Default::default() })
            }

            /// The hyperparameters.
            pub fn params(&self) -> &$params {
                &self.0.hyperparameters.$view
            }

            /// Replaces the hyperparameters. Invalid ones make the next step fail.
            pub fn set_params(&mut self, params: $params) {
                self.0.set_params(params.into());
            }
        }

        optimizer_front!($name, $params, |vars, config| AnyAdam::build(vars, config.into(), OptLevel::$level));
    };
}

front! {
    /// Adam with L2 weight decay and F32 moments.
    Adam, ParamsAdam, adam, O0
}
front! {
    /// AdamW with F32 moments: candle's update, fused and in place.
    AdamW, ParamsAdamW, adam_w, O0
}
front! {
    /// Adam with DeepSpeed's switches, `adam_w_mode` and `bias_correction`, and F32 moments.
    FusedAdam, ParamsFusedAdam, fused, O0
}
front! {
    /// The low-bit [`Adam`]. Built directly, it is at level O2.
    LbAdam, ParamsAdam, adam, O2
}
front! {
    /// The low-bit [`AdamW`]. Built directly, it is at level O2.
    LbAdamW, ParamsAdamW, adam_w, O2
}
front! {
    /// The low-bit [`FusedAdam`]. Built directly, it is at level O2.
    DsAdam, ParamsFusedAdam, fused, O2
}

macro_rules! low_bit {
    ($($name:ident),+) => {$(
        impl $name {
            /// Switches between O1 and O2. The next step converts the moments.
            pub fn set_level(&mut self, level: OptLevel) -> Result<()> {
                if level == OptLevel::O0 {
                    return Err(Error::UnsupportedOptLevel { level });
                }
                self.0.preset_at(level, |_| ())
            }

            pub(crate) fn around(optimizer: AnyAdam) -> Self {
                Self(optimizer)
            }
        }
    )+};
}
low_bit!(LbAdam, LbAdamW, DsAdam);
