use std::fmt::Display;
use std::path::{Path, PathBuf};

use crate::level::OptLevel;

/// The result of this crate's own calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
///
/// candle's traits return [`candle_core::Error`]. An `Error` travels inside one, and
/// `Error::from` takes it out again.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    #[error("{level} does not use FP8: pass OptLevel::O1 or O2, or train without `initialize`")]
    UnsupportedOptLevel { level: OptLevel },

    #[error("{name} has no low-bit form: pass Adam, AdamW, FusedAdam or None")]
    UnsupportedOptimizer { name: &'static str },

    #[error(
        "`{name}` is on {device}, for which this build of msamp has no kernels: use the CPU, or a \
         CUDA device with msamp's `cuda` feature"
    )]
    UnsupportedDevice { name: String, device: String },

    #[error(
        "the {recipe} recipe has no kernels on {device}: choose another recipe, or use the CPU"
    )]
    UnsupportedRecipe { recipe: String, device: String },

    #[error(
        "msamp's kernels failed their self-check on {device} ({reason}), and nothing can train \
         on it: check the driver and the CUDA libraries, or train on the CPU"
    )]
    SelfCheckFailed { device: String, reason: String },

    #[error(
        "found no Linear layer to convert. Build the model with `use msamp::nn as candle_nn;` \
         (for a model from candle-transformers, run `msamp-vendor`), and give the optimizer its \
         weights. For low-bit optimizer state alone, set `Config::allow_no_layers`"
    )]
    NoLinearLayers,

    #[error(
        "`{name}` is already converted: initialize each layer once, and build a further optimizer over it with `LbAdamW::from_varmap`"
    )]
    AlreadyInitialized { name: String },

    #[error(
        "candle's AdamW owns {count} variable(s) that are not in the model, or are listed twice, \
         and it cannot hand them over: use `msamp::optim::AdamW`"
    )]
    ForeignVariables { count: usize },

    #[error(
        "candle's AdamW has taken {steps} step(s), and it cannot hand over its moments: call \
         `initialize` first, or use `msamp::optim::AdamW`"
    )]
    OptimizerAlreadyStepped { steps: usize },

    #[error(
        "something uses an old copy of `{name}`, from before `initialize` or an earlier step: take \
         the variable from the VarMap after `initialize`, and call its `nn::Linear`'s `weight()` \
         anew for each forward, or exclude it with `Config::exclude`"
    )]
    StaleVariable { name: String },

    #[error(
        "`{name}` is an F16 master weight, and an optimizer that is not msamp's has stepped it, in \
         F16, where small updates and moments are lost. That step is undone for the masters. Use \
         `msamp::optim::LbAdamW::from_varmap`, or for a rule of your own its `step_with`"
    )]
    ForeignOptimizer { name: String },

    #[error(
        "the gradient of `{name}` is too small for F16, and the program has passed it through that \
         variable's F16 entry for ten steps in a row. Accumulate with the optimizer's `accumulate`, \
         clip with its `clip_grad_norm`, build a penalty on the layer's `weight()`, or set \
         `Config::f32_master`"
    )]
    GradientUnderflow { name: String },

    #[error(
        "the gradient of `{name}` is above 65504, so its F16 entry was infinite when the loop changed it. \
         Clip with the optimizer's `clip_grad_norm`, scale the loss down, or set `Config::f32_master`"
    )]
    GradientOverflow { name: String },

    #[error(
        "{} reached 65504, and F16 goes no further: lower the learning rate, scale the data, or set \
         `Config::f32_master` for an F32 model",
        list(names)
    )]
    WeightOverflow { names: Vec<String> },

    #[error(
        "the learning rate has been 0 since its schedule ended, after {total_steps} steps, so \
         nothing trains: give the `Schedule` more steps or a floor, with `configure`"
    )]
    ScheduleEnded { total_steps: u64 },

    #[error(
        "the model calls `Tensor::{method}` on a tensor of {dims:?}, and candle's gradient for that \
         call is wrong: call `msamp::nn::ops::{method}` in its place"
    )]
    WrongGradient { method: &'static str, dims: Vec<usize> },

    #[error(
        "a weight of this {layer} was computed from variables that have changed since, and it cannot \
         follow them: compute it, and build the layer, in each forward; or `detach` it to keep it fixed"
    )]
    DerivedWeight { layer: &'static str },

    #[error(
        "no gradient reached {}. {MISSING_GRADIENT_CAUSE}. If they are unused on purpose, freeze \
         them with `optimizer.freeze(|name| {names:?}.contains(&name))?`, or, without `strict`, \
         allow that with `optimizer.configure(|options| options.allow_unused = true)?`",
        list(names)
    )]
    MissingGradients { names: Vec<String> },

    #[error(
        "this GradStore was edited in a way that loses FP8 gradients. A loop that reads, scales or \
         adds gradients itself needs `loss.backward()` in place of `msamp::backward(&loss)`, and one \
         list of variables throughout. Or use the optimizer's `clip_grad_norm` and `accumulate`"
    )]
    AlteredGradients,

    #[error("{op} has no gradient: {advice}")]
    NoBackward { op: &'static str, advice: &'static str },

    #[error(
        "a recomputed block gave another output the second time: it must depend only on its input \
         and its weights, and no step may come between forward and backward"
    )]
    RecomputeMismatch,

    #[error(
        "{count} steps in a row had a non-finite gradient, the last in `{name}`: lower the learning \
         rate, or check the data for NaN"
    )]
    TooManySkippedSteps { count: u64, name: String },

    #[error(
        "`{name}` is sharded over the ranks, and its VarMap no longer holds it: save it with \
         `save_checkpoint` or `export_gathered`, and load weights before sharding"
    )]
    Sharded { name: String },

    #[error(
        "`{name}` is sharded, so no rank has its whole master for `full_precision`: evaluate in FP8, \
         or load what `export_gathered` writes"
    )]
    ShardedInFullPrecision { name: String },

    #[error(
        "the ranks differ in {what}: run one program, with one model and the same settings, on all"
    )]
    RanksDiffer { what: String },

    #[error("rank {rank} failed: {reason}")]
    RankFailed { rank: usize, reason: String },

    #[error("cannot reach the other ranks: {reason}")]
    Communication { reason: String },

    #[error("{name} is {value}, but must be {expected}")]
    InvalidArgument { name: String, value: String, expected: String },

    #[error(
        "there is no variable `{name}`: check the name, and that the optimizer knows its VarMap"
    )]
    UnknownVariable { name: String },

    #[error("`{name}` does not match: {reason}")]
    Mismatch { name: String, reason: String },

    #[error("{reason}")]
    ModelConfig { reason: String },

    #[error("{} is damaged: {reason}. Restore it, or use another copy", path.display())]
    CorruptFile { path: PathBuf, reason: String },

    #[error("{} has checkpoint format {found}, which this release cannot read (its latest is {supported}): upgrade msamp", path.display())]
    NewerFormat { path: PathBuf, found: u64, supported: u64 },

    #[error("{}: {error}", path.display())]
    Io { path: PathBuf, error: std::io::Error },

    #[error(transparent)]
    Candle(candle_core::Error),
}

pub(crate) const MISSING_GRADIENT_CAUSE: &str = "Either the forward does not use them, or it cuts \
    their graph: by `detach`, by reading values out (`to_vec2`, `to_scalar`) or in an op that has no \
    backward, as the fused ones of candle_nn have not. `msamp::check_gradients` tells which";

/// The first few names, and a count of the rest.
pub(crate) fn list(names: &[String]) -> String {
    const SHOWN: usize = 8;
    let shown = names[..names.len().min(SHOWN)].join(", ");
    match names.len().saturating_sub(SHOWN) {
        0 => shown,
        rest => format!("{shown} and {rest} more"),
    }
}

/// Goes to `log` if a logger would show it, and to stderr if not. `MSAMP_WARNINGS=off` drops it.
pub(crate) fn warn(message: impl Display) {
    if std::env::var_os("MSAMP_WARNINGS").is_some_and(|value| value == "off") {
        return;
    }
    if log::log_enabled!(target: "msamp", log::Level::Warn) {
        log::warn!(target: "msamp", "{message}");
    } else {
        use std::io::Write;
        // A closed stderr must not stop training.
        let _ = writeln!(std::io::stderr(), "msamp: warning: {message}");
    }
}

impl Error {
    pub(crate) fn invalid(name: impl Display, value: impl Display, expected: impl Display) -> Self {
        Self::InvalidArgument {
            name: name.to_string(),
            value: value.to_string(),
            expected: expected.to_string(),
        }
    }

    pub(crate) fn mismatch(name: impl Display, reason: impl Display) -> Self {
        Self::Mismatch { name: name.to_string(), reason: reason.to_string() }
    }

    pub(crate) fn corrupt(path: &Path, reason: impl Display) -> Self {
        Self::CorruptFile { path: path.to_owned(), reason: reason.to_string() }
    }

    pub(crate) fn io(path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |error| Self::Io { path: path.to_owned(), error }
    }
}

// `Io` is the one variant of candle's error that both prints a foreign error as it is and lets it
// be downcast.
impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Candle(error) => error,
            ours => Self::Io(std::io::Error::other(ours)),
        }
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        match error {
            candle_core::Error::Io(io) => {
                io.downcast().unwrap_or_else(|io| Self::Candle(candle_core::Error::Io(io)))
            }
            other => Self::Candle(other),
        }
    }
}
