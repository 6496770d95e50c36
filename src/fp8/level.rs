use std::fmt;

/// How much of training is stored in low precision.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OptLevel {
    /// Full precision. [`initialize`](crate::initialize) refuses it: there is nothing to do.
    O0,
    /// FP8 GEMMs and gradients, F16 master weights, F32 moments: 11 bytes a weight.
    #[default]
    O1,
    /// O1 with an FP8 first and an F16 second moment: 6 bytes a weight.
    O2,
}

impl fmt::Display for OptLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::O0 => "O0",
            Self::O1 => "O1",
            Self::O2 => "O2",
        })
    }
}
