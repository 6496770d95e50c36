use std::collections::HashSet;
use std::fmt;

use candle_core::Var;
use candle_nn::VarMap;

use crate::error::list;
use crate::fp8::OptLevel;
use crate::fp8::{Encoding, Recipe};
use crate::optim::AnyAdam;
use crate::param::{Role, Slot};

/// Why a Linear layer was not converted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LeftReason {
    /// Its weight is an embedding table, so it keeps a high-precision GEMM.
    TiedToEmbedding,
    /// It matches [`Config::exclude`](crate::Config::exclude).
    Excluded,
    /// The optimizer does not own it, so another may train it.
    NotInOptimizer,
    /// It has a value beyond 65504, which an F16 master cannot hold.
    TooLargeForF16,
    /// All its values are below 4e-6, of which an F16 master would keep little or nothing.
    TooSmallForF16,
}

impl LeftReason {
    pub(super) fn is_range(self) -> bool {
        matches!(self, Self::TooLargeForF16 | Self::TooSmallForF16)
    }
}

const REASONS: [(LeftReason, &str); 5] = [
    (LeftReason::TiedToEmbedding, "tied to an embedding"),
    (LeftReason::Excluded, "excluded"),
    (LeftReason::NotInOptimizer, "not in this optimizer"),
    (LeftReason::TooLargeForF16, "too large for F16"),
    (LeftReason::TooSmallForF16, "too small for F16"),
];

/// What [`initialize`](crate::initialize) did. Layers go by the names of their weights.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Report {
    /// The level asked for.
    pub level: OptLevel,
    /// How the converted layers scale their operands.
    pub recipe: Recipe,
    /// The kernel that multiplies the converted layers.
    pub gemm: &'static str,
    /// The layers that now have low-bit storage and, but for [`Self::unrounded`], multiply in FP8.
    pub converted: Vec<String>,
    /// The converted layers that round no operand, because they have under 16 inputs or outputs in a
    /// model with wider ones.
    pub unrounded: Vec<String>,
    /// The other Linear layers.
    pub left: Vec<(String, LeftReason)>,
    /// The variables that [`Config::freeze`](crate::Config::freeze) matched, and the base of
    /// [`Adapters`](crate::Adapters).
    pub frozen: Vec<String>,
    /// The number of values in all the model's variables.
    pub model_values: usize,
    /// How many of those multiply in FP8.
    pub fp8_values: usize,
    /// The number of values that the optimizer trains.
    pub trained_values: usize,
    /// The bytes of all the model's variables.
    pub weight_bytes: usize,
    /// The bytes of one backward pass's gradients, not counting the rows of embedding tables, or
    /// those that `step_in_backward` frees at once.
    pub gradient_bytes: usize,
    /// The bytes of the optimizer's state once every variable has been updated.
    pub optimizer_bytes: usize,
    /// What was also sent to the log.
    pub warnings: Vec<String>,
    pub(super) has_narrowed_entries: bool,
}

fn size_in_bytes(var: &Var) -> usize {
    var.elem_count() * var.dtype().size_in_bytes()
}

impl Report {
    pub(crate) fn count_weights(&mut self, varmap: &VarMap) {
        let mut seen = HashSet::new();
        for var in varmap.all_vars().iter().filter(|var| seen.insert(var.id())) {
            self.weight_bytes += size_in_bytes(var);
            self.model_values += var.elem_count();
            if let Some(slot) = Slot::find(var) {
                self.fp8_values +=
                    slot.fp8().filter(|mode| !mode.is_unrounded).map_or(0, |_| var.elem_count());
                self.has_narrowed_entries |= slot.dtype != var.dtype();
            }
        }
    }

    pub(super) fn count_bytes(&mut self, varmap: &VarMap, optimizer: &AnyAdam) {
        self.count_weights(varmap);
        for variable in optimizer.trained_variables().filter(|variable| !variable.is_statistic()) {
            let grid = variable.grid();
            let packed = variable
                .slot()
                .filter(|slot| slot.fp8().is_some() || slot.is_wanted(|wants| wants.packed));
            self.trained_values += grid.len();
            self.gradient_bytes += match packed {
                Some(slot) if slot.fp8().is_some() && optimizer.options().step_in_backward => 0,
                Some(slot) if slot.has(Role::Linear) => Encoding::ScaledE4m3.size_in_bytes(grid),
                Some(_) => 0,
                None if variable.slot().is_some_and(|slot| slot.is_narrowed()) => {
                    Encoding::F32.size_in_bytes(grid)
                }
                None => size_in_bytes(variable.var()),
            };
            self.optimizer_bytes += variable.planned_state_bytes(optimizer.layout());
        }
    }
}

struct Size(usize);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            bytes if bytes < 1 << 10 => write!(f, "{bytes} B"),
            bytes if bytes < 1 << 20 => write!(f, "{:.1} KiB", bytes as f64 / 1024.0),
            bytes => write!(f, "{:.1} MiB", bytes as f64 / 1024.0 / 1024.0),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe(f, self.has_narrowed_entries)
    }
}

impl Report {
    /// The report for the users of a program, without the advice for programmers that `Display` adds.
    pub fn summary(&self) -> impl fmt::Display {
        fmt::from_fn(|f| self.describe(f, false))
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>, advises_on_f16: bool) -> fmt::Result {
        if self.level == OptLevel::O0 {
            return write!(f, "not initialized to FP8; weights {}", Size(self.weight_bytes));
        }
        let (converted, all) = (self.converted.len(), self.converted.len() + self.left.len());
        writeln!(
            f,
            "{}: {converted} of {all} Linear layers in FP8 (GEMM: {}), {:.0}% of the model's values, {} {}",
            self.level,
            self.gemm,
            100.0 * self.fp8_values as f64 / self.model_values.max(1) as f64,
            self.recipe,
            if self.recipe == Recipe::Int8 { "products" } else { "scales" }
        )?;
        for (reason, text) in REASONS {
            let names: Vec<_> = self
                .left
                .iter()
                .filter(|left| left.1 == reason)
                .map(|left| left.0.clone())
                .collect();
            if !names.is_empty() {
                writeln!(f, "  left, {text}: {}", list(&names))?;
            }
        }
        if !self.unrounded.is_empty() {
            writeln!(f, "  narrow, so multiplied unrounded: {}", list(&self.unrounded))?;
        }
        if !self.frozen.is_empty() {
            writeln!(f, "  frozen: {}", list(&self.frozen))?;
        }
        // candle's own errors for these calls do not say what to do.
        if advises_on_f16 {
            writeln!(
                f,
                "  `VarMap::save` now writes F16 masters: read them with `Fp8Model::load`, not `VarMap::load`"
            )?;
            writeln!(
                f,
                "  for the model's own dtypes, save with `Fp8Model::export`, or `export_gathered` once sharded"
            )?;
            writeln!(
                f,
                "  a master's `grads.get` is F16 too: convert it with `to_dtype` before squaring it"
            )?;
        }
        for warning in &self.warnings {
            writeln!(f, "  warning: {warning}")?;
        }
        let [weights, gradients, optimizer] =
            [self.weight_bytes, self.gradient_bytes, self.optimizer_bytes];
        let each = (weights + gradients + optimizer) as f64 / self.trained_values.max(1) as f64;
        write!(
            f,
            "  weights {}, gradients {}, optimizer {}",
            Size(weights),
            Size(gradients),
            Size(optimizer)
        )?;
        write!(f, ": {each:.2} bytes for each of {} trained values", self.trained_values)
    }
}
