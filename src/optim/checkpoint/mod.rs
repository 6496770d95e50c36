//! Checkpoints. `docs/checkpoints.md` gives the format.

mod load;
mod save;

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::Var;
use candle_nn::VarMap;
use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use super::engine::Counts;
use super::groups::Overrides;
use super::{AnyAdam, Options, ParamsFusedAdam};
use crate::context::Generator;
use crate::error::{Error, Result};
use crate::kernels::blocks::Encoding;
use crate::param::lock;

const FORMAT: &str = "msamp-checkpoint";
const VERSION: u64 = 1;
const WEIGHT: &str = "weight/";

/// Everything but the arrays, stored as JSON in the header.
#[derive(Serialize, Deserialize)]
struct Manifest {
    params: ParamsFusedAdam,
    options: Options,
    counts: Counts,
    dropout: Generator,
    variables: BTreeMap<String, Trained>,
}

#[derive(Serialize, Deserialize)]
struct Trained {
    steps: u64,
    group: Option<Overrides>,
    arrays: BTreeMap<String, Encoding>,
}

/// The tensors that hold the values and the scales of one array.
fn array_keys(array: &str, name: &str) -> [String; 2] {
    [format!("{array}/{name}"), format!("{array}_scales/{name}")]
}

fn stored_dtype(encoding: Encoding) -> Dtype {
    match encoding {
        Encoding::F64 => Dtype::F64,
        Encoding::F32 => Dtype::F32,
        Encoding::Bf16 => Dtype::BF16,
        Encoding::F16 | Encoding::ScaledF16 | Encoding::PositiveF16 => Dtype::F16,
        Encoding::ScaledE4m3 | Encoding::PositiveRoot8 => Dtype::U8,
    }
}

impl AnyAdam {
    /// Saves the optimizer's variables, its state and settings, and this thread's dropout
    /// generator, atomically. To include the variables that it does not train, use
    /// [`Fp8Model::save_checkpoint`](crate::Fp8Model::save_checkpoint).
    pub fn save_checkpoint(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save(None, path.as_ref())
    }

    /// Restores what [`Self::save_checkpoint`] wrote, or fails and changes nothing.
    ///
    /// The hyperparameters, options and groups become the file's. The precision (the level,
    /// `f32_master` and `second_moment_8bit`) stays this optimizer's, and the state is converted
    /// to it.
    pub fn load_checkpoint(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.load(None, path.as_ref())
    }

    /// The variables in a checkpoint, by name: the optimizer's, and the rest of `varmap`.
    fn saved_variables(&self, varmap: Option<&VarMap>) -> Result<BTreeMap<String, Var>> {
        self.require_names()?;
        let mut all: BTreeMap<_, _> =
            varmap.into_iter().flat_map(|varmap| lock(varmap.data()).clone()).collect();
        for parameter in &self.parameters {
            let other = all.insert(parameter.name.clone(), parameter.var.clone());
            if other.is_some_and(|other| other.id() != parameter.var.id()) {
                return Err(Error::mismatch(
                    &parameter.name,
                    "the optimizer's variable is not the model's",
                ));
            }
        }
        Ok(all)
    }
}
