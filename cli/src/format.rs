//! The formats of a run. An old run resumes only with the tokens that it had, so each format keeps its rules.

use anyhow::Result;
use chrono::NaiveDate;

use crate::data::Dataset;
use crate::model::Model;
use crate::vocabulary::Vocabulary;

/// What a new run's `run.json` has under `format`.
pub const LATEST: u64 = 3;

#[derive(Clone, Copy)]
pub enum Format {
    One,
    /// `date` is what chat templates are told of today.
    Two {
        date: NaiveDate,
    },
    Three {
        date: NaiveDate,
    },
}

impl Format {
    /// For what is no saved run.
    pub fn today() -> Self {
        Self::Three { date: crate::today() }
    }

    /// From the fields of `run.json`, unless they are those of no format.
    pub fn of_run(number: Option<u64>, date: Option<NaiveDate>) -> Option<Self> {
        match (number, date) {
            (None, None) => Some(Self::One),
            (Some(..=2), Some(date)) => Some(Self::Two { date }),
            (Some(LATEST), Some(date)) => Some(Self::Three { date }),
            _ => None,
        }
    }

    pub fn vocabulary(self, model: &Model) -> Result<Vocabulary> {
        match self {
            Self::One => Vocabulary::from_named_tokens(model.text_files()),
            Self::Two { .. } | Self::Three { .. } => model.vocabulary_under(self),
        }
    }

    /// The date under which chat templates render as in transformers. Format 1 has minijinja's own rules.
    pub fn python_date(self) -> Option<NaiveDate> {
        match self {
            Self::One => None,
            Self::Two { date } | Self::Three { date } => Some(date),
        }
    }

    /// Whether tables and all layouts are read. Format 1 knows JSON, with the keys of `data/format_1.rs`.
    pub fn reads_all_layouts(self) -> bool {
        !matches!(self, Self::One)
    }

    /// Whether a text gets its start and end tokens even if it has them already.
    pub fn repeats_special_tokens(self) -> bool {
        matches!(self, Self::One)
    }

    /// Whether the model's files may hold tensors that its config has no place for.
    pub fn allows_spare_tensors(self) -> bool {
        matches!(self, Self::One)
    }

    /// Whether files are read as `docs/data.md` says. Format 2 mixes all the files of a folder, learns what
    /// it cannot make sense of in a table, and knows no `input_ids` and no `label` but `false`.
    pub fn reads_strictly(self) -> bool {
        matches!(self, Self::Three { .. })
    }

    /// Whether `chosen` and `rejected` make a pair. Format 2 passes over both.
    pub fn reads_pairs(self) -> bool {
        matches!(self, Self::Three { .. })
    }

    /// Whether each answer follows the tokens that would ask for it in transformers. Format 2 learns a prompt
    /// and its completion bare, takes each answer as the whole chat has it, and lets text spell any token.
    pub fn teaches_as_asked(self) -> bool {
        matches!(self, Self::Three { .. })
    }

    /// What marks a `generation` block while a template renders, if a record that holds it loses it.
    pub fn fixed_mark(self) -> Option<&'static str> {
        (!self.teaches_as_asked()).then_some("\u{FDD0}\u{FDEF}\u{FDD0}")
    }

    /// Whether an epoch's last step stops at its end. Before, it was filled from the next epoch.
    pub fn has_exact_epochs(self) -> bool {
        matches!(self, Self::Three { .. })
    }

    /// Whether every checkpoint of the run names it.
    pub fn names_its_checkpoints(self) -> bool {
        matches!(self, Self::Three { .. })
    }

    /// Takes the held-out set out of `examples`.
    pub fn hold_out(self, examples: &mut Dataset, is_text: bool, batch_size: usize) -> Dataset {
        match self {
            Self::One => examples.split_tail(8 * batch_size),
            Self::Two { .. } | Self::Three { .. } => examples.split(is_text),
        }
    }
}
