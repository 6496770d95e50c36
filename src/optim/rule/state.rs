//! The arrays that the rule keeps for one variable.

use candle_core::{DType, Device};

use crate::backend::Array;
use crate::error::Result;
use crate::fp8::{Encoding, Grid};
use crate::level::OptLevel;
use crate::optim::Options;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::optim) enum StateName {
    First,
    Second,
    /// AMSGrad's running maximum of the second moment.
    Peak,
    /// An F32 copy of a 16-bit weight.
    Master,
}

impl StateName {
    pub const ALL: [Self; 4] = [Self::First, Self::Second, Self::Peak, Self::Master];
    /// What every variable has once it has been updated.
    pub const MOMENTS: [Self; 2] = [Self::First, Self::Second];

    /// The name in a checkpoint.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::First => "first",
            Self::Second => "second",
            Self::Peak => "peak",
            Self::Master => "master",
        }
    }
}

/// A `T` for each [`StateName`] that is in use.
pub(in crate::optim) struct ByName<T> {
    pub first: Option<T>,
    pub second: Option<T>,
    pub peak: Option<T>,
    pub master: Option<T>,
}

pub(in crate::optim) type State = ByName<Array>;
pub(in crate::optim) type Encodings = ByName<Encoding>;

impl<T> Default for ByName<T> {
    fn default() -> Self {
        Self { first: None, second: None, peak: None, master: None }
    }
}

impl<T> ByName<T> {
    pub fn get(&self, name: StateName) -> Option<&T> {
        match name {
            StateName::First => self.first.as_ref(),
            StateName::Second => self.second.as_ref(),
            StateName::Peak => self.peak.as_ref(),
            StateName::Master => self.master.as_ref(),
        }
    }

    pub fn entry(&mut self, name: StateName) -> &mut Option<T> {
        match name {
            StateName::First => &mut self.first,
            StateName::Second => &mut self.second,
            StateName::Peak => &mut self.peak,
            StateName::Master => &mut self.master,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (StateName, &T)> {
        StateName::ALL.into_iter().filter_map(|name| Some((name, self.get(name)?)))
    }
}

impl Encodings {
    /// For a variable of `dtype` that is stored at `level`.
    pub fn new(level: OptLevel, dtype: DType, options: &Options) -> Self {
        let (first, mut second) = match level {
            OptLevel::O2 if options.second_moment_8bit => {
                (Encoding::ScaledE4m3, Encoding::PositiveRoot8)
            }
            OptLevel::O2 => (Encoding::ScaledE4m3, Encoding::PositiveF16),
            _ => (Encoding::F32, Encoding::F32),
        };
        // The maximum of a noisy moment is too large, so under AMSGrad the one byte is the maximum's.
        let peak = options.amsgrad.then_some(second);
        if options.amsgrad && second == Encoding::PositiveRoot8 {
            second = Encoding::PositiveF16;
        }
        let has_master = options.f32_master && matches!(dtype, DType::F16 | DType::BF16);
        let master = has_master.then_some(Encoding::F32);
        Self { first: Some(first), second: Some(second), peak, master }
    }
}

impl State {
    pub fn has(&self, encodings: &Encodings) -> bool {
        let fits = |name| self.get(name).map(Array::encoding).as_ref() == encodings.get(name);
        StateName::ALL.into_iter().all(fits)
    }

    /// Allocates, converts or frees each array so that it has the encoding given.
    pub fn conform(&mut self, encodings: &Encodings, grid: Grid, device: &Device) -> Result<()> {
        for name in StateName::ALL {
            let array = self.entry(name);
            match (&array, encodings.get(name)) {
                (_, None) => *array = None,
                (None, Some(&wanted)) => *array = Some(Array::zeros(wanted, grid, device)?),
                (Some(old), Some(&wanted)) if old.encoding() != wanted => {
                    *array = Some(old.transcoded(wanted)?);
                }
                (Some(_), Some(_)) => {}
            }
        }
        Ok(())
    }
}
