use crate::param::LayerHealth;

/// Why a step was skipped.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SkipReason {
    /// A gradient held NaN, infinity, or a value too large to square in f32.
    NonFiniteGradient {
        /// The first such variable, in the order of names.
        name: String,
    },
    /// The caller used [`AnyAdam::skip_step`](super::AnyAdam::skip_step).
    Requested,
    /// Under [`Options::step_in_backward`](super::Options::step_in_backward), an error or a panic ended
    /// the step after its first update.
    Failed,
}

/// The values of one variable that a step could not update as Adam would.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LimitedValues {
    /// The variable's name.
    pub name: String,
    /// The weights that move too slowly, because their second moment is at the smallest that O2 can
    /// store beside the largest of their block. Chance alone gives about one in 10,000 at first. Once
    /// they are one in 512 by more than chance, the variable has F32 moments in all later steps.
    pub floored: u64,
    /// The blocks of which those are a quarter or more.
    pub(crate) floored_blocks: u64,
    /// The F16 weights that have reached ±65504. The next step is then an error.
    pub saturated: u64,
}

/// What one step did.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct StepReport {
    /// `None` if the step was applied.
    pub skipped: Option<SkipReason>,
    /// Under [`Options::step_in_backward`](super::Options::step_in_backward), the weights that a skipped
    /// step had already updated, each by its own finite gradient. All others are as they were.
    pub updated_before_skip: Vec<String>,
    /// The joint L2 norm of the gradients, before clipping; 0 for a requested skip, or a failure.
    pub grad_norm: f64,
    /// The learning rate, with the schedule applied.
    pub learning_rate: f64,
    /// The trainable variables that had no gradient, and were left as they are.
    pub missing_gradients: Vec<String>,
    /// Each converted layer's casts, under [`Options::track_health`](super::Options::track_health).
    pub health: Vec<LayerHealth>,
    /// The variables with values at a limit of their format. On a GPU the counts are those of the
    /// step before.
    pub limited: Vec<LimitedValues>,
}

impl StepReport {
    /// Whether the whole step was applied.
    pub fn applied(&self) -> bool {
        self.skipped.is_none()
    }
}
