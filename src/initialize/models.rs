use candle_core::Var;
use candle_nn::VarMap;

use super::{Fp8Model, Report};
use crate::backend::Weight;
use crate::error::{Error, Result};
use crate::fp8::OptLevel;
use crate::nn::{Fp8Linear, Linear};
use crate::sync::lock;

mod private {
    pub trait Sealed {}
    impl Sealed for &candle_nn::VarMap {}
    impl Sealed for &mut candle_nn::VarMap {}
    impl Sealed for candle_nn::Linear {}
    impl Sealed for crate::nn::Linear {}
}

/// What [`initialize`](crate::initialize) takes as a model: a VarMap or one linear layer.
pub trait Model: private::Sealed {
    /// What the model comes back as.
    type Output;

    /// The variables by name, and the layer if the model is one.
    #[doc(hidden)]
    fn open(self) -> Result<(VarMap, Option<Linear>)>;

    #[doc(hidden)]
    fn close(varmap: VarMap, layer: Option<Linear>, report: Report) -> Result<Self::Output>;
}

macro_rules! whole_model {
    ($($type:ty),+) => {$(
        impl Model for $type {
            type Output = Fp8Model;

            fn open(self) -> Result<(VarMap, Option<Linear>)> {
                Ok((self.clone(), None))
            }

            fn close(varmap: VarMap, _: Option<Linear>, report: Report) -> Result<Fp8Model> {
                Ok(Fp8Model::with_report(varmap, report))
            }
        }
    )+};
}
whole_model!(&VarMap, &mut VarMap);

macro_rules! single_layer {
    ($($type:ty),+) => {$(
        impl Model for $type {
            type Output = Fp8Linear;

            fn open(self) -> Result<(VarMap, Option<Linear>)> {
                let layer = Linear::from(self);
                Ok((variables_of(&layer)?, Some(layer)))
            }

            fn close(varmap: VarMap, layer: Option<Linear>, report: Report) -> Result<Fp8Linear> {
                let master = lock(varmap.data()).remove("weight");
                // A layer that F16 cannot hold has drawn a warning, and trains as it is, as a baseline does.
                let is_left = report.level == OptLevel::O0 || report.left.iter().any(|(_, reason)| reason.is_range());
                let converted = layer.filter(|layer| layer.slot.fp8().is_some() || is_left).zip(master);
                converted.map(|(layer, master)| Fp8Linear { layer, master }).ok_or(Error::NoLinearLayers)
            }
        }
    )+};
}
single_layer!(candle_nn::Linear, Linear);

fn variables_of(layer: &Linear) -> Result<VarMap> {
    let weight = match layer.slot.weight() {
        Weight::Tensor(weight) if weight.is_variable() => weight,
        _ => {
            return Err(Error::NothingToTrain);
        }
    };
    let varmap = VarMap::new();
    for (name, tensor) in [("weight", Some(&weight)), ("bias", layer.bias())] {
        if let Some(tensor) = tensor.filter(|tensor| tensor.is_variable()) {
            lock(varmap.data()).insert(name.to_owned(), Var::from_tensor(tensor)?);
        }
    }
    Ok(varmap)
}
