//! Shows a packed gradient under its weight's variable, for a plain `loss.backward()`.
//!
//! A weight's mirror is one graph node over its variables, and an operand of every node that packs its
//! gradient. So candle comes to it last. It then sums what those nodes have sent, and gives each variable a
//! dense copy in that variable's dtype. The optimizer applies the packed gradient unless a copy was edited.
//!
//! candle's optimizers see those copies too, and would step an F16 master in F16. The mirror keeps the
//! master's values, so that such a step can be found and undone.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread::{self, ThreadId};

use candle_core::{DType, Tensor, Var};

use super::carrier::Users;
use super::{Contribution, Parcel, Shown, Slot};
use crate::autograd::graph::{self, Backward};
use crate::autograd::{audit, modes};
use crate::backend::tensors::{self, own_copy, sampled_values};
use crate::backend::{Gradients, Weight};
use crate::error::{Error, Result};
use crate::sync::lock;

/// Up to this many values, a loss that uses a shown gradient fails instead of taking it for a constant.
/// That triples the copy's memory.
const GUARDED_VALUES: usize = 1 << 16;
/// Fewer writes against the gradient may be a look ahead that the program takes back.
const FOREIGN_STEPS: u32 = 3;

/// How many gradients have been shown, of any weight.
static SHOWN: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// Lives as long as the latest layer's node since this thread's last plain backward.
    static LATEST_FORWARD: RefCell<Weak<Mutex<Users>>> = const { RefCell::new(Weak::new()) };
    /// The foreign steps that this thread has reported. One error stands for all of a step's masters.
    static REFUSALS: Cell<u64> = const { Cell::new(0) };
}

#[derive(Default)]
pub(crate) struct Mirror(Mutex<State>);

#[derive(Default)]
struct State {
    node: Option<Tensor>,
    /// What the nodes of each [`sender`] have sent. A pass that fails leaves dead entries.
    sent: HashMap<(ThreadId, bool), Vec<Weak<Contribution>>>,
    has_ever_shown: bool,
    has_shown_since_step: bool,
    /// The contributions shown since the last step that no optimizer of ours has met.
    unseen: usize,
    /// Whether the latest gradient went to an optimizer of ours that has other weights.
    is_passed_over: bool,
    /// [`SHOWN`] when a replaced variable was first lent since the last step.
    lent_at: Option<u64>,
    /// Whether `msamp::backward` has packed an F16 term from candle's ops since the last step.
    has_f16_term: bool,
    witness: Option<Witness>,
    foreign_steps: u32,
    /// The [`REFUSALS`] of the thread on which a step was undone, until a forward has seen that.
    undone: Option<(ThreadId, u64)>,
}

/// An F16 master as it was when its gradient was shown, and a sample of that gradient.
#[derive(Clone)]
struct Witness {
    weight: Tensor,
    gradient: Tensor,
}

/// This thread's pass, or that of an audit inside it.
fn sender() -> (ThreadId, bool) {
    (thread::current().id(), audit::is_measuring())
}

pub(super) fn note_forward(node: Weak<Mutex<Users>>) {
    LATEST_FORWARD.set(node);
}

/// Whether this thread has begun another loss since its last plain backward.
pub(super) fn is_building_a_loss() -> bool {
    LATEST_FORWARD.with_borrow(|node| node.strong_count() > 0)
}

impl Mirror {
    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0)
    }

    /// The gradient to return for `node`, so that it shows `contributions`. That is their number, so that a
    /// rayon worker which runs one pass inside another keeps them apart.
    pub(super) fn send(
        &self,
        node: &Tensor,
        contributions: &[&Arc<Contribution>],
    ) -> Result<Tensor> {
        let mut state = self.state();
        let sent = state.sent.entry(sender()).or_default();
        sent.retain(|earlier| earlier.strong_count() > 0);
        sent.extend(contributions.iter().copied().map(Arc::downgrade));
        Ok((node.zeros_like()? + contributions.len() as f64)?)
    }

    /// What was sent with the gradient `dy`.
    fn take(&self, dy: &Tensor) -> Result<Parcel> {
        let count = match dy.elem_count() {
            0 => usize::MAX,
            _ => dy.flatten_all()?.to_vec1::<f32>()?[0] as usize,
        };
        let (mut state, sender) = (self.state(), sender());
        let Some(mut sent) = state.sent.remove(&sender) else { return Ok(Vec::new()) };
        let own = sent.split_off(sent.len().saturating_sub(count));
        if !sent.is_empty() {
            state.sent.insert(sender, sent);
        }
        Ok(own.iter().filter_map(Weak::upgrade).collect())
    }

    /// The weight has other variables from now on.
    pub(super) fn forget_node(&self) {
        let _dropped_after_the_lock = self.state().node.take();
    }

    /// Whether a store may have a gradient under a variable that the master has replaced.
    pub fn has_ever_shown(&self) -> bool {
        self.state().has_ever_shown
    }

    pub(super) fn has_shown_since_step(&self) -> bool {
        self.state().has_shown_since_step
    }

    /// Whether a gradient was shown since the last step, in a store that no optimizer of ours was given.
    pub fn has_unseen(&self) -> bool {
        self.state().unseen > 0
    }

    pub(super) fn note_seen(&self, is_by_owner: bool) {
        let mut state = self.state();
        (state.unseen, state.is_passed_over) = (state.unseen.saturating_sub(1), !is_by_owner);
    }

    pub(super) fn note_loan(&self) {
        self.state().lent_at.get_or_insert(SHOWN.load(Ordering::Relaxed));
    }

    /// Whether a lent variable may have been in a loss. Its part of the gradient is not under the master.
    pub fn has_pass_since_loan(&self) -> bool {
        self.state().lent_at.is_some_and(|at| at != SHOWN.load(Ordering::Relaxed))
    }

    pub(super) fn note_dense_term(&self, term: &Tensor) {
        self.state().has_f16_term |= term.dtype() == DType::F16;
    }

    pub fn has_f16_term(&self) -> bool {
        self.state().has_f16_term
    }

    /// msamp itself is writing the weight.
    pub(super) fn note_write(&self) {
        let mut state = self.state();
        (state.has_shown_since_step, state.has_f16_term, state.lent_at) = (false, false, None);
        (state.unseen, state.witness, state.foreign_steps) = (0, None, 0);
    }
}

impl Slot {
    /// `None` for a weight that is sharded, or is updated during backward.
    pub(super) fn mirror_node(self: &Arc<Self>) -> Result<Option<Tensor>> {
        if self.is_sharded() || self.is_updated_early() {
            return Ok(None);
        }
        if let Some(node) = &self.mirror.state().node {
            return Ok(Some(node.clone()));
        }
        let (keys, slot) = (self.keys(), Arc::downgrade(self));
        let dtypes: Vec<_> = keys.iter().map(Tensor::dtype).collect();
        let backward = move |Backward { dy, .. }: Backward| match slot.upgrade() {
            Some(slot) => slot.show(&slot.mirror.take(dy)?, &dtypes),
            None => Ok(vec![None; dtypes.len()]),
        };
        let dims = graph::mirror_dims(&self.device);
        let value = (tensors::unread_storage(3, &self.device)?, &dims[..]);
        let node = if self.shape.elem_count() <= GUARDED_VALUES || modes::second_order() {
            graph::attach("mirror", &keys.iter().map(Some).collect::<Vec<_>>(), value, backward)?
        } else {
            graph::attach_unguarded("mirror", &Vec::from_iter(&keys), value, Box::new(backward))?
        };
        Ok(Some(self.mirror.state().node.get_or_insert(node).clone()))
    }

    /// The sum of `parcel` in each of `dtypes`.
    fn show(&self, parcel: &Parcel, dtypes: &[DType]) -> Result<Gradients> {
        let Some(first) = parcel.first() else { return Ok(vec![None; dtypes.len()]) };
        let sum = Contribution::dense_sum(parcel)?;
        for contribution in parcel {
            contribution.shown.get_or_init(|| Shown::Dense { pass: first.order });
        }
        let witness = match self.f16_master() {
            Some(master) => {
                Some(Witness { weight: own_copy(&master)?, gradient: tensors::sample(&sum)? })
            }
            None => None,
        };
        let mut state = self.mirror.state();
        (state.has_ever_shown, state.has_shown_since_step, state.witness) = (true, true, witness);
        (state.unseen, state.is_passed_over) = (state.unseen + parcel.len(), false);
        drop(state);
        SHOWN.fetch_add(1, Ordering::Relaxed);
        note_forward(Weak::new());
        dtypes.iter().map(|&dtype| tensors::rounded(&sum, dtype).map(Some)).collect()
    }

    fn f16_master(&self) -> Option<Tensor> {
        let Weight::Tensor(weight) = self.weight() else { return None };
        let is_master =
            weight.dtype() == DType::F16 && (self.fp8().is_some() || self.is_narrowed());
        (is_master && weight.is_variable() && weight.elem_count() > 0).then_some(weight)
    }

    /// Fails once for each step that another optimizer has taken on the master.
    pub(super) fn refuse_foreign_step(&self) -> Result<()> {
        self.undo_foreign_step();
        let Some((thread, refusals)) = self.mirror.state().undone.take() else { return Ok(()) };
        if thread == thread::current().id() && refusals != REFUSALS.get() {
            return Ok(());
        }
        REFUSALS.set(REFUSALS.get() + 1);
        Err(Error::ForeignOptimizer { name: self.label() })
    }

    pub(super) fn undo_foreign_step(&self) {
        let Some(witness) = self.mirror.state().witness.clone() else { return };
        // A device that fails here fails the next forward too, which can say so.
        let _ = self.f16_master().map(|master| self.compare_with(&master, &witness));
    }

    /// A change is a step if it is not finite, as the first of Adam in F16 is not, or if changes keep going
    /// against gradients that no other optimizer of ours has passed over, as it does a target network's. A clamp,
    /// a copy or a load is neither.
    fn compare_with(&self, master: &Tensor, witness: &Witness) -> Result<()> {
        let (now, before) = (sampled_values(master)?, sampled_values(&witness.weight)?);
        let gradient = witness.gradient.to_vec1::<f32>()?;
        let (mut changed, mut descending) = (0, 0);
        for ((now, before), gradient) in now.iter().zip(before).zip(gradient) {
            changed += usize::from(now.to_bits() != before.to_bits());
            descending += usize::from((now - before) * gradient.signum() < 0.0);
        }
        if changed == 0 {
            return Ok(());
        }
        let is_ruined = !tensors::is_finite(master)? && tensors::is_finite(&witness.weight)?;
        let mut state = self.mirror.state();
        if state.witness.take().is_none() {
            return Ok(());
        }
        state.unseen = 0;
        let is_step = !state.is_passed_over && 4 * descending > 3 * changed;
        state.foreign_steps = if is_step { state.foreign_steps + 1 } else { state.foreign_steps };
        if is_ruined || is_step && state.foreign_steps >= FOREIGN_STEPS {
            state.undone = Some((thread::current().id(), REFUSALS.get()));
            drop(state);
            Var::from_tensor(master)?.set(&witness.weight)?;
        }
        Ok(())
    }
}
