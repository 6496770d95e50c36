//! One trained variable, and the optimizer's state for it.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Tensor, TensorId, Var};

use super::Options;
use super::groups::Overrides;
use super::limits::Underflow;
use super::missing::Wait;
use super::rule::{Encodings, Layout, State};
use crate::autograd::frozen::Hold;
use crate::backend::{self, Array, Backend, SparseRows, Weight, tensors};
use crate::error::Result;
use crate::fp8::OptLevel;
use crate::fp8::{Grid, NoiseKey};
use crate::param::exported::F32Copy;
use crate::param::{Claim, Role, Runs, Slot, Stream, Wants, placeholder};

/// The sum of the micro-batches so far. Rows stay rows, so that lazy mode still knows them.
#[derive(Default)]
pub(super) struct Accumulated {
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

pub(crate) struct TrainedVar {
    /// For a sharded weight, this rank's rows.
    pub(super) var: Var,
    pub(super) backend: &'static dyn Backend,
    pub(super) shard: Option<Shard>,
    /// The variable's name, or its position as `#n`.
    pub(super) name: String,
    pub(super) named: bool,
    pub(super) noise: NoiseKey,
    pub(super) stream: Stream,
    pub(super) claim: Option<Claim>,
    /// Excluded from all low-bit storage.
    pub(super) precise: bool,
    /// Whether its moments are F32 at O2 too, because its gradients differ too much in size.
    pub(super) has_wide_moments: bool,
    /// Set while its state has a master.
    f32_copy: Option<Arc<F32Copy>>,
    pub(super) wait: Wait,
    pub(super) underflow: Underflow,
    pub(super) group: Option<Overrides>,
    pub(super) hold: Hold,
    /// It has missed steps, so the optimizer's count would not correct its moments' bias.
    pub(super) has_rested: bool,
    /// `initialize` froze it, so a checkpoint from before its first update lacks it.
    pub(super) began_frozen: bool,
    /// The updates that this variable has had.
    pub(super) steps: u64,
    /// Allocated by the first update.
    pub(super) state: State,
    pub(super) accumulated: Accumulated,
    /// In F32, under `Options::average_decay`.
    pub(super) average: Option<Tensor>,
}

impl TrainedVar {
    /// A variable that `initialize` has replaced stands for its master.
    pub(super) fn new(var: Var, position: usize) -> Result<Self> {
        let slot = Slot::find(&var);
        let var = match slot.as_ref().map(|slot| slot.weight()) {
            Some(Weight::Tensor(master)) => Var::from_tensor(&master)?,
            _ => var,
        };

        let name = format!("#{position}");
        placeholder::refuse(&name, &var)?;
        tensors::encoding(var.dtype())?;
        let id = Slot::id_of(&var);
        let mut variable = Self {
            hold: Hold::of_optimizer(id),
            has_wide_moments: false,
            f32_copy: None,
            wait: Wait::new(Runs::of(id)),
            underflow: Underflow::default(),
            has_rested: false,
            began_frozen: false,
            average: None,
            backend: backend::named(&name, var.device())?,
            var,
            shard: None,
            name,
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

        variable.stream = Stream::new(variable.id(), &variable.var)?;
        Ok(variable)
    }

    pub fn var(&self) -> &Var {
        &self.var
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn shard(&self) -> Option<&Shard> {
        self.shard.as_ref()
    }

    /// The root of the variable's random streams.
    pub fn noise(&self) -> NoiseKey {
        self.noise
    }

    pub fn is_precise(&self) -> bool {
        self.precise
    }

    pub fn set_precise(&mut self, precise: bool) {
        self.precise = precise;
    }

    /// Trains `master` from now on, in the place of the layer's first variable.
    pub fn replace_by_master(&mut self, master: Var, stream: Stream) {
        (self.var, self.stream) = (master, stream);
    }

    /// Trains only `rows` from now on, which are `shard` of the master.
    pub fn replace_by_shard(&mut self, rows: Var, shard: Shard) {
        (self.var, self.shard) = (rows, Some(shard));
    }

    pub(super) fn rename(&mut self, name: String) {
        (self.noise, self.name, self.named) = (NoiseKey::new(0).named(&name), name, true);
    }

    pub fn slot(&self) -> Option<&Arc<Slot>> {
        self.claim.as_ref().map(|claim| &claim.slot)
    }

    /// The slot, if its layer multiplies in FP8.
    pub fn converted_slot(&self) -> Option<&Arc<Slot>> {
        self.slot().filter(|slot| slot.fp8().is_some())
    }

    /// The id by which packed gradients find this variable.
    pub fn id(&self) -> TensorId {
        self.slot().map_or(self.var.id(), |slot| slot.id)
    }

    pub fn stream_key(&mut self) -> Result<u64> {
        self.stream.key(self.id(), &self.var)
    }

    /// The rounding noise of its update in the step after `applied` others.
    pub(super) fn step_noise(&mut self, seed: u64, applied: u64) -> Result<NoiseKey> {
        let seed = seed ^ self.stream_key()?;
        // A step that was cut short has used up some variables' noise, and is not counted as applied.
        Ok(self.noise.child(seed).child(applied.max(self.steps)))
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

    pub(super) fn renew_claim(&mut self, level: OptLevel, options: &Options) {
        let low_bit = self.is_low_bit(level);
        let slot = self.slot().cloned().or_else(|| Slot::find(&self.var));
        self.claim = slot.map(|slot| {
            if self.is_dormant() {
                return Claim::new(slot, Wants::default());
            }
            let table = slot.has(Role::Table) && self.var.rank() == 2;
            let rows = table && (low_bit || options.lazy_mode);
            let (health, early) = (options.track_health, options.step_in_backward);
            Claim::new(slot, Wants { rows, packed: table && low_bit, health, early })
        });
    }

    /// The optimizer's `layout`, with the `beta1` of this variable's group, and O1's moments if it needs them.
    fn own_layout<'a>(&self, layout: Layout<'a>) -> Layout<'a> {
        let betas = self.group.and_then(|group| group.betas);
        let level = if self.has_wide_moments { OptLevel::O1 } else { layout.level };
        Layout { beta1: betas.map_or(layout.beta1, |(beta1, _)| beta1), level, ..layout }
    }

    pub(super) fn encodings(&self, layout: Layout) -> Encodings {
        let is_low_bit = self.is_low_bit(layout.level);
        Encodings::new(self.own_layout(layout), self.var.dtype(), is_low_bit)
    }

    pub(super) fn conform_state(&mut self, layout: Layout) -> Result<()> {
        let encodings = self.encodings(layout);
        if encodings.master.is_some() != self.f32_copy.is_some() {
            self.f32_copy = encodings.master.map(|_| F32Copy::of(self.var.id()));
        }
        if self.state.has(&encodings) {
            return Ok(());
        }
        self.state.conform(&encodings, self.var.dims(), self.var.device())
    }

    /// The bytes of its state once it has been updated.
    pub fn planned_state_bytes(&self, layout: Layout) -> usize {
        let is_low_bit = self.is_low_bit(layout.level);
        let average = layout.options.average_decay.map_or(0, |_| 4 * self.var.elem_count());
        self.own_layout(layout).state_bytes(self.var.dims(), self.var.dtype(), is_low_bit) + average
    }

    /// The bytes now held in its state, its average and its accumulated gradient.
    pub(super) fn held_bytes(&self) -> usize {
        let Accumulated { dense, rows } = &self.accumulated;
        let arrays = self.state.iter().map(|(_, array)| array).chain(dense.as_deref());
        let rows = rows.as_ref().map_or(0, |rows| 4 * rows.count() * self.grid().cols);
        let average = self.average.as_ref().map_or(0, |average| 4 * average.elem_count());
        arrays.map(Array::size_in_bytes).sum::<usize>() + rows + average
    }
}
