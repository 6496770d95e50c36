use std::fmt;

use crate::error::list;

/// What [`check_gradients`](crate::check_gradients) found. Each variable that it checked is in one
/// list, and each list is sorted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[must_use = "call `assert_passed`, or look at the lists"]
pub struct GradientReport {
    /// The gradient agrees with finite differences.
    pub right: Vec<String>,
    /// The gradient is not finite, or is not the slope of the loss: a backward rule after the variable
    /// is wrong, or the graph is cut on some of its paths.
    pub wrong: Vec<String>,
    /// The loss depends on the variable, but no gradient reaches it.
    pub cut: Vec<String>,
    /// The loss does not depend on the variable: this batch does not use it, or a weight was computed
    /// from it once, at load time.
    pub no_effect: Vec<String>,
    /// The variable's effect is lost in the rounding of the loss, so its gradient could be neither
    /// confirmed nor faulted. That is usual for a bias that a softmax or a norm cancels, and for much
    /// of a 16-bit model.
    pub unresolved: Vec<String>,
}

impl GradientReport {
    /// Whether some gradient was confirmed, and no variable is wrong, cut or without effect.
    pub fn passed(&self) -> bool {
        !self.right.is_empty()
            && self.wrong.is_empty()
            && self.cut.is_empty()
            && self.no_effect.is_empty()
    }

    /// For a test.
    ///
    /// # Panics
    /// With the report, unless it [`passed`](Self::passed).
    #[track_caller]
    pub fn assert_passed(&self) {
        assert!(self.passed(), "{self}");
    }
}

impl fmt::Display for GradientReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let others = [
            ("wrong, by a faulty backward or a cut on some paths", &self.wrong),
            ("cut, so that they affect the loss but get no gradient", &self.cut),
            ("no effect, being unused or behind a weight that was computed once", &self.no_effect),
            ("unresolved, as rounding hides their effect", &self.unresolved),
        ];
        let all = self.right.len() + others.iter().map(|(_, names)| names.len()).sum::<usize>();
        write!(
            f,
            "the gradients of {} of {all} variables agree with finite differences",
            self.right.len()
        )?;
        for (label, names) in others.into_iter().filter(|(_, names)| !names.is_empty()) {
            write!(f, "\n  {label}: {}", list(names))?;
        }
        Ok(())
    }
}
