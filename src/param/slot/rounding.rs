//! The format that a weight is trained for.

use super::{Role, Slot};
use crate::autograd::modes;
use crate::backend::Quantized;
use crate::error::Result;
use crate::fp8::WeightFormat;

/// What one use of a weight is rounded to.
#[derive(Clone)]
pub(super) struct Target {
    format: WeightFormat,
    /// The rounding that generation made, with the version of the weights then.
    kept: Option<(u32, Quantized)>,
}

impl Slot {
    pub fn quantize_for(&self, role: Role, format: WeightFormat) {
        self.state().targets[role as usize] = Some(Target { format, kept: None });
    }

    pub fn target(&self, role: Role) -> Option<WeightFormat> {
        self.state().targets[role as usize].as_ref().map(|target| target.format)
    }

    pub fn has_target(&self) -> bool {
        self.state().targets.iter().any(Option::is_some)
    }

    /// [`Self::target`] for a forward that starts now. A gradient check leaves it out, since a rounding has no slope.
    pub fn target_in_use(&self, role: Role) -> Option<WeightFormat> {
        self.target(role).filter(|_| !modes::current().checking)
    }

    /// The result of `round`, which only generation may take from an earlier call.
    pub fn rounded(
        &self,
        role: Role,
        round: impl FnOnce() -> Result<Quantized>,
    ) -> Result<Quantized> {
        let version = modes::current().generating;
        let kept =
            self.state().targets[role as usize].as_mut().and_then(|target| target.kept.take());
        let rounded = kept
            .filter(|(then, _)| Some(*then) == version)
            .map_or_else(round, |(_, kept)| Ok(kept))?;
        if let Some(target) = &mut self.state().targets[role as usize] {
            target.kept = version.map(|version| (version, rounded.clone()));
        }
        Ok(rounded)
    }
}
