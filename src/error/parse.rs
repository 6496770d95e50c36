//! Settings from their names. It is apart from their types, which lie below `Error`.

use std::fmt::Display;
use std::str::FromStr;

use super::{Error, Result};
use crate::fp8::{OptLevel, Recipe};

/// The one of `choices` that is written as `text`, in any case.
fn named<T: Copy + Display>(choices: &[T], text: &str) -> Option<T> {
    choices.iter().copied().find(|choice| text.eq_ignore_ascii_case(&choice.to_string()))
}

impl FromStr for OptLevel {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        named(&[Self::O0, Self::O1, Self::O2], text)
            .ok_or_else(|| Error::invalid("the level", format_args!("`{text}`"), "O0, O1 or O2"))
    }
}

impl FromStr for Recipe {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let [others @ .., last] = Self::ALL.map(|recipe| recipe.to_string());
        let expected = format!("{} or {last}", others.join(", "));
        named(&Self::ALL, text)
            .ok_or_else(|| Error::invalid("the recipe", format_args!("`{text}`"), expected))
    }
}
