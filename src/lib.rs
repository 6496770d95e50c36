//! FP8 mixed-precision training for [candle](https://github.com/huggingface/candle).
//!
//! Build the model with [`nn`] in place of `candle_nn`, and pass it through [`initialize()`]. The
//! training loop does not change.
//!
//! ```
//! use candle_core::{DType, Device, Tensor};
//! use msamp::nn::{Module, Optimizer};
//! use msamp::{OptLevel, nn};
//!
//! let varmap = nn::VarMap::new();
//! let model = nn::linear(16, 4, nn::VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu))?;
//! let optimizer = nn::AdamW::new_lr(varmap.all_vars(), 1e-2)?;
//!
//! let (fp8, mut optimizer) = msamp::initialize(&varmap, optimizer, OptLevel::O2)?;
//! assert_eq!(fp8.report().converted, ["weight"]);
//!
//! let x = Tensor::ones((8, 16), DType::F32, &Device::Cpu)?;
//! optimizer.backward_step(&model.forward(&x)?.sqr()?.mean_all()?)?;
//! # Ok::<(), msamp::Error>(())
//! ```

#![deny(unsafe_code)]

mod autograd;
mod backend;
mod check;
pub mod distributed;
mod error;
mod file;
mod fp8;
mod initialize;
#[expect(unsafe_code, reason = "vector instructions, and buffers that threads fill")]
mod kernels;
pub mod models;
pub mod nn;
pub mod optim;
mod param;
mod sync;
mod weights;

pub use backend::{SelfCheckReport, self_check};
pub use check::{GradientReport, check_gradients};
pub use error::{Error, Result};
pub use file::write_atomically;
pub use fp8::{OptLevel, Recipe, WeightFormat};
pub use initialize::{
    Config, Fp8Model, IntoLowBit, LeftReason, Model, Report, initialize, initialize_with,
};
pub use nn::scaled::{Fp8Format, ScaledTensor};
pub use param::marker::backward;
pub use weights::{Adapters, Base, LoadReport, Pretrained, quantize_for};
