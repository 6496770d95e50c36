//! The arrays that the rule keeps for one variable.

use candle_core::{DType, Device};

use crate::backend::Array;
use crate::error::Result;
use crate::fp8::OptLevel;
use crate::fp8::{Encoding, Grid};
use crate::optim::Options;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::optim) enum StateName {
    First,
    Second,
    /// The means of a factored second moment.
    Rows,
    Columns,
    /// AMSGrad's running maximum of the second moment.
    Peak,
    /// An F32 copy of a 16-bit weight.
    Master,
}

impl StateName {
    pub const ALL: [Self; 6] =
        [Self::First, Self::Second, Self::Rows, Self::Columns, Self::Peak, Self::Master];

    /// The array's shape, for a variable of `dims`.
    pub fn dims(self, dims: &[usize]) -> Vec<usize> {
        match self {
            Self::Rows => vec![Grid::of(dims).rows, 1],
            Self::Columns => vec![1, Grid::of(dims).cols],
            _ => dims.to_vec(),
        }
    }

    pub fn grid(self, dims: &[usize]) -> Grid {
        Grid::of(&self.dims(dims))
    }

    /// The name in a checkpoint.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::First => "first",
            Self::Second => "second",
            Self::Rows => "second_rows",
            Self::Columns => "second_columns",
            Self::Peak => "peak",
            Self::Master => "master",
        }
    }
}

/// A `T` for each [`StateName`] that is in use.
pub(in crate::optim) struct ByName<T> {
    pub first: Option<T>,
    pub second: Option<T>,
    pub rows: Option<T>,
    pub columns: Option<T>,
    pub peak: Option<T>,
    pub master: Option<T>,
}

pub(in crate::optim) type State = ByName<Array>;
pub(in crate::optim) type Encodings = ByName<Encoding>;

impl<T> Default for ByName<T> {
    fn default() -> Self {
        Self { first: None, second: None, rows: None, columns: None, peak: None, master: None }
    }
}

impl<T> ByName<T> {
    pub fn get(&self, name: StateName) -> Option<&T> {
        match name {
            StateName::First => self.first.as_ref(),
            StateName::Second => self.second.as_ref(),
            StateName::Rows => self.rows.as_ref(),
            StateName::Columns => self.columns.as_ref(),
            StateName::Peak => self.peak.as_ref(),
            StateName::Master => self.master.as_ref(),
        }
    }

    pub fn entry(&mut self, name: StateName) -> &mut Option<T> {
        match name {
            StateName::First => &mut self.first,
            StateName::Second => &mut self.second,
            StateName::Rows => &mut self.rows,
            StateName::Columns => &mut self.columns,
            StateName::Peak => &mut self.peak,
            StateName::Master => &mut self.master,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (StateName, &T)> {
        StateName::ALL.into_iter().filter_map(|name| Some((name, self.get(name)?)))
    }
}

/// What decides how the optimizer's variables are stored.
#[derive(Clone, Copy)]
pub(crate) struct Layout<'a> {
    pub level: OptLevel,
    pub options: &'a Options,
    pub beta1: f64,
}

impl Layout<'_> {
    /// The bytes of the state of a variable once it has been updated. `is_low_bit` is as for
    /// [`Encodings::new`].
    pub fn state_bytes(self, dims: &[usize], dtype: DType, is_low_bit: bool) -> usize {
        let encodings = Encodings::new(self, dtype, is_low_bit);
        encodings.iter().map(|(name, encoding)| encoding.size_in_bytes(name.grid(dims))).sum()
    }
}

impl Encodings {
    /// For a variable of `dtype`. Unless it `is_low_bit`, its moments are whole and F32.
    pub fn new(layout: Layout, dtype: DType, is_low_bit: bool) -> Self {
        let Layout { level, options, beta1 } = layout;
        let (first, mut second) = match if is_low_bit { level } else { OptLevel::O0 } {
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
        let first = (beta1 != 0.0).then_some(first);
        let means = (options.factored && is_low_bit).then_some(Encoding::F32);
        let second = means.is_none().then_some(second);
        Self { first, second, rows: means, columns: means, peak, master }
    }
}

impl State {
    pub fn has(&self, encodings: &Encodings) -> bool {
        let fits = |name| self.get(name).map(Array::encoding).as_ref() == encodings.get(name);
        StateName::ALL.into_iter().all(fits)
    }

    /// Allocates, converts or frees each array so that it has the encoding given.
    pub fn conform(
        &mut self,
        encodings: &Encodings,
        dims: &[usize],
        device: &Device,
    ) -> Result<()> {
        if Grid::of(dims).len() > 0 {
            self.refactor(encodings, Grid::of(dims))?;
        }
        for name in StateName::ALL {
            let array = self.entry(name);
            match (&array, encodings.get(name)) {
                (_, None) => *array = None,
                (None, Some(&wanted)) => {
                    *array = Some(Array::zeros(wanted, name.grid(dims), device)?)
                }
                (Some(old), Some(&wanted)) if old.encoding() != wanted => {
                    *array = Some(old.transcoded(wanted)?);
                }
                (Some(_), Some(_)) => {}
            }
        }
        Ok(())
    }

    /// Makes the means from a whole second moment, or that from the means, where `encodings` ask for it.
    fn refactor(&mut self, encodings: &Encodings, grid: Grid) -> Result<()> {
        /// The largest `m * m / v` under Adam's usual betas.
        const LARGEST_RATIO: f64 = 53.0;
        let dims = [grid.rows, grid.cols];
        if let (Some(whole), Some(encoding)) = (&self.second, encodings.rows) {
            let whole = whole.decoded(&dims)?;
            let mean = |dim| Array::encoded(&whole.mean_keepdim(dim)?, encoding);
            (self.rows, self.columns) = (Some(mean(1)?), Some(mean(0)?));
        } else if let (Some(rows), Some(columns), Some(encoding)) =
            (&self.rows, &self.columns, encodings.second)
        {
            let columns = columns.decoded(&[1, grid.cols])?;
            let shares = columns.broadcast_div(&columns.mean_all()?.maximum(f32::MIN_POSITIVE)?)?;
            let mut whole = rows.decoded(&[grid.rows, 1])?.broadcast_mul(&shares)?;
            // No limit will hold back a weight whose share is far too small.
            if let Some(first) = &self.first {
                whole = whole.maximum(&(first.decoded(&dims)?.sqr()? / LARGEST_RATIO)?)?;
            }
            self.second = Some(Array::encoded(&whole, encoding)?);
        }
        Ok(())
    }
}
