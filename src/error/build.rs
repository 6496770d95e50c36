//! Short ways to make the errors that many places give.

use std::fmt::Display;
use std::path::Path;

use candle_core::DType;

use super::Error;

impl Error {
    pub(crate) fn invalid(name: impl Display, value: impl Display, expected: impl Display) -> Self {
        Self::InvalidArgument {
            name: name.to_string(),
            value: value.to_string(),
            expected: expected.to_string(),
        }
    }

    /// `reason` goes on from the name: "is not in the file".
    pub(crate) fn mismatch(name: impl Display, reason: impl Display) -> Self {
        Self::Mismatch { name: name.to_string(), reason: reason.to_string() }
    }

    pub(crate) fn corrupt(path: &Path, reason: impl Display) -> Self {
        Self::CorruptFile { path: path.to_owned(), reason: reason.to_string() }
    }

    pub(crate) fn unreadable(path: &Path, what: impl Display, supported: impl Display) -> Self {
        Self::UnsupportedFile {
            path: path.to_owned(),
            what: what.to_string(),
            supported: supported.to_string(),
        }
    }

    pub(crate) fn io(path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |error| Self::Io { path: path.to_owned(), error }
    }

    /// `expected` is the shape that would do.
    pub(crate) fn shape(name: impl Display, found: &[usize], expected: impl Display) -> Self {
        let expected = format!("it must be {expected}");
        Self::WrongShape { name: name.to_string(), found: format!("{found:?}"), expected }
    }

    pub(crate) fn dtype(name: impl Display, found: DType, expected: &'static str) -> Self {
        Self::WrongDtype { name: name.to_string(), found, expected }
    }

    pub(crate) fn out_of_range(name: impl Display, index: impl Into<i64>, count: usize) -> Self {
        Self::IndexOutOfRange { name: name.to_string(), index: index.into(), count }
    }

    pub(crate) fn too_large(name: &'static str, found: usize, limit: &'static str) -> Self {
        Self::TooLarge { name, found, limit }
    }

    pub(crate) fn not_finite(name: impl Display) -> Self {
        Self::NotFinite { name: name.to_string() }
    }

    pub(crate) fn conflict(
        setting: impl Display,
        other: impl Display,
        reason: impl Display,
    ) -> Self {
        Self::ConflictingSettings {
            setting: setting.to_string(),
            other: other.to_string(),
            reason: reason.to_string(),
        }
    }

    pub(crate) fn no_match(
        filter: impl Display,
        names: impl IntoIterator<Item = impl Display>,
    ) -> Self {
        let names = names.into_iter().map(|name| name.to_string()).collect();
        Self::NoMatch { filter: filter.to_string(), names }
    }

    pub(crate) fn internal(fault: impl Display) -> Self {
        Self::Internal { fault: fault.to_string() }
    }
}
