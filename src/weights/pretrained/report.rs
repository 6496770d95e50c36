use std::fmt;

use crate::error::list;

/// How the files of a [`Pretrained`](crate::Pretrained) fitted the model. Each list is sorted.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadReport {
    /// The tensors that were read.
    pub loaded: Vec<String>,
    /// The variables that the files lack, or have in another shape.
    pub initialized: Vec<String>,
    /// The files' tensors that were not read, those of another shape included.
    pub unused: Vec<String>,
}

impl fmt::Display for LoadReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "loaded {} tensor(s)", self.loaded.len())?;
        for (label, names) in [("initialized", &self.initialized), ("unused", &self.unused)] {
            if !names.is_empty() {
                write!(f, "\n  {label}: {}", list(names))?;
            }
        }
        Ok(())
    }
}
