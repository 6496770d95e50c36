//! One trained variable, and the optimizer's state for it.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, TensorId, Var};

use super::Options;
use super::groups::Overrides;
use crate::OptLevel;
use crate::array::{Array, SparseRows};
use crate::error::Result;
use crate::fp8::NoiseKey;
use crate::host;
use crate::kernels::blocks::{Encoding, Grid};
use crate::kernels::simd::Isa;
use crate::param::{Claim, Role, Slot, Stream, Wants, Weight, placeholder};

/// The arrays that Adam may keep, in the order of every `[_; ARRAYS.len()]`.
pub(crate) const ARRAYS: [&str; 4] = ["first", "second", "peak", "master"];
pub(crate) const MASTER: usize = 3;

/// The sum of the micro-batches so far. Rows stay rows, so that lazy mode still knows them.
#[derive(Default)]
pub(crate) struct Accumulated {
    pub dense: Option<Arc<Array>>,
    pub rows: Option<SparseRows>,
}

/// Which part of a weight this rank holds.
pub(crate) struct Shard {
    pub rows: Range<usize>,
    /// Of the whole weight.
    pub dims: Vec<usize>,
    /// The ids of the whole master, and of what took its place in the VarMap.
    pub master: TensorId,
    pub placeholder: TensorId,
}

pub(crate) struct Parameter {
    /// For a sharded weight, this rank's rows.
    pub var: Var,
    pub shard: Option<Shard>,
    /// The variable's name, or its position as `#n`.
    pub name: String,
    pub named: bool,
    pub noise: NoiseKey,
    pub stream: Stream,
    pub claim: Option<Claim>,
    /// Excluded from all low-bit storage.
    pub precise: bool,
    pub group: Option<Overrides>,
    /// The updates that this variable has had.
    pub steps: u64,
    /// Allocated by the first update.
    pub state: [Option<Array>; ARRAYS.len()],
    pub accumulated: Accumulated,
}

impl Parameter {
    /// A variable that `initialize` has replaced stands for its master.
    pub fn new(var: Var, position: usize) -> Result<Self> {
        let slot = Slot::find(&var);
        let var = match slot.as_ref().map(|slot| slot.weight()) {
            Some(Weight::Tensor(master)) => Var::from_tensor(&master)?,
            _ => var,
        };

        let mut parameter = Self {
            var,
            shard: None,
            name: format!("#{position}"),
            named: false,
            noise: NoiseKey::new(position as u64),
            stream: Stream::default(),
            claim: slot.map(|slot| Claim::new(slot, Wants::default())),
            precise: false,
            group: None,
            steps: 0,
            state: Default::default(),
            accumulated: Accumulated::default(),
        };

        placeholder::refuse(&parameter.name, &parameter.var)?;
        host::encoding(parameter.var.dtype())?;
        host::require_kernels(&parameter.name, parameter.var.device())?;
        parameter.stream = Stream::new(parameter.id(), &parameter.var)?;
        Ok(parameter)
    }

    pub fn rename(&mut self, name: String) {
        (self.noise, self.name, self.named) = (NoiseKey::new(0).named(&name), name, true);
    }

    pub fn slot(&self) -> Option<&Arc<Slot>> {
        self.claim.as_ref().map(|claim| &claim.slot)
    }

    /// The id by which packed gradients find this parameter.
    pub fn id(&self) -> TensorId {
        self.slot().map_or(self.var.id(), |slot| slot.id)
    }

    pub fn stream_key(&mut self) -> Result<u64> {
        self.stream.key(self.id(), &self.var)
    }

    pub fn restore_stream(&mut self, stream: Stream) {
        self.stream.restore(self.id(), &self.var, stream);
    }

    pub fn grid(&self) -> Grid {
        Grid::of(self.var.dims())
    }

    pub fn whole_dims(&self) -> &[usize] {
        self.shard.as_ref().map_or(self.var.dims(), |shard| &shard.dims)
    }

    /// The grid of the gradients that a backward pass gives.
    pub fn whole_grid(&self) -> Grid {
        Grid::of(self.whole_dims())
    }

    pub fn is_statistic(&self) -> bool {
        self.slot().is_some_and(|slot| slot.has(Role::Statistic))
    }

    /// Vectors are too small to be worth their rounding error.
    pub fn is_low_bit(&self, level: OptLevel) -> bool {
        level != OptLevel::O0 && self.var.rank() >= 2 && !self.precise
    }

    pub fn renew_claim(&mut self, level: OptLevel, options: &Options) {
        let low_bit = self.is_low_bit(level);
        let slot = self.slot().cloned().or_else(|| Slot::find(&self.var));
        self.claim = slot.map(|slot| {
            let table = slot.has(Role::Table) && self.var.rank() == 2;
            let rows = table && (low_bit || options.lazy_mode);
            Claim::new(slot, Wants { rows, packed: table && low_bit, health: options.track_health })
        });
    }

    pub fn encodings(
        &self,
        level: OptLevel,
        options: &Options,
    ) -> [Option<Encoding>; ARRAYS.len()] {
        let (first, mut second) = match level {
            OptLevel::O2 if self.is_low_bit(level) && options.second_moment_8bit => {
                (Encoding::ScaledE4m3, Encoding::PositiveRoot8)
            }
            OptLevel::O2 if self.is_low_bit(level) => (Encoding::ScaledE4m3, Encoding::PositiveF16),
            _ => (Encoding::F32, Encoding::F32),
        };
        // The maximum of a noisy moment is too large, so under AMSGrad the one byte is the maximum's.
        let peak = options.amsgrad.then_some(second);
        if options.amsgrad && second == Encoding::PositiveRoot8 {
            second = Encoding::PositiveF16;
        }
        let master = options.f32_master && matches!(self.var.dtype(), DType::F16 | DType::BF16);
        [Some(first), Some(second), peak, master.then_some(Encoding::F32)]
    }

    /// Allocates, converts or frees each array so that it has the encoding given.
    pub fn conform(&mut self, isa: Isa, encodings: [Option<Encoding>; ARRAYS.len()]) -> Result<()> {
        let grid = self.grid();
        for (array, wanted) in self.state.iter_mut().zip(encodings) {
            if array.as_ref().map(Array::encoding) != wanted {
                let conformed = wanted.map(|encoding| match &array {
                    Some(old) => old.transcoded(isa, encoding),
                    None => Array::zeros(encoding, grid, self.var.device()),
                });
                *array = conformed.transpose()?;
            }
        }
        Ok(())
    }
}
